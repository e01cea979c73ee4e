"""The seam between the public calls and the backends."""

import contextlib
import dataclasses
import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.backends import platforms, verdicts, xla
from jaxattn.backends.distributed import sharded
from jaxattn.backends.portable import PortableBackend
from jaxattn.backends.problem import Pages, Problem
from jaxattn.backends.selection import Choice, choose
from jaxattn.backends.target import Target, committed_device, current_target
from jaxattn.core import checks, placement
from jaxattn.core.pool import PoolData, halves


def _choose(backend: str, pages: Pages, problem: Problem | None = None) -> Choice:
    target = current_target(pages.sharding.mesh if pages.sharding else halves(pages.data)[0])
    choice = choose(backend, target, problem and dataclasses.replace(problem, pages=sharded.local_pages(pages)))
    undeclared = not pages.sharding and (problem is None or problem.block_table is not None)
    if undeclared and choice.name != "xla" and placement.may_be_divided(halves(pages.data)[0]):
        raise ValueError(
            f"the cache is on a mesh but has no sharding, so backend {choice.name!r} could gather it; give sharding "
            "to KVCache.zeros or wrap, which for a replicated cache is CacheSharding(mesh)"
        )
    return choice


def kernels(name: str, target: Target) -> Any:
    """The Triton or Mosaic backend, with any tiles that were tuned for the target. Without a GPU, its interpreter."""
    module = importlib.import_module(
        f"jaxattn.backends.{name.removesuffix('-interpret')}.backend"
    )
    kind = module.MosaicBackend if name.startswith("mosaic") else module.TritonBackend
    if target.gpu is None:
        return kind.interpreted()
    winners = verdicts.load(target).tiles.get(name, {})
    return kind(target.gpu, tuned=tuple((launch, module.Tile(**fields)) for launch, fields in winners.items()))


def _kernels_for(choice: Choice, pages: Pages) -> Any:
    """None for XLA. A sharded cache's mesh says where it is; any other may turn out to be on the host."""
    if choice.require() == "xla":
        return None
    chosen = kernels(choice.name, choice.target)
    return chosen if choice.named_by or pages.sharding else PortableBackend(chosen)


def _watched(choice: Choice, x: jax.Array) -> jax.Array:
    """`x` is an input of the call."""
    if choice.named_by is None and choice.target.platform == "gpu":
        return x
    return platforms.watched(x, choice.name if choice.named_by else None, choice.target.name)


def explain(backend: str, problem: Problem) -> str:
    return _choose(backend, problem.pages, problem).describe()


def attend(backend: str, problem: Problem) -> Any:
    """`out`, or `(out, lse)`."""
    choice = _choose(backend, problem.pages, problem)
    chosen = _kernels_for(choice, problem.pages)
    problem = dataclasses.replace(problem, q=_watched(choice, problem.q))
    if problem.pages.sharding and problem.q.size and problem.lengths.num_requests:
        out, lse = checks.forward_only("jaxattn's attention", functools.partial(_attend_sharded, chosen), problem)
    else:
        out, lse = _attend(chosen, problem if problem.pages.sharding else placement.replicated(problem))
    return (out, lse) if problem.options.return_lse else out


def _attend(chosen: Any, problem: Problem) -> tuple[jax.Array, jax.Array | None]:
    run: Any = _all_padding
    if problem.q.size and problem.lengths.num_requests:
        device = committed_device(halves(problem.pages.data)[0])
        problem, run = _with_something_to_index(problem), xla.attend
        if chosen:
            # The plan is made out here, where the lengths may still belong to a trace outside a loop over layers.
            # Outside `jax.jit` it is a program of its own, which must run where the cache is.
            with jax.default_device(device) if device else contextlib.nullcontext():
                run = functools.partial(chosen.attend, chosen.plan(problem))
    return checks.forward_only("jaxattn's attention", run, problem)


@functools.partial(jax.jit, static_argnums=0)
def _attend_sharded(chosen: Any, problem: Problem) -> tuple[jax.Array, jax.Array | None]:
    return sharded.attend(functools.partial(_attend, chosen), problem)


def write(backend: str, pages: Pages, k: jax.Array, v: jax.Array, slots: jax.Array) -> PoolData:
    choice = _choose(backend, pages)
    chosen, k = _kernels_for(choice, pages) or xla, _watched(choice, k)
    if not slots.size or not pages.pool.num_slots:
        return pages.data
    run = functools.partial(_write_sharded, chosen) if pages.sharding else chosen.write
    new = (k, v, slots) if pages.sharding else placement.replicated((k, v, slots))
    return checks.forward_only("KVCache.write", run, pages, *new)


@functools.partial(jax.jit, static_argnums=0)
def _write_sharded(chosen: Any, *arguments: Any) -> PoolData:
    return sharded.write(chosen.write, *arguments)


def _all_padding(problem: Problem) -> tuple[jax.Array, jax.Array]:
    shape = problem.q.shape
    return jnp.zeros(shape, problem.options.out_dtype), jnp.full(shape[:2], -jnp.inf, jnp.float32)


def _with_something_to_index(problem: Problem) -> Problem:
    """Replace an empty pool or table, which has no address to give a kernel, by one that no request reaches."""
    pages, table = problem.pages, problem.block_table
    if not pages.pool.num_pages:
        pool = dataclasses.replace(pages.pool, num_pages=1)
        data = jax.tree.map(lambda x: jnp.zeros(pool.shape, x.dtype), pages.data)
        pages = dataclasses.replace(pages, data=data, pool=pool)
    if table is not None and not table.size:
        table = jnp.zeros((len(table), 1), jnp.int32)
    return dataclasses.replace(problem, pages=pages, block_table=table)
