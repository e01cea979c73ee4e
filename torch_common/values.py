"""Check the values of small tensors. Those on a GPU are read only where skipping that could corrupt an index."""

from collections.abc import Collection
from typing import Any

import torch

from jaxattn.core import rules
from jaxattn.core.options import BY_NAME, Given
from jaxattn.torch_common import dtypes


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
    if (shape := rules.fitted_shape(name, tuple(value.shape), shapes)) != value.shape:
        value = value.reshape(shape)
    if value.is_cpu:
        numbers = value.flatten().tolist() if value.ndim else [value.item()]
        rules.check_numbers(name, numbers, positive=positive, logits=logits)
    return value


def checked_options(given: Given, q: torch.Tensor, *, num_requests: int, kv_heads: int) -> dict[str, Any]:
    """The options, once the shapes and the values of their tensors are known to be right."""
    sizes = {"T": q.shape[0], "B": num_requests, "Hq": q.shape[1], "Hkv": kv_heads}
    checked = dict(given)
    for name, value in given.items():
        option = BY_NAME[name]
        if value is not None and option.kind == "floats":
            shapes = option.allowed_shapes(sizes)
            checked[name] = floats(name, value, shapes, positive=option.positive, logits=option.logits)
        elif value is not None and option.kind == "indices":
            checked[name] = int32(name, value)
    return checked


def beside(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a small tensor to `device` without waiting for it. Pinned memory would be read later, so there it waits."""
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=device.type == "cuda" and not tensor.is_pinned())


def tensors_and_static(given: dict[str, Any]) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The tensors among an operator's arguments, and the other arguments as JAX takes them."""
    tensors = {name: x.detach() for name, x in given.items() if isinstance(x, torch.Tensor)}
    others = {name: x for name, x in given.items() if name not in tensors}
    return tensors, {name: dtypes.numpy_dtype(x) if isinstance(x, torch.dtype) else x for name, x in others.items()}


def check_devices(tensors: dict[str, torch.Tensor], small: Collection[str]) -> None:
    """All but the `small` ones must be with the first."""
    first_name, first = next(iter(tensors.items()))
    for name, x in tensors.items():
        if name not in small and x.device != first.device:
            raise ValueError(f"{name} is on {x.device}, and must be on {first.device} with {first_name}")
