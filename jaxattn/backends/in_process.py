"""What "auto" runs when it chooses a kernel that exists only in this process. A program that may leave uses plain JAX.

JAX says whether a function is being exported only when it lowers it, so the choice is a primitive. Its rule reads two
fields of the lowering context that JAX does not document, which tests/backends/cpu/test_auto.py holds to.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxattn.backends.problem import Pages, Problem, Result
from jaxattn.backends.protocol import Backend
from jaxattn.core.placement import per_device
from jaxattn.core.pool import PoolData


@dataclasses.dataclass(frozen=True)
class InProcessBackend:
    """Only the backend that is compiled is traced."""

    chosen: Backend
    elsewhere: Backend

    def decline(self, problem: Problem) -> str | None:
        return self.chosen.decline(problem)

    def plan(self, problem: Problem) -> Any:
        return self.chosen.plan(problem)

    @functools.partial(jax.jit, static_argnums=0)
    @per_device
    def attend(self, plan: Any, problem: Problem) -> Result:
        leaves, tree = jax.tree.flatten((plan, problem))
        bind = functools.partial(_attention.bind, backend=self, tree=tree)
        out, *lse = jax.custom_batching.sequential_vmap(lambda leaves: bind(*leaves))(leaves)
        return out, lse[0] if lse else None

    def write(self, pages: Pages, k: jax.Array, v: jax.Array, slots: jax.Array) -> PoolData:
        return self.elsewhere.write(pages, k, v, slots)


def _run_chosen(*leaves: Any, backend: InProcessBackend, tree: Any) -> list[jax.Array]:
    return jax.tree.leaves(backend.chosen.attend(*jax.tree.unflatten(tree, leaves)))


def _run_elsewhere(*leaves: Any, backend: InProcessBackend, tree: Any) -> list[jax.Array]:
    _, problem = jax.tree.unflatten(tree, leaves)
    return jax.tree.leaves(backend.elsewhere.attend(backend.elsewhere.plan(problem), problem))


def _types(*leaves: Any, backend: InProcessBackend, tree: Any) -> list[jax.core.ShapedArray]:
    _, problem = jax.tree.unflatten(tree, leaves)
    sharding = problem.q.sharding.update(spec=jax.sharding.PartitionSpec())
    out = jax.core.ShapedArray(problem.out_shape, problem.options.out_dtype, sharding=sharding)
    lse = jax.core.ShapedArray(problem.out_shape[:2], jnp.dtype(jnp.float32), sharding=sharding)
    return [out, lse] if problem.options.return_lse else [out]


def _lower(context: mlir.LoweringRuleContext, *leaves: Any, **parameters: Any) -> Any:
    module = context.module_context
    stays = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    # XLA cannot divide a kernel call, and would gather the cache for it. Inside `shard_map` there is no such count.
    undivided = getattr(module.axis_context, "num_devices", 1) == 1
    run = _run_chosen if stays and undivided else _run_elsewhere
    return mlir.lower_fun(functools.partial(run, **parameters), multiple_results=True)(context, *leaves)


_attention = Primitive("jaxattn_in_process_attention")
_attention.multiple_results = True
_attention.def_impl(_run_chosen)
_attention.def_abstract_eval(_types)
mlir.register_lowering(_attention, _lower)
