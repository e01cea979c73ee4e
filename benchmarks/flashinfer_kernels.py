"""Build the kernels that FlashInfer launches on an H100, without a GPU, and read their resources.

The problem is bf16, head size 128, GQA group 4, page size 16, with no window and no soft cap; or MLA with DeepSeek's
sizes. FlashInfer generates the sources and the nvcc command. Its own dispatcher then runs against a stand-in for the
CUDA runtime, which describes an H100 and prints the launch: the kernel's name, its threads and its dynamic shared
memory.
"""

import dataclasses
import importlib.metadata
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from jaxattn.offline import machine_code
from jaxattn.offline.machine_code import KernelReport

HEAD_SIZE, GROUP, PAGE_SIZE = 128, 4, 16
LATENT_SIZE, ROPE_SIZE = 512, 64
_SM_REGISTERS = 65536
_SM_WARPS = 64
_SM_BLOCKS = 32
_SM_SHARED = 228 * 1024
_RESERVED_SHARED = 1024


@dataclasses.dataclass(frozen=True)
class PeerKernel:
    """One of FlashInfer's kernels, as launched on an H100."""

    report: KernelReport
    tile_rows: int  # (token, query head) pairs per block.
    tile_keys: int  # Keys per iteration of a block's main loop, before any unrolling.
    stages: int  # Buffers for K, and as many for V unless they are the same.
    blocks_per_sm: int
    bytes_in_flight: int  # The most K and V that one SM can have requested and not yet consumed.


@dataclasses.dataclass(frozen=True)
class _Recipe:
    backend: str
    source: str  # The generated file that instantiates the dispatcher.
    instance: str  # A pattern that picks one of its instantiations.
    call: str  # C++ that calls it, as `dispatch`.
    template: str  # The template whose arguments give the tile,
    tile: Callable[..., tuple[int, int, int]]  # as rows, keys and stages.
    bytes_per_key: int = 2 * HEAD_SIZE * 2  # K and V, in bf16.
    # For a source that instantiates nothing by name, and links only to Python: the header that has the dispatcher.
    # Then `instance` is the dispatcher itself.
    header: str | None = None


_RECIPES = {
    # The planner shares one schedule between heads only beyond 4,096 query tiles.
    "prefill": _Recipe(
        "fa3",
        "batch_prefill_paged_sm90_kernel_mask_1.cu",
        r"SAME_SCHEDULER_FOR_ALL_HEADS=\*/false",
        "PagedParams p{}; p.num_qo_heads = GROUP; p.num_kv_heads = 1; p.page_size = PAGE; dispatch(p, false, 0);",
        "AttentionKernelTraits",
        lambda tma, qk_size, vo_size, rows, keys, stages, *_: (rows, keys, stages),
    ),
    "decode": _Recipe(
        "decode",
        "batch_decode_kernel.cu",
        "",
        "Params p{}; p.num_qo_heads = GROUP; p.paged_kv.num_heads = 1; dispatch(p, 0, 0, false, 0);",
        "BatchDecodeWithPagedKVCacheKernel",
        lambda rope, stages, keys, vector, x, y, z, *_: (y, keys * y * z, stages),
    ),
    # With one token per request the wrapper asks for no mask. K and V have one buffer each.
    "tensor-core decode": _Recipe(
        "fa2",
        "batch_prefill_paged_kernel_mask_0.cu",
        r"CTA_TILE_Q=\*/16,",
        "PagedParams p{}; p.num_qo_heads = GROUP; p.paged_kv.num_heads = p.padded_batch_size = 1;"
        " dispatch(p, 0, 0, false, 0);",
        "KernelTraits",
        lambda mask, rows, q_mmas, kv_mmas, qk_mmas, vo_mmas, q_warps, kv_warps, *_: (rows, 16 * kv_mmas * kv_warps, 1),
    ),
    # One kernel serves every number of heads. Decode asks for no mask.
    "MLA": _Recipe(
        "mla",
        "batch_mla_sm90_run.cu",
        f"mla::BatchMLAPageAttentionHopper<MaskMode::kNone, {LATENT_SIZE}, {ROPE_SIZE},"
        " MLAParams<nv_bfloat16, nv_bfloat16, nv_bfloat16, int32_t>>",
        "dispatch({}, 1, 132, 0);",
        "HopperKernelTraits",
        lambda causal, stages, latent_size, rope_size, rows, keys, *_: (rows, keys, stages),
        bytes_per_key=(LATENT_SIZE + ROPE_SIZE) * 2,
        header="flashinfer/attention/mla_hopper.cuh",
    ),
}

