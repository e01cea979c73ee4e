"""FlashInfer's conventions for results: outputs that may be fp8, and LSEs in base 2."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.attention.calls import paged_attention
from jaxattn.attention.merge import merge_states
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.core import fp8


def attend(
    q: Any, cache: KVCache, batch: Batch, *, out_dtype: np.dtype | None, return_lse: bool, **options: Any
) -> Any:
    """`paged_attention` with FlashInfer's outputs, which have q's dtype by default, and so may be fp8."""
    dtype = q.dtype if out_dtype is None else out_dtype
    if dtype not in fp8.FORMATS:
        return paged_attention(q, cache, batch, out_dtype=out_dtype, return_lse=return_lse, **options)
    out, lse = paged_attention(q, cache, batch, out_dtype=jnp.float32, return_lse=True, **options)
    out = fp8.encode(out, jnp.float32(1), dtype).view(dtype)
    return (out, lse) if return_lse else out


def in_base_2(result: Any) -> Any:
    """Convert the LSE of `(out, lse)`. An output alone is returned as it is."""
    if not isinstance(result, tuple):
        return result
    out, lse = result
    return out, lse * jnp.float32(math.log2(math.e))


def check_lse(lse: Any, return_lse: bool) -> None:
    if lse is not None and not return_lse:
        raise ValueError("a JAX array cannot be filled in, so lse needs return_lse=True, which returns its new value")


def merge_state(v_a: Any, s_a: Any, v_b: Any, s_b: Any) -> tuple[jax.Array, jax.Array]:
    """Merge the results of attention over two separate sets of keys.

    Args:
        v_a: The first output, `[T, Hq, D]`.
        s_a: Its base-2 LSE, `[T, Hq]`.
        v_b: The second output, `[T, Hq, D]`.
        s_b: Its base-2 LSE, `[T, Hq]`.

    Returns:
        The output and the base-2 LSE over both sets.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> v, s = jnp.ones((1, 1, 16)), jnp.zeros((1, 1))
        >>> out, lse = flashinfer.merge_state(v, s, 3 * v, s)
        >>> round(float(out[0, 0, 0]), 3), round(float(lse[0, 0]), 3)
        (2.0, 1.0)
    """
    s_a = jnp.asarray(s_a, jnp.float32) * math.log(2)
    s_b = jnp.asarray(s_b, jnp.float32) * math.log(2)
    return in_base_2(merge_states(v_a, s_a, v_b, s_b))
