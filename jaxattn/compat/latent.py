"""`mla_attention` on the peers' arrays of latents."""

from typing import Any

import jax
import numpy as np

from jaxattn.attention.latent import mla_attention
from jaxattn.cache import Batch, LatentCache
from jaxattn.compat.common import as_stored
from jaxattn.core import checks
from jaxattn.core.options import BY_NAME


def wrap_latent(data: Any, latent_dim: int, dtype: np.dtype | None = None, scale: Any = 1.0) -> LatentCache:
    """One layer's array or pair, which may have an axis for its one head. `dtype` names the format of uint8 data."""
    data, dtype = as_stored(data, dtype)
    data = jax.tree.map(lambda x: x if x.ndim == 3 else x.reshape(len(x), x.shape[1] * x.shape[2], x.shape[3]), data)
    return LatentCache.wrap(data, latent_dim=latent_dim, dtype=dtype, scale=scale)


def attend_latent(
    queries: tuple[jax.Array, jax.Array],
    data: Any,
    batch: Batch,
    *,
    kv_dtype: np.dtype,
    kv_scale: Any = 1.0,
    **options: Any,
) -> Any:
    """`queries` are `(q_latent, q_rope)`, and `data` is as `wrap_latent` takes it."""
    arrays = {name: value for name, value in options.items() if name in BY_NAME and BY_NAME[name].is_array}
    static = tuple((name, value) for name, value in options.items() if name not in arrays)
    # Outside `jax.jit`, taking the head axis out would copy the pool.
    needs_jit = jax.tree.leaves(data)[0].ndim == 4 and not checks.is_traced(data)
    return (_attend_jitted if needs_jit else _attend)(queries, data, batch, kv_scale, arrays, kv_dtype, static)


def _attend(
    queries: tuple[jax.Array, jax.Array],
    data: Any,
    batch: Batch,
    kv_scale: Any,
    arrays: dict[str, Any],
    kv_dtype: np.dtype,
    static: tuple[tuple[str, Any], ...],
) -> Any:
    cache = wrap_latent(data, queries[0].shape[-1], kv_dtype, kv_scale)
    q_latent, q_rope = queries
    return mla_attention(q_latent, q_rope, cache, batch, **arrays | dict(static))


_attend_jitted = jax.jit(_attend, static_argnums=(5, 6))
