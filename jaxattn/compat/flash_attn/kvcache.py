"""`flash_attn_with_kvcache`: append to a cache, and attend to it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.attention.descale import per_row
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.compat.common import only_defaults
from jaxattn.compat.flash_attn.attend import attend
from jaxattn.compat.flash_attn.inputs import (
    KeysInPages,
    TokenRows,
    parse_cache,
    parse_qv,
    parse_table,
    per_request,
    widened,
)
from jaxattn.compat.flash_attn.rotary import RotaryTables
from jaxattn.compat.flash_attn.settings import FlashSettings, either
from jaxattn.core import checks, fp8
from jaxattn.core.lengths import ordered
from jaxattn.core.metadata import check_in_cache


@only_defaults("cp_world_size cp_rank cp_tot_seqused_k")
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
    qv: Any = None,
    page_table: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k_new: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    rotary_seqlens: Any = None,
    attention_chunk: int | None = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    sinks: Any = None,
    ver: int | None = None,
) -> Any:
    """Append new keys and values to a cache, if any are given, and attend to it.

    An argument that is not listed below is as in `flash_attn_varlen_func`.

    Args:
        q: The queries, `[B, Lq, Hq, D]`, or `[T, Hq, D]` with `cu_seqlens_q`.
        k_cache: The keys, `[rows, max_length, Hkv, D]`, or paged if there is a `block_table`.
        v_cache: The values, shaped like `k_cache`, though they may have a head size of their own.
        k: New keys, `[B, n, Hkv, D]`, or `[keys, Hkv, D]` with `cu_seqlens_k_new`. If they are converted to fp8, they
            are first divided by `k_descale`.
        v: New values, likewise. They come together with `k`.
        rotary_cos: `[positions, R / 2]`: rotates the first `R` elements of each head of `q` and `k`, which it needs.
            New keys take the positions from `cache_seqlens` on. So do the queries if the call is causal, or has a
            window or chunks; otherwise they are all at the first of those positions.
        rotary_sin: The sines, likewise.
        cache_seqlens: Each request's number of keys before the new ones, as a scalar or `[B]`. `k` and `v` need it;
            without them the default is the whole cache row.
        cache_batch_idx: Each request's row of the caches, or of `block_table`, `[B]`. By default `b` has row `b`.
        cache_leftpad: How many of each request's first keys are padding, `[B]`. `cache_seqlens` counts them.
        block_table: Each request's pages, `[B, max_pages]`.
        rotary_interleaved: Whether element `2i` turns with `2i + 1`, and not `i` with `i + R / 2`.
        cu_seqlens_q: The offsets of the requests' queries, `[B + 1]`.
        cu_seqlens_k_new: The offsets of their new keys, `[B + 1]`. It has no effect without `k`.
        rotary_seqlens: `[B]`: the first positions for `rotary_cos`, in place of `cache_seqlens`.

    Returns:
        The output, as from `flash_attn_varlen_func`. If there is more, the result is a tuple, in which the LSE
            follows with `return_softmax_lse`, and then the two new caches with `k` and `v`.

    Examples:
        >>> from jaxattn.compat import flash_attn
        >>> q, new, empty = jnp.zeros((1, 1, 2, 16)), jnp.ones((1, 1, 1, 16)), jnp.zeros((1, 4, 1, 16))
        >>> out, k_cache, v_cache = flash_attn.flash_attn_with_kvcache(q, empty, empty, new, new, cache_seqlens=1)
        >>> k_cache[0, :, 0, 0].tolist()
        [0.0, 1.0, 0.0, 0.0]
    """
    given = dict(locals())
    queries = TokenRows.parse("q", q, "cu_seqlens_q", cu_seqlens_q)
    requests, cache = queries.num_requests, parse_cache(queries.rows, k_cache, v_cache, ("k_cache", "v_cache"))
    settings = FlashSettings.parse(given, requests, cache.num_kv_heads, cache.dtype)
    table = _table(given, cache, requests)
    lengths = _lengths(table.shape[1] * cache.page_size if cache_seqlens is None else cache_seqlens, requests)
    has_rotary = rotary_cos is not None or rotary_sin is not None

    new_caches = []
    if k is not None or v is not None:
        new_k, new_v = _new_tokens(given, requests)
        if has_rotary:
            rotary = RotaryTables.parse(rotary_cos, rotary_sin, rotary_interleaved, k_cache.shape[-1])
            first = lengths if rotary_seqlens is None else per_request("rotary_seqlens", rotary_seqlens, requests)
            queries = rotary.rotate(queries, first, advance=settings.causal or settings.is_local)
            new_k = rotary.rotate(new_k, first, advance=True)
        lengths += jnp.diff(ordered(new_k.starts))
        cache = _append(cache, Batch(new_k.starts, lengths, table), new_k, new_v, settings)
        pairs = zip(cache.data, (k_cache, v_cache), strict=True)
        new_caches = [new[..., : old.shape[-1]].view(old.dtype) for new, old in pairs]
    elif has_rotary:
        raise ValueError("rotary_cos and rotary_sin need new keys k and values v")

    leftpad = None if cache_leftpad is None else per_request("cache_leftpad", cache_leftpad, requests)
    keys = KeysInPages(cache, table, lengths, leftpad)
    _validate(queries, keys, settings)
    qv = parse_qv("qv", qv, q, keys, v_cache.shape[-1])
    results = (*attend(queries, qv, keys, settings, v_cache.shape[-1], out), *new_caches)
    return results if len(results) > 1 else results[0]


def _table(given: Mapping[str, Any], cache: KVCache, num_requests: int) -> jax.Array:
    """Each request's pages. A row of a cache that is not paged is one long page."""
    table, rows = either(given, "block_table", "page_table"), given["cache_batch_idx"]
    if rows is None:
        if table is None and cache.num_pages != num_requests:
            raise ValueError(
                f"without a block_table the caches must have q's {num_requests} rows, got {cache.num_pages}"
            )
        return parse_table(np.arange(num_requests)[:, None] if table is None else table, num_requests)
    rows = per_request("cache_batch_idx", rows, num_requests)
    if table is None:
        return rows[:, None]
    table = checks.indices("block_table", table, 2)
    if checks.checking() or not checks.is_traced(rows):
        checks.on_host(functools.partial(check_in_cache, "cache_batch_idx", size=len(table)), rows)
    return table.at[rows].get(mode="fill", fill_value=-1, wrap_negative_indices=False)


