"""A cache that Torch owns and writes, and JAX reads."""

import dataclasses
from typing import Any, NoReturn, overload

import jax
import torch

from jaxattn.bridge import dlpack, streams, trees
from jaxattn.cache.kv_cache import KVCache
from jaxattn.core.pool import Pool, axis_names
from jaxattn.core.serialisation import exportable
from jaxattn.torch_common import arguments, pages
from jaxattn.torch_common.arguments import KV, Storage


@exportable
@jax.tree_util.register_pytree_with_keys_class
class ReadOnlyKVCache(KVCache):
    """A cache on Torch's memory. It refuses writes, because JAX would write to a copy that Torch never sees."""

    def _check_writable(self) -> NoReturn:
        raise ValueError(
            "Torch owns a cache from view_cache, and would not see this write; write with bridge.write_kv, "
            "or share the cache with SharedKVCache.adopt"
        )


@overload
def view_cache(
    tensor: KV,
    *,
    layout: str = ...,
    kv_axis: int | None = ...,
    dtype: Any = ...,
    k_scale: Any = ...,
    v_scale: Any = ...,
) -> KVCache: ...
@overload
def view_cache(
    tensor: Any,
    *,
    layout: str = ...,
    kv_axis: int | None = ...,
    dtype: Any = ...,
    k_scale: Any = ...,
    v_scale: Any = ...,
) -> Any: ...
def view_cache(
    tensor: Any,
    *,
    layout: str = "NHD",
    kv_axis: int | None = 1,
    dtype: Any = None,
    k_scale: Any = 1.0,
    v_scale: Any = 1.0,
) -> Any:
    """A read-only `KVCache` on the memory of a Torch cache.

    Never donate it: on a GPU, JAX may then overwrite the tensor.

    Make a new view after each Torch write, which on a GPU is what orders the streams, and let Torch write again only
    once it has JAX's results, as from `to_torch`.

    Args:
        tensor: The cache, `[num_pages, 2, page_size, Hkv, D]` by default, or a `(k, v)` pair of `[num_pages, page_size,
            Hkv, D]`. A leading layer axis is recognised. It may also be a list or a mapping of caches.
        layout: `"NHD"` or `"HND"`, which swaps the token and head axes.
        kv_axis: Where K and V are stacked: 0 (before the page axis), 1 (after it) or `None` (a pair).
        dtype: The fp8 format of a uint8 tensor.
        k_scale: A scalar, or `[num_layers]`. A stored key times it is the real key.
        v_scale: The same for the values.

    Returns:
        The `KVCache`, or the same nest of them. If the tensor is a view of another layout, such as an HND shape on NHD
            memory, it has the layout of the memory.

    Examples:
        >>> import torch
        >>> from jaxattn import bridge
        >>> cache = bridge.view_cache(torch.ones(4, 2, 16, 2, 64))
        >>> cache.num_pages, cache.page_size, cache.num_kv_heads, cache.head_dim
        (4, 16, 2, 64)
    """

    def view(kv: Any) -> KVCache:
        return _view(arguments.storage(kv, layout, kv_axis, dtype, k_scale, v_scale, None))

    tree = trees.plain(tensor)
    streams.refuse_capture(*jax.tree.leaves(tree), k_scale, v_scale)
    if tree is None or _is_listed_pair(tree):
        return view(tree)
    return jax.tree.map(view, tree, is_leaf=lambda node: trees.is_one_cache(node, kv_axis))


def _is_listed_pair(tree: Any) -> bool:
    """Whether this is `[k, v]`, which is one cache here, as in the Torch calls."""
    return isinstance(tree, list) and trees.is_one_cache(tree, kv_axis=None)


def _view(storage: Storage) -> KVCache:
    tensors, pool = as_stored(storage)
    arrays = [dlpack.to_jax(each) for each in tensors]
    data = arrays[0] if pool.kv_axis is not None else (arrays[0], arrays[1])
    return ReadOnlyKVCache(data, *jax_scales(storage, pool), pool.layout, pool.kv_axis, pool.dtype)


def jax_scales(storage: Storage, pool: Pool) -> tuple[jax.Array, jax.Array]:
    """Copies, by way of the host, so that the caller's tensors may change or go."""
    k, v = (scale.cpu().numpy().copy() for scale in pages.scales_of(storage, pool))
    return jax.device_put((k, v), dlpack.jax_device(storage.first.device))


def as_stored(storage: Storage) -> tuple[list[torch.Tensor], Pool]:
    """The cache as the row-major tensors that the kernels read, and their layout. Nothing is copied."""
    pool = pages.pool_of(storage)
    tensors = [x.view(torch.uint8) if pool.quantised else x for x in (storage.first, storage.second) if x is not None]
    found = _row_major(tensors, pool)
    if not found and len(tensors) == 2 and (fused := _fuse(tensors[0], tensors[1], pool)) is not None:
        found = _row_major([fused], dataclasses.replace(pool, kv_axis=0))
    if not found:
        raise ValueError(
            f"the cache has shape {pool.shapes[0]} and strides {tensors[0].stride()}, which is none of the layouts in "
            "memory, and it is never copied. Pass the whole allocation with layer=, or allocate it contiguously."
        )
    tensors, pool = found
    for tensor in tensors:
        dlpack.jax_device(tensor.device)
        dlpack.check_alignment("the cache", tensor, dlpack.KERNEL_ALIGNMENT[tensor.device.type])
    return tensors, pool


def _row_major(tensors: list[torch.Tensor], pool: Pool) -> tuple[list[torch.Tensor], Pool] | None:
    """The declared layout comes first, since an axis of size 1 fits several."""
    if all(tensor.is_contiguous() for tensor in tensors):
        return list(map(dlpack.row_major, tensors)), pool
    given = pool.axes
    for kv_axis in (None,) if pool.kv_axis is None else (pool.kv_axis, 1 - pool.kv_axis):
        for layout in pool.layout, "NHD" if pool.layout == "HND" else "HND":
            order = [given.index(axis) for axis in axis_names(layout, kv_axis, pool.num_layers is not None)]
            permuted = [tensor.permute(order) for tensor in tensors]
            if all(tensor.is_contiguous() for tensor in permuted):
                return list(map(dlpack.row_major, permuted)), dataclasses.replace(pool, layout=layout, kv_axis=kv_axis)
    return None


def _fuse(k: torch.Tensor, v: torch.Tensor, pool: Pool) -> torch.Tensor | None:
    """The tensor of which `k` and `v` are the halves, as after `kv.unbind(1)`, with that axis before the pages."""
    distance = v.storage_offset() - k.storage_offset()
    if k.untyped_storage().data_ptr() != v.untyped_storage().data_ptr() or k.stride() != v.stride() or distance <= 0:
        return None
    if k.shape != v.shape:
        return None
    at = pool.axes.index("page")
    return k.as_strided((*k.shape[:at], 2, *k.shape[at:]), (*k.stride()[:at], distance, *k.stride()[at:]))
