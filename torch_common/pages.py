"""A cache in Torch tensors: its geometry, and writing to it."""

import dataclasses
from typing import Self

import torch

from jaxattn.core import checks, rules
from jaxattn.core.metadata import check_in_cache
from jaxattn.core.pool import Pool
from jaxattn.torch_common import dtypes, values
from jaxattn.torch_common.arguments import Storage


def pool_of(storage: Storage) -> Pool:
    dtype = dtypes.numpy_dtype(storage.dtype)
    data = storage.first if storage.second is None else (storage.first, storage.second)
    return Pool.of(data, dtype, storage.layout, storage.kv_axis)


def scales_of(storage: Storage, pool: Pool) -> tuple[torch.Tensor, torch.Tensor]:
    shapes = [()] if pool.num_layers is None else [(), (pool.num_layers,)]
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
    """One layer of a cache. `k` and `v` are `[pages, tokens, Hkv, D]` views of it, whatever its layout."""

    k: torch.Tensor
    v: torch.Tensor
    k_scale: torch.Tensor
    v_scale: torch.Tensor
    pool: Pool

    @classmethod
    def of(cls, storage: Storage) -> Self:
        pool = pool_of(storage)
        check_layer(storage.layer, pool)
        first, second = storage.first, storage.second
        k, v = first.unbind(pool.axes.index("kv")) if second is None else (first, second)
        k, v = k.view(storage.dtype), v.view(storage.dtype)
        k_scale, v_scale = scales_of(storage, pool)
        if storage.layer is not None:
            layer = int(storage.layer)
            k, v, k_scale, v_scale = (x[layer] if x.ndim else x for x in (k, v, k_scale, v_scale))
        if pool.layout == "HND":
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        return cls(k, v, k_scale, v_scale, pool)

    def stored(self, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Check a write, and return its `k` and `v` in the cache's format, and its slots."""
        pool, device = self.pool, self.k.device
        check_device(device, k=k, v=v)
        for name, x, width in zip("kv", (k, v), pool.widths, strict=True):
            wanted = (len(slots), pool.num_kv_heads, width)
            if x.shape != wanted:
                raise ValueError(f"{name} must have shape [len(slots), Hkv, D] = {wanted}, got {tuple(x.shape)}")
        if any(
            size > 1 and not stride for x in (self.k, self.v) for size, stride in zip(x.shape, x.stride(), strict=True)
        ):
            raise ValueError("kv is an expanded tensor, whose slots share memory; allocate it in full")
        if self.k.numel() and self.k.data_ptr() == self.v.data_ptr():
            raise ValueError("the cache's k and v are the same memory, so one would overwrite the other")
        slots = values.int32("slots", slots)
        if checks.checking():
            check_in_cache("slots", slots.cpu().numpy(), size=pool.num_slots, padded=True)
        return (
            _encode(k, self.k_scale, self.k.dtype),
            _encode(v, self.v_scale, self.k.dtype),
            values.beside(slots, device),
        )

    def write(self, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        """A slot outside the pool writes nothing."""
        k, v, slots = self.stored(k, v, slots)
        if not len(slots) or not self.pool.num_slots:
            return
        # Dropping rows would make a shape depend on the data, and the host wait for a GPU. So a row that must not
        # write repeats one that does, or, if there is none, puts back what slot 0 holds.
        real = (slots >= 0) & (slots < self.pool.num_slots)
        rows = torch.where(real, torch.arange(len(slots), device=slots.device), real.byte().argmax())
        any_real = real.any()
        slots = slots[rows].long() * any_real
        page, token = slots // self.pool.page_size, slots % self.pool.page_size
        for pages, new in (self.k, k), (self.v, v):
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
