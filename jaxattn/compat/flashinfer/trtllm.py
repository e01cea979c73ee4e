"""FlashInfer's TRT-LLM calls, which take a block table and need no plan."""

import math
from typing import Any

import jax
import numpy as np

from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.compat.common import distance, only_defaults, output_dtype, query_scale
from jaxattn.compat.flashinfer import nvfp4
from jaxattn.compat.flashinfer.fp4_output import to_fp4, wants_fp4
from jaxattn.compat.flashinfer.results import attend, check_lse, in_base_2
from jaxattn.compat.flashinfer.trtllm_inputs import (
    check_backend,
    check_batch_size,
    check_dense,
    decode_batch,
    draft_options,
    interleaves_scales,
    nvfp4_inputs,
    paged_inputs,
    parse_drafts,
    variable_windows,
)
from jaxattn.core import checks, fp8


@only_defaults("enable_block_sparse_attention sparse_top_k cp_world cp_rank causal_seqlens_kv_global")
def trtllm_batch_decode_with_kv_cache(
    query: Any,
    kv_cache: Any,
    workspace_buffer: Any,
    block_tables: Any,
    seq_lens: Any,
    max_seq_len: int,
    bmm1_scale: Any = 1.0,
    bmm2_scale: Any = 1.0,
    window_left: int = -1,
    out: Any = None,
    out_dtype: Any = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    sinks: Any = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    backend: str = "auto",
    q_len_per_req: int | None = 1,
    o_scale: float | None = 1.0,
    mask: Any = None,
    max_q_len: int | None = None,
    cum_seq_lens_q: Any = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    kv_cache_sf: Any = None,
    uses_shared_paged_kv_idx: bool = True,
    lse: Any = None,
    return_lse: bool = False,
    bmm1_scale_log2: Any = None,
    multi_ctas_kv_counter_buffer: Any = None,
    enable_block_sparse_attention: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    causal_seqlens_kv_global: Any = None,
    bf16q_fp8kv_transform_mode: Any = None,
    request_order: Any = None,
    request_order_plan: Any = None,
    sparse_top_k: int = 0,
    length_aware_schedule: bool = False,
) -> Any:
    """Causal attention for the last few tokens of each request.

    These are accepted and not needed: `workspace_buffer`, `max_seq_len`, `enable_pdl`,
    `multi_ctas_kv_counter_buffer`, `bf16q_fp8kv_transform_mode`, `request_order`, `request_order_plan`,
    `length_aware_schedule` and `skip_softmax_threshold_scale_factor`, since no key is skipped. Any other argument that
    is not listed below is refused unless it is at its default.

    Args:
        query: The queries, `[T, Hq, D]`.
        kv_cache: The paged cache.
        block_tables: Each request's pages, `[B, max_pages]`.
        seq_lens: Each request's number of keys, `[B]`.
        bmm1_scale: The scalar that multiplies the scores. It is the whole scale, `D ** -0.5` too.
        bmm2_scale: The scalar that multiplies the stored values.
        window_left: How many keys before its own position a token sees, or -1 for all.
        out: An array shaped like the output, which gives only its dtype, or an `FP4Tensor`.
        out_dtype: The output's dtype, by default that of `query`. With `"nvfp4"` the output is an `FP4Tensor`.
        o_sf_scale: The global scale of an NVFP4 output: a value is its code, times its block's scale, over this.
        o_sf_vec_size: The size of its blocks, which must be 16.
        sinks: A logit for each head, `[Hq]`, which joins the softmax and has no value.
        kv_layout: The layout of the cache, `"NHD"` or `"HND"`.
        backend: It matters only with `kv_cache_sf`. There `"auto"` means `"trtllm-gen"`, and needs fp8 queries.
        q_len_per_req: Each request's number of new tokens. Requests past the last query are padding.
        o_scale: With an fp8 output it is not needed, since `bmm2_scale` includes it. With any other it must be 1.
        mask: Which of its request's new tokens each new token sees, in place of the causal rule.
            Each token has a row of bits in uint16 words, two for each 32 tokens: `[B, q_len_per_req, words]`, or
            `[T, words]` with `cum_seq_lens_q`.
        max_q_len: The most new tokens that a request has. Only a `mask` with `cum_seq_lens_q` needs it.
        cum_seq_lens_q: The offsets of the requests' queries, `[B + 1]`, in place of `q_len_per_req`.
        kv_cache_sf: The block scales of an NVFP4 cache, shaped like it but for a last axis of `D / 16`. The values' are
            interleaved, except with `backend="xqa"`. Each call decodes the pages that it lists into a copy.
        uses_shared_paged_kv_idx: If False, `block_tables` is `[B, 2, max_pages]`, with the keys' pages and the
            values' in a pair of caches. Each call then copies as many pages as it lists.
        lse: It cannot be filled in, so it is accepted only with `return_lse`.
        return_lse: Whether to return the LSE too.
        bmm1_scale_log2: `bmm1_scale * log2(e)`, in place of `bmm1_scale`.

    Returns:
        The output, `[T, Hq, Dv]`, or `(out, lse)` with a base-2 LSE of shape `[T, Hq]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> q, kv = jnp.zeros((1, 2, 16)), jnp.ones((1, 2, 1, 4, 16))
        >>> flashinfer.trtllm_batch_decode_with_kv_cache(q, kv, None, [[0]], [3], 3, bmm1_scale=0.25).shape
        (1, 2, 16)
    """
    check_backend(backend, ("auto", "trtllm-gen", "xqa", "cake"))
    check_lse(lse, return_lse)
    ragged = cum_seq_lens_q is not None
    if ragged and q_len_per_req not in (None, 1):
        raise ValueError("give q_len_per_req or cum_seq_lens_q, not both")
    is_fp4 = wants_fp4(out, out_dtype, o_sf_scale, o_sf_vec_size)
    shared = uses_shared_paged_kv_idx
    cache, table = _pages(query, kv_cache, kv_cache_sf, kv_layout, backend, bmm2_scale, block_tables, shared=shared)
    dtype = np.dtype(np.float32) if is_fp4 else output_dtype(query, cache.v_head_dim, out, out_dtype)
    if (query.dtype if dtype is None else dtype) not in fp8.FORMATS and o_scale not in (None, 1):
        raise ValueError(f"o_scale is for an fp8 output, and must otherwise be 1; got {o_scale}")
    if bmm1_scale_log2 is not None:
        bmm1_scale = checks.floats("bmm1_scale_log2", bmm1_scale_log2, [()]) * math.log(2)
    batch = decode_batch(len(query), q_len_per_req, cum_seq_lens_q, seq_lens, table)
    drafts = parse_drafts(mask, max_q_len if ragged else q_len_per_req, batch, len(query), ragged=ragged)
    result = attend(
        query,
        cache,
        batch,
        scale=bmm1_scale,
        sinks=sinks,
        q_scale=query_scale(query),
        out_dtype=dtype,
        return_lse=return_lse,
        **draft_options(drafts, distance("window_left", window_left), batch, cache.page_size),
    )
    return in_base_2(to_fp4(result, out, o_sf_scale) if is_fp4 else result)


