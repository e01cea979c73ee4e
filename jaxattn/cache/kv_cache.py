"""The paged key-value cache."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jaxattn.backends import dispatch
from jaxattn.backends.problem import Pages
from jaxattn.backends.registry import BackendName
from jaxattn.cache import storage, transfer
from jaxattn.core import checks, placement, rules
from jaxattn.core.checks import Floats, Indices
from jaxattn.core.metadata import check_in_cache, check_page_pairs
from jaxattn.core.pool import CACHE_DTYPES, FLOAT_DTYPES, Pool, PoolData, first_array
from jaxattn.core.serialisation import exportable
from jaxattn.core.sharding import CacheSharding

_LEAVES = ("data", "k_scale", "v_scale")
_STATIC = ("layout", "kv_axis", "dtype", "sharding")


@exportable
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class KVCache:
    """A pool of pages, each holding the keys and values of `page_size` tokens. Make one with `zeros` or `wrap`.

    Methods return a new cache. Inside a `jax.jit` that donates the old one, they update it in place.

    Attributes:
        data: One array, or a `(k, v)` pair. An fp8 cache is stored as uint8.
        k_scale: f32 `[]`, or `[num_layers]`. A stored key times this is the real key.
        v_scale: The same for values.
        layout: `"NHD"` (page, token, head, dim) or `"HND"` (page, head, token, dim).
        kv_axis: Where K and V are stacked: 0 (before the page axis), 1 (after it) or `None` (a pair).
        dtype: The number format of the stored values.
        sharding: How it is divided among devices, if it is.
    """

    data: PoolData
    k_scale: jax.Array
    v_scale: jax.Array
    layout: str
    kv_axis: int | None
    dtype: np.dtype
    sharding: CacheSharding | None = None
    # Called with the cache before each update of it. It is no part of the pytree, so flattening drops it.
    _on_write: Callable[["KVCache"], None] | None = dataclasses.field(default=None, repr=False, kw_only=True)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES]
        return leaves, tuple(getattr(self, name) for name in _STATIC)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: Sequence[Any]) -> Self:
        return cls(*leaves, *static)

    @classmethod
    def zeros(
        cls,
        num_pages: int,
        page_size: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        dtype: DTypeLike = jnp.bfloat16,
        layout: str = "NHD",
        kv_axis: int | None = 1,
        num_layers: int | None = None,
        k_scale: Floats = 1.0,
        v_scale: Floats = 1.0,
        sharding: CacheSharding | NamedSharding | None = None,
    ) -> Self:
        """Allocate an empty cache.

        Args:
            num_pages: `N`, the pages in the pool, for each layer.
            page_size: `P`, the tokens in a page.
            num_kv_heads: `Hkv`.
            head_dim: `D`, a multiple of 8 from 16 to 256.
            dtype: float32, bfloat16, float16, float8_e4m3fn (also `"fp8"`) or float8_e5m2.
            layout: `"NHD"` stores a page as `[P, Hkv, D]`, and `"HND"` as `[Hkv, P, D]`.
            kv_axis: 1 gives `data` the shape `[N, 2, *page]`, 0 gives `[2, N, *page]`, and None a pair of `[N, *page]`.
            num_layers: Adds a leading axis that holds every layer. Each call then takes `layer`.
            k_scale: `[]` or `[num_layers]`: what a stored key is multiplied by. It is meant for fp8.
            v_scale: The same for values.
            sharding: How to divide the cache among devices. A `NamedSharding` of `data` may divide only heads.

        Examples:
            >>> KVCache.zeros(8, 16, 2, 64).data.shape
            (8, 2, 16, 2, 64)
        """
        pool = Pool(
            checks.static_int("num_pages", num_pages, minimum=0),
            checks.static_int("page_size", page_size, minimum=1),
            checks.static_int("num_kv_heads", num_kv_heads, minimum=1),
            checks.static_int("head_dim", head_dim, minimum=1),
            checks.dtype_among("dtype", dtype, CACHE_DTYPES),
            layout,
            kv_axis,
            None if num_layers is None else checks.static_int("num_layers", num_layers, minimum=1),
        )
        k_scale, v_scale = storage.parse_scales(pool, k_scale, v_scale)
        if sharding is None:
            return cls(storage.allocate(pool), k_scale, v_scale, layout, kv_axis, pool.dtype)
        sharding = CacheSharding.parse(sharding, pool)
        data, k_scale, v_scale = storage.allocate_sharded(pool, sharding, k_scale, v_scale)
        return cls(data, k_scale, v_scale, layout, kv_axis, pool.dtype, sharding)

    @classmethod
    def wrap(
        cls,
        data: ArrayLike | Sequence[ArrayLike],
        *,
        layout: str = "NHD",
        kv_axis: int | None = 1,
        dtype: DTypeLike | None = None,
        k_scale: Floats = 1.0,
        v_scale: Floats = 1.0,
        sharding: CacheSharding | NamedSharding | None = None,
    ) -> Self:
        """Use arrays that exist as a cache.

        JAX arrays are not copied, except that one of an fp8 dtype is converted to uint8, once.

        Args:
            data: An array or a `(k, v)` pair, shaped as `zeros` describes. A leading layer axis is recognised.
            layout: `"NHD"` or `"HND"`.
            kv_axis: 1 or 0 for one array. For a pair, leave it out.
            dtype: The fp8 format of uint8 data.
            k_scale: `[]` or `[num_layers]`: what a stored key is multiplied by.
            v_scale: The same for values.
            sharding: How `data` is divided already. A division of heads is seen without it, except under `jax.jit`.

        Examples:
            >>> k = jnp.zeros((8, 2, 16, 64))
            >>> KVCache.wrap((k, k + 1), layout="HND").page_size
            16
        """
        stored, pool = storage.parse_data(data, layout, kv_axis, dtype)
        sharding = storage.sharding_of(first_array(stored), pool, sharding)
        k_scale, v_scale = storage.parse_scales(pool, k_scale, v_scale)
        return cls(stored, k_scale, v_scale, layout, pool.kv_axis, pool.dtype, sharding)

    @property
    def _pool(self) -> Pool:
        return Pool.from_shape(first_array(self.data).shape, self.dtype, self.layout, self.kv_axis)

    @property
    def _place(self) -> transfer.Place:
        array = first_array(self.data)
        if not self.sharding and (placement.is_divided(array) or storage.sharding_of(array, self._pool, None)):
            raise ValueError("the cache's data was divided after it was made; give sharding to zeros or wrap")
        return transfer.Place(self.sharding, self._pool)

    @property
    def num_pages(self) -> int:
        return self._pool.num_pages

    @property
    def page_size(self) -> int:
        return self._pool.page_size

    @property
    def num_kv_heads(self) -> int:
        return self._pool.num_kv_heads // (self.sharding._copies if self.sharding else 1)

    @property
    def head_dim(self) -> int:
        return self._pool.head_dim

    @property
    def num_layers(self) -> int | None:
        return self._pool.num_layers

    def _layer(self, layer: ArrayLike | None) -> Pages:
        """One layer, as the backends see it. Nothing is sliced."""
        sharding, pool = self._place
        rules.check_has_layer(layer, pool.num_layers)
        index = None
        if layer is not None:
            index = checks.indices("layer", layer, 0)
            check = functools.partial(check_in_cache, "layer", size=pool.size("layer"))
            if not checks.is_traced(layer):
                check(np.asarray(layer))
            elif checks.checking():
                checks.on_host(check, index)
        return Pages(self.data, self.k_scale, self.v_scale, index, pool, sharding)

    def _check_writable(self) -> None:
        """Every update begins here, so that the bridge can refuse one that would be lost."""
        if self._on_write is not None:
            self._on_write(self)

    def _parse_slots(self, given: Indices) -> jax.Array:
        slots = checks.indices("slots", given, 1)
        if _should_check(given, self):
            checks.on_host(functools.partial(check_in_cache, "slots", size=self._pool.num_slots, padded=True), slots)
        return slots

    def write(
        self,
        k: ArrayLike,
        v: ArrayLike,
        slots: Indices,
        *,
        layer: ArrayLike | None = None,
        backend: BackendName = "auto",
    ) -> Self:
        """Return the cache with new keys and values in it.

        An fp8 cache stores `x / scale`, saturated. Any other ignores the scales here.

        Args:
            k: `[T, Hkv, D]`, in float32, bfloat16 or float16.
            v: `[T, Hkv, D]`.
            slots: `[T]`: where each token goes, as `page * page_size + token`. A negative slot writes nothing.
            layer: Which layer of a stacked cache. It may be traced.
            backend: As in `paged_attention`.

        Examples:
            >>> new = jnp.ones((2, 1, 16))
            >>> cache = KVCache.zeros(4, 8, 1, 16).write(new, 2 * new, slots=[9, -1])
            >>> cache.read([8, 9])[1][:, 0, 0].tolist()
            [0.0, 2.0]
        """
        self._check_writable()
        pages = self._layer(layer)
        slots = self._parse_slots(slots)
        wanted = (len(slots), self.num_kv_heads, self.head_dim)
        k = checks.tensor("k", k, "T, Hkv, D", FLOAT_DTYPES)
        v = checks.tensor("v", v, "T, Hkv, D", FLOAT_DTYPES)
        for name, x in ("k", k), ("v", v):
            if x.shape != wanted:
                raise ValueError(f"{name} must have shape [len(slots), Hkv, D] = {wanted}, got {x.shape}")
        if self.sharding and self.sharding.requests and (checks.checking() or not checks.is_traced(slots)):
            checks.on_host(functools.partial(self.sharding.check_slots, self._pool), slots)
        return dataclasses.replace(self, data=dispatch.write(backend, pages, k, v, slots))

    def read(self, slots: Indices, *, layer: ArrayLike | None = None) -> tuple[jax.Array, jax.Array]:
        """The keys and values at `slots`, each `[T, Hkv, D]`, times their scales. A negative slot gives zeros.

        They come in the cache's dtype, or in float32 from an fp8 cache.

        Args:
            slots: `[T]`.
            layer: Which layer of a stacked cache.
        """
        return transfer.read(self._layer(layer), self._parse_slots(slots))

    def copy_pages(self, src_to_dst: Indices) -> "KVCache":
        """For each row `(src, dst)` of an `[n, 2]` array, copy page `src` over page `dst`, in every layer.

        Destinations must be distinct, and none may be a source. A row with a negative entry is padding.
        """
        return swap_pages(self, self, src_to_dst)

    def _copy_slots(self, source: jax.Array, target: jax.Array) -> Self:
        self._check_writable()
        return dataclasses.replace(self, data=transfer.copy_slots(self._place, self.data, source, target))


def swap_pages(src: KVCache, dst: KVCache, src_to_dst: Indices, *, donate: bool = False) -> KVCache:
    """Return `dst` with some pages of `src` in it, in every layer.

    The caches may differ in size and layout. Outside `jax.jit` they may be on different devices, such as a GPU and the
    CPU, and only the chosen pages travel.

    Args:
        src: The cache to read.
        dst: The cache to update.
        src_to_dst: `[n, 2]`: rows of (page in `src`, page in `dst`). A row with a negative entry is padding.
        donate: Outside `jax.jit`, whether to reuse `dst`'s memory, which invalidates `dst`.

    Examples:
        >>> new = jnp.ones((1, 1, 16))
        >>> small = KVCache.zeros(4, 8, 1, 16).write(new, new, slots=[8])
        >>> float(swap_pages(small, KVCache.zeros(100, 8, 1, 16), [[1, 50]]).read([400])[0][0, 0, 0])
        1.0
    """
    checks.instance("src", src, KVCache)
    checks.instance("dst", dst, KVCache)
    for field in "dtype", "page_size", "num_kv_heads", "head_dim", "num_layers":
        if getattr(src, field) != getattr(dst, field):
            raise ValueError(f"src and dst must agree on {field}, got {getattr(src, field)} and {getattr(dst, field)}")
    for field in "k_scale", "v_scale":
        ours, theirs = getattr(src, field), getattr(dst, field)
        if ours is not theirs and not checks.is_traced(ours, theirs) and (np.asarray(ours) != np.asarray(theirs)).any():
            raise ValueError(f"pages move as stored, so src and dst must agree on {field}; got {ours} and {theirs}")
    if isinstance(src_to_dst, list | tuple) and not src_to_dst:
        return dst
    dst._check_writable()
    pairs = checks.indices("src_to_dst", src_to_dst, 2)
    if pairs.shape[1] != 2:
        raise ValueError(f"src_to_dst must have shape [n, 2], got {pairs.shape}")
    if _should_check(src_to_dst, src, dst):
        check = functools.partial(
            check_page_pairs, src_pages=src.num_pages, dst_pages=dst.num_pages, same_cache=src is dst
        )
        checks.on_host(check, pairs)

    places = src._place, dst._place
    if checks.is_traced(src, dst, pairs):
        # All reads must end before the first write, or XLA copies the pool to keep its old contents.
        data, taken = jax.lax.optimization_barrier((dst.data, transfer.take_pages(*places, src.data, pairs)))
        return dataclasses.replace(dst, data=transfer.put_pages(dst._place, data, *taken))
    put = transfer.put_pages_in_place if rules.flag("donate", donate) else transfer.put_pages
    with transfer.without_mesh():
        taken = transfer.take_pages(*places, src.data, transfer.beside(src.data, pairs))
        return dataclasses.replace(dst, data=put(dst._place, dst.data, *transfer.beside(dst.data, taken)))


def _should_check(given: Indices, *caches: KVCache) -> bool:
    """Indices that are on the host anyway, in a call outside `jax.jit`, cost nothing to check."""
    return checks.checking() or not (isinstance(given, jax.Array) or checks.is_traced(given, caches))
