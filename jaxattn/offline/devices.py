"""Descriptions of GPUs, from which XLA makes devices that can be compiled for but not run on."""

import functools
from typing import Any, NamedTuple

from jax.experimental import topologies

from jaxattn.backends.target import Gpu
from jaxattn.core import checks


class Card(NamedTuple):
    name: str
    gpu: Gpu
    threads_per_sm: int
    l2_mib: int
    memory_gib: int
    gb_per_second: int
    clock_ghz: float


CARDS = {
    "sm_80": Card("NVIDIA A100-SXM4-80GB", Gpu(80, 108), 2048, 40, 79, 2039, 1.41),
    "sm_89": Card("NVIDIA L40S", Gpu(89, 142), 1536, 96, 44, 864, 2.52),
    "sm_90": Card("NVIDIA H100 80GB HBM3", Gpu(90, 132), 2048, 50, 79, 3352, 1.98),
    "sm_100": Card("NVIDIA B200", Gpu(100, 148), 2048, 126, 178, 7672, 1.96),
    "sm_120": Card("NVIDIA GeForce RTX 5090", Gpu(120, 170), 1536, 96, 31, 1792, 2.41),
}
ARCHITECTURES = tuple(CARDS)
"""The names of the GPUs that can be described, from `"sm_80"` to `"sm_120"`."""


def card(arch: str) -> Card:
    found = CARDS.get(str(arch).removesuffix("a"))
    if found is None:
        raise ValueError(f"arch must be one of {', '.join(ARCHITECTURES)}; got {arch!r}")
    return found


def describe_gpu(arch: str = "sm_90") -> Any:
    """A JAX device that can be compiled for but not run on.

    Under `jax.default_device(it)`, jaxattn chooses its GPU kernels.

    Args:
        arch: One of `ARCHITECTURES`.

    Raises:
        NotImplementedError: JAX's CUDA plugin is not installed.
    """
    return _devices(card(arch), 1)[0]


def describe_gpus(count: int, arch: str = "sm_90") -> list[Any]:
    """Several devices like `describe_gpu`'s on one host, to make a mesh of.

    Args:
        count: The number of devices.
        arch: One of `ARCHITECTURES`.
    """
    return _devices(card(arch), checks.static_int("count", count, minimum=1))


@functools.cache
def _devices(card: Card, count: int) -> list[Any]:
    major, minor = divmod(card.gpu.capability, 10)
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    # XLA forms command buffers only if it is told the versions of the driver, the runtime and the toolkit.
    config = f"""
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        runtime_version {{ major: 13 }}
        dnn_version_info {{ major: 9 minor: 19 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
            driver_version: "13.0.0"
            runtime_version: "13.0.0"
            compile_time_toolkit_version: "13.0.0"
            core_count: {card.gpu.num_sms}
            fpus_per_core: 128
            clock_rate_ghz: {card.clock_ghz}
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: {card.threads_per_sm}
            block_dim_limit_x: {2**31 - 1}
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
            registers_per_block_limit: 65536
            registers_per_core_limit: 65536
            shared_memory_per_block: 49152
            shared_memory_per_block_optin: {card.gpu.shared_bytes}
            shared_memory_per_core: {card.gpu.shared_bytes + 1024}
            l2_cache_size: {card.l2_mib * 2**20}
            device_memory_size: {card.memory_gib * 2**30}
            memory_bandwidth: {card.gb_per_second * 10**9}
        }}
    """
    try:
        return topologies.get_topology_desc(platform="cuda", target_config=config, topology=f"1x1x{count}").devices
    except (NotImplementedError, RuntimeError) as error:
        raise NotImplementedError(
            f'compiling for a GPU needs JAX\'s CUDA plugin; install jaxattn with its "cuda" extra ({error})'
        ) from error
