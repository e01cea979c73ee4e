"""The paged key-value cache."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxattn.backends import dispatch
from jaxattn.backends.problem import Pages
from jaxattn.cache import transfer
from jaxattn.core import checks, fp8, placement
from jaxattn.core.checks import Floats, Indices
from jaxattn.core.pool import CACHE_DTYPES, FLOAT_DTYPES, Pool, PoolData, halves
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
        k_scale, v_scale: f32 `[]`, or `[num_layers]`. A stored value times its scale is the real value.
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
        """Allocate an empty cache. With `num_layers`, it has one more leading axis and holds every layer.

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
        scales = _parse_scales(pool, k_scale, v_scale)
        if sharding is not None:
            sharding = CacheSharding.parse(sharding, pool)
            data, k_scale, v_scale = _allocate(pool, sharding, scales)
            return cls(data, jnp.asarray(k_scale), jnp.asarray(v_scale), layout, kv_axis, pool.dtype, sharding)
        allocate = functools.partial(jnp.zeros, pool.shape, pool.storage_dtype)
        return cls((allocate(), allocate()) if kv_axis is None else allocate(), *scales, layout, kv_axis, pool.dtype)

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
        """Use an existing array, or a `(k, v)` pair, as a cache. A leading layer axis is recognised.

        For uint8 data, `dtype` names the fp8 format. JAX arrays are not copied, except that one of an fp8 dtype is
        converted to uint8, once. `sharding` says how `data` is divided, which is seen by itself only for heads.
        """
        is_pair = isinstance(data, tuple | list)
        arrays: list[Any] = list(data) if isinstance(data, tuple | list) else [data]
        if is_pair and len(arrays) != 2 or not all(hasattr(array, "dtype") for array in arrays):  # noqa: RUF021
            found = ", ".join(type(array).__name__ for array in arrays)
            raise TypeError(f"data must be an array or a (k, v) pair of arrays, got {found}")
        if kv_axis is None and not is_pair:
            raise TypeError("kv_axis=None means that data is a (k, v) pair, got one array")
        if kv_axis not in (1, None) and is_pair:
            raise ValueError(f"data is a (k, v) pair, which has no kv_axis; got kv_axis={kv_axis!r}")
        k, v = arrays[0], arrays[-1]
        if (k.shape, k.dtype) != (v.shape, v.dtype):
            raise ValueError(f"data's k and v must be alike, got {k.dtype}{k.shape} and {v.dtype}{v.shape}")
        pool = Pool.from_shape(k.shape, _parse_format(k.dtype, dtype), layout, None if is_pair else kv_axis)
        if k.dtype != pool.storage_dtype:
            if checks.is_traced(arrays):
                raise TypeError(
                    f"data is a traced {k.dtype} array, and reinterpreting it inside jax.jit would copy it; "
                    f"pass it as uint8, with dtype={k.dtype}"
                )
            arrays = [array.view(np.uint8) for array in arrays]
        arrays = [jnp.asarray(array) if isinstance(array, np.ndarray) else array for array in arrays]
        stored = (arrays[0], arrays[1]) if is_pair else arrays[0]
        divided = _sharding_of(arrays[0], pool, sharding)
        return cls(stored, *_parse_scales(pool, k_scale, v_scale), layout, pool.kv_axis, pool.dtype, divided)

    @property
    def _pool(self) -> Pool:
        return Pool.from_shape(halves(self.data)[0].shape, self.dtype, self.layout, self.kv_axis)

    @property
    def _place(self) -> transfer.Place:
        array = halves(self.data)[0]
        if not self.sharding and (placement.is_divided(array) or _sharding_of(array, self._pool, None)):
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
        if pool.num_layers is None:
            if layer is not None:
                raise ValueError(f"layer must be None, because the cache has no layer axis; got {layer}")
            return Pages(self.data, self.k_scale, self.v_scale, None, pool, sharding)
        if layer is None:
            raise ValueError(f"layer is required, because the cache holds {pool.num_layers} layers")
        index = checks.indices("layer", layer, 0)
        if not checks.is_traced(layer):
            _check_range("layer", pool.num_layers, np.asarray(layer))
        elif checks.checking():
            checks.on_host(functools.partial(_check_range, "layer", pool.num_layers), index)
        return Pages(self.data, self.k_scale, self.v_scale, index, pool, sharding)

    def _check_writable(self) -> None:
        """Every update begins here, so that the bridge can refuse one that would be lost."""
        if self._on_write is not None:
            self._on_write(self)

    def _parse_slots(self, given: Indices) -> jax.Array:
        slots = checks.indices("slots", given, 1)
        if _should_check(given, self):
            checks.on_host(functools.partial(_check_range, "slots", self._pool.num_slots, padded=True), slots)
        return slots

    def write(
        self, k: ArrayLike, v: ArrayLike, slots: Indices, *, layer: ArrayLike | None = None, backend: str = "auto"
    ) -> Self:
        """Store `k[t]` and `v[t]`, both `[T, Hkv, D]`, at slot `slots[t]`, which is `page * page_size + token`.

        A negative slot writes nothing. An fp8 cache stores `x / scale`, saturated; any other ignores the scales here.
        """
        self._check_writable()
        pages = self._layer(layer)
        slots = self._parse_slots(slots)
        wanted = (len(slots), self.num_kv_heads, self.head_dim)
        k, v = (checks.tensor(name, x, "T, Hkv, D", FLOAT_DTYPES) for name, x in (("k", k), ("v", v)))
        for name, x in ("k", k), ("v", v):
            if x.shape != wanted:
                raise ValueError(f"{name} must have shape [len(slots), Hkv, D] = {wanted}, got {x.shape}")
        if self.sharding and self.sharding.requests and (checks.checking() or not checks.is_traced(slots)):
            checks.on_host(functools.partial(self.sharding.check_slots, self._pool), slots)
        return dataclasses.replace(self, data=dispatch.write(backend, pages, k, v, slots))

    def read(self, slots: Indices, *, layer: ArrayLike | None = None) -> tuple[jax.Array, jax.Array]:
        """The keys and values at `slots`, each `[T, Hkv, D]`, times their scales. A negative slot gives zeros.

        They come in the cache's dtype, or in float32 from an fp8 cache.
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
    """Return `dst` with page `s` of `src` in page `d`, for each row `(s, d)` of an `[n, 2]` array.

    The caches may differ in size and layout, and outside `jax.jit` they may be on different devices, such as a GPU
    and the CPU: only the chosen pages travel. `donate=True` then reuses `dst`'s memory, and invalidates `dst`.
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
        checks.on_host(functools.partial(_check_pairs, src.num_pages, dst.num_pages, src is dst), pairs)

    places = src._place, dst._place
    if checks.is_traced(src, dst, pairs):
        # All reads must end before the first write, or XLA copies the pool to keep its old contents.
        data, taken = jax.lax.optimization_barrier((dst.data, transfer.take_pages(*places, src.data, pairs)))
        return dataclasses.replace(dst, data=transfer.put_pages(dst._place, data, *taken))
    put = transfer.put_pages_in_place if checks.flag("donate", donate) else transfer.put_pages
    with transfer.without_mesh():
        taken = transfer.take_pages(*places, src.data, transfer.beside(src.data, pairs))
        return dataclasses.replace(dst, data=put(dst._place, dst.data, *transfer.beside(dst.data, taken)))


