"""FlashInfer's TRT-LLM calls, which take a block table and need no plan."""

from typing import Any

import numpy as np

from jaxattn.cache.batch import Batch
from jaxattn.compat.common import distance, only_defaults, output_dtype, query_scale, wrap
from jaxattn.compat.flashinfer.results import attend, check_lse, in_base_2
from jaxattn.core import checks


@only_defaults(
    "o_sf_scale o_sf_vec_size enable_pdl backend o_scale mask skip_softmax_threshold_scale_factor kv_cache_sf "
    "uses_shared_paged_kv_idx bmm1_scale_log2 multi_ctas_kv_counter_buffer enable_block_sparse_attention cp_world "
    "cp_rank causal_seqlens_kv_global bf16q_fp8kv_transform_mode request_order request_order_plan sparse_top_k "
    "length_aware_schedule"
)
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

    `workspace_buffer`, `max_seq_len` and `max_q_len` are accepted and unused. Any other argument that is not listed
    below is refused unless it is at its default.

    Args:
        query: The queries, `[T, Hq, D]`.
        kv_cache: The paged cache.
        block_tables: Each request's pages, `[B, max_pages]`.
        seq_lens: Each request's number of keys, `[B]`.
        bmm1_scale: The scalar that multiplies the scores. It is the whole scale, `D ** -0.5` too.
        bmm2_scale: The scalar that multiplies the stored values.
        window_left: How many keys before its own position a token sees, or -1 for all.
        out: An array shaped like `query`, which gives only the output's dtype.
        out_dtype: The output's dtype, by default that of `query`.
        sinks: A logit for each head, `[Hq]`, which joins the softmax and has no value.
        kv_layout: The layout of the cache, `"NHD"` or `"HND"`.
        q_len_per_req: Each request's number of new tokens.
        cum_seq_lens_q: The offsets of the requests' queries, `[B + 1]`, in place of `q_len_per_req`.
        lse: It cannot be filled in, so it is accepted only with `return_lse`.
        return_lse: Whether to return the LSE too.

    Returns:
        The output, shaped like the queries, or `(out, lse)` with a base-2 LSE of shape `[T, Hq]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> q, kv = jnp.zeros((1, 2, 16)), jnp.ones((1, 2, 1, 4, 16))
        >>> flashinfer.trtllm_batch_decode_with_kv_cache(q, kv, None, [[0]], [3], 3, bmm1_scale=0.25).shape
        (1, 2, 16)
    """
    if cum_seq_lens_q is None:
        each = checks.static_int("q_len_per_req", q_len_per_req, minimum=1)
        cum_seq_lens_q = np.arange(len(seq_lens) + 1) * each
        if len(query) != cum_seq_lens_q[-1]:
            raise ValueError(f"query must have B * q_len_per_req = {cum_seq_lens_q[-1]} rows, got {len(query)}")
    elif q_len_per_req not in (None, 1):
        raise ValueError("give q_len_per_req or cum_seq_lens_q, not both")
    check_lse(lse, return_lse)
    window = distance("window_left", window_left), None
    cache = wrap(kv_cache, kv_layout, v_scale=bmm2_scale)
    batch = Batch(cum_seq_lens_q, seq_lens, block_tables)
    result = attend(
        query,
        cache,
        batch,
        scale=bmm1_scale,
        window=window,
        sinks=sinks,
        q_scale=query_scale(query),
        out_dtype=output_dtype(query, out, out_dtype),
        return_lse=return_lse,
    )
    return in_base_2(result)


@only_defaults(
    "o_sf_scale o_sf_vec_size enable_pdl kv_cache_sf skip_softmax_threshold_scale_factor uses_shared_paged_kv_idx "
    "multi_ctas_kv_counter_buffer use_fp16_softmax uses_spcompress backend variable_window_token_starts "
    "variable_window_token_ends"
)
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

    `workspace_buffer`, `max_q_len`, `max_kv_len` and `cum_seq_lens_kv` are accepted and unused. Any other argument that
    is not listed below is refused unless it is at its default.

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
        out: An array shaped like `query`, which gives only the output's dtype.
        out_dtype: The output's dtype, by default that of `query`.
        kv_layout: The layout of the cache, `"NHD"` or `"HND"`.
        sinks: A logit for each head, `[Hq]`, which joins the softmax and has no value.
        causal: Whether a token sees only the keys up to its own.
        lse: It cannot be filled in, so it is accepted only with `return_lse`.
        return_lse: Whether to return the LSE too.
        window_right: How many keys after its own position a token sees when not `causal`, or -1 for all.

    Returns:
        The output, shaped like the queries, or `(out, lse)` with a base-2 LSE of shape `[T, Hq]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> q, kv = jnp.zeros((3, 2, 16)), jnp.ones((1, 2, 1, 4, 16))
        >>> attend = flashinfer.trtllm_batch_context_with_kv_cache
        >>> attend(q, kv, None, [[0]], [3], 3, 3, 0.25, 1.0, 1, [0, 3], [0, 3]).shape
        (3, 2, 16)
    """
    cache = wrap(kv_cache, kv_layout, v_scale=bmm2_scale)
    batch = Batch(cum_seq_lens_q, seq_lens, block_tables)
    if not checks.is_traced(batch_size) and batch_size != batch.num_requests:
        raise ValueError(f"batch_size is {batch_size}, but seq_lens has {batch.num_requests} entries")
    check_lse(lse, return_lse)
    window = distance("window_left", window_left), distance("window_right", window_right)
    result = attend(
        query,
        cache,
        batch,
        causal=causal,
        scale=bmm1_scale,
        window=window,
        sinks=sinks,
        q_scale=query_scale(query),
        out_dtype=output_dtype(query, out, out_dtype),
        return_lse=return_lse,
    )
    return in_base_2(result)
