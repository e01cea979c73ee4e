"""Gather from and scatter to a pool in any layout, in place.

Every index covers a prefix of the array's axes. Anything else makes XLA transpose, and so copy, the whole pool.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxattn.core.pool import Pool, PoolData

type Index = Mapping[str, ArrayLike]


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


def gather_runs(pool: Pool, array: jax.Array, index: Index, length: int) -> jax.Array:
    """`[Hkv, n * length, D]`: for each of `n` indices, `length` tokens of one page. Outside the pool they are zeros."""
    at = _coordinates(pool, {**index, "head": 0})
    outer = tuple(range(array.ndim - 3))
    sizes = {"token": length, "head": pool.num_kv_heads, "dim": array.shape[-1]}
    dims = lax.GatherDimensionNumbers((1, 2, 3), outer, tuple(range(array.ndim - 1)))
    runs = lax.gather(array, at, dims, tuple(sizes.get(axis, 1) for axis in pool.axes), mode="fill", fill_value=0)
    by_head = jnp.moveaxis(runs, 2 if pool.layout == "NHD" else 1, 0)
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
    if pool.layout == "NHD":
        return {"layer": layer, "page": page, "token": token}
    return {"layer": layer, "page": page[:, None], "head": jnp.arange(pool.num_kv_heads), "token": token[:, None]}


def page_index(pool: Pool, pages: jax.Array) -> Index:
    """The index that selects `[layers, n, *page]` for `pages`, once "kv" is added."""
    return {"layer": jnp.arange(pool.size("layer"))[:, None], "page": pages[None]}


def gather_kv(pool: Pool, data: PoolData, index: Index) -> tuple[jax.Array, jax.Array]:
    k, v = pool.k.array_in(data), pool.v.array_in(data)
    return gather(pool, k, {**index, "kv": 0}), gather(pool, v, {**index, "kv": 1})


def scatter_kv(pool: Pool, data: PoolData, index: Index, k: jax.Array, v: jax.Array) -> PoolData:
    if isinstance(data, tuple):
        return scatter(pool, data[0], index, k), scatter(pool, data[1], index, v)
    data = scatter(pool, data, {**index, "kv": 0}, k)
    return scatter(pool, data, {**index, "kv": 1}, v)
