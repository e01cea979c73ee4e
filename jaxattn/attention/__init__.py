"""The public attention calls. Each checks its arguments, chooses a backend, and runs it."""

from jaxattn.attention.calls import explain, paged_attention, varlen_attention
from jaxattn.attention.cascade import cascade_attention
from jaxattn.attention.latent import mla_attention
from jaxattn.attention.merge import merge_states
from jaxattn.attention.tree import keep_path

__all__ = [
    "cascade_attention",
    "explain",
    "keep_path",
    "merge_states",
    "mla_attention",
    "paged_attention",
    "varlen_attention",
]
