"""Run a checked call: choose its backend, and give that backend each device's part."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxattn.backends import platforms, selection
from jaxattn.backends.distributed import sharded
from jaxattn.backends.in_process import InProcessBackend
from jaxattn.backends.portable import PortableBackend
from jaxattn.backends.problem import Pages, Problem, Result
from jaxattn.backends.protocol import Backend
from jaxattn.backends.registry import PORTABLE
from jaxattn.backends.selection import Choice
from jaxattn.backends.target import committed_device, current_target
from jaxattn.core import checks, placement
from jaxattn.core.pool import PoolData, first_array


def _choose(name: str, pages: Pages, problem: Problem | None = None) -> Choice:
    target = current_target(pages.sharding.mesh if pages.sharding else first_array(pages.data))
    on_one_device = None if problem is None else dataclasses.replace(problem, pages=sharded.local_pages(pages))
    divided = not pages.sharding and placement.is_on_several_devices(first_array(pages.data))
    choice = selection.choose(name, target, on_one_device, divided=divided)
    undeclared = not pages.sharding and (problem is None or problem.block_table is not None)
    if undeclared and choice.row.platform is not None and placement.may_be_divided(first_array(pages.data)):
        raise ValueError(
            f"the cache is on a mesh but has no sharding, so backend {choice.name!r} could gather it; give sharding "
            "to KVCache.zeros or wrap, which for a replicated cache is CacheSharding(mesh)"
        )
    return choice


def _load(choice: Choice, pages: Pages) -> Backend:
    """A sharded cache's mesh says where it is. Any other may turn out to be on the host."""
    backend = selection.load(choice.require(), choice.target)
    if choice.row.platform is None or choice.named_by:
        return backend
    if choice.row.in_process:
        return InProcessBackend(backend, PORTABLE.create(choice.target))
    if pages.sharding:
        return backend
    return PortableBackend(choice.row.platform, backend, PORTABLE.create(choice.target))


def _watched(choice: Choice, x: jax.Array) -> jax.Array:
    """`x` is an input of the call."""
    return platforms.watched_for(x, choice.name if choice.named_by else None, choice.target)


def explain(name: str, problem: Problem) -> str:
    return _choose(name, problem.pages, problem).describe()


def attend(name: str, problem: Problem) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`out`, or `(out, lse)`."""
    choice = _choose(name, problem.pages, problem)
    backend = _load(choice, problem.pages)
    problem = dataclasses.replace(problem, q=_watched(choice, problem.q))
    if not problem.pages.sharding:
        out, lse = _attend(backend, placement.replicated(problem))
    elif _is_empty(problem):
        out, lse = _attend(backend, problem)
    else:
        out, lse = checks.forward_only("jaxattn's attention", functools.partial(_attend_sharded, backend), problem)
    if not problem.options.return_lse:
        return out
    assert lse is not None
    return out, lse


def _is_empty(problem: Problem) -> bool:
    return not problem.q.size or not problem.lengths.num_requests


def _attend(backend: Backend, problem: Problem) -> Result:
    if _is_empty(problem):
        return checks.forward_only("jaxattn's attention", _all_padding, problem)
    device = committed_device(first_array(problem.pages.data))
    problem = _with_something_to_index(problem)
    # The plan is made out here, where the lengths may still belong to a trace outside a loop over layers.
    # Outside `jax.jit` it is a program of its own, which must run where the cache is.
    with jax.default_device(device) if device else contextlib.nullcontext():
        plan = backend.plan(problem)
    return checks.forward_only("jaxattn's attention", functools.partial(backend.attend, plan), problem)


@functools.partial(jax.jit, static_argnums=0)
def _attend_sharded(backend: Backend, problem: Problem) -> Result:
    return sharded.attend(functools.partial(_attend, backend), problem)


def write(name: str, pages: Pages, k: jax.Array, v: jax.Array, slots: jax.Array) -> PoolData:
    choice = _choose(name, pages)
    backend = _load(choice, pages)
    k = _watched(choice, k)
    if not slots.size or not pages.pool.num_slots:
        return pages.data
    if pages.sharding:
        return checks.forward_only("KVCache.write", functools.partial(_write_sharded, backend), pages, k, v, slots)
    return checks.forward_only("KVCache.write", backend.write, pages, *placement.replicated((k, v, slots)))


@functools.partial(jax.jit, static_argnums=0)
def _write_sharded(backend: Backend, pages: Pages, k: jax.Array, v: jax.Array, slots: jax.Array) -> PoolData:
    return sharded.write(backend.write, pages, k, v, slots)


def _all_padding(problem: Problem) -> Result:
    shape = problem.out_shape
    return jnp.zeros(shape, problem.options.out_dtype), jnp.full(shape[:2], -jnp.inf, jnp.float32)


def _with_something_to_index(problem: Problem) -> Problem:
    """Replace an empty pool or table, which has no address to give a kernel, by one that no request reaches."""
    pages, table = problem.pages, problem.block_table
    if not pages.pool.num_pages:
        pool = dataclasses.replace(pages.pool, num_pages=1)
        pages = dataclasses.replace(pages, data=pool.allocate(), pool=pool)
    if table is not None and not table.size:
        table = jnp.zeros((len(table), 1), jnp.int32)
    return dataclasses.replace(problem, pages=pages, block_table=table)