def _allocate(pool: Pool, sharding: CacheSharding, scales: tuple[jax.Array, jax.Array]) -> Any:
    """Each device makes its own part."""
    pool = dataclasses.replace(pool, num_kv_heads=pool.num_kv_heads * sharding._copies)
    zeros = functools.partial(jnp.zeros, pool.shape, pool.storage_dtype)
    divided, whole = (NamedSharding(sharding.mesh, spec) for spec in (sharding.spec(pool), PartitionSpec()))
    make = jax.jit(
        lambda *x: ((zeros(), zeros()) if pool.kv_axis is None else zeros(), *x), out_shardings=(divided, whole, whole)
    )
    return make(*(scale if checks.is_traced(scale) else np.asarray(scale) for scale in scales))


def _sharding_of(array: Any, pool: Pool, given: Any) -> CacheSharding | None:
    """How data that exists already is divided. Under `jax.jit` only the caller can say."""
    actual = array.sharding if isinstance(array, jax.Array) and not checks.is_traced(array) else None
    if actual is None and given is not None and placement.is_divided(array):
        actual = NamedSharding(given.mesh, jax.typeof(array).sharding.spec)
    if given is None and (actual is None or actual.is_fully_replicated):
        return None
    sharding = CacheSharding.parse(actual if given is None else given, pool)
    wanted = NamedSharding(sharding.mesh, sharding.spec(pool))
    if sharding._copies > 1 or actual and not wanted.is_equivalent_to(actual, array.ndim):  # noqa: RUF021
        raise ValueError(f"data must be divided as {wanted.spec} already, since moving it would copy it; got {actual}")
    has_copies = isinstance(given, CacheSharding) and pool.num_kv_heads == given.size(given.heads)
    return given if has_copies else sharding  # another cache's sharding says how often its data repeats each head


