"""`flashinfer.prefill`."""

from jaxattn.compat.flashinfer.paged_prefill import BatchPrefillWithPagedKVCacheWrapper
from jaxattn.compat.flashinfer.ragged_prefill import BatchPrefillWithRaggedKVCacheWrapper
from jaxattn.compat.flashinfer.single import single_prefill_with_kv_cache, single_prefill_with_kv_cache_return_lse
from jaxattn.compat.flashinfer.trtllm import trtllm_batch_context_with_kv_cache
from jaxattn.compat.flashinfer.trtllm_prefill import trtllm_fmha_v2_prefill, trtllm_ragged_attention_deepseek

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "trtllm_batch_context_with_kv_cache",
    "trtllm_fmha_v2_prefill",
    "trtllm_ragged_attention_deepseek",
]
