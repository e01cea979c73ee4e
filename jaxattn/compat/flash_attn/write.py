"""vLLM's write to a paged cache."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.cache.kv_cache import KVCache
from jaxattn.compat.common import store, wrap
from jaxattn.core import checks, fp8
from jaxattn.core.pool import CACHE_DTYPES, DTYPE_NAMES, FLOAT_DTYPES

_FORMATS = DTYPE_NAMES | {dtype.name: dtype for dtype in FLOAT_DTYPES}


def reshape_and_cache_flash(
    key: Any,
    value: Any,
    key_cache: Any,
    value_cache: Any,
    slot_mapping: Any,
    kv_cache_dtype: str,
    k_scale: Any,
    v_scale: Any,
) -> tuple[jax.Array, jax.Array]:
    """Write keys and values to their slots of a paged cache.

    Args:
        key: The new keys, `[T, Hkv, D]`. Rows past the last slot are padding.
        value: The new values, `[T, Hkv, Dv]`.
        key_cache: The paged keys.
        value_cache: The paged values.
        slot_mapping: Each token's slot, `[T]` or shorter. A slot of -1 writes nothing.
        kv_cache_dtype: `"auto"` for the caches' own dtype, or its name, such as `"bfloat16"` or `"fp8_e4m3"`.
        k_scale: What keys are divided by on their way into an fp8 cache: a scalar, `[Hkv]`, or None for 1.
        v_scale: The same for values.

    Returns:
        The new `(key_cache, value_cache)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flash_attn
        >>> new, empty = jnp.ones((1, 1, 16)), jnp.zeros((1, 4, 1, 16))
        >>> keys, values = flash_attn.reshape_and_cache_flash(new, new, empty, empty, [2], "auto", None, None)
        >>> keys[0, :, 0, 0].tolist()
        [0.0, 0.0, 1.0, 0.0]
    """
    if kv_cache_dtype not in _FORMATS:
        raise ValueError(f"kv_cache_dtype must be one of {', '.join(_FORMATS)}; got {kv_cache_dtype!r}")
    cache = wrap((key_cache, value_cache), "NHD", _FORMATS[kv_cache_dtype])
    key = _scaled("key", key[: len(slot_mapping)], "k_scale", k_scale, cache)
    value = _scaled("value", value[: len(slot_mapping)], "v_scale", v_scale, cache)
    return store(cache, key, value, slot_mapping, key_cache)


def _scaled(name: str, x: Any, scale_name: str, scale: Any, cache: KVCache) -> jax.Array:
    """`x` as the cache will hold it. A `KVCache` has one scale for all heads, so this applies the scale instead."""
    x = checks.tensor(name, x, "T, Hkv, D", CACHE_DTYPES)
    if scale is None or cache.dtype not in fp8.FORMATS:
        return x
    scale = checks.floats(scale_name, scale, [(), (x.shape[1],)], positive=True)
    return fp8.encode(x, jnp.reshape(scale, (1, -1, 1)), cache.dtype).view(cache.dtype)
