"""Paged-KV attention for LLM serving, inside `jax.jit`."""

from jaxattn import checkout as _checkout
from jaxattn import driverless as _driverless
from jaxattn import moe, quant
from jaxattn import moved as _moved
from jaxattn.attention import (
    cascade_attention,
    explain,
    keep_path,
    merge_states,
    mla_attention,
    paged_attention,
    varlen_attention,
)
from jaxattn.backends.registry import BackendName
from jaxattn.cache import Batch, KVCache, LatentCache, swap_pages
from jaxattn.core.sharding import CacheSharding

__all__ = [
    "BackendName",
    "Batch",
    "CacheSharding",
    "KVCache",
    "LatentCache",
    "cascade_attention",
    "explain",
    "keep_path",
    "merge_states",
    "mla_attention",
    "moe",
    "paged_attention",
    "quant",
    "swap_pages",
    "varlen_attention",
]

_checkout.find_torch_packages()
_driverless.skip_cuda_version_check()
_moved.keep_released_paths()
