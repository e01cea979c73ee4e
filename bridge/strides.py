"""Work out from a Torch cache's strides which of our layouts its memory has. Nothing is copied."""

import dataclasses
import math
from typing import NamedTuple

import torch

from jaxattn.bridge import dlpack
from jaxattn.core import rules
from jaxattn.core.pool import LATENT, LATENT_BY_PAGE, Pool, axis_names
from jaxattn.torch_common import pages
from jaxattn.torch_common.arguments import Storage


class Stored(NamedTuple):
    """A cache as the row-major tensors that the kernels read."""

    tensors: list[torch.Tensor]
    pool: Pool
    layer: int | None = None  # which of the pool's layers the cache is, if it is a view of only one


def as_stored(storage: Storage, pool: Pool) -> Stored:
    """`pool` is what the caller declared."""
    tensors = [x.view(torch.uint8) if pool.quantised else x for x in pages.tensors_of(storage)]
    found = _in_some_layout(tensors, pool)
    if not found and len(tensors) == 2 and (fused := _fuse(tensors[0], tensors[1], pool)):
        found = _in_some_layout(fused.tensors, fused.pool)
    if not found:
        raise ValueError(
            f"the cache has shape {tuple(storage.first.shape)} and strides {storage.first.stride()}, which is none of "
            "the layouts in memory, nor one of several equal layers that its storage holds in full, and it is never "
            "copied. Pass the whole allocation with layer=, or allocate it contiguously."
        )
    for tensor in found.tensors:
        dlpack.jax_device(tensor.device)
        dlpack.check_alignment("the cache", tensor, dlpack.KERNEL_ALIGNMENT[tensor.device.type])
    return found


def _in_some_layout(tensors: list[torch.Tensor], pool: Pool) -> Stored | None:
    found = _row_major(tensors, pool)
    if pool.kv_axis != -1 or pool.num_layers is not None or (found and _is_aligned(found.tensors[0])):
        return found
    for layout in (LATENT, LATENT_BY_PAGE) if pool.latent else rules.VLLM_LAYOUTS:
        if among := _among_layers(tensors[0], pool, layout):
            return among
    return found


def _row_major(tensors: list[torch.Tensor], pool: Pool) -> Stored | None:
    """The declared layout comes first, since an axis of size 1 fits several."""
    if all(tensor.is_contiguous() for tensor in tensors):
        return Stored(list(map(dlpack.row_major, tensors)), pool)
    given, stacked = pool.axes, pool.num_layers is not None
    if pool.latent:
        layouts = [LATENT_BY_PAGE] if stacked else []
    else:
        layouts = [pool.layout, "NHD", "HND", *(rules.VLLM_LAYOUTS if stacked and pool.kv_axis == -1 else ())]
    for kv_axis in (pool.kv_axis, 1 - pool.kv_axis) if pool.kv_axis in (0, 1) else (pool.kv_axis,):
        for layout in layouts:
            order = [given.index(axis) for axis in axis_names(layout, kv_axis, stacked)]
            permuted = [tensor.permute(order) for tensor in tensors]
            if all(tensor.is_contiguous() for tensor in permuted):
                in_memory = dataclasses.replace(pool, layout=layout, kv_axis=kv_axis)
                return Stored(list(map(dlpack.row_major, permuted)), in_memory)
    return None


def _among_layers(tensor: torch.Tensor, pool: Pool, layout: str) -> Stored | None:
    """The allocation in `layout` of which `tensor` is one layer, if its storage holds one.

    The axes inside the layers' are dense, and give that its stride. The next one outside it then counts the layers.
    """
    axes = axis_names(layout, -1, stacked=True)
    at = axes.index("layer")
    view = tensor.permute([pool.axes.index(axis) for axis in axes if axis != "layer"])
    if not view.numel():
        return None
    layer_stride, offset = math.prod(view.shape[at:]), int(view.storage_offset())
    capacity = view.untyped_storage().nbytes() // view.element_size()
    outer_strides = [view.stride(axis) for axis in range(at) if view.shape[axis] > 1]
    if outer_strides:
        num_layers = outer_strides[-1] // layer_stride
    else:  # the layers follow one another, as far as the storage goes
        num_layers = offset // layer_stride + (capacity - offset) // layer_stride
    if not num_layers:
        return None
    # If the allocation begins inside its storage, the layers' numbers are unknown, and any that fit will do.
    overhang = offset + num_layers * view.numel() - capacity
    layer = max(offset // layer_stride % num_layers, -(-overhang // layer_stride))
    start = offset - layer * layer_stride
    if layer >= num_layers or start < 0:
        return None
    shape = (*view.shape[:at], num_layers, *view.shape[at:])
    whole = view.as_strided((math.prod(shape),), (1,), start).view(shape)
    if not _have_equal_strides(whole.select(at, layer), view):
        return None
    return Stored([whole], dataclasses.replace(pool, layout=layout, num_layers=num_layers), layer)


def _fuse(first: torch.Tensor, second: torch.Tensor, pool: Pool) -> Stored | None:
    """The tensor, in any order of axes, that a pair was cut from, as by `kv.split(D, -1)` or `kv.unbind(1)`."""
    distance = second.storage_offset() - first.storage_offset()
    if first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr() or distance <= 0:
        return None
    shape, strides = first.shape, first.stride()
    if not _have_equal_strides(first, second):
        return None
    if distance == shape[-1] and strides[-1] == 1:
        side_by_side = first.as_strided((*shape[:-1], sum(pool.widths)), strides)
        return Stored([side_by_side], dataclasses.replace(pool, kv_axis=-1))
    if pool.latent or shape != second.shape:
        return None
    at = pool.axes.index("page")
    stacked = first.as_strided((*shape[:at], 2, *shape[at:]), (*strides[:at], distance, *strides[at:]))
    return Stored([stacked], dataclasses.replace(pool, kv_axis=0))


def _have_equal_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    """The stride of an axis of size 1 means nothing."""
    return all(size == 1 or ours == theirs for size, ours, theirs in zip(a.shape, a.stride(), b.stride(), strict=True))


def _is_aligned(tensor: torch.Tensor) -> bool:
    return not tensor.data_ptr() % dlpack.KERNEL_ALIGNMENT.get(tensor.device.type, 1)
