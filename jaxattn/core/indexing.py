"""Gather from and scatter to a pool in any layout, in place.

Every index covers a prefix of the array's axes. Anything else makes XLA transpose, and so copy, the whole pool.
"""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxattn.core.pool import Pool, PoolData, first_array

type Index = Mapping[str, ArrayLike]
type Halves = tuple[jax.Array, jax.Array]


def _coordinates(pool: Pool, index: Index) -> jax.Array:
    parts = [jnp.asarray(index[axis], jnp.int32) for axis in pool.axes if axis in index]
    return jnp.stack(jnp.broadcast_arrays(*parts), axis=-1)


def gather(pool: Pool, array: jax.Array, index: Index) -> jax.Array:
    """`array[index]`, where an index outside the pool gives zeros."""
    at = _coordinates(pool, index)
    *batch, depth = at.shape
    rest = array.shape[depth:]
    if not array.size:
        return jnp.zeros((*batch, *rest), array.dtype)
    indexed = tuple(range(depth))
    dims = lax.GatherDimensionNumbers(tuple(range(len(batch), len(batch) + len(rest))), indexed, indexed)
    return lax.gather(array, at, dims, (1,) * depth + rest, mode="fill", fill_value=0)


def _gather_runs(pool: Pool, array: jax.Array, index: Index, length: int) -> jax.Array:
    at = _coordinates(pool, {**index, "head": 0})
    sizes = {"token": length, "head": pool.num_kv_heads, "dim": array.shape[-1]}
    kept = [axis for axis in pool.axes if axis in sizes]
    dropped = tuple(i for i, axis in enumerate(pool.axes) if axis not in sizes)
    dims = lax.GatherDimensionNumbers(tuple(range(1, len(kept) + 1)), dropped, tuple(range(array.ndim - 1)))
    runs = lax.gather(array, at, dims, tuple(sizes.get(axis, 1) for axis in pool.axes), mode="fill", fill_value=0)
    by_head = runs if pool.latent else jnp.moveaxis(runs, 1 + kept.index("head"), 0)
    return by_head.reshape(pool.num_kv_heads, -1, array.shape[-1])


def scatter(pool: Pool, array: jax.Array, index: Index, values: jax.Array) -> jax.Array:
    """`array[index] = values`, where an index outside the pool writes nothing."""
    if not array.size:
        return array
    at = _coordinates(pool, index)
    indexed = tuple(range(at.shape[-1]))
    dims = lax.ScatterDimensionNumbers(tuple(range(at.ndim - 1, values.ndim)), indexed, indexed)
    return lax.scatter(array, at, values, dims, mode="drop")


def slot_index(pool: Pool, layer: ArrayLike, slots: jax.Array) -> Index:
    """The index that selects `[T, Hkv, D]` for `slots`, once "kv" is added. A negative slot is outside the pool."""
    page, token = jnp.divmod(slots, pool.page_size)
    if pool.tokens_first:
        return {"layer": layer, "page": page, "token": token}
    return {"layer": layer, "page": page[:, None], "head": jnp.arange(pool.num_kv_heads), "token": token[:, None]}


def page_index(pool: Pool, pages: jax.Array) -> Index:
    """The index that selects `[layers, n, *page]` for `pages`, once "kv" is added."""
    layers = jnp.arange(pool.size("layer"))[:, None]
    if "head" in pool.axes[:-3]:  # a page's heads lie apart
        return {"layer": layers[..., None], "page": pages[None, :, None], "head": jnp.arange(pool.num_kv_heads)}
    return {"layer": layers, "page": pages[None]}


def _halves(pool: Pool, data: PoolData, index: Index, read: Callable[[jax.Array, Index], jax.Array]) -> Halves:
    if pool.kv_axis == -1:
        rows = read(first_array(data), index)
        return rows[..., : pool.widths[0]], rows[..., pool.widths[0] :]
    first, second = (read(half.array_in(data), {**index, "kv": i}) for i, half in enumerate(pool.halves))
    return first, second


def gather_runs(pool: Pool, data: PoolData, index: Index, length: int) -> Halves:
    """`[Hkv, n * length, D]`: for each of `n` indices, `length` tokens of one page. Outside the pool they are zeros."""
    return _halves(pool, data, index, lambda array, index: _gather_runs(pool, array, index, length))


def gather_kv(pool: Pool, data: PoolData, index: Index) -> Halves:
    """Those of a latent pool get an axis for their one head."""
    first, second = _halves(pool, data, index, functools.partial(gather, pool))
    return (first[..., None, :], second[..., None, :]) if pool.latent else (first, second)


def scatter_kv(pool: Pool, data: PoolData, index: Index, k: jax.Array, v: jax.Array) -> PoolData:
    """The inverse of `gather_kv`."""
    if pool.latent:
        k, v = k[..., 0, :], v[..., 0, :]
    if isinstance(data, tuple):
        return scatter(pool, data[0], index, k), scatter(pool, data[1], index, v)
    if pool.kv_axis == -1:
        return scatter(pool, data, index, jnp.concatenate([k, v], axis=-1))
    data = scatter(pool, data, {**index, "kv": 0}, k)
    return scatter(pool, data, {**index, "kv": 1}, v)
