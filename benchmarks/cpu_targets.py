"""The targets for attention on a CPU. Each is a ratio of two times from the same interleaved run."""

import dataclasses
import statistics
from collections.abc import Sequence

from benchmarks.workloads import CPU_WORKLOADS

MEMORY_BOUND = ("decode", "skewed", "window")
COMPUTE_BOUND = ("prefill",)
# Torch converts fp8 so slowly that this one workload would decide the mean.
IN_THE_MEAN = tuple(name for name, workload in CPU_WORKLOADS.items() if not workload.fp8)


@dataclasses.dataclass(frozen=True)
class Times:
    """The seconds of one workload in one dtype. None means not measured."""

    workload: str
    dtype: str
    default: float
    xla: float
    torch: float
    read: float
    peer: float | None = None
    matrix: float | None = None  # for the workload's products, at XLA's matrix rate


@dataclasses.dataclass(frozen=True)
class Verdict:
    """A ratio and its bounds. One that was not measured misses nothing."""

    name: str
    ratio: float | None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def missed(self) -> bool:
        if self.ratio is None:
            return False
        too_low = self.at_least is not None and self.ratio < self.at_least
        return too_low or (self.at_most is not None and self.ratio > self.at_most)

    def __str__(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        target = " and ".join(f"{words} {bound:.3g}" for words, bound in bounds.items() if bound is not None)
        if self.ratio is None:
            return f"{self.name:50}{'-':>8}  (target: {target}; not measured)"
        return f"{self.name:50}{self.ratio:8.2f}  (target: {target}; {'MISSED' if self.missed else 'met'})"


def verdicts(rows: Sequence[Times]) -> list[Verdict]:
    """On the default backend, for the workloads of one dtype."""
    found = [verdict for row in rows for verdict in _of_workload(row)]
    if rows[0].dtype == "bfloat16":
        found.append(Verdict("geometric mean without fp8: speed over Torch", mean_speed_up(rows), at_least=2.5))
    return found


def mean_speed_up(rows: Sequence[Times], rival: str = "default") -> float | None:
    """The geometric mean of the speed over Torch of one field of `Times`. None unless it ran every workload in it."""
    speed_ups = {row.workload: _ratio(row.torch, getattr(row, rival)) for row in rows}
    counted = [speed_up for name in IN_THE_MEAN if (speed_up := speed_ups.get(name)) is not None]
    return statistics.geometric_mean(counted) if len(counted) == len(IN_THE_MEAN) else None


def _of_workload(row: Times) -> list[Verdict]:
    name, memory_bound = row.workload, row.workload in MEMORY_BOUND
    found = [Verdict(f"{name}: speed over Torch", row.torch / row.default, at_least=3 if memory_bound else 1)]
    if memory_bound:
        found.append(Verdict(f"{name}: speed over the native peer", _ratio(row.peer, row.default), at_least=1.5))
        found.append(Verdict(f"{name}: time over reading its bytes", row.default / row.read, at_most=2))
    if name in COMPUTE_BOUND:
        found.append(Verdict(f"{name}: share of XLA's matrix rate", _ratio(row.matrix, row.default), at_least=0.85))
    return found


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or denominator is None else numerator / denominator
