"""Memory that JAX owns and updates by donation, and that Torch reaches by its address.

Donating an array that has a live export copies it on a CPU and raises on a GPU, and a CPU copies an import too. A
tensor built on the bare address is invisible to JAX, so donation stays in place.
"""

import ctypes
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import torch

from jaxattn.bridge import dlpack, private, streams

# An attribute of each view's storage. A WeakSet would run Python as a view dies, where an interrupt is swallowed.
_ALLOCATION = "_jaxattn_allocation"
_pass_through = jax.jit(jax.lax.optimization_barrier, donate_argnums=0)


class InUseError(ValueError):
    """Arrays could not be taken over. `survivors` hold their contents, since the attempt may have consumed them."""

    def __init__(self, survivors: Sequence[jax.Array]) -> None:
        super().__init__(
            "something else still views the cache's memory, so JAX would update a copy of it. Drop every Torch or "
            "NumPy view of cache.data and try again; the cache that you passed is still usable. If the memory is a "
            "Torch tensor's, use SharedKVCache.adopt(tensor); if it is a NumPy array's, copy it with jnp.array."
        )
        self.survivors = survivors


class Allocation:
    """`arrays` is replaced after each donation, and `addresses` never changes. Every view keeps this object alive."""

    def __init__(self, arrays: Sequence[jax.Array]) -> None:
        """Consumes `arrays`. Call it through `program.donate`."""
        self.owner: weakref.ref[Any] | None = None  # the SharedKVCache
        devices = {device for array in arrays for device in array.devices()}
        if len(devices) > 1:
            raise ValueError(f"a shared cache must be on one device, got {sorted(map(str, devices))}")
        self.jax_device, self.device = devices.pop(), dlpack.torch_device("the cache", arrays[0])
        streams.refuse_capture(self.device)
        if any(dlpack.is_import(array) or dlpack.is_exported(array) for array in arrays):
            raise InUseError(arrays)
        self.addresses = [array.unsafe_buffer_pointer() for array in arrays]
        if len(set(self.addresses)) < len(arrays):
            raise ValueError("the cache holds one array twice, so a write to one part would change the other")
        streams.finish(self.device)  # Torch may still be using a view that has just been dropped
        for array in arrays:
            private.forget_host_view(array)
        try:  # Unlike an export, a donation also waits for whatever is still reading the arrays.
            self.arrays: list[jax.Array] = _pass_through(jax.device_put(list(arrays), self.jax_device))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "external reference" not in str(error):  # a GPU refuses where a CPU copies
                raise
            raise InUseError(arrays) from error
        if not self.settle():
            raise InUseError(self.arrays)
        self.order = streams.Order(self.device)

    def __del__(self) -> None:
        if hasattr(self, "order") and not sys.is_finalizing():
            self.order.drain(self.arrays)

    def settle(self) -> bool:
        """Whether the arrays are where they always were. On a CPU, which has no streams, this waits for them."""
        if self.device.type == "cpu":
            jax.block_until_ready(self.arrays)
        return [array.unsafe_buffer_pointer() for array in self.arrays] == self.addresses

    def view(self, index: int, dtype: torch.dtype) -> torch.Tensor:
        """A tensor on one array's memory, with a storage of its own that can be revoked."""
        address, array = self.addresses[index], self.arrays[index]
        with torch.inference_mode(False):
            if self.device.type == "cpu":
                memory: Any = (ctypes.c_uint8 * array.nbytes).from_address(address)
                memory.owner = self
                flat = private.growable_bytes(memory)
            else:
                flat = torch.as_tensor(_DeviceBytes(address, array.nbytes, self), device=self.device)
            if flat.data_ptr() != address:
                raise RuntimeError(f"Torch copied the cache instead of viewing it on {self.device}")
            setattr(flat.untyped_storage(), _ALLOCATION, weakref.ref(self))
            return flat.view(dtype).view(array.shape)


def is_shared(storage: torch.UntypedStorage) -> bool:
    """Whether `storage` is a view of a `SharedKVCache` that still exists."""
    allocation = getattr(storage, _ALLOCATION)() if hasattr(storage, _ALLOCATION) else None
    return bool(allocation and allocation.owner and allocation.owner())


class _DeviceBytes:
    """Version 2 of the interface has no stream, so Torch synchronises nothing."""

    def __init__(self, address: int, size: int, owner: Allocation) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