def _lengths(cache_seqlens: Any, num_requests: int) -> jax.Array:
    lengths = checks.indices("cache_seqlens", cache_seqlens, min(np.ndim(cache_seqlens), 1))
    if lengths.size == 1:
        return jnp.broadcast_to(lengths, (num_requests,))
    return per_request("cache_seqlens", lengths, num_requests)


def _new_tokens(given: Mapping[str, Any], num_requests: int) -> tuple[TokenRows, TokenRows]:
    if given["k"] is None or given["v"] is None:
        raise ValueError("k and v come together, but only one was given")
    if given["cache_seqlens"] is None:
        raise ValueError("k and v need cache_seqlens, to say where they go")
    k, v = (TokenRows.parse(name, given[name], "cu_seqlens_k_new", given["cu_seqlens_k_new"]) for name in "kv")
    if k.axes != v.axes or k.num_requests != num_requests:
        raise ValueError(
            f"k and v must have the same tokens, for q's {num_requests} requests; "
            f"got shapes {given['k'].shape} and {given['v'].shape}, for {k.num_requests}"
        )
    for name, new in ("k", k), ("v", v):
        heads = given[f"{name}_cache"].shape[-2:]
        if new.rows.shape[1:] != heads:
            raise ValueError(f"{name} must have {name}_cache's heads, {heads}; got shape {given[name].shape}")
    return k, v


def _append(cache: KVCache, new: Batch, k: TokenRows, v: TokenRows, settings: FlashSettings) -> KVCache:
    if not checks.is_traced(new):
        new.validate(cache, num_tokens=len(k.rows), sliding_window=1)
    slots = new.slots(len(k.rows), cache.page_size)
    keys, values = _for_cache(k, settings.descales.k), _for_cache(v, settings.descales.v)
    return cache.write(widened(keys, cache.head_dim), widened(values, cache.v_head_dim), slots)


def _for_cache(x: TokenRows, descale: jax.Array | None) -> jax.Array:
    """What is about to become fp8 is divided by the descale that will multiply it."""
    if x.rows.dtype in fp8.FORMATS:
        return x.rows.astype(jnp.float32)
    return x.rows if descale is None else x.rows.astype(jnp.float32) / per_row(descale, x.starts, x.rows.shape)


def _validate(queries: TokenRows, keys: KeysInPages, settings: FlashSettings) -> None:
    """Outside `jax.jit` the lengths and pages are known, and so are checked."""
    batch, left = Batch(queries.starts, keys.lengths, keys.table), settings.window[0]
    if not checks.is_traced(batch):
        batch.validate(keys.cache, sliding_window=None if left is None else left + 1)
    if keys.leftpad is not None and (checks.checking() or not checks.is_traced(keys.leftpad, keys.lengths)):
        checks.on_host(_check_leftpad, keys.leftpad, keys.lengths)


def _check_leftpad(leftpad: np.ndarray, lengths: np.ndarray) -> None:
    outside = (leftpad < 0) | (leftpad > lengths)
    if outside.any():
        request = outside.argmax()
        raise ValueError(
            f"request {request}: cache_leftpad is {leftpad[request]}, but must be from 0 to its {lengths[request]} keys"
        )