def _parse_format(stored: np.dtype, dtype: DTypeLike | None) -> np.dtype:
    if stored == np.uint8:
        if dtype is None:
            raise ValueError("data is uint8, so dtype must name its format: float8_e4m3fn or float8_e5m2")
        return checks.dtype_among("dtype of uint8 data", dtype, fp8.FORMATS)
    stored = checks.dtype_among("data.dtype", stored, (*CACHE_DTYPES, np.dtype(np.uint8)))
    if dtype is not None and checks.dtype_among("dtype", dtype, CACHE_DTYPES) != stored:
        raise ValueError(f"dtype is {jnp.dtype(dtype)}, but data is {stored}, and wrap does not convert")
    return stored


def _parse_scales(pool: Pool, k_scale: Floats, v_scale: Floats) -> tuple[jax.Array, jax.Array]:
    shapes = [()] if pool.num_layers is None else [(), (pool.num_layers,)]
    k = checks.floats("k_scale", k_scale, shapes, positive=True)
    v = checks.floats("v_scale", v_scale, shapes, positive=True)
    return jnp.copy(k), jnp.copy(v)  # donating the cache must not free the caller's array, or one array twice


def _should_check(given: Indices, *caches: KVCache) -> bool:
    """Indices that are on the host anyway, in a call outside `jax.jit`, cost nothing to check."""
    return checks.checking() or not (isinstance(given, jax.Array) or checks.is_traced(given, caches))


def _check_range(name: str, size: int, values: np.ndarray, *, padded: bool = False) -> None:
    for place in np.argwhere((values >= size) | ((values < 0) & (not padded)))[:1]:
        label = f"{name}{place.tolist() or ''}"
        raise ValueError(f"{label} is {values[tuple(place)]}, but the cache has 0 to {size - 1}")


def _check_pairs(src_pages: int, dst_pages: int, same_cache: bool, pairs: np.ndarray) -> None:
    _check_range("src_to_dst[:, 0]", src_pages, pairs[:, 0], padded=True)
    _check_range("src_to_dst[:, 1]", dst_pages, pairs[:, 1], padded=True)
    sources, targets = pairs[(pairs >= 0).all(axis=1)].T
    pages, counts = np.unique(targets, return_counts=True)
    for page in pages[counts > 1][:1]:
        raise ValueError(f"src_to_dst has page {page} as a destination more than once")
    for page in np.intersect1d(sources, targets)[: 1 if same_cache else 0]:
        raise ValueError(f"src_to_dst has page {page} as both a source and a destination")
