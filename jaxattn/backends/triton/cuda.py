"""Compile a launch to PTX and hand it to XLA. This file adapts to the private interfaces of Triton and jaxlib."""

import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import triton
from jaxlib import gpu_triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from jaxattn.backends.fence import fence
from jaxattn.backends.target import Gpu
from jaxattn.backends.triton.launch import TRITON_LOCK, Launch, type_name

FFI_TARGET = "triton_kernel_call_ffi"
_ALIGNMENT = 16  # of every XLA buffer; jaxlib checks it at each launch


@dataclasses.dataclass(frozen=True)
class Binary:
    name: str
    ptx: str
    shared_bytes: int
    num_warps: int

    @functools.cached_property
    def label(self) -> str:
        """Names this kernel's calls in HLO and in profiles."""
        return f"{self.name}_{zlib.crc32(self.ptx.encode()):08x}"


BINARIES: dict[str, Binary] = {}  # everything compiled in this process, by label


def compile_launch(launch: Launch, gpu: Gpu) -> Binary:
    types = {name: "*" + type_name(x.dtype) for name, x in launch.pointers.items()}
    types |= {name: type_name(x.dtype) for name, x in launch.scalars.items()}
    signature = tuple((name, types.get(name, "constexpr")) for name in launch.kernel.arg_names)
    with TRITON_LOCK:
        constants = tuple(launch.compile_time.items())
        resources = launch.num_warps, launch.num_stages, launch.max_registers
        return _compile(launch.kernel, signature, constants, *resources, gpu.capability)


@functools.cache
def _compile(
    kernel: Any,
    signature: tuple[tuple[str, str], ...],
    constants: tuple[tuple[str, Any], ...],
    num_warps: int,
    num_stages: int,
    max_registers: int | None,
    capability: int,
) -> Binary:
    aligned = {(i,): [["tt.divisibility", _ALIGNMENT]] for i, (_, kind) in enumerate(signature) if kind[0] == "*"}
    options = {
        "num_warps": num_warps,
        "num_stages": num_stages,
        "maxnreg": max_registers,
        "enable_fp_fusion": True,
        "ptx_version": _ptx_version(capability),
    }
    source = ASTSource(kernel, dict(signature), dict(constants), aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    meta = compiled.metadata
    if meta.global_scratch_size or meta.profile_scratch_size:
        raise NotImplementedError(f"Triton gave {meta.name} scratch memory; turn Triton's instrumentation off")
    binary = Binary(meta.name, compiled.asm["ptx"], meta.shared, meta.num_warps)
    return BINARIES.setdefault(binary.label, binary)


def _ptx_version(capability: int) -> int:
    """The oldest that has our instructions. jaxlib assembles it with the first ptxas on the PATH, which may be old."""
    if capability < 100:
        return 84 if capability == 89 else 81  # sm_89's fp8 products came with 8.4
    return {100: 88, 120: 87}.get(capability, 90)  # sm_100's block-scaled products came with 8.8


def run(launch: Launch, gpu: Gpu) -> dict[str, jax.Array]:
    if not hasattr(gpu_triton, "TritonKernel"):
        raise NotImplementedError('JAX\'s CUDA plugin is missing; install jaxattn with its "cuda" extra')
    binary = compile_launch(launch, gpu)
    if binary.shared_bytes > gpu.shared_bytes:
        raise NotImplementedError(
            f"{binary.name} needs {binary.shared_bytes} bytes of shared memory, and sm_{gpu.capability} has "
            f'{gpu.shared_bytes}; use backend="xla"'
        )
    kernel = gpu_triton.TritonKernel(
        binary.name, binary.num_warps, 1, binary.shared_bytes, binary.ptx, "", gpu.capability
    )
    # jaxlib appends the two scratch pointers with which every Triton kernel's parameters end.
    parameters = [gpu_triton.create_array_parameter(0, _ALIGNMENT) for _ in launch.pointers]
    parameters += [gpu_triton.create_scalar_parameter(int(x), type_name(x.dtype)) for x in launch.scalars.values()]
    call = gpu_triton.TritonKernelCall(kernel, *(*launch.grid, 1, 1)[:3], parameters)
    opaque = zlib.compress(call.to_proto(binary.name, b""))
    results = launch.results
    ffi = jax.ffi.ffi_call(FFI_TARGET, list(results.values()), input_output_aliases=launch.aliases)
    spared = () if launch.aliases else launch.pools

    @jax.custom_batching.sequential_vmap
    def fenced(*operands: jax.Array) -> Sequence[jax.Array]:
        named = zip(launch.operands, operands, strict=True)
        return fence(ffi(*(x if name in spared else fence(x) for name, x in named), opaque=opaque))

    with jax.named_scope(binary.label):
        return dict(zip(results, fenced(*launch.operands.values()), strict=True))
