"""Paged-KV attention for LLM serving, inside `jax.jit`."""

from jaxattn import driverless as _driverless
from jaxattn.attention import explain, paged_attention, varlen_attention
from jaxattn.batch import Batch
from jaxattn.cache import KVCache, swap_pages
from jaxattn.merge import merge_states

__all__ = ["Batch", "KVCache", "explain", "merge_states", "paged_attention", "swap_pages", "varlen_attention"]

_driverless.skip_cuda_version_check()
