"""The paged key-value cache."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jaxattn.backends.registry import BackendName
from jaxattn.cache import storage, transfer
from jaxattn.cache.paged import PooledCache
from jaxattn.core import checks, rules
from jaxattn.core.checks import Floats, Indices
from jaxattn.core.pool import CACHE_DTYPES, FLOAT_DTYPES, Pool, PoolData, first_array
from jaxattn.core.serialisation import exportable
from jaxattn.core.sharding import CacheSharding


@exportable
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class KVCache(PooledCache):
    """A pool of pages, each holding the keys and values of `page_size` tokens. Make one with `zeros` or `wrap`.

    Methods return a new cache. Inside a `jax.jit` that donates the old one, they update it in place.

    Attributes:
        data: One array, or a `(k, v)` pair. An fp8 cache is stored as uint8.
        k_scale: f32 `[]`, or `[num_layers]`. A stored key times this is the real key.
        v_scale: The same for values.
        layout: `"NHD"` (page, token, head, dim) or `"HND"` (page, head, token, dim), or one of vLLM's orders.
        kv_axis: Where K and V are stacked: 0 (before the page axis), 1 (after it), -1 (side by side) or None (a pair).
        dtype: The number format of the stored values.
        sharding: How it is divided among devices, if it is.
    """

    _LEAVES = ("data", "k_scale", "v_scale")
    _STATIC = ("layout", "kv_axis", "dtype", "sharding", "_key_width")
    _SIZES = ("num_kv_heads", "head_dim", "v_head_dim")

    data: PoolData
    k_scale: jax.Array
    v_scale: jax.Array
    layout: str
    kv_axis: int | None
    dtype: np.dtype
    sharding: CacheSharding | None = None
    _key_width: int | None = dataclasses.field(default=None, repr=False)  # where the shape of `data` does not tell it
    _on_write: Callable[["KVCache"], None] | None = dataclasses.field(default=None, repr=False, kw_only=True)

    @classmethod
    def zeros(
        cls,
        num_pages: int,
        page_size: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        v_head_dim: int | None = None,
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
            head_dim: `D`, a multiple of 8 from 16 to 512.
            v_head_dim: `Dv`, if the values have another size than the keys. It needs a `kv_axis` of None or -1.
            dtype: float32, bfloat16, float16, float8_e4m3fn (also `"fp8"`) or float8_e5m2.
            layout: `"NHD"` stores a page as `[P, Hkv, D]`, and `"HND"` as `[Hkv, P, D]`. With `kv_axis=-1` and
                `num_layers` it may also be one of vLLM's orders of all axes, such as `"BLHNC"`.
            kv_axis: 1 gives `data` the shape `[N, 2, *page]`, 0 gives `[2, N, *page]`, and None a pair of `[N, *page]`.
                -1 gives one `[N, *page]`, whose last axis holds a key and then a value.
            num_layers: Adds a leading axis that holds every layer. Each call then takes `layer`.
            k_scale: `[]` or `[num_layers]`: what a stored key is multiplied by. It is meant for fp8.
            v_scale: The same for values.
            sharding: How to divide the cache among devices. A `NamedSharding` of `data` may divide only heads.

        Examples:
            >>> KVCache.zeros(8, 16, 2, 64).data.shape
            (8, 2, 16, 2, 64)
        """
        rules.check_layout(layout, kv_axis)
        head_dim = checks.static_int("head_dim", head_dim, minimum=1)
        pool = Pool(
            checks.static_int("num_pages", num_pages, minimum=0),
            checks.static_int("page_size", page_size, minimum=1),
            checks.static_int("num_kv_heads", num_kv_heads, minimum=1),
            (head_dim, head_dim if v_head_dim is None else checks.static_int("v_head_dim", v_head_dim, minimum=1)),
            checks.dtype_among("dtype", dtype, CACHE_DTYPES),
            layout,
            kv_axis,
            None if num_layers is None else checks.static_int("num_layers", num_layers, minimum=1),
        )
        scales = storage.parse_scale(pool, "k_scale", k_scale), storage.parse_scale(pool, "v_scale", v_scale)
        sharding = None if sharding is None else CacheSharding.parse(sharding, pool)
        return cls._of(pool, *storage.allocate(pool, sharding, scales), sharding)

    @classmethod
    def wrap(
        cls,
        data: ArrayLike | Sequence[ArrayLike],
        *,
        layout: str = "NHD",
        kv_axis: int | None = 1,
        v_head_dim: int | None = None,
        dtype: DTypeLike | None = None,
        k_scale: Floats = 1.0,
        v_scale: Floats = 1.0,
        sharding: CacheSharding | NamedSharding | None = None,
    ) -> Self:
        """Use arrays that exist as a cache.

        JAX arrays are not copied, except that one of an fp8 dtype is converted to uint8, once.

        Args:
            data: An array or a `(k, v)` pair, shaped as `zeros` describes. A leading layer axis is recognised.
            layout: `"NHD"` or `"HND"`, or one of vLLM's orders.
            kv_axis: 1, 0 or -1 for one array. For a pair, leave it out.
            v_head_dim: With `kv_axis=-1`, how many of the last axis' columns are the value's. By default, half.
            dtype: The fp8 format of uint8 data.
            k_scale: `[]` or `[num_layers]`: what a stored key is multiplied by.
            v_scale: The same for values.
            sharding: How `data` is divided already. A division of heads is seen without it, except under `jax.jit`.

        Examples:
            >>> k = jnp.zeros((8, 2, 16, 64))
            >>> KVCache.wrap((k, k + 1), layout="HND").page_size
            16
        """
        stored, number_format = storage.parse_data(data, dtype, ("k", "v"))
        kv_axis = rules.kv_axis_of("data", kv_axis, is_pair=isinstance(stored, tuple))
        rules.check_layout(layout, kv_axis)
        key_width = None
        if v_head_dim is not None and first_array(stored).ndim:
            key_width = first_array(stored).shape[-1] - checks.static_int("v_head_dim", v_head_dim, minimum=1)
        pool = Pool.of(stored, number_format, layout, kv_axis, key_width)
        if v_head_dim not in (None, pool.v.width):
            raise ValueError(f"v_head_dim is {v_head_dim}, but data's values have {pool.v.width} columns")
        scales = storage.parse_scale(pool, "k_scale", k_scale), storage.parse_scale(pool, "v_scale", v_scale)
        return cls._of(pool, stored, scales, storage.sharding_of(first_array(stored), pool, sharding))

    @classmethod
    def _of(cls, pool: Pool, data: PoolData, scales: Sequence[jax.Array], sharding: CacheSharding | None) -> Self:
        k_scale, v_scale = scales
        key_width = pool.k.width if pool.kv_axis == -1 and pool.k.width != pool.v.width else None
        return cls(data, k_scale, v_scale, pool.layout, pool.kv_axis, pool.dtype, sharding, key_width)

    @property
    def _pool(self) -> Pool:
        return Pool.of(self.data, self.dtype, self.layout, self.kv_axis, self._key_width)

    @property
    def _scales(self) -> tuple[jax.Array, jax.Array]:
        return self.k_scale, self.v_scale

    @property
    def num_kv_heads(self) -> int:
        return self._pool.num_kv_heads // (self.sharding._copies if self.sharding else 1)

    @property
    def head_dim(self) -> int:
        return self._pool.head_dim

    @property
    def v_head_dim(self) -> int:
        return self._pool.v.width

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
            v: `[T, Hkv, Dv]`.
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
        k = checks.tensor("k", k, "T, Hkv, D", FLOAT_DTYPES)
        v = checks.tensor("v", v, "T, Hkv, D", FLOAT_DTYPES)
        for name, x, width in ("k", k, self.head_dim), ("v", v, self.v_head_dim):
            wanted = (len(slots), self.num_kv_heads, width)
            if x.shape != wanted:
                raise ValueError(f"{name} must have shape [len(slots), Hkv, D] = {wanted}, got {x.shape}")
        return self._write(pages, k, v, slots, backend)

    def read(self, slots: Indices, *, layer: ArrayLike | None = None) -> tuple[jax.Array, jax.Array]:
        """The keys and values at `slots`, `[T, Hkv, D]` and `[T, Hkv, Dv]`, times their scales.

        A negative slot gives zeros. They come in the cache's dtype, or in float32 from an fp8 cache.

        Args:
            slots: `[T]`.
            layer: Which layer of a stacked cache.
        """
        return transfer.read(self._layer(layer), self._parse_slots(slots))
