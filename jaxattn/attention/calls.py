"""The public attention calls: check the arguments, choose a backend, run it."""

import functools
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxattn.attention.tree import with_tree
from jaxattn.backends import dispatch
from jaxattn.backends.problem import Lengths, Problem
from jaxattn.cache.batch import Batch, check_offsets
from jaxattn.cache.kv_cache import KVCache
from jaxattn.core import checks, placement
from jaxattn.core.checks import Floats, Indices
from jaxattn.core.options import QUERY_DTYPES, WindowArgument, parse_options
from jaxattn.core.pool import CACHE_DTYPES, Pool


def paged_attention(
    q: ArrayLike,
    cache: KVCache,
    batch: Batch,
    *,
    causal: bool = True,
    scale: Floats | None = None,
    sliding_window: int | None = None,
    window: WindowArgument | None = None,
    soft_cap: float | None = None,
    alibi_slopes: Floats | None = None,
    sinks: Floats | None = None,
    q_scale: Floats | None = None,
    tree_mask: ArrayLike | None = None,
    tree_positions: Indices | None = None,
    layer: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    backend: str = "auto",
) -> Any:
    """Attend from each request's new tokens to its keys in `cache`: prefill, decode, or any mix of them.

    Write the new tokens' keys and values first. A request's last query row is at the position of its last key.

    Args:
        q: `[T, Hq, D]` in float32, bfloat16, float16, or float8_e4m3fn with `q_scale`.
        cache: The keys and values. `Hq` must be a multiple of its number of heads.
        batch: Which rows of `q` and which pages belong to each request.
        causal: Whether a query sees no key after its own position.
        scale: Multiplies each dot product. The default is `D ** -0.5`.
        sliding_window: A query sees this many keys, ending with its own.
        window: `(left, right)`: a query sees keys up to these distances from its own. `None` is no bound.
        soft_cap: Scores become `soft_cap * tanh(score / soft_cap)`.
        alibi_slopes: `[Hq]` or `[B, Hq]`. After the cap, scores lose `slope * abs(distance)`.
        sinks: `[Hq]`. One more logit in each softmax, whose value is zero.
        q_scale: Multiplies `q`. One number, or `[B, Hkv]`: one for each request and group of heads.
        tree_mask: bool `[T, n]`, with `n` up to 64: which of its request's new tokens each new token sees, in place
            of the causal rule. A request with more than `n` new tokens stays causal.
        tree_positions: `[T]`, for a window or ALiBi. By default a token comes just after the new ones that it sees.
        layer: Which layer of a stacked cache to read. It may be traced.
        out_dtype: The default is `q`'s dtype, or bfloat16 for fp8 queries.
        return_lse: Also return the natural logarithm of each softmax's denominator, float32 `[T, Hq]`.
        batch_invariant: Make each request's bits independent of the rest of the batch, at some cost in speed.
        backend: `"auto"`, `"mosaic"`, `"triton"`, `"xla"`, `"mosaic-interpret"` or `"triton-interpret"`.

    Returns:
        `out` of shape `[T, Hq, D]`, or `(out, lse)`. Padding rows and rows that see no key are 0.
    """
    problem = paged_problem(
        q,
        cache,
        batch,
        layer=layer,
        tree_mask=tree_mask,
        tree_positions=tree_positions,
        causal=causal,
        scale=scale,
        sliding_window=sliding_window,
        window=window,
        soft_cap=soft_cap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        q_scale=q_scale,
        out_dtype=out_dtype,
        return_lse=return_lse,
        batch_invariant=batch_invariant,
    )
    if checks.checking():
        batch._check(cache.num_pages, cache.page_size, problem.lengths.num_tokens, problem.options.window.left)
    if checks.checking() or not checks.is_traced(batch):
        batch._check_shards(cache, problem.lengths.num_tokens)
    return dispatch.attend(backend, problem)


