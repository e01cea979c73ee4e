"""A cache that Torch owns and writes, and JAX reads."""

from collections.abc import Callable
from typing import Any, overload

import jax
import numpy as np

from jaxattn.bridge import dlpack, readonly, streams, strides, trees
from jaxattn.cache import KVCache, LatentCache
from jaxattn.core.pool import Pool
from jaxattn.torch_common import arguments, pages
from jaxattn.torch_common.arguments import KV, Storage


@overload
def view_cache(
    tensor: KV,
    *,
    layout: str = ...,
    kv_axis: int | None = ...,
    v_head_dim: int | None = ...,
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
    v_head_dim: int | None = ...,
    dtype: Any = ...,
    k_scale: Any = ...,
    v_scale: Any = ...,
) -> Any: ...
def view_cache(
    tensor: Any,
    *,
    layout: str = "NHD",
    kv_axis: int | None = 1,
    v_head_dim: int | None = None,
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
        layout: `"NHD"` or `"HND"`, which swaps the token and head axes, or one of vLLM's orders of all layers.
        kv_axis: Where K and V lie: 0 (before the page axis), 1 (after it), -1 (side by side) or `None` (a pair).
        v_head_dim: With `kv_axis=-1`, how many of the last axis' columns are the value's. By default, half.
        dtype: The fp8 format of a uint8 tensor.
        k_scale: A scalar, or `[num_layers]`. A stored key times it is the real key.
        v_scale: The same for the values.

    Returns:
        The `KVCache`, or the same nest of them. If the tensor is a view of another layout, such as an HND shape on NHD
            memory, it has the layout of the memory. One of vLLM's strided layers gives a cache of that one layer, whose
            `data` is the whole allocation.

    Examples:
        >>> import torch
        >>> from jaxattn import bridge
        >>> cache = bridge.view_cache(torch.ones(4, 2, 16, 2, 64))
        >>> cache.num_pages, cache.page_size, cache.num_kv_heads, cache.head_dim
        (4, 16, 2, 64)
    """

    def describe(kv: Any) -> Storage:
        return arguments.storage(kv, layout, kv_axis, dtype, k_scale, v_scale, None, v_head_dim)

    return _view_each(describe, tensor, kv_axis, k_scale, v_scale)


@overload
def view_latent_cache(
    tensor: KV, *, latent_dim: int = ..., dtype: Any = ..., cache_scale: Any = ...
) -> LatentCache: ...
@overload
def view_latent_cache(tensor: Any, *, latent_dim: int = ..., dtype: Any = ..., cache_scale: Any = ...) -> Any: ...
def view_latent_cache(tensor: Any, *, latent_dim: int = 512, dtype: Any = None, cache_scale: Any = 1.0) -> Any:
    """A read-only `LatentCache` on the memory of a Torch cache. The rules of `view_cache` hold for it too.

    Args:
        tensor: The cache, in any form that `mla_attention` takes. A `(latent, rope)` tuple is one cache, and a list or
            a mapping holds several.
        latent_dim: How many of the last axis' columns are the latent's. For a pair, leave it out.
        dtype: The fp8 format of a uint8 tensor.
        cache_scale: A scalar, or `[num_layers]`. A stored number times it is the real one.

    Returns:
        The `LatentCache`, or the same nest of them.

    Examples:
        >>> import torch
        >>> from jaxattn import bridge
        >>> cache = bridge.view_latent_cache(torch.ones(4, 1, 16, 576))
        >>> cache.num_pages, cache.page_size, cache.latent_dim, cache.rope_dim
        (4, 16, 512, 64)
    """

    def describe(cache: Any) -> Storage:
        return arguments.latent_storage(cache, latent_dim, dtype, cache_scale, None)

    return _view_each(describe, tensor, -1, cache_scale)


def _view_each(describe: Callable[[Any], Storage], tensor: Any, kv_axis: int | None, *scales: Any) -> Any:
    tree = trees.plain(tensor)
    streams.refuse_capture(*jax.tree.leaves(tree), *scales)
    # As in the Torch calls, `[k, v]` is one cache, unless each of its tensors has both halves side by side.
    if tree is None or (kv_axis != -1 and trees.is_one_cache(tree, kv_axis=None)):
        return _view(describe(tree))
    return jax.tree.map(lambda kv: _view(describe(kv)), tree, is_leaf=lambda node: trees.is_one_cache(node, kv_axis))


def _view(storage: Storage) -> Any:
    declared = pages.pool_of(storage)
    tensors, pool, layer = strides.as_stored(storage, declared)
    index = None if layer is None else jax.device_put(np.int32(layer), dlpack.jax_device(storage.first.device))
    return readonly.cache_on([dlpack.to_jax(each) for each in tensors], pool, jax_scales(storage, declared), index)


def jax_scales(storage: Storage, pool: Pool) -> tuple[jax.Array, jax.Array]:
    """Copies, by way of the host, so that the caller's tensors may change or go."""
    k, v = (scale.cpu().numpy().copy() for scale in pages.scales_of(storage, pool))
    return jax.device_put((k, v), dlpack.jax_device(storage.first.device))
