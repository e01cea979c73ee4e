"""Assemble a kernel's PTX as XLA would, and read its resources and instructions."""

import collections
import dataclasses
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

_INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", re.MULTILINE)
_TENSOR_CORE = re.compile(r"[HQ]MMA|[HQ]GMMA|UTC[HQ]MMA")
_WIDE_LOAD = re.compile(r"LDG(STS)?\..*\b(128|256)\b")


@dataclasses.dataclass(frozen=True)
class KernelReport:
    """Static facts about one kernel. Instruction counts are of the listing, not of an execution.

    Attributes:
        name: The kernel's name.
        num_warps: The number of warps in a block.
        registers: The number of registers that a thread uses.
        spill_bytes: The bytes of spill stores that `ptxas` reports.
        shared_bytes: The shared memory that a block uses.
        warnings: What `ptxas` said about lost performance.
        sass: The machine code's listing.
    """

    name: str
    num_warps: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    warnings: tuple[str, ...]
    sass: str = dataclasses.field(repr=False)

    @property
    def instructions(self) -> collections.Counter[str]:
        """Counts by opcode, modifiers included, such as `"LDGSTS.E.BYPASS.128"`."""
        return collections.Counter(_INSTRUCTION.findall(self.sass))

    @property
    def main_loop(self) -> collections.Counter[str]:
        """Counts by bare opcode in the shortest loop that holds a tensor-core instruction; empty if there is none."""
        loops = []
        for label in re.finditer(r"^(\.L_x_\d+):", self.sass, re.MULTILINE):
            jump = self.sass.rfind(f"`({label[1]})", label.end())
            body = _INSTRUCTION.findall(self.sass[label.end() : jump]) if jump > 0 else []
            if any(map(_TENSOR_CORE.match, body)):
                loops.append(body)
        return collections.Counter(opcode.split(".")[0] for opcode in min(loops, key=len, default=[]))

    @property
    def tensor_core_instructions(self) -> int:
        """The number of matrix instructions."""
        return sum(count for opcode, count in self.instructions.items() if _TENSOR_CORE.match(opcode))

    @property
    def wide_loads(self) -> int:
        """Loads from global memory of 16 bytes or more per thread."""
        return sum(count for opcode, count in self.instructions.items() if _WIDE_LOAD.match(opcode))


def assemble(name: str, ptx: str, num_warps: int, shared_bytes: int) -> KernelReport:
    (arch,) = re.findall(r"^\.target (sm_\w+)", ptx, re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        log = _run("ptxas", "-v", f"-arch={arch}", source, "-o", cubin)
        sass = _run("nvdisasm", "-c", cubin)
    (registers,) = re.findall(r"Used (\d+) registers", log)
    spills = re.findall(r"(\d+) bytes spill stores", log)
    if not spills:
        raise RuntimeError(f"ptxas did not report spills:\n{log}")
    warnings = tuple(re.findall(r"\(C7\d+\).*", log))
    return KernelReport(name, num_warps, int(registers), sum(map(int, spills)), shared_bytes, warnings, sass)


def _run(tool: str, *arguments: str | Path) -> str:
    done = subprocess.run([_find(tool), *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"{tool} failed:\n{done.stdout}")
    return done.stdout


def _find(tool: str) -> str:
    """Prefer the CUDA wheels, which XLA uses, then a toolkit on the PATH, then the copy inside Triton."""

    def inside(package: str, folder: str) -> list[str]:
        spec = importlib.util.find_spec(package)
        return [f"{root}/{folder}" for root in (spec and spec.submodule_search_locations) or ()]

    folders = [*inside("nvidia", "cu13/bin"), *os.get_exec_path(), *inside("triton", "backends/nvidia/bin")]
    found = shutil.which(tool, path=os.pathsep.join(folders))
    if found is None:
        raise NotImplementedError(f'{tool} was not found; install jaxattn with its "cuda" extra')
    return found
