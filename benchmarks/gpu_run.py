"""What a stage of `benchmarks.gpu_check` is told, and how it saves its results."""

import contextlib
import dataclasses
import json
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.gpu_plan import Task
from jaxattn.backends.registry import BACKENDS, BackendName
from jaxattn.offline.workloads import Workload
from jaxattn.tuning.timing import TimedStep, Timing, measure


def append(path: Path, **fields: Any) -> str:
    line = json.dumps(fields)
    with path.open("a") as file:
        print(line, file=file)
    return line


def read(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def fields_of(timing: Timing) -> dict[str, Any]:
    return {"layer_us": timing.us, "clock": timing.clock, "elapsed_us": timing.elapsed_us}


def speed_up(ours: Timing, rivals: list[Timing]) -> float:
    """Over the best rival, by whichever clock is less in our favour."""
    ratios = [rival.elapsed_us / ours.elapsed_us for rival in rivals]
    ratios += [rival.us / ours.us for rival in rivals if rival.clock == ours.clock]
    return min(ratios)


@dataclasses.dataclass
class Run:
    out: Path
    task: Task
    dry: bool = False  # the interpreters, on a CPU
    emulated: bool = False  # the compiled kernels, on something that only acts as a GPU
    without_profiler: bool = False
    failures: list[str] = dataclasses.field(default_factory=list)

    @property
    def small(self) -> bool:
        return self.dry or self.emulated

    @property
    def profile(self) -> bool:
        return not (self.small or self.without_profiler)

    @property
    def backend(self) -> BackendName:
        assert self.task.backend is not None
        row = BACKENDS[self.task.backend]
        return row.interpreter if self.dry and row.interpreter else row.name

    @property
    def layers(self) -> int:
        return 2 if self.small else 32

    @property
    def results(self) -> Path:
        return self.out / "results.jsonl"

    @property
    def label(self) -> dict[str, Any]:
        """What each of its records starts with."""
        backend = self.backend if self.task.backend else None
        mode = {"dry_run": self.dry, "emulated": self.emulated, "not_a_timing": self.small}
        return {"stage": self.task.stage, "backend": backend, **mode}

    def record(self, **result: Any) -> None:
        print(append(self.results, **self.label | result), flush=True)

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """An error inside is recorded and fails the stage, which still goes on to its other work."""
        try:
            yield
        except Exception:
            self.failures.append(what)
            self.record(failed=what, error=traceback.format_exc())

    def sized(self, workload: Workload) -> Workload:
        return workload.shrunk() if self.small else workload

    def measure[K](self, steps: Mapping[K, TimedStep]) -> dict[K, Timing]:
        return measure(steps, 1 if self.small else 5, profile=self.profile)
