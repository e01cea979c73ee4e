"""Move stored values out of a pool and into one, by slot or by page, wherever their parts are."""

import contextlib
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from jaxattn.backends.problem import Pages
from jaxattn.core import fp8, indexing, sharding
from jaxattn.core.pool import Pool, PoolData, first_array


class Place(NamedTuple):
    sharding: sharding.CacheSharding | None
    pool: Pool

    @property
    def head_axis(self) -> int:
        """In `[layers, n, *page]`."""
        return 3 if self.pool.tokens_first else 2


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """Under `jax.set_mesh` every program runs on that mesh, which a host cache is not on."""
    return contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)


def _addressable(x: jax.Array) -> Any:
    """JAX moves nothing between one process's devices and a mesh of several, except by way of NumPy."""
    return np.asarray(x) if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True)


def beside[T](data: PoolData, values: T) -> T:
    """Move `values` to the devices of `data`. The host's memory counts as the CPU's."""
    array = first_array(data)
    spread = [not getattr(x, "is_fully_addressable", True) for x in (array, jax.tree.leaves(values)[-1])]
    if spread[0] != spread[1]:
        values = jax.tree.map(_addressable, values)
    if not isinstance(array, jax.Array):
        return jax.device_put(values, jax.local_devices(backend="cpu")[0])
    if "pinned_host" in str(array.sharding.memory_kind):
        raise NotImplementedError(
            "swap_pages cannot index pinned_host memory; keep a host cache on the CPU device instead, "
            'with jax.device_put(cache, jax.devices("cpu")[0])'
        )
    if isinstance(array.sharding, NamedSharding):
        return jax.device_put(values, array.sharding.update(spec=PartitionSpec()))
    return jax.device_put(values, array.sharding)


def _pages(pool: Pool, first_page: Any, pages: jax.Array) -> indexing.Index:
    return indexing.page_index(pool, pages - first_page)


def _slots(pool: Pool, first_page: Any, slots: jax.Array, layer: Any = None) -> indexing.Index:
    """Without a `layer`, the index selects `[layers, T, Hkv, D]`."""
    if layer is None:
        layer = jnp.arange(pool.size("layer")).reshape(-1, *[1] * (1 if pool.tokens_first else 2))
    return indexing.slot_index(pool, layer, slots - first_page * pool.page_size)


@functools.partial(jax.jit, static_argnums=(0, 1))
def take_pages(src: Place, dst: Place, data: PoolData, pairs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The destinations, and K and V as `dst` lays them out."""
    source, target = pairs.T
    k, v = sharding.gather_kv(*src, data, src.head_axis, _pages, source)
    if src.pool.num_kv_heads != dst.pool.num_kv_heads:  # one has copies of its heads
        heads = jnp.arange(dst.pool.num_kv_heads) * src.pool.num_kv_heads // dst.pool.num_kv_heads
        k, v = (_whole(src, x).take(heads, src.head_axis) for x in (k, v))
    if src.pool.tokens_first != dst.pool.tokens_first:
        k, v = k.swapaxes(2, 3), v.swapaxes(2, 3)
    return jnp.where((source >= 0) & (source < src.pool.num_pages), target, -1), k, v


def _whole(place: Place, x: jax.Array) -> jax.Array:
    return place.sharding.map(lambda x: x, PartitionSpec(), (x, PartitionSpec())) if place.sharding else x


def _scatter_pages(dst: Place, data: PoolData, pages: jax.Array, k: jax.Array, v: jax.Array) -> PoolData:
    return sharding.scatter_kv(*dst, data, (k, v), dst.head_axis, _pages, pages)


put_pages = jax.jit(_scatter_pages, static_argnums=0)
put_pages_in_place = jax.jit(_scatter_pages, static_argnums=0, donate_argnums=1)


@functools.partial(jax.jit, static_argnums=0)
def copy_slots(place: Place, data: PoolData, source: jax.Array, target: jax.Array) -> PoolData:
    """In every layer. All reads end before the first write, so a slot may be both a source and a target."""
    data, taken = jax.lax.optimization_barrier((data, sharding.gather_kv(*place, data, 2, _slots, source)))
    return sharding.scatter_kv(*place, data, taken, 2, _slots, target)


@jax.jit
def read(pages: Pages, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
    pool, place = pages.pool, Place(pages.sharding, pages.pool)
    stored = sharding.gather_kv(*place, pages.data, 1, _slots, slots, jnp.asarray(pages.layer_index))
    if pages.sharding and (copies := pages.sharding._copies) > 1:
        stored = _whole(place, stored[0])[:, ::copies], _whole(place, stored[1])[:, ::copies]
    if pool.quantised:
        stored = fp8.decode(stored[0], pool.dtype, jnp.float32), fp8.decode(stored[1], pool.dtype, jnp.float32)
    k, v = (x.astype(jnp.float32) * scale for x, scale in zip(stored, pages.scales(), strict=True))
    return (k, v) if pool.quantised else (k.astype(pool.dtype), v.astype(pool.dtype))
