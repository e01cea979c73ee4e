"""How the two frameworks share a GPU's memory.

XLA's default allocator never gives memory back. Without preallocation it takes regions whose sizes are powers of two,
and never smaller than the last, so a cache of 33 GiB costs 64, or all that JAX may have. The allocators that do not
round are slow ("platform") or abort where the driver lacks memory pools ("cuda_async"), and any choice holds for the
whole process. So the bridge keeps the default, and says when it has cost Torch much.
"""

import os
import warnings
from typing import Any

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_FRACTIONS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_TOLERATED = 0.1  # the part of JAX's limit that may lie idle without a warning
_OUR_FRAMES = (os.path.dirname(__file__),)  # a warning names the caller

_warned: set[Any] = set()


def leave_memory_for_torch() -> None:
    """JAX reads this when it starts, and otherwise takes 75% of each GPU at once."""
    if not _user_chose_a_share():
        os.environ[_PREALLOCATE] = "false"


def warn_if_idle(device: Any) -> None:
    """Warn, once for each JAX device, if JAX holds much of its memory without using it."""
    if device in _warned:
        return
    stats = device.memory_stats() or {}  # a CPU has none, nor has an allocator without a pool
    held, used, limit = (stats.get(name, 0) for name in ("pool_bytes", "bytes_in_use", "bytes_limit"))
    if held - used <= _TOLERATED * limit or _user_chose_a_share():
        return
    _warned.add(device)
    warnings.warn(
        f"JAX holds {held / 2**30:.1f} GiB of {device} and uses {used / 2**30:.1f}, and Torch cannot have the rest. "
        "JAX takes 75% of the GPU if it runs before jaxattn.bridge is imported, and otherwise grows in powers of two. "
        "Before JAX starts, set XLA_CLIENT_MEM_FRACTION to the share of the GPU that JAX needs.",
        RuntimeWarning,
        skip_file_prefixes=_OUR_FRAMES,
    )


def _user_chose_a_share() -> bool:
    """Turning preallocation off chooses none. These are the spellings of off that JAX knows."""
    preallocates = os.environ.get(_PREALLOCATE, "false") not in ("false", "False", "0")
    return preallocates or any(name in os.environ for name in _FRACTIONS)
