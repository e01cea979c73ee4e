"""One KV cache for JAX and Torch, and jaxattn's kernels as Torch operators."""

from jaxattn import torch_common as _torch_common  # noqa: F401  (first, because it names the extra if Torch is missing)
from jaxattn.bridge import streams as _streams
from jaxattn.bridge.dlpack import to_jax, to_torch

__all__ = ["to_jax", "to_torch"]

_streams.leave_memory_for_torch()
