"""The bridge's calls on FlashInfer or in plain Torch. Importing this starts no CUDA, and does not import FlashInfer."""

from jaxattn import torch_common as _torch_common  # noqa: F401  (first, because it names the extra if Torch is missing)
from jaxattn.torch_backend import entry_points, moe, probes, quant
from jaxattn.torch_backend.calls import merge_states, mla_attention, paged_attention, write_kv, write_latent

__all__ = [
    "entry_points",
    "merge_states",
    "mla_attention",
    "moe",
    "paged_attention",
    "probes",
    "quant",
    "write_kv",
    "write_latent",
]
