"""FlashInfer's paged attention calls, on JAX arrays. Where FlashInfer changes an argument, its new value is returned.

LSEs are in base 2. Workspaces and maximum lengths are accepted and not needed. An argument that is not implemented
raises `NotImplementedError` unless it is at its default.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.attention.merge import merge_states
from jaxattn.cache.batch import Batch
from jaxattn.compat.common import distance, only_defaults, output_dtype, query_scale, store, wrap
from jaxattn.compat.flashinfer_wrappers import (
    BatchDecodeWithPagedKVCacheWrapper,
    BatchPrefillWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
    attend,
    check_lse,
    in_base_2,
)
from jaxattn.core import checks

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "append_paged_kv_cache",
    "merge_state",
    "trtllm_batch_context_with_kv_cache",
    "trtllm_batch_decode_with_kv_cache",
]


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
    """Causal, for `q_len_per_req` tokens of each request. `bmm1_scale` is the whole scale, `D ** -0.5` too."""
    if cum_seq_lens_q is None:
        each = checks.static_int("q_len_per_req", q_len_per_req, minimum=1)
        cum_seq_lens_q = np.arange(len(seq_lens) + 1) * each
        if len(query) != cum_seq_lens_q[-1]:
            raise ValueError(f"query must have B * q_len_per_req = {cum_seq_lens_q[-1]} rows, got {len(query)}")
    elif q_len_per_req not in (None, 1):
        raise ValueError("give q_len_per_req or cum_seq_lens_q, not both")
    check_lse(lse, return_lse)
    options = {
        "scale": bmm1_scale,
        "sinks": sinks,
        "return_lse": return_lse,
        "window": (distance("window_left", window_left), None),
    }
    cache, batch = wrap(kv_cache, kv_layout, v_scale=bmm2_scale), Batch(cum_seq_lens_q, seq_lens, block_tables)
    options |= {"q_scale": query_scale(query), "out_dtype": output_dtype(query, out, out_dtype)}
    return in_base_2(attend(query, cache, batch, **options))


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
    """`seq_lens` are the numbers of keys. `cum_seq_lens_kv` follows from them, and is not read."""
    cache, batch = wrap(kv_cache, kv_layout, v_scale=bmm2_scale), Batch(cum_seq_lens_q, seq_lens, block_tables)
    if not checks.is_traced(batch_size) and batch_size != batch.num_requests:
        raise ValueError(f"batch_size is {batch_size}, but seq_lens has {batch.num_requests} entries")
    check_lse(lse, return_lse)
    window = distance("window_left", window_left), distance("window_right", window_right)
    options = {"causal": causal, "scale": bmm1_scale, "window": window, "sinks": sinks, "return_lse": return_lse}
    options |= {"q_scale": query_scale(query), "out_dtype": output_dtype(query, out, out_dtype)}
    return in_base_2(attend(query, cache, batch, **options))


def append_paged_kv_cache(
    append_key: Any,
    append_value: Any,
    batch_indices: Any,
    positions: Any,
    paged_kv_cache: Any,
    kv_indices: Any,
    kv_indptr: Any,
    kv_last_page_len: Any,
    kv_layout: str = "NHD",
) -> Any:
    """Returns the new `paged_kv_cache`. The page lists must already count the new tokens. Nothing is scaled."""
    cache = wrap(paged_kv_cache, kv_layout)
    given = {"batch_indices": batch_indices, "positions": positions, "kv_indices": kv_indices, "kv_indptr": kv_indptr}
    request, position, pages, starts = (checks.indices(name, value, 1) for name, value in given.items())
    column, token = jnp.divmod(position, cache.page_size)
    page = pages.at[starts[request] + column].get(mode="fill", fill_value=-1)
    listed = (request >= 0) & (request < len(starts) - 1) & (column >= 0) & (column < jnp.diff(starts)[request])
    listed &= (page >= 0) & (page < cache.num_pages)
    if not checks.is_traced(listed) and not listed.all():
        raise ValueError(f"token {int(listed.argmin())} has no page of the cache in kv_indices")
    return store(cache, append_key, append_value, jnp.where(listed, page * cache.page_size + token, -1), paged_kv_cache)


def merge_state(v_a: Any, s_a: Any, v_b: Any, s_b: Any) -> tuple[jax.Array, jax.Array]:
    s_a, s_b = (jnp.asarray(s, jnp.float32) * math.log(2) for s in (s_a, s_b))
    return in_base_2(merge_states(v_a, s_a, v_b, s_b))
