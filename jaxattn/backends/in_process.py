"""What "auto" runs when it chooses a kernel that exists only in this process. A program that may leave uses plain JAX.

JAX says whether a function is being exported only when it lowers it, so the choice is a primitive. Its rule reads two
fields of the lowering context that JAX does not document, which tests/backends/cpu/test_auto.py holds to.
"""

import dataclasses
import functools
from collections.abc import Callable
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
    chosen: Backend
    elsewhere: Backend

    def decline(self, problem: Problem) -> str | None:
        return self.chosen.decline(problem)

    def plan(self, problem: Problem) -> Any:
        return self.chosen.plan(problem)

    @functools.partial(jax.jit, static_argnums=0)
    @per_device
    def attend(self, plan: Any, problem: Problem) -> Result:
        out = jax.ShapeDtypeStruct(problem.out_shape, problem.options.out_dtype)
        lse = jax.ShapeDtypeStruct(problem.out_shape[:2], jnp.float32) if problem.options.return_lse else None
        return either(self.chosen.attend, self._attend_elsewhere, (plan, problem), (out, lse), like=problem.q)

    def write(self, pages: Pages, k: jax.Array, v: jax.Array, slots: jax.Array) -> PoolData:
        return self.elsewhere.write(pages, k, v, slots)

    def _attend_elsewhere(self, _: Any, problem: Problem) -> Result:
        return self.elsewhere.attend(self.elsewhere.plan(problem), problem)


def either(
    kernel: Callable[..., Any], plain: Callable[..., Any], arguments: tuple, results: Any, *, like: jax.Array
) -> Any:
    """`kernel(*arguments)` or `plain(*arguments)`. Only the one that is compiled is traced.

    `results` is a pytree of their shapes and dtypes. They are whole on each device of the mesh of `like`.
    """
    leaves, tree = jax.tree.flatten(arguments)
    shapes, result_tree = jax.tree.flatten(results)
    sharding = jax.typeof(like).sharding.update(spec=jax.sharding.PartitionSpec())
    types = tuple(jax.core.ShapedArray(x.shape, x.dtype, sharding=sharding) for x in shapes)
    bind = functools.partial(_choice.bind, kernel=kernel, plain=plain, tree=tree, types=types)
    return jax.tree.unflatten(result_tree, jax.custom_batching.sequential_vmap(lambda leaves: bind(*leaves))(leaves))


def _run(function: Callable[..., Any], tree: Any, *leaves: Any) -> list[jax.Array]:
    return jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves)))


def _lower(context: mlir.LoweringRuleContext, *leaves: Any, kernel: Any, plain: Any, tree: Any, types: Any) -> Any:
    module = context.module_context
    stays = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    # XLA cannot divide a kernel call, and would gather its operands. Inside `shard_map` there is no such count.
    undivided = getattr(module.axis_context, "num_devices", 1) == 1
    run = functools.partial(_run, kernel if stays and undivided else plain, tree)
    return mlir.lower_fun(run, multiple_results=True)(context, *leaves)


_choice = Primitive("jaxattn_in_process")
_choice.multiple_results = True
_choice.def_impl(lambda *leaves, kernel, tree, **_: _run(kernel, tree, *leaves))
_choice.def_abstract_eval(lambda *leaves, types, **_: list(types))
mlir.register_lowering(_choice, _lower)
