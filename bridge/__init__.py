"""One KV cache for JAX and Torch, and jaxattn's kernels as Torch operators."""

from jaxattn import torch_common as _torch_common  # noqa: F401  (first, because it names the extra if Torch is missing)
from jaxattn.bridge import memory as _memory
from jaxattn.bridge import moe, quant
from jaxattn.bridge.calls import mla_attention, paged_attention, varlen_attention, write_kv, write_latent
from jaxattn.bridge.dlpack import to_jax, to_torch
from jaxattn.bridge.shared import SharedKVCache
from jaxattn.bridge.views import view_cache, view_latent_cache

__all__ = [
    "SharedKVCache",
    "mla_attention",
    "moe",
    "paged_attention",
    "quant",
    "to_jax",
    "to_torch",
    "varlen_attention",
    "view_cache",
    "view_latent_cache",
    "write_kv",
    "write_latent",
]

_memory.leave_memory_for_torch()
