"""The calls of vLLM's FlashAttention, on JAX arrays. Where it changes an argument, the new value is returned.

Every option works with either `fa_version`, which decides only the LSE of a row without keys: +inf for 2, -inf for 3.
An argument that is not implemented raises `NotImplementedError` unless it is at its default.

A batch has `B` requests and `T` new tokens. Paged keys and values are each `[pages, P, Hkv, D]`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.attention.calls import paged_attention, varlen_attention
from jaxattn.attention.descale import Descales, per_row
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.compat.common import distance, only_defaults, output_dtype, query_scale, store, wrap
from jaxattn.core import checks, fp8
from jaxattn.core.pool import DTYPE_NAMES
from jaxattn.core.ragged import offsets

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache", "reshape_and_cache_flash"]

_IN_NEITHER = "num_splits scheduler_metadata cp_world_size cp_rank cp_tot_seqused_k"


@only_defaults(f"q_v dropout_p deterministic return_attn_probs {_IN_NEITHER}")
def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    max_seqlen_q: int,
    cu_seqlens_q: Any,
    max_seqlen_k: int,
    cu_seqlens_k: Any = None,
    seqused_k: Any = None,
    q_v: Any = None,
    dropout_p: float = 0.0,
    softmax_scale: Any = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
    return_softmax_lse: bool = False,
    out: Any = None,
    scheduler_metadata: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    num_splits: int = 0,
    fa_version: int = 2,
    s_aux: Any = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Any = None,
) -> Any:
    """Attention for requests of different lengths, whose keys lie end to end or in pages.

    `max_seqlen_q` and `max_seqlen_k` are accepted and unused. Any other argument that is not listed below is refused
    unless it is at its default.

    Args:
        q: The queries, `[T, Hq, D]`.
        k: The keys, `[keys, Hkv, D]`, or paged if there is a `block_table`.
        v: The values, shaped like `k`.
        cu_seqlens_q: The offsets of the requests' queries, `[B + 1]`.
        cu_seqlens_k: The offsets of their keys, `[B + 1]`. Give either this or `seqused_k`.
        seqused_k: Each request's number of keys, `[B]`. A `block_table` needs it.
        softmax_scale: The scalar that multiplies the scores. The default is `D ** -0.5`.
        causal: Whether a token sees only the keys up to its own.
        window_size: How many keys a token sees on each side of its own position, as `(left, right)`, with -1 for all.
        softcap: Scores become `softcap * tanh(score / softcap)`. 0 is off.
        alibi_slopes: ALiBi's slopes, `[Hq]` or `[B, Hq]`.
        block_table: Each request's pages, `[B, max_pages]`.
        return_softmax_lse: Whether to return the LSE too.
        out: An array shaped like `q`, which gives only the output's dtype.
        q_descale: A scalar or `[B, Hkv]` that multiplies the queries.
        k_descale: The same for the keys.
        v_descale: The same for the values.
        fa_version: With 2, a row without keys has an LSE of `+inf`, and with 3 of `-inf`.
        s_aux: The attention sinks: a logit for each head, `[Hq]`.

    Returns:
        The output, shaped like `q`, or `(out, lse)` with an LSE of shape `[Hq, T]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flash_attn
        >>> q, kv = jnp.zeros((5, 2, 16)), jnp.ones((5, 1, 16))
        >>> flash_attn.flash_attn_varlen_func(q, kv, kv, 3, [0, 3, 5], 3, [0, 3, 5], causal=True).shape
        (5, 2, 16)
    """
    if (cu_seqlens_k is None) == (seqused_k is None) or (block_table is not None and seqused_k is None):
        raise ValueError("give exactly one of cu_seqlens_k and seqused_k, and the second with a block_table")
    starts = checks.indices("cu_seqlens_q", cu_seqlens_q, 1)
    attention: Callable[..., Any]
    if block_table is None:
        key_starts = offsets(checks.indices("seqused_k", seqused_k, 1)) if cu_seqlens_k is None else cu_seqlens_k
        attention = functools.partial(varlen_attention, k=k, v=v, query_start_loc=starts, key_start_loc=key_starts)
    else:
        batch = Batch(starts, seqused_k, block_table)
        attention = functools.partial(paged_attention, cache=wrap((k, v), "NHD"), batch=batch)
    if fa_version not in (2, 3):
        raise ValueError(f"fa_version must be 2 or 3, got {fa_version!r}")
    if window_size is not None and len(window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), got {window_size!r}")
    result = Descales.parse(len(starts) - 1, k.shape[-2], q_descale, k_descale, v_descale).attend(
        attention,
        q,
        starts,
        causal=causal,
        scale=softmax_scale,
        window=window_size and tuple(distance("window_size", side) for side in window_size),
        soft_cap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=s_aux,
        q_scale=query_scale(q),
        out_dtype=output_dtype(q, out),
        return_lse=return_softmax_lse,
    )
    if not return_softmax_lse:
        return result
    out, lse = result
    return out, (jnp.where(lse == -jnp.inf, jnp.inf, lse) if fa_version == 2 else lse).T


@only_defaults(f"rotary_cos rotary_sin cache_leftpad rotary_interleaved {_IN_NEITHER}")
def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    softmax_scale: Any = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    out: Any = None,
    scheduler_metadata: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    fa_version: int = 2,
    s_aux: Any = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Any = None,
) -> Any:
    """Append new keys and values to a cache, if any are given, and attend to it.

    `softmax_scale`, `causal`, `window_size`, `softcap`, `alibi_slopes`, `return_softmax_lse`, `out`, `q_descale`,
    `k_descale`, `v_descale`, `fa_version` and `s_aux` are as in `flash_attn_varlen_func`. Any other argument that is
    not listed below is refused unless it is at its default.

    Args:
        q: The queries, `[B, Lq, Hq, D]`.
        k_cache: The keys, `[rows, max_length, Hkv, D]`, or paged if there is a `block_table`.
        v_cache: The values, shaped like `k_cache`.
        k: New keys, `[B, n, Hkv, D]`. If they are converted to fp8, they are first divided by `k_descale`.
        v: New values, likewise. They come together with `k`.
        cache_seqlens: Each request's number of keys before the new ones, as a scalar or `[B]`. `k` and `v` need it;
            without them the default is the whole cache row.
        cache_batch_idx: Each request's row of the caches, `[B]`. By default request `b` has row `b`.
        block_table: Each request's pages, `[B, max_pages]`, in place of `cache_batch_idx`.

    Returns:
        The output, shaped like `q`. If there is more, the result is a tuple, in which the LSE `[B, Hq, Lq]` follows
            with `return_softmax_lse`, and then the two new caches with `k` and `v`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flash_attn
        >>> q, new, empty = jnp.zeros((1, 1, 2, 16)), jnp.ones((1, 1, 1, 16)), jnp.zeros((1, 4, 1, 16))
        >>> out, k_cache, v_cache = flash_attn.flash_attn_with_kvcache(q, empty, empty, new, new, cache_seqlens=1)
        >>> k_cache[0, :, 0, 0].tolist()
        [0.0, 1.0, 0.0, 0.0]
    """
    if q.ndim != 4 or (k is None) != (v is None):
        raise ValueError(f"q must have shape [B, Lq, Hq, D], and k and v come together; got q of shape {q.shape}")
    requests, tokens, heads, head_dim = q.shape
    cache = wrap((k_cache, v_cache), "NHD")
    if block_table is None:
        if cache_batch_idx is None and cache.num_pages != requests:
            raise ValueError(f"without a block_table the caches must have q's {requests} rows, got {k_cache.shape}")
        rows = np.arange(requests) if cache_batch_idx is None else cache_batch_idx
        block_table = checks.indices("cache_batch_idx", rows, 1)[:, None]
    elif cache_batch_idx is not None:
        raise ValueError("give cache_batch_idx or block_table, not both")
    table = checks.indices("block_table", block_table, 2)
    if cache_seqlens is None and k is not None:
        raise ValueError("k and v need cache_seqlens, to say where they go")
    given = table.shape[1] * cache.page_size if cache_seqlens is None else cache_seqlens
    lengths = jnp.broadcast_to(checks.indices("cache_seqlens", given, min(np.ndim(given), 1)), (requests,))
    appended = 0 if k is None else k.shape[1]
    lengths += appended
    new = Batch(np.arange(requests + 1) * appended, lengths, table)
    if not checks.is_traced(new):
        left = distance("window_size", window_size[0]) if window_size else None
        new.validate(cache, sliding_window=None if left is None else left + 1 + tokens)

    if k is not None:
        descales = Descales.parse(requests, cache.num_kv_heads, None, k_descale, v_descale)
        k = _for_cache(k, descales.k, cache, new)
        v = _for_cache(v, descales.v, cache, new)
        k_cache, v_cache = store(cache, k, v, new.slots(len(k), cache.page_size), k_cache)
    flat = q.reshape(-1, heads, head_dim)
    result = flash_attn_varlen_func(
        flat,
        k_cache,
        v_cache,
        max_seqlen_q=tokens,
        cu_seqlens_q=np.arange(requests + 1) * tokens,
        max_seqlen_k=0,
        seqused_k=lengths,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        block_table=table,
        return_softmax_lse=return_softmax_lse,
        out=None if out is None else jax.ShapeDtypeStruct(flat.shape, output_dtype(q, out)),
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        fa_version=fa_version,
        s_aux=s_aux,
    )
    if return_softmax_lse:
        output, lse = result
        results = [output.reshape(q.shape), lse.reshape(heads, requests, tokens).swapaxes(0, 1)]
    else:
        results = [result.reshape(q.shape)]
    if k is not None:
        results += [k_cache, v_cache]
    return tuple(results) if len(results) > 1 else results[0]


def _for_cache(x: Any, descale: jax.Array | None, cache: KVCache, new: Batch) -> Any:
    """`[B, n, Hkv, D]` as rows. What is about to become fp8 is divided by the descale that will multiply it."""
    x = x.reshape(-1, *x.shape[2:])
    if descale is None or x.dtype in fp8.FORMATS or cache.dtype not in fp8.FORMATS:
        return x
    return x.astype(jnp.float32) / per_row(descale, new.query_start_loc, x.shape)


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
        value: The new values, shaped like `key`.
        key_cache: The paged keys.
        value_cache: The paged values.
        slot_mapping: Each token's slot, `[T]` or shorter. A slot of -1 writes nothing.
        kv_cache_dtype: `"auto"` for the caches' own dtype, or the name of their fp8 format, such as `"fp8_e4m3"`.
        k_scale: The scalar that keys are divided by on their way into an fp8 cache, or None for 1.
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
    if kv_cache_dtype not in DTYPE_NAMES:
        raise ValueError(f"kv_cache_dtype must be one of {', '.join(DTYPE_NAMES)}; got {kv_cache_dtype!r}")
    cache = wrap((key_cache, value_cache), "NHD", DTYPE_NAMES[kv_cache_dtype], k_scale, v_scale)
    return store(cache, key[: len(slot_mapping)], value[: len(slot_mapping)], slot_mapping, key_cache)
