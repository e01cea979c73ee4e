"""Check the values of small tensors. Those on a GPU are read only where skipping that could corrupt an index."""

import math
from collections.abc import Collection

import torch

from jaxattn.core import rules


def int32(name: str, indices: torch.Tensor) -> torch.Tensor:
    """An int64 tensor is read on the host, which on a GPU waits for its stream."""
    if indices.dtype == torch.int64 and indices.numel():
        for extreme in torch.stack(torch.aminmax(indices)).tolist():
            if not rules.INT32_MIN <= extreme <= rules.INT32_MAX:
                raise ValueError(f"{name} holds {extreme}, which does not fit in int32")
    return indices if indices.dtype == torch.int32 else indices.int()


def floats(
    name: str, value: torch.Tensor, shapes: Collection[tuple[int, ...]], *, positive: bool = False, logits: bool = False
) -> torch.Tensor:
    """A tensor of one of `shapes`. Values on the host must be finite, though `logits` may be -inf."""
    if value.shape == (1,) and (1,) not in shapes and () in shapes:
        value = value.reshape(())
    if tuple(value.shape) not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, got {tuple(value.shape)}")
    if value.is_cpu:
        for number in value.flatten().tolist() if value.ndim else [value.item()]:
            if not (math.isfinite(number) or (logits and number < 0)) or (positive and number <= 0):
                raise ValueError(f"{name} must be {'positive and ' * positive}finite in float32, got {number}")
    return value


def beside(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a small tensor to `device` without waiting for it. Pinned memory would be read later, so there it waits."""
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=device.type == "cuda" and not tensor.is_pinned())
