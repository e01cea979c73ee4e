"""Attention and writes on a sharded cache: each device runs an ordinary backend on its own part."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxattn.backends.distributed import context
from jaxattn.backends.problem import Pages, Problem, Result
from jaxattn.core.checks import numpy_rules
from jaxattn.core.lengths import ordered, row_owners
from jaxattn.core.options import BY_NAME
from jaxattn.core.pool import PoolData
from jaxattn.core.sharding import CacheSharding


def local_pages(pages: Pages) -> Pages:
    """With the pool that one device has."""
    return dataclasses.replace(pages, pool=pages.sharding.local(pages.pool), sharding=None) if pages.sharding else pages


@numpy_rules
def attend(run: Callable[[Problem], Result], problem: Problem) -> Result:
    pages, lengths, options, sharding = problem.pages, problem.lengths, problem.options, problem.pages.sharding
    assert sharding and problem.block_table is not None
    heads, requests = sharding.heads, sharding.requests
    _check_shares(sharding, tokens=lengths.num_tokens, requests=lengths.num_requests)
    if problem.q.shape[1] % sharding.size(heads):
        raise ValueError(f"{problem.q.shape[1]} query heads do not divide among {sharding.size(heads)} devices")
    if requests:  # a device reads only its own offsets, but must see them as the whole batch does
        lengths = dataclasses.replace(lengths, query_start_loc=ordered(lengths.query_start_loc))
        problem = dataclasses.replace(problem, lengths=lengths)
    if options.q_scale is not None and options.q_scale.ndim:
        options = dataclasses.replace(options, q_scale=jnp.repeat(options.q_scale, sharding._copies, axis=1))
        problem = dataclasses.replace(problem, options=options)

    def on_device(whole: Problem) -> Result:
        """The arrays are this device's already, but the sizes and the indices in them are not."""
        local, table, tokens = local_pages(whole.pages), whole.block_table, len(whole.q)
        assert table is not None
        share = sharding.index(requests)
        starts = lax.dynamic_slice_in_dim(whole.lengths.query_start_loc, share * len(table), len(table) + 1)
        part = dataclasses.replace(
            whole,
            pages=local,
            block_table=table - sharding.index(sharding.pages) * local.pool.num_pages,
            lengths=dataclasses.replace(whole.lengths, query_start_loc=starts - share * tokens, num_tokens=tokens),
        )
        return _merge_context(run, sharding, part) if sharding.context else run(part)

    def option_spec(path: jax.tree_util.KeyPath, array: jax.Array) -> P:
        mesh_axes = {"T": requests, "B": requests, "Hq": heads, "Hkv": sharding._kv_heads(pages.pool)}
        return P(*(mesh_axes[axis] for axis in BY_NAME[path[0].name].axes(array.ndim)))

    specs: Any = dataclasses.replace(
        problem,
        q=P(requests, heads),  # type: ignore[arg-type]
        q_rope=None if problem.q_rope is None else P(requests, heads),  # type: ignore[arg-type]
        pages=_specs(pages),
        block_table=P(requests),  # type: ignore[arg-type]
        lengths=jax.tree.unflatten(jax.tree.structure(lengths), [P(), P(requests)]),
        options=jax.tree.map_with_path(option_spec, options),
        mask=jax.tree.map(lambda _: P(requests), problem.mask),
    )
    return sharding.map(on_device, P(requests, heads), (problem, specs))


def _specs(pages: Pages) -> Any:
    assert pages.sharding
    divided = pages.sharding.spec(pages.pool)
    return jax.tree.map(lambda x: divided if x.ndim > 1 else P(), pages)


def _merge_context(run: Callable[[Problem], Result], sharding: CacheSharding, problem: Problem) -> Result:
    """Attend to this device's pages of each request, and merge with the other devices."""
    options = problem.options
    out, lse = context.attend_to_own_pages(run, problem, consecutive=sharding.consecutive)
    sink = -jnp.inf
    if options.sinks is not None:  # counted once, and not in padding rows
        _, real = row_owners(problem.lengths.query_start_loc, len(out))
        sink = jnp.where(real[:, None], options.sinks, -jnp.inf)  # type: ignore[assignment]
    top = jnp.maximum(lax.pmax(lse, sharding.context), sink)
    top = jnp.where(jnp.isinf(top), 0.0, top)
    weight = jnp.exp(lse - top)
    out, total = lax.psum((out * weight[..., None], weight), sharding.context)
    total += jnp.exp(sink - top)
    return (out / jnp.where(total == 0, 1.0, total)[..., None]).astype(options.out_dtype), top + jnp.log(total)


def write(run: Callable[..., PoolData], pages: Pages, k: jax.Array, v: jax.Array, slots: jax.Array) -> PoolData:
    sharding = pages.sharding
    assert sharding
    _check_shares(sharding, tokens=len(slots))

    def on_device(whole: Pages, new: tuple[jax.Array, jax.Array], slots: jax.Array) -> PoolData:
        local = local_pages(whole)
        return run(local, *new, slots - sharding.index(sharding.pages) * local.pool.num_slots)

    new = tuple(_repeat_heads(sharding, x) for x in (k, v))
    rows = (new, P(sharding.requests, sharding._kv_heads(pages.pool))), (slots, P(sharding.requests))
    return sharding.map(on_device, sharding.spec(pages.pool), (pages, _specs(pages)), *rows)


def _repeat_heads(sharding: CacheSharding, x: jax.Array) -> jax.Array:
    tokens, heads, dim = x.shape
    return jnp.broadcast_to(x[:, :, None], (tokens, heads, sharding._copies, dim)).reshape(tokens, -1, dim)


def _check_shares(sharding: CacheSharding, **sizes: int) -> None:
    for name, size in sizes.items():
        if size % (shares := sharding.size(sharding.requests)):
            raise ValueError(f"the cache is sharded by requests over {shares} devices, so {size} {name} do not divide")
