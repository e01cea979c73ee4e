"""The bridge's uses of private Torch and JAX interfaces."""

from typing import Any

import torch
from jaxlib import _jax
from torch.utils.dlpack import to_dlpack

_DLPACK_CPU = 1


def revoke(storage: torch.UntypedStorage, reason: str) -> None:
    """From now on, any access to the data of any tensor on `storage` raises a `RuntimeError` that gives `reason`."""
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, reason)


def forget_host_view(array: Any) -> None:
    """Drop what JAX remembers of an earlier `np.asarray`. In JAX 0.11 that can be a view, which defeats donation."""
    array._replace_with(array.addressable_data(0))


def import_from_host(tensor: torch.Tensor, device: Any) -> Any:
    """`jax.dlpack.from_dlpack(tensor, copy=False)`, without the Python that is most of its cost. It narrows nothing."""
    return _jax.dlpack_managed_tensor_to_buffer(to_dlpack(tensor), device, None, False, _DLPACK_CPU)
