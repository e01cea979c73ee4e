"""`flashinfer.mla`."""

from jaxattn.compat.flashinfer.mla_plans import MLAPlanMetadata
from jaxattn.compat.flashinfer.mla_wrapper import BatchMLAPagedAttentionWrapper
from jaxattn.compat.flashinfer.trtllm_mla import trtllm_batch_decode_with_kv_cache_mla

__all__ = ["BatchMLAPagedAttentionWrapper", "MLAPlanMetadata", "trtllm_batch_decode_with_kv_cache_mla"]
