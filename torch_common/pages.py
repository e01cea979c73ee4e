"""A cache in Torch tensors: its geometry, and writing to it."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import torch

from jaxattn.core import checks, rules
from jaxattn.core.metadata import check_in_cache
from jaxattn.core.pool import LATENT, Pool
from jaxattn.torch_common import dtypes, values
from jaxattn.torch_common.arguments import Storage


def tensors_of(storage: Storage) -> list[torch.Tensor]:
    """The one tensor or the pair. A latent cache loses the axis that vLLM gives its one head."""
    tensors = [x for x in (storage.first, storage.second) if x is not None]
    if storage.layout != LATENT:
        return tensors
    shape = tuple(storage.first.shape)
    has_head = len(shape) in (4, 5) and shape[-3] == 1
    if not has_head and len(shape) not in (3, 4):
        raise ValueError(
            "cache must have shape [page, token, dim] or [page, 1, token, dim], after an optional layer axis; "
            f"got {shape}"
        )
    if has_head and len(shape) == 4 and storage.layer is not None:
        raise ValueError(
            f"layer must be None, because a cache of shape {shape} is one layer, [page, 1, token, dim]; "
            "if it is a stack of layers with one page each, pass cache.unsqueeze(2)"
        )
    return [x.squeeze(-3) for x in tensors] if has_head else tensors


def pool_of(storage: Storage) -> Pool:
    tensors, dtype = tensors_of(storage), dtypes.numpy_dtype(storage.dtype)
    data = tensors[0] if storage.second is None else tuple(tensors)
    return Pool.of(data, dtype, storage.layout, storage.kv_axis, storage.first_width, name="kv")


def scales_of(storage: Storage, pool: Pool) -> tuple[torch.Tensor, torch.Tensor]:
    """One for each of the pool's halves."""
    shapes = [()] if pool.num_layers is None else [(), (pool.num_layers,)]
    if pool.latent:
        scale = values.floats("cache_scale", storage.k_scale, shapes, positive=True)
        return scale, scale
    return (
        values.floats("k_scale", storage.k_scale, shapes, positive=True),
        values.floats("v_scale", storage.v_scale, shapes, positive=True),
    )


def check_layer(layer: torch.Tensor | None, pool: Pool) -> None:
    index = None if layer is None else int(layer)
    rules.check_has_layer(index, pool.num_layers)
    if index is not None and not 0 <= index < pool.size("layer"):
        raise ValueError(f"layer is {index}, but the cache has 0 to {pool.size('layer') - 1}")


def check_device(device: torch.device, **tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise ValueError(f"{name} must be on {device}, with the keys and values; got {tensor.device}")


@dataclasses.dataclass(frozen=True)
class TorchPages:
    """One layer of a cache. Its `halves` are `[pages, tokens, Hkv, width]` views of it, whatever its layout.

    As in `Pool`, writes know only the halves, and attention reads them as `k`, `v` and `rope`.
    """

    halves: tuple[torch.Tensor, torch.Tensor]
    k_scale: torch.Tensor
    v_scale: torch.Tensor
    pool: Pool

    @classmethod
    def of(cls, storage: Storage) -> Self:
        pool = pool_of(storage)
        check_layer(storage.layer, pool)
        halves: Sequence[torch.Tensor] = [x.view(storage.dtype) for x in tensors_of(storage)]
        if pool.kv_axis == -1:
            halves = halves[0].split(list(pool.widths), dim=-1)
        elif pool.kv_axis is not None:
            halves = halves[0].unbind(pool.axes.index("kv"))
        axes = [axis for axis in pool.axes if axis != "kv"]
        order = [axes.index(axis) for axis in ("layer", "page", "token", "head", "dim") if axis in axes]
        first, second = (x.permute(order).unsqueeze(-2) if pool.latent else x.permute(order) for x in halves)
        k_scale, v_scale = scales_of(storage, pool)
        if storage.layer is not None:
            layer = int(storage.layer)
            first, second, k_scale, v_scale = (x[layer] if x.ndim else x for x in (first, second, k_scale, v_scale))
        return cls((first, second), k_scale, v_scale, pool)

    @property
    def k(self) -> torch.Tensor:
        return self.halves[0]

    @property
    def v(self) -> torch.Tensor:
        return self.halves[0 if self.pool.latent else 1]

    @property
    def rope(self) -> torch.Tensor | None:
        return self.halves[1] if self.pool.latent else None

    def stored(self, first: torch.Tensor, second: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Check a write, and return its halves, as `[T, Hkv, width]` in the cache's format, and its slots."""
        pool, device = self.pool, self.k.device
        cache, names = ("cache", ("latent", "rope")) if pool.latent else ("kv", ("k", "v"))
        for name, x, width in zip(names, (first, second), pool.widths, strict=True):
            check_device(device, **{name: x})
            axes = f"{name}_dim" if pool.latent else "Hkv, D"
            wanted = (len(slots), width) if pool.latent else (len(slots), pool.num_kv_heads, width)
            if x.shape != wanted:
                raise ValueError(f"{name} must have shape [len(slots), {axes}] = {wanted}, got {tuple(x.shape)}")
        if any(size > 1 and not stride for x in self.halves for size, stride in zip(x.shape, x.stride(), strict=True)):
            raise ValueError(f"{cache} is an expanded tensor, whose slots share memory; allocate it in full")
        if self.k.numel() and self.halves[0].data_ptr() == self.halves[1].data_ptr():
            raise ValueError(f"the cache's {' and '.join(names)} are the same memory, so one would overwrite the other")
        slots = values.int32("slots", slots)
        if checks.checking():
            check_in_cache("slots", slots.cpu().numpy(), size=pool.num_slots, padded=True)
        if pool.latent:
            first, second = first[:, None], second[:, None]
        return (
            _encode(first, self.k_scale, self.k.dtype),
            _encode(second, self.v_scale, self.k.dtype),
            values.beside(slots, device),
        )

    def write(self, first: torch.Tensor, second: torch.Tensor, slots: torch.Tensor) -> None:
        """A slot outside the pool writes nothing."""
        first, second, slots = self.stored(first, second, slots)
        if not len(slots) or not self.pool.num_slots:
            return
        # Dropping rows would make a shape depend on the data, and the host wait for a GPU. So a row that must not
        # write repeats one that does, or, if there is none, puts back what slot 0 holds.
        real = (slots >= 0) & (slots < self.pool.num_slots)
        rows = torch.where(real, torch.arange(len(slots), device=slots.device), real.byte().argmax())
        any_real = real.any()
        slots = slots[rows].long() * any_real
        page, token = slots // self.pool.page_size, slots % self.pool.page_size
        for pages, new in zip(self.halves, (first, second), strict=True):
            pages, new = as_bits(pages), as_bits(new)
            pages[page, token] = torch.where(any_real, new[rows], pages[0, 0])


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Torch indexes integers of every width on every device, which is not so for fp8."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def _encode(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype not in dtypes.FP8:
        return x.to(dtype)
    # Given a divisor on the host, Torch's CUDA kernel multiplies by its reciprocal, which moves ties.
    largest = torch.finfo(dtype).max
    scaled = (x.float() / values.beside(scale, x.device)).clamp(-largest, largest)
    return scaled.to(dtype).view(torch.uint8).masked_fill(scaled.isnan(), 0x7F).view(dtype)
