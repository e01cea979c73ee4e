"""Let JAX start on a machine that has its CUDA plugin but no NVIDIA driver, as when compiling for a described GPU."""

import os

_DRIVER_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")


def skip_cuda_version_check() -> None:
    """Without a driver that check can only fail: with a traceback, or with CUPTI 13.2 by crashing the process."""
    if not any(map(os.path.exists, _DRIVER_FILES)):
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
