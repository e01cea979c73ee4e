"""The device that a call is being compiled for."""

import dataclasses
from typing import Any

import jax

# Shared memory that one block may ask for, by compute capability. Others get the smallest.
_SHARED_BYTES = {80: 166_912, 87: 166_912, 90: 232_448, 100: 232_448, 103: 232_448, 110: 232_448}
_LEAST_SHARED_BYTES = 101_376


@dataclasses.dataclass(frozen=True)
class Gpu:
    capability: int  # 90 for sm_90
    num_sms: int

    @property
    def shared_bytes(self) -> int:
        return _SHARED_BYTES.get(self.capability, _LEAST_SHARED_BYTES)

    @property
    def roomy(self) -> bool:
        """Whether it has the larger shared memory of the data-centre chips."""
        return self.shared_bytes > _LEAST_SHARED_BYTES


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str  # "cpu", "gpu" or "tpu"
    name: str
    gpu: Gpu | None  # NVIDIA only


def committed_device(array: Any) -> Any:
    """The device that an array is bound to. None if JAX may move it, or if it is traced."""
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and array.committed:
        return next(iter(array.devices()))
    return None


def current_target(array: Any = None) -> Target:
    """The device of a mesh, or of an array that has one, as outside `jax.jit`; otherwise JAX's default device."""
    device = array.devices.flat[0] if isinstance(array, jax.sharding.Mesh) else committed_device(array)
    if device is None:
        device = jax.config.values["jax_default_device"]
        if device is None or isinstance(device, str):
            device = jax.local_devices(backend=device)[0]
    platform = "gpu" if device.platform in ("cuda", "rocm") else device.platform
    major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
    gpu = Gpu(int(major) * 10 + int(minor[0]), device.core_count) if major.isdigit() and minor else None
    return Target(platform, device.device_kind, gpu)
