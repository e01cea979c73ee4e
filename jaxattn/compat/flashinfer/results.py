"""FlashInfer's conventions for results: outputs that may be fp8, and LSEs in base 2."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.attention.calls import paged_attention
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.core import checks, fp8
from jaxattn.core.pool import CACHE_DTYPES


def attend(
    q: Any, cache: KVCache, batch: Batch, *, out_dtype: np.dtype | None, return_lse: bool, **options: Any
) -> Any:
    """`paged_attention` with FlashInfer's outputs, which have q's dtype by default, and so may be fp8."""
    dtype = q.dtype if out_dtype is None else out_dtype
    if dtype not in fp8.FORMATS:
        return paged_attention(q, cache, batch, out_dtype=out_dtype, return_lse=return_lse, **options)
    out, lse = paged_attention(q, cache, batch, out_dtype=jnp.float32, return_lse=True, **options)
    return (narrow(out, dtype), lse) if return_lse else narrow(out, dtype)


def narrow(out: jax.Array, dtype: np.dtype) -> jax.Array:
    """A conversion that saturates if it is to fp8."""
    if checks.dtype_among("the output's dtype", dtype, CACHE_DTYPES) in fp8.FORMATS:
        return fp8.encode(out, jnp.float32(1), dtype).view(dtype)
    return out.astype(dtype)


def in_base_2(result: Any) -> Any:
    """Convert the LSE of `(out, lse)`. An output alone is returned as it is."""
    if not isinstance(result, tuple):
        return result
    out, lse = result
    return out, lse * jnp.float32(math.log2(math.e))


def check_lse(lse: Any, return_lse: bool) -> None:
    if lse is not None and not return_lse:
        raise ValueError("a JAX array cannot be filled in, so lse needs return_lse=True, which returns its new value")


def check_lse_form(lse_base: str, lse_layout: str) -> None:
    if lse_base not in ("log2", "ln"):
        raise ValueError(f"lse_base must be 'log2' or 'ln', got {lse_base!r}")
    if lse_layout not in ("NH", "HN"):
        raise ValueError(f"lse_layout must be 'NH' or 'HN', got {lse_layout!r}")


def in_lse_form(result: Any, lse_base: str, lse_layout: str) -> Any:
    """`in_base_2`, for the calls that can also give a natural LSE, or one of shape `[Hq, T]`."""
    if not isinstance(result, tuple):
        return result
    out, lse = in_base_2(result) if lse_base == "log2" else result
    return out, lse if lse_layout == "NH" else lse.T


def merge_many(outs: jax.Array, lses: jax.Array, signs: Sequence[int] | None = None) -> tuple[jax.Array, jax.Array]:
    """Merge states of `[T, n, Hq, D]` and `[T, n, Hq]`, with natural LSEs. One whose sign is -1 is taken out."""
    lses = jnp.where(jnp.isinf(lses), -jnp.inf, lses)
    top = lses.max(axis=1, initial=-jnp.inf)
    top = jnp.where(jnp.isinf(top), 0.0, top)
    weights = jnp.exp(lses - top[:, None])[..., None]
    if signs is not None:
        weights *= np.asarray(signs, np.float32).reshape(1, -1, 1, 1)
    total = weights.sum(axis=1)
    out = jnp.where(weights == 0, 0.0, weights * outs.astype(jnp.float32)).sum(axis=1)
    return (out / jnp.where(total == 0, 1.0, total)).astype(outs.dtype), top + jnp.log(total[..., 0])
