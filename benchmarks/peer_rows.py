"""One kernel's main loop, as a row of the tables that `benchmarks.peer` prints."""

import collections
import dataclasses
import functools

from benchmarks.sass_loops import CLASSES, Counts, classify, loops
from jaxattn import offline
from jaxattn.backends.registry import BackendName
from jaxattn.offline.machine_code import KernelReport
from jaxattn.offline.workloads import Workload

KEYS = 128  # counts are scaled to this many keys of one KV head
MOST_INSTRUCTIONS = 1.10


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    kernel: KernelReport
    keys: int  # in one iteration
    compute: Counts  # one iteration, summed over the warps that run it
    loader: Counts  # the same, where other warps load
    bytes_in_flight: int

    def issued(self, *roles: Counts) -> dict[str, float]:
        totals = dict.fromkeys(CLASSES, 0.0)
        for opcode, count in sum(roles, collections.Counter()).items():
            totals[classify(opcode)] += count * KEYS / self.keys
        return totals

    def non_matrix(self, *roles: Counts) -> float:
        return sum(count for name, count in self.issued(*roles).items() if name != "matrix")

    @property
    def non_matrix_in_all(self) -> float:
        return self.non_matrix(self.compute, self.loader)

    def __str__(self) -> str:
        counts = *self.issued(self.compute, self.loader).values(), self.non_matrix_in_all, self.non_matrix(self.compute)
        sizes = self.kernel.registers, self.kernel.shared_bytes / 1024, self.bytes_in_flight / 1024
        return "| " + " | ".join([self.name, *(f"{round(x):,}" for x in (*counts, *sizes))]) + " |"


def loops_with(kernel: KernelReport, marker: str, count: int | None = None) -> list[Counts]:
    """Where `count` is given, the loops that hold just that many of the marker: one tile's worth."""
    found = [loop for loop in loops(kernel.sass, marker) if count in (None, loop[marker])]
    if not found:
        raise RuntimeError(f"{kernel.name} has no loop with {count or 'any'} {marker}")
    return found


def times(warps: int, loop: Counts) -> Counts:
    return collections.Counter({opcode: warps * count for opcode, count in loop.items()})


def table(*rows: Row) -> str:
    columns = ["", *CLASSES, "non-matrix", "without loaders", "registers", "shared KiB", "KiB in flight"]
    head = "| " + " | ".join(columns) + " |\n|---" + "|--:" * (len(columns) - 1) + "|"
    return "\n".join([head, *map(str, rows)])


def compiled(workload: Workload, backend: BackendName, prefix: str) -> KernelReport:
    """The last kernel of the workload's step whose name begins so."""
    report = offline.report(functools.partial(workload.step, backend=backend), *workload.shapes(), donate_argnums=1)
    return [kernel for kernel in report.kernels if kernel.name.startswith(prefix)][-1]