def trtllm_batch_context_with_kv_cache(
    query: Any,
    kv_cache: Any,
    workspace_buffer: Any,
    block_tables: Any,
    seq_lens: Any,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: Any,
    bmm2_scale: Any,
    batch_size: int,
    cum_seq_lens_q: Any,
    cum_seq_lens_kv: Any,
    window_left: int = -1,
    out: Any = None,
    out_dtype: Any = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    sinks: Any = None,
    kv_cache_sf: Any = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    uses_shared_paged_kv_idx: bool = True,
    causal: bool = True,
    lse: Any = None,
    return_lse: bool = False,
    multi_ctas_kv_counter_buffer: Any = None,
    use_fp16_softmax: bool | None = None,
    uses_spcompress: bool | None = None,
    backend: str = "trtllm-gen",
    window_right: int = -1,
    variable_window_token_starts: Any = None,
    variable_window_token_ends: Any = None,
) -> Any:
    """Attention for requests with any number of new tokens.

    These are accepted and not needed: `workspace_buffer`, `max_q_len`, `max_kv_len`, `cum_seq_lens_kv`, `enable_pdl`,
    `backend`, `multi_ctas_kv_counter_buffer`, `use_fp16_softmax` and `skip_softmax_threshold_scale_factor`, since no
    key is skipped. Any other argument that is not listed below is refused unless it is at its default.

    Args:
        query: The queries, `[T, Hq, D]`.
        kv_cache: The paged cache.
        block_tables: Each request's pages, `[B, max_pages]`.
        seq_lens: Each request's number of keys, `[B]`.
        bmm1_scale: The scalar that multiplies the scores. It is the whole scale, `D ** -0.5` too.
        bmm2_scale: The scalar that multiplies the stored values.
        batch_size: It must equal `B`.
        cum_seq_lens_q: The offsets of the requests' queries, `[B + 1]`.
        window_left: How many keys before its own position a token sees, or -1 for all.
        out: An array shaped like the output, which gives only its dtype, or an `FP4Tensor`.
        out_dtype: The output's dtype, by default that of `query`. With `"nvfp4"` the output is an `FP4Tensor`.
        o_sf_scale: The global scale of an NVFP4 output: a value is its code, times its block's scale, over this.
        o_sf_vec_size: The size of its blocks, which must be 16.
        kv_layout: The layout of the cache, `"NHD"` or `"HND"`.
        sinks: A logit for each head, `[Hq]`, which joins the softmax and has no value.
        kv_cache_sf: The block scales of an NVFP4 cache, shaped like it but for a last axis of `D / 16`. The values' are
            interleaved, except with `backend="xqa"`. Each call decodes the pages that it lists into a copy.
        uses_shared_paged_kv_idx: If False, `block_tables` is `[B, 2, max_pages]`, with the keys' pages and the
            values' in a pair of caches. Each call then copies as many pages as it lists.
        causal: Whether a token sees only the keys up to its own.
        lse: It cannot be filled in, so it is accepted only with `return_lse`.
        return_lse: Whether to return the LSE too.
        window_right: How many keys after its own position a token sees when not `causal`, or -1 for all.
        variable_window_token_starts: The first key that each token sees, `[T]`, in place of `causal` and the window.
        variable_window_token_ends: The last key that it sees, `[T]`.

    Returns:
        The output, `[T, Hq, Dv]`, or `(out, lse)` with a base-2 LSE of shape `[T, Hq]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> q, kv = jnp.zeros((3, 2, 16)), jnp.ones((1, 2, 1, 4, 16))
        >>> attend = flashinfer.trtllm_batch_context_with_kv_cache
        >>> attend(q, kv, None, [[0]], [3], 3, 3, 0.25, 1.0, 1, [0, 3], [0, 3]).shape
        (3, 2, 16)
    """
    check_backend(backend, ("trtllm-gen", "cake"))
    check_dense(uses_spcompress)
    shared = uses_shared_paged_kv_idx
    cache, table = _pages(query, kv_cache, kv_cache_sf, kv_layout, backend, bmm2_scale, block_tables, shared=shared)
    batch = Batch(cum_seq_lens_q, seq_lens, table)
    check_batch_size(batch_size, batch.num_requests)
    check_lse(lse, return_lse)
    is_fp4 = wants_fp4(out, out_dtype, o_sf_scale, o_sf_vec_size)
    window = distance("window_left", window_left), distance("window_right", window_right)
    result = attend(
        query,
        cache,
        batch,
        causal=causal,
        scale=bmm1_scale,
        sinks=sinks,
        q_scale=query_scale(query),
        out_dtype=np.dtype(np.float32) if is_fp4 else output_dtype(query, cache.v_head_dim, out, out_dtype),
        return_lse=return_lse,
        **variable_windows(variable_window_token_starts, variable_window_token_ends, window, len(query)),
    )
    return in_base_2(to_fp4(result, out, o_sf_scale) if is_fp4 else result)


def _pages(
    query: Any, data: Any, scales: Any, layout: str, backend: str, bmm2_scale: Any, block_tables: Any, *, shared: bool
) -> tuple[KVCache, jax.Array]:
    if scales is None:
        return paged_inputs(data, layout, bmm2_scale, block_tables, shared_pages=shared)
    halves = nvfp4.parse_pages(data, scales, layout, interleaved=interleaves_scales(backend, query.dtype))
    return nvfp4_inputs(halves, query.dtype, bmm2_scale, block_tables, shared_pages=shared)
