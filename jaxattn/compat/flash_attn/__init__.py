"""FlashAttention's calls as vLLM has them, on JAX arrays. Where it changes an argument, the new value is returned.

They also take the keywords that SGLang passes. `jaxattn.compat.sgl_kernel` has them in SGLang's positional order.
Every option works with every `fa_version`, which decides only the LSE of a row without keys. An argument that is not
implemented raises `NotImplementedError` unless it is at its default.

A batch has `B` requests and `T` new tokens. Paged keys and values are each `[pages, P, Hkv, D]`. Either is copied in
each call if its head size is under 16, or is not a multiple of 8.
"""

from jaxattn.compat.flash_attn.kvcache import flash_attn_with_kvcache
from jaxattn.compat.flash_attn.merge import merge_attn_states
from jaxattn.compat.flash_attn.settings import get_scheduler_metadata
from jaxattn.compat.flash_attn.varlen import flash_attn_func, flash_attn_varlen_func
from jaxattn.compat.flash_attn.write import reshape_and_cache_flash

__all__ = [
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
    "merge_attn_states",
    "reshape_and_cache_flash",
]
