"""What a layer is called with, in the shapes that the attention calls take."""

from collections.abc import Collection
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxattn.cache import KVCache, LatentCache
from jaxattn.cache.paged import check_is_cache
from jaxattn.core import checks
from jaxattn.core.pool import FLOAT_DTYPES, QUERY_DTYPES


class LayerArrays(NamedTuple):
    """Each array is `[tokens, heads, width]`. In latent attention `k` is the latent and `v` the rotary key."""

    q: jax.Array
    q_rope: jax.Array | None  # only in latent attention
    new: tuple[jax.Array, ...]  # `k` and `v`, or nothing
    is_flat: bool  # whether the queries came as `[T, Hq * D]`

    @classmethod
    def parse(cls, cache: KVCache | LatentCache | None, q: Any, k: Any, v: Any, query_rows: int, key_rows: int) -> Self:
        if cache is not None:
            check_is_cache("cache", cache)
        if (k is None) != (v is None):
            raise ValueError("k and v must be given together")
        if isinstance(cache, LatentCache) or (cache is None and isinstance(q, tuple)):
            return cls._parse_latent(cache, q, k, v, query_rows, key_rows)
        if isinstance(q, tuple):
            raise TypeError("q is a pair, as in latent attention, so cache must be a LatentCache; got a KVCache")
        key_width, value_width = (None, None) if cache is None else (cache.head_dim, cache.v_head_dim)
        queries = _by_head("q", q, key_width, QUERY_DTYPES, query_rows)
        new: tuple[jax.Array, ...] = ()
        if k is not None:
            keys = _by_head("k", k, key_width, FLOAT_DTYPES, key_rows)
            new = keys, _by_head("v", v, value_width, FLOAT_DTYPES, key_rows)
            # A profile run has no write to check this.
            if keys.shape[2] == key_width and new[1].shape[2] != value_width:
                raise ValueError(f"v must have the cache's v_head_dim of {value_width}, got shape {v.shape}")
        return cls(queries, None, new, len(q.shape) == 2)

    @classmethod
    def _parse_latent(cls, cache: LatentCache | None, q: Any, k: Any, v: Any, query_rows: int, key_rows: int) -> Self:
        if not isinstance(q, tuple) or len(q) != 2:
            found = f"a tuple of {len(q)}" if isinstance(q, tuple) else type(q).__name__
            raise TypeError(f"in latent attention, q must be the pair (q_latent, q_rope), got {found}")
        latent_dim, rope_dim = (None, None) if cache is None else (cache.latent_dim, cache.rope_dim)
        new: tuple[jax.Array, ...] = ()
        if k is not None:
            new = _one_head("k", k, key_rows), _one_head("v", v, key_rows)
            found_dims = new[0].shape[2], new[1].shape[2]
            if cache is not None and found_dims != (latent_dim, rope_dim):
                raise ValueError(
                    f"k and v must be the latent and the rotary key, of {latent_dim} and {rope_dim} columns; "
                    f"got {found_dims[0]} and {found_dims[1]}"
                )
            latent_dim, rope_dim = found_dims
        q_latent = _by_head("q_latent", q[0], latent_dim, QUERY_DTYPES, query_rows)
        q_rope = _by_head("q_rope", q[1], rope_dim, [q_latent.dtype], query_rows)
        return cls(q_latent, q_rope, new, len(q[0].shape) == 2)

    def like_queries(self, out: jax.Array) -> jax.Array:
        """The output is flat if the queries were."""
        tokens, heads, width = out.shape
        return out.reshape(tokens, heads * width) if self.is_flat else out


def _by_head(name: str, x: Any, width: int | None, dtypes: Collection[np.dtype], rows: int) -> jax.Array:
    if width and len(getattr(x, "shape", ())) == 2 and x.shape[1] % width == 0:
        x = x.reshape(len(x), x.shape[1] // width, width)
    array = checks.tensor(name, x, "tokens, heads, D", dtypes)
    if len(array) != rows:
        raise ValueError(f"{name} must have the step's {rows} rows, got shape {array.shape}")
    return array


def _one_head(name: str, x: Any, rows: int) -> jax.Array:
    if len(getattr(x, "shape", ())) == 2:
        x = x[:, None]
    array = _by_head(name, x, None, FLOAT_DTYPES, rows)
    if array.shape[1] != 1:
        raise ValueError(f"all heads share a latent and its rotary key, so {name} must be [T, width]; got {x.shape}")
    return array