# FlashInfer reads its environment when it is imported, so it gets a process of its own.
_GENERATE = f"""
import json, sys, torch
from flashinfer.jit.attention import modules
problem = *[torch.bfloat16] * 3, torch.int32, {HEAD_SIZE}, {HEAD_SIZE}, 0, False, False
if sys.argv[1] == "decode":
    spec = modules.gen_batch_decode_module(*problem)
elif sys.argv[1] == "mla":
    spec = modules.gen_batch_mla_module("fa3", *problem[:4], {LATENT_SIZE}, {ROPE_SIZE}, False)
elif sys.argv[1] == "fa2":
    spec = modules._gen_batch_prefill_primary_module("fa2", *problem, False)
else:
    spec = modules.gen_batch_prefill_module("fa3", *problem, False)
print(json.dumps(spec.get_compile_commands()))
"""

# The linker's --wrap sends the dispatcher's runtime calls here.
_RUNTIME = f"""
#include <cstdio>
#include <map>
constexpr int GROUP = {GROUP}, PAGE = {PAGE_SIZE};
static auto& kernel_names() {{ static std::map<const void*, const char*> names; return names; }}
extern "C" {{
void __wrap___cudaRegisterFunction(void**, const void* stub, const char* name) {{ kernel_names()[stub] = name; }}
int __wrap_cudaGetDevice(int* device) {{ return *device = 0; }}
int __wrap_cudaFuncSetAttribute() {{ return 0; }}
int __wrap_cudaDeviceGetAttribute(int* value, int attribute) {{
  *value = std::map<int, int>{{
      {{cudaDevAttrComputeCapabilityMajor, 9}}, {{cudaDevAttrComputeCapabilityMinor, 0}},
      {{cudaDevAttrMultiProcessorCount, 132}}, {{cudaDevAttrMaxSharedMemoryPerMultiprocessor, {_SM_SHARED}}},
      {{cudaDevAttrMaxSharedMemoryPerBlockOptin, {_SM_SHARED - _RESERVED_SHARED}}}}}.at(attribute);
  return 0;
}}
int __wrap_cudaLaunchKernel(const void* stub, dim3, dim3 block, void**, size_t shared) {{
  std::printf("launch %s %u %zu\\n", kernel_names().at(stub), block.x * block.y * block.z, shared);
  return 0;
}}
int __wrap_cudaLaunchCooperativeKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared) {{
  return __wrap_cudaLaunchKernel(stub, grid, block, arguments, shared);
}}
}}
"""


def build(folder: Path, name: str) -> PeerKernel:
    """Describe a kernel of the installed FlashInfer. If `folder` lacks it, it is compiled, which can take minutes."""
    try:
        version = importlib.metadata.version("flashinfer-python")
    except importlib.metadata.PackageNotFoundError:
        raise RuntimeError("FlashInfer was not found; `make peer` installs it") from None
    recipe, stem = _RECIPES[name], folder.resolve() / version / name.replace(" ", "-")
    if not stem.with_suffix(".log").exists():
        _compile(recipe, stem)
    return _describe(name, recipe, stem)


