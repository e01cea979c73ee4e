"""Paged-KV attention for LLM serving, inside `jax.jit`."""

from jaxattn import checkout as _checkout
from jaxattn import driverless as _driverless
from jaxattn import quant
from jaxattn.attention import explain, paged_attention, varlen_attention
from jaxattn.batch import Batch
from jaxattn.cache import KVCache, swap_pages
from jaxattn.cascade import cascade_attention
from jaxattn.merge import merge_states
from jaxattn.sharding import CacheSharding
from jaxattn.tree import keep_path

__all__ = [
    "Batch",
    "CacheSharding",
    "KVCache",
    "cascade_attention",
    "explain",
    "keep_path",
    "merge_states",
    "paged_attention",
    "quant",
    "swap_pages",
    "varlen_attention",
]

_checkout.find_torch_packages()
_driverless.skip_cuda_version_check()
