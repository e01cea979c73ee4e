"""The paged cache of multi-head latent attention."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxattn.backends.registry import BackendName
from jaxattn.cache import storage, transfer
from jaxattn.cache.paged import PooledCache
from jaxattn.core import checks, rules
from jaxattn.core.checks import Floats, Indices
from jaxattn.core.pool import CACHE_DTYPES, FLOAT_DTYPES, LATENT, Pool, PoolData, first_array
from jaxattn.core.serialisation import exportable
from jaxattn.core.sharding import CacheSharding


@exportable
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class LatentCache(PooledCache):
    """A pool of pages for `mla_attention`. Make one with `zeros` or `wrap`.

    A token has one latent and one rotary key, which all heads share. Methods return a new cache. Inside a `jax.jit`
    that donates the old one, they update it in place.

    Attributes:
        data: `[N, P, latent_dim + rope_dim]` with the latent first, or a `(latent, rope)` pair, after an optional
            layer axis. An fp8 cache is stored as uint8.
        scale: f32 `[]`, or `[num_layers]`. A stored number times this is the real one.
        latent_dim: `C`, the size of a latent.
        dtype: The number format of the stored values.
        sharding: How it is divided among devices, if it is.
    """

    _LEAVES = ("data", "scale")
    _STATIC = ("latent_dim", "dtype", "sharding")
    _SIZES = ("latent_dim", "rope_dim")

    data: PoolData
    scale: jax.Array
    latent_dim: int
    dtype: np.dtype
    sharding: CacheSharding | None = None
    _on_write: Callable[["LatentCache"], None] | None = dataclasses.field(default=None, repr=False, kw_only=True)

    @classmethod
    def zeros(
        cls,
        num_pages: int,
        page_size: int,
        *,
        latent_dim: int = 512,
        rope_dim: int = 64,
        dtype: DTypeLike = jnp.bfloat16,
        num_layers: int | None = None,
        scale: Floats = 1.0,
        sharding: CacheSharding | None = None,
    ) -> Self:
        """Allocate an empty cache, as one array.

        Args:
            num_pages: `N`, the pages in the pool, for each layer.
            page_size: `P`, the tokens in a page.
            latent_dim: `C`, a multiple of 8 from 16 to 512. It is the model's `kv_lora_rank`.
            rope_dim: `R`, a multiple of 8 up to 128. It is the model's `qk_rope_head_dim`.
            dtype: float32, bfloat16, float16, float8_e4m3fn (also `"fp8"`) or float8_e5m2.
            num_layers: Adds a leading axis that holds every layer. Each call then takes `layer`.
            scale: `[]` or `[num_layers]`: what a stored number is multiplied by. It is meant for fp8.
            sharding: Its `heads` divide the query heads, and each of those devices holds the whole cache.

        Examples:
            >>> LatentCache.zeros(8, 16).data.shape
            (8, 16, 576)
        """
        pool = Pool(
            checks.static_int("num_pages", num_pages, minimum=0),
            checks.static_int("page_size", page_size, minimum=1),
            1,
            (
                checks.static_int("latent_dim", latent_dim, minimum=1),
                checks.static_int("rope_dim", rope_dim, minimum=1),
            ),
            checks.dtype_among("dtype", dtype, CACHE_DTYPES),
            LATENT,
            -1,
            None if num_layers is None else checks.static_int("num_layers", num_layers, minimum=1),
        )
        sharding = None if sharding is None else CacheSharding.parse(sharding, pool)
        data, (placed,) = storage.allocate(pool, sharding, [storage.parse_scale(pool, "scale", scale)])
        return cls(data, placed, pool.k.width, pool.dtype, sharding)

    @classmethod
    def wrap(
        cls,
        data: ArrayLike | Sequence[ArrayLike],
        *,
        latent_dim: int = 512,
        dtype: DTypeLike | None = None,
        scale: Floats = 1.0,
        sharding: CacheSharding | None = None,
    ) -> Self:
        """Use arrays that exist as a cache.

        JAX arrays are not copied, except that one of an fp8 dtype is converted to uint8, once.

        Args:
            data: `[N, P, C + R]`, or a pair of `[N, P, C]` and `[N, P, R]`. A fourth axis, in front, holds layers.
            latent_dim: `C`. For a pair, leave it out.
            dtype: The fp8 format of uint8 data.
            scale: `[]` or `[num_layers]`: what a stored number is multiplied by.
            sharding: How `data` is divided already, and which axes divide the query heads.

        Examples:
            >>> LatentCache.wrap((jnp.zeros((8, 16, 512)), jnp.zeros((8, 16, 64)))).rope_dim
            64
        """
        stored, number_format = storage.parse_data(data, dtype, ("latent", "rope"))
        latent_dim, shape = checks.static_int("latent_dim", latent_dim, minimum=1), first_array(stored).shape
        is_pair = isinstance(stored, tuple)
        rules.check_latent_dim("data", shape, latent_dim, is_pair=is_pair)
        pool = Pool.of(stored, number_format, LATENT, None if is_pair else -1, latent_dim)
        sharding = storage.sharding_of(first_array(stored), pool, sharding)
        return cls(stored, storage.parse_scale(pool, "scale", scale), pool.k.width, pool.dtype, sharding)

    @property
    def _pool(self) -> Pool:
        return Pool.of(self.data, self.dtype, LATENT, None if isinstance(self.data, tuple) else -1, self.latent_dim)

    @property
    def _scales(self) -> tuple[jax.Array, jax.Array]:
        return self.scale, self.scale

    @property
    def rope_dim(self) -> int:
        return self._pool.widths[1]

    def write(
        self,
        latent: ArrayLike,
        rope: ArrayLike,
        slots: Indices,
        *,
        layer: ArrayLike | None = None,
        backend: BackendName = "auto",
    ) -> Self:
        """Return the cache with new tokens in it.

        An fp8 cache stores `x / scale`, saturated. Any other ignores the scale here.

        Args:
            latent: `[T, C]`, after its norm, in float32, bfloat16 or float16.
            rope: `[T, R]`, after RoPE.
            slots: `[T]`: where each token goes, as `page * page_size + token`. A negative slot writes nothing.
            layer: Which layer of a stacked cache. It may be traced.
            backend: As in `paged_attention`.

        Examples:
            >>> cache = LatentCache.zeros(4, 8).write(jnp.ones((2, 512)), jnp.ones((2, 64)), slots=[9, -1])
            >>> cache.read([8, 9])[0][:, 0].tolist()
            [0.0, 1.0]
        """
        self._check_writable()
        pages = self._layer(layer)
        slots = self._parse_slots(slots)
        latent = checks.tensor("latent", latent, "T, latent_dim", FLOAT_DTYPES)
        rope = checks.tensor("rope", rope, "T, rope_dim", FLOAT_DTYPES)
        for name, x, width in ("latent", latent, self.latent_dim), ("rope", rope, self.rope_dim):
            if x.shape != (len(slots), width):
                raise ValueError(
                    f"{name} must have shape [len(slots), {name}_dim] = {len(slots), width}, got {x.shape}"
                )
        return self._write(pages, latent[:, None], rope[:, None], slots, backend)

    def read(self, slots: Indices, *, layer: ArrayLike | None = None) -> tuple[jax.Array, jax.Array]:
        """The latents `[T, C]` and rotary keys `[T, R]` at `slots`, times the scale. A negative slot gives zeros.

        They come in the cache's dtype, or in float32 from an fp8 cache.

        Args:
            slots: `[T]`.
            layer: Which layer of a stacked cache.
        """
        latent, rope = transfer.read(self._layer(layer), self._parse_slots(slots))
        return latent[:, 0], rope[:, 0]