def _compile(recipe: _Recipe, stem: Path) -> None:
    """Write the translation unit's `.cubin` and then, to mark it complete, a `.log` of ptxas and of the launch."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"WORKSPACE_BASE": scratch, "CUDA_ARCH_LIST": "9.0a", "NO_DOWNLOAD": "1", "JIT_DEBUG": "0"}
        environment = {f"FLASHINFER_{key}": value for key, value in settings.items()}
        commands = json.loads(_run(sys.executable, "-c", _GENERATE, recipe.backend, **environment).splitlines()[-1])
        command = _one([c["command"] for c in commands if Path(c["file"]).name == recipe.source], recipe.source)
        nvcc, _, source, *flags, _, _ = shlex.split(command)  # nvcc -c SOURCE FLAGS -o OBJECT
        if shutil.which(nvcc) is None:
            raise RuntimeError(f"{nvcc} was not found; set CUDA_HOME to a CUDA toolkit")

        probe = Path(scratch, "probe")
        probe.with_suffix(".cu").write_text(_probe_source(recipe, source))
        flags += [f"-Xlinker=--wrap={function}" for function in re.findall(r"__wrap_(\w+)", _RUNTIME)]
        # This header of test helpers is included but never used, and needs cuRAND, which a slim toolkit lacks.
        unused = Path(scratch, "cutlass/util/reference/device/tensor_fill.h")
        unused.parent.mkdir(parents=True)
        unused.touch()
        log = _run(
            nvcc, f"-I{scratch}", *flags, "-Xptxas=-v", "--keep", "--keep-dir", scratch, f"{probe}.cu", "-o", probe
        )
        log += _run(probe, CUDA_VISIBLE_DEVICES="")
        cubins = Path(scratch).glob("probe*.cubin")  # the device linker leaves an empty one too
        shutil.copy(max(cubins, key=lambda path: path.stat().st_size), stem.with_suffix(".cubin"))
    stem.with_suffix(".sass").unlink(missing_ok=True)
    stem.with_suffix(".log").write_text(log)


def _probe_source(recipe: _Recipe, source: str) -> str:
    """A program that calls the dispatcher once."""
    instance = recipe.instance
    if recipe.header is None:
        instances = re.findall(r"template cudaError_t\s+(\w+\s*<[^;]*>)\(", Path(source).read_text())
        instance = _one([text for text in instances if re.search(recipe.instance, text)], f"dispatcher in {source}")
    main = f"int main() {{ using namespace flashinfer; auto dispatch = {instance}; {recipe.call} }}"
    return f'#include "{recipe.header or source}"\n{_RUNTIME}\n{main}\n'


def _describe(name: str, recipe: _Recipe, stem: Path) -> PeerKernel:
    log, listing = stem.with_suffix(".log").read_text(), stem.with_suffix(".sass")
    symbol, threads, dynamic = _one(re.findall(r"^launch (\w+) (\d+) (\d+)$", log, re.MULTILINE), f"{name} launch")
    if not listing.exists():
        sections = re.split(r"(?m)^(?=//-+ \.)", machine_code._run("nvdisasm", "-c", stem.with_suffix(".cubin")))
        listing.write_text(_one([text for text in sections if f"\n.text.{symbol}:" in text], f"{name} kernel"))

    usage = rf"properties for {symbol}\n.* (\d+) bytes spill stores.*\n.*Used (\d+) registers(?:.* (\d+) bytes smem)?"
    spills, registers, static = (int(n or 0) for n in _one(re.findall(usage, log), f"ptxas report for {name}"))
    warnings = tuple(line for line in re.findall(r"\(C7\d+\).*", log) if symbol in line)
    warps, shared = int(threads) // 32, static + int(dynamic)
    report = KernelReport(f"FlashInfer {name}", warps, registers, spills, shared, warnings, listing.read_text())

    demangled = _run("c++filt", "--no-recurse-limit", symbol)
    arguments = _one(re.findall(rf"::{recipe.template}<([^<>]*)", demangled)[:1], f"{recipe.template} in {symbol}")
    values = re.findall(r"\b(\d+|true|false)[ul]*,", arguments)
    rows, keys, stages = recipe.tile(*map(json.loads, values))
    blocks = _blocks_per_sm(report)
    return PeerKernel(
        report,
        tile_rows=rows,
        tile_keys=keys,
        stages=stages,
        blocks_per_sm=blocks,
        bytes_in_flight=blocks * stages * keys * recipe.bytes_per_key,
    )


def _blocks_per_sm(report: KernelReport) -> int:
    """Each quarter of an SM hands out registers 256 at a time, and shared memory comes in 128 bytes."""
    warps = 4 * (_SM_REGISTERS // 4 // (256 * math.ceil(report.registers / 8)))
    shared = 128 * math.ceil((report.shared_bytes + _RESERVED_SHARED) / 128)
    return min(min(warps, _SM_WARPS) // report.num_warps, _SM_SHARED // shared, _SM_BLOCKS)


def _one[T](found: list[T], what: str) -> T:
    if len(found) != 1:
        raise RuntimeError(f"expected one {what} in FlashInfer's build, found {len(found)}")
    return found[0]


def _run(*command: str | Path, **environment: str) -> str:
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed while building FlashInfer's kernels:\n{done.stdout}{done.stderr}")
    return done.stderr + done.stdout
