"""Time rivals in turn, so that a slow moment of the machine touches all of them."""

import collections
import dataclasses
import functools
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax

_QUEUED = 4  # steps before each wait, so that the GPU does not idle while Python launches the next


@dataclasses.dataclass(frozen=True)
class TimedStep:
    """`launch` queues `layers` calls, and `wait` takes its result and returns when they have finished."""

    launch: Callable[[], Any]
    layers: int
    wait: Callable[[Any], object] = jax.block_until_ready

    def run(self, times: int = 1) -> Any:
        for _ in range(times):
            result = self.launch()
        self.wait(result)
        return result


@dataclasses.dataclass(frozen=True)
class Timing:
    """One layer's microseconds, by two clocks.

    The GPU's own times for its kernels hold nothing of the host. But their sum leaves out memory copies and the gaps
    between kernels, and counts twice where kernels overlap. The wall clock has the opposite faults.
    """

    elapsed_us: float
    kernels: dict[str, float] | None = None  # by name, where the profiler ran

    @property
    def us(self) -> float:
        """The device's time, or without a profiler the wall clock's."""
        return sum(self.kernels.values()) if self.kernels else self.elapsed_us

    @property
    def clock(self) -> str:
        return "device" if self.kernels else "wall"


def interleaved[K](calls: Mapping[K, Callable[[], object]], rounds: int) -> dict[K, float]:
    """The median seconds of each call, after one warm-up. Each call must wait for its own result."""
    samples: dict[K, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in samples.items()}


def measure[K](steps: Mapping[K, TimedStep], rounds: int, *, profile: bool) -> dict[K, Timing]:
    """If the profiler fails for one step, all get only the wall clock, so that they can still be compared."""
    queued = _QUEUED if rounds > 1 else 1
    seconds = interleaved({name: functools.partial(step.run, queued) for name, step in steps.items()}, rounds)
    kernels: dict[K, dict[str, float]] = {}
    if profile:
        try:
            kernels = _median_kernel_times(steps, rounds)
        except RuntimeError as error:
            warnings.warn(f"only the wall clock is used: {error}", RuntimeWarning, stacklevel=2)
    return {name: Timing(seconds[name] / queued / step.layers * 1e6, kernels.get(name)) for name, step in steps.items()}


def _median_kernel_times[K](steps: Mapping[K, TimedStep], rounds: int) -> dict[K, dict[str, float]]:
    samples: dict[K, list[dict[str, float]]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            samples[name].append(kernel_times(step))
    return {name: sorted(found, key=lambda us: sum(us.values()))[rounds // 2] for name, found in samples.items()}


def kernel_times(step: TimedStep) -> dict[str, float]:
    """One layer's microseconds in each kernel. CUPTI sees the whole process: Torch's kernels, and those in graphs."""
    from jax.experimental.mosaic.gpu import profiler

    # CUPTI stays attached, because CUDA graphs do not always survive its being detached and attached again.
    _, launches = profiler.Cupti(finalize=False).measure(_AlreadyCompiled(step), aggregate=False)()
    if len(launches or ()) < step.layers:
        raise RuntimeError(f"the profiler saw {len(launches or ())} kernels in a step of {step.layers} layers")
    totals: dict[str, float] = collections.defaultdict(float)
    for name, milliseconds in launches:
        totals[name] += milliseconds * 1e3 / step.layers
    return dict(totals)


@dataclasses.dataclass(frozen=True)
class _AlreadyCompiled:
    """JAX's profiler passes a function to `jax.jit` unless it has the methods of a `jax.stages.Wrapped`."""

    step: TimedStep

    def __call__(self) -> None:
        self.step.run()

    def lower(self) -> NoReturn:
        raise TypeError("a step can only be run")

    trace = lower
