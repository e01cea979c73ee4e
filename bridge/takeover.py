"""Which JAX caches and Torch tensors a `SharedKVCache` can take over, and how a takeover is undone."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from jaxattn.bridge import allocation, dlpack, program, streams
from jaxattn.bridge.readonly import ReadOnly
from jaxattn.bridge.views import jax_scales
from jaxattn.cache import KVCache, LatentCache
from jaxattn.cache.paged import PooledCache
from jaxattn.core import checks
from jaxattn.torch_common import pages
from jaxattn.torch_common.arguments import Storage


def check_caches(tree: Any) -> list[PooledCache]:
    """The caches of a pytree, once it is known that JAX can donate their arrays and Torch can view them."""
    caches = jax.tree.leaves(tree, is_leaf=program.is_cache)
    if not caches or not all(map(program.is_cache, caches)):
        found = ", ".join(sorted({type(cache).__name__ for cache in caches})) or repr(tree)
        raise TypeError(
            f"cache must be a KVCache or a LatentCache, or a pytree of them, got {found}; "
            "for Torch's, see SharedKVCache.adopt"
        )
    if any(isinstance(cache, ReadOnly) for cache in caches):
        raise ValueError("Torch owns a cache from view_cache, so JAX cannot take it over; use SharedKVCache.adopt")
    for pool in program.split(tree)[0]:
        if checks.is_traced(pool) or not isinstance(pool, jax.Array):
            raise TypeError(f"cache.data must be JAX arrays, outside jax.jit; got {type(pool).__name__}")
        if pool.is_deleted():
            raise ValueError("cache has been donated, or taken over by another SharedKVCache; use that one")
        if not pool.size:
            raise ValueError(f"a shared cache needs at least one page, got shape {pool.shape}")
        if "host" in str(pool.sharding.memory_kind) and next(iter(pool.devices())).platform != "cpu":
            raise ValueError("cache is in pinned host memory; put it on the GPU, or on the CPU device")
        if tuple(pool.format.layout.major_to_minor) != tuple(range(pool.ndim)):  # type: ignore[attr-defined]
            raise ValueError("cache.data must be row-major in memory; for a Torch tensor, use SharedKVCache.adopt")
    return caches


def give_back(caches: Sequence[PooledCache], pools: Sequence[jax.Array]) -> None:
    """Put `pools` into the caller's caches, whose arrays were consumed. Only a change in place can do that."""
    for given, survivor in zip(caches, program.join(pools, program.split(list(caches))[1]), strict=True):
        object.__setattr__(given, "data", survivor.data)


def zeros_like(storage: Storage) -> PooledCache:
    """An empty JAX cache into which a Torch one can be copied."""
    pool, device = pages.pool_of(storage), dlpack.jax_device(storage.first.device)
    scales = jax_scales(storage, pool)
    arrays = [jnp.zeros(shape, pool.storage_dtype, device=device) for shape in pool.shapes]
    data = arrays[0] if storage.second is None else (arrays[0], arrays[1])
    if pool.latent:
        return LatentCache(data, scales[0], pool.k.width, pool.dtype)
    return KVCache._of(pool, data, scales, None)


def check_adoptable(tensors: Sequence[torch.Tensor]) -> None:
    """The tensors must be all that views their storage, since any other view would be left behind."""
    sizes: dict[torch.UntypedStorage, int] = {}
    for tensor in tensors:
        if tensor.requires_grad:
            raise ValueError("tensor requires grad, but a cache is written in place; use requires_grad_(False)")
        sizes[tensor.untyped_storage()] = sizes.get(tensor.untyped_storage(), 0) + tensor.nbytes
    for storage, size in sizes.items():
        if size != storage.nbytes():
            raise ValueError(
                f"the tensors hold {size} bytes of a storage of {storage.nbytes()}, whose other views would go stale; "
                "adopt the whole allocation, once, or a clone"
            )
        if allocation.is_shared(storage):
            raise ValueError("tensor already views a SharedKVCache; use that one")
    for device in {tensor.device for tensor in tensors}:
        streams.finish(device)  # a step may still hold an import that its caller has dropped
    if dlpack.has_import(tensors):
        raise ValueError("a result of view_cache or to_jax still views tensor, and would go stale; drop it first")
