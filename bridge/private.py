"""The bridge's uses of private Torch and JAX interfaces."""

from typing import Any

import torch


def revoke(storage: torch.UntypedStorage, reason: str) -> None:
    """From now on, any access to the data of any tensor on `storage` raises a `RuntimeError` that gives `reason`."""
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, reason)


def forget_host_view(array: Any) -> None:
    """Drop what JAX remembers of an earlier `np.asarray`. In JAX 0.11 that can be a view, which defeats donation."""
    array._replace_with(array.addressable_data(0))
