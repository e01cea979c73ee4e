"""FlashInfer's attention and expert calls, on JAX arrays. Where it changes an argument, the new value is returned.

LSEs are in base 2. An argument that only tunes FlashInfer's kernels is accepted and not needed. One that is not
implemented raises `NotImplementedError` unless it is at its default. The calls are also in FlashInfer's modules:
`attention`, `cascade`, `decode`, `fused_moe`, `gemm`, `mla`, `page` and `prefill`.

A paged cache is `[pages, 2, P, Hkv, D]`, or a pair of `[pages, P, Hkv, D]`. In the `"HND"` layout, `Hkv` comes before
`P`. If `P` is 1, its axis may be left out. In a pair, the values may have a head size of their own, `Dv`, which is then
the output's. A batch has `B` requests and `T` new tokens.

A rank holds `E` experts, whose hidden size is `H` and whose intermediate size is `I`.
"""

from jaxattn.compat.flashinfer.attention import (
    BatchAttention,
    BatchAttentionWithAttentionSinkWrapper,
    BatchDecodeWithAttentionSinkWrapper,
    BatchPrefillWithCausalBidirectionalRangesWrapper,
)
from jaxattn.compat.flashinfer.cascade import (
    BatchDecodeWithSharedPrefixPagedKVCacheWrapper,
    BatchPrefillWithSharedPrefixPagedKVCacheWrapper,
    MultiLevelCascadeAttentionWrapper,
    merge_state,
    merge_state_in_place,
    merge_states,
)
from jaxattn.compat.flashinfer.decode import (
    BatchDecodeWithPagedKVCacheWrapper,
    CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
    cudnn_batch_decode_with_kv_cache,
    fast_decode_plan,
    single_decode_with_kv_cache,
)
from jaxattn.compat.flashinfer.fp4_output import FP4Tensor
from jaxattn.compat.flashinfer.fused_moe import (
    ActivationType,
    Fp8QuantizationType,
    RoutingMethodType,
    WeightLayout,
    convert_to_block_layout,
    cutlass_fused_moe,
    reorder_rows_for_gated_act_gemm,
    trtllm_fp4_block_scale_moe,
    trtllm_fp8_block_scale_moe,
    trtllm_fp8_per_tensor_scale_moe,
)
from jaxattn.compat.flashinfer.gemm import grouped_gemm_nt_masked
from jaxattn.compat.flashinfer.mla import BatchMLAPagedAttentionWrapper, trtllm_batch_decode_with_kv_cache_mla
from jaxattn.compat.flashinfer.moe_enums import SfLayout
from jaxattn.compat.flashinfer.moe_shuffles import shuffle_matrix_a, shuffle_matrix_sf_a
from jaxattn.compat.flashinfer.page import (
    append_paged_kv_cache,
    append_paged_mla_kv_cache,
    get_batch_indices_positions,
    get_seq_lens,
)
from jaxattn.compat.flashinfer.prefill import (
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
    single_prefill_with_kv_cache,
    single_prefill_with_kv_cache_return_lse,
)
from jaxattn.compat.flashinfer.sampling import (
    min_p_sampling_from_probs,
    sampling_from_logits,
    sampling_from_probs,
    softmax,
    top_k_mask_logits,
    top_k_renorm_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_renorm_probs,
    top_p_sampling_from_probs,
)
from jaxattn.compat.flashinfer.trtllm import trtllm_batch_context_with_kv_cache, trtllm_batch_decode_with_kv_cache
from jaxattn.compat.flashinfer.trtllm_prefill import trtllm_fmha_v2_prefill, trtllm_ragged_attention_deepseek
from jaxattn.compat.flashinfer.xqa_decode import xqa, xqa_batch_decode_with_kv_cache

__all__ = [
    "ActivationType",
    "BatchAttention",
    "BatchAttentionWithAttentionSinkWrapper",
    "BatchDecodeWithAttentionSinkWrapper",
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchDecodeWithSharedPrefixPagedKVCacheWrapper",
    "BatchMLAPagedAttentionWrapper",
    "BatchPrefillWithCausalBidirectionalRangesWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "BatchPrefillWithSharedPrefixPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "FP4Tensor",
    "Fp8QuantizationType",
    "MultiLevelCascadeAttentionWrapper",
    "RoutingMethodType",
    "SfLayout",
    "WeightLayout",
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "convert_to_block_layout",
    "cudnn_batch_decode_with_kv_cache",
    "cutlass_fused_moe",
    "fast_decode_plan",
    "get_batch_indices_positions",
    "get_seq_lens",
    "grouped_gemm_nt_masked",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "min_p_sampling_from_probs",
    "reorder_rows_for_gated_act_gemm",
    "sampling_from_logits",
    "sampling_from_probs",
    "shuffle_matrix_a",
    "shuffle_matrix_sf_a",
    "single_decode_with_kv_cache",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "softmax",
    "top_k_mask_logits",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
    "trtllm_batch_context_with_kv_cache",
    "trtllm_batch_decode_with_kv_cache",
    "trtllm_batch_decode_with_kv_cache_mla",
    "trtllm_fmha_v2_prefill",
    "trtllm_fp4_block_scale_moe",
    "trtllm_fp8_block_scale_moe",
    "trtllm_fp8_per_tensor_scale_moe",
    "trtllm_ragged_attention_deepseek",
    "xqa",
    "xqa_batch_decode_with_kv_cache",
]