def varlen_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    query_start_loc: Indices,
    key_start_loc: Indices,
    *,
    causal: bool = True,
    scale: Floats | None = None,
    sliding_window: int | None = None,
    window: WindowArgument | None = None,
    soft_cap: float | None = None,
    alibi_slopes: Floats | None = None,
    sinks: Floats | None = None,
    q_scale: Floats | None = None,
    k_scale: Floats = 1.0,
    v_scale: Floats = 1.0,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    backend: str = "auto",
) -> Any:
    """`paged_attention` without a cache, on keys and values of shape `[total_keys, Hkv, D]`.

    Request `b` owns rows `key_start_loc[b]` up to `key_start_loc[b + 1]` of `k` and `v`, which may be fp8.
    `k_scale` and `v_scale` multiply them.
    """
    k, v = (checks.tensor(name, x, "total_keys, Hkv, D", CACHE_DTYPES) for name, x in (("k", k), ("v", v)))
    if (k.shape, k.dtype) != (v.shape, v.dtype):
        raise ValueError(f"k and v must have one shape and dtype, got {k.dtype}{k.shape} and {v.dtype}{v.shape}")
    starts = checks.indices("query_start_loc", query_start_loc, 1)
    key_starts = checks.indices("key_start_loc", key_start_loc, 1)
    if starts.shape != key_starts.shape or not starts.size:
        raise ValueError(
            f"query_start_loc and key_start_loc must both have shape [B + 1], got {starts.shape} and {key_starts.shape}"
        )
    # Unpaged keys are a pool of one-token pages.
    data = [(x.view(np.uint8) if x.itemsize == 1 else x)[:, None] for x in placement.replicated((k, v))]
    pages = KVCache.wrap(data, dtype=k.dtype, k_scale=k_scale, v_scale=v_scale)._layer(None)
    q = _parse_queries(q, pages.pool)
    options = parse_options(
        q,
        len(starts) - 1,
        pages.pool.num_kv_heads,
        causal=causal,
        scale=scale,
        sliding_window=sliding_window,
        window=window,
        soft_cap=soft_cap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        q_scale=q_scale,
        out_dtype=out_dtype,
        return_lse=return_lse,
        batch_invariant=batch_invariant,
    )
    if checks.checking():
        checks.on_host(functools.partial(check_offsets, "query_start_loc", limit=len(q)), starts)
        checks.on_host(functools.partial(check_offsets, "key_start_loc", limit=len(k)), key_starts)
    lengths = Lengths(starts, None, key_starts, num_tokens=len(q), max_keys=len(k))
    return dispatch.attend(backend, Problem(q, pages, None, lengths, options))


def explain(q: ArrayLike, cache: KVCache, batch: Batch, *, backend: str = "auto", **options: Any) -> str:
    """Say which backend `paged_attention` would run with these arguments, and why each other would not."""
    return dispatch.explain(backend, paged_problem(q, cache, batch, **options))


def paged_problem(
    q: ArrayLike,
    cache: KVCache,
    batch: Batch,
    *,
    layer: ArrayLike | None = None,
    tree_mask: ArrayLike | None = None,
    tree_positions: Indices | None = None,
    **options: Any,
) -> Problem:
    checks.instance("cache", cache, KVCache, see="KVCache.wrap")
    checks.instance("batch", batch, Batch)
    pages = cache._layer(layer)
    q = _parse_queries(q, pages.pool)
    max_keys = min(batch.max_pages * pages.pool.page_size, checks.INT32_MAX)
    lengths = Lengths(batch.query_start_loc, batch.seq_lens, None, num_tokens=q.shape[0], max_keys=max_keys)
    parsed = parse_options(q, batch.num_requests, cache.num_kv_heads, **options)
    return with_tree(Problem(q, pages, batch.block_table, lengths, parsed), tree_mask, tree_positions)


def _parse_queries(given: ArrayLike, pool: Pool) -> jax.Array:
    q = checks.tensor("q", given, "T, Hq, D", QUERY_DTYPES)
    tokens, heads, head_dim = q.shape
    if head_dim != pool.head_dim:
        raise ValueError(f"q must have the keys' head_dim of {pool.head_dim}, got shape {q.shape}")
    if not heads or heads % pool.num_kv_heads:
        raise ValueError(f"q's number of heads must be a multiple of the {pool.num_kv_heads} KV heads, got {heads}")
    if tokens * heads >= 2**30:
        raise ValueError(f"q must have fewer than 2**30 tokens times heads, got shape {q.shape}; split the batch")
    return q
