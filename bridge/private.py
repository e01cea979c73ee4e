"""The bridge's uses of private Torch and JAX interfaces."""

import ctypes
import weakref
from typing import Any, NoReturn

import torch
from jaxlib import _jax
from torch.utils.dlpack import to_dlpack

_DLPACK_CPU = 1
_KEEPER = "_jaxattn_keeper"
# In a c10::StorageImpl, after the virtual table and the counts: the address, its deleter and the deleter's argument,
# the device, and the size.
_MEMORY_OFFSET, _MemoryWords = 16, ctypes.c_uint64 * 5


def revoke(storage: torch.UntypedStorage, reason: str) -> None:
    """From now on, any access to the data of any tensor on `storage` raises a `RuntimeError` that gives `reason`."""
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, reason)


def lasting_view(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the same host memory, which stays allocated whatever is done to `tensor` or to its storage.

    Holding the storage is not enough, since `share_memory_` and `resize_` free the memory under it. So a hidden storage
    takes over the memory, and `tensor`'s own holds a reference to that.
    """
    storage = tensor.untyped_storage()
    if storage.is_shared() or tensor.is_pinned():  # Torch knows these by their deleters, and unmaps neither to move it
        return tensor.detach()
    keeper: Any = getattr(storage, _KEEPER)() if hasattr(storage, _KEEPER) else None
    if keeper is None or keeper.data_ptr() != storage.data_ptr():
        keeper = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
        whole = tensor.new_empty(0, dtype=torch.uint8).set_(keeper)
        reference = torch.from_dlpack(to_dlpack(whole)).untyped_storage()
        _swap_memory(keeper, reference)  # in this order, `tensor` has its memory at every moment
        _swap_memory(keeper, storage)
        setattr(storage, _KEEPER, weakref.ref(keeper))
    return tensor.new_empty(0).set_(keeper, tensor.storage_offset(), tensor.shape, tensor.stride())


def growable_bytes(buffer: Any) -> torch.Tensor:
    """`torch.frombuffer` as uint8, except that `resize_` moves the tensor to new memory.

    Torch would raise only after it had changed the shape, and the next read would run past the buffer.
    """
    storage = torch.UntypedStorage(0, device="cpu")
    _swap_memory(storage, torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage())
    storage.resize_ = _refuse_resize  # type: ignore[method-assign]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _refuse_resize(size: int) -> NoReturn:
    raise RuntimeError(f"this storage is a SharedKVCache's memory, so it cannot be resized to {size} bytes")


def _swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Torch 2.11 has no `_swap_data_ptr_`, and the later one also swaps whether and how each storage can grow."""
    ours: Any = _MemoryWords.from_address(first._cdata + _MEMORY_OFFSET)
    theirs: Any = _MemoryWords.from_address(second._cdata + _MEMORY_OFFSET)
    for storage, words in (first, ours), (second, theirs):
        if (storage.data_ptr(), storage.nbytes()) != (words[0], words[-1]):
            raise RuntimeError(
                f"jaxattn does not know how Torch {torch.__version__} lays out a storage; upgrade jaxattn"
            )
    ours[:], theirs[:] = theirs[:], ours[:]  # no signal handler and no other thread runs within this line


def forget_failed_calls(jitted: Any) -> None:
    """If a signature's first call raised, JAX dispatches it in Python ever after. This keeps what was compiled."""
    jitted._clear_cache()


def forget_host_view(array: Any) -> None:
    """Drop what JAX remembers of an earlier `np.asarray`. In JAX 0.11 that can be a view, which defeats donation."""
    array._replace_with(array.addressable_data(0))


def import_from_host(tensor: torch.Tensor, device: Any) -> Any:
    """`jax.dlpack.from_dlpack(tensor, copy=False)`, without the Python that is most of its cost. It narrows nothing."""
    return _jax.dlpack_managed_tensor_to_buffer(to_dlpack(tensor), device, None, False, _DLPACK_CPU)
