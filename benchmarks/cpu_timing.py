"""Time calls on a CPU in turn, each with cold caches and with no other thread of the process running."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

type Call = Callable[[], object]  # it waits for its own result

MOST_ROUNDS = 11
FEWEST_ROUNDS = 3
_BUDGET_SECONDS = 4.0  # for one set of calls
_EVICTED_BYTES = 2**28  # far larger than a CPU's caches
_QUIET_SECONDS = 0.005  # longer than a scheduler's tick, at which the time of other threads is counted


def cold_medians(calls: Mapping[str, Call], rounds: int | None) -> dict[str, float]:
    """The median seconds of each call, which has run before. Without `rounds`, slow calls get fewer rounds."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + _BUDGET_SECONDS
    for done in range(rounds or MOST_ROUNDS):
        if rounds is None and done >= FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, call in calls.items():
            samples[name].append(_cold_seconds(call))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def fastest(forms: Mapping[str, Call], trials: int) -> str:
    """The name of the fastest way to do one thing. Only that way is then timed, so luck here does not count."""
    if len(forms) == 1:
        return next(iter(forms))
    for call in forms.values():
        call()
    seconds = [(_cold_seconds(call), name) for _ in range(trials) for name, call in forms.items()]
    return min(seconds)[1]


def wait_until_idle(timeout: float = 2.0) -> None:
    """A library's workers spin for a while after its call, and would take cores from the next library."""
    deadline = time.perf_counter() + timeout
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(_QUIET_SECONDS)
        if time.process_time() - before < _QUIET_SECONDS / 10:
            return
    raise TimeoutError(f"threads still spin {timeout} s after a call; is OMP_WAIT_POLICY or GOMP_SPINCOUNT set?")


def _cold_seconds(call: Call) -> float:
    wait_until_idle()
    _evictor()()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@functools.cache
def _evictor() -> Call:
    """Fills every core's caches with other data, on threads that sleep as soon as they finish."""
    threads = torch.get_num_threads()
    parts = np.array_split(np.ones(_EVICTED_BYTES // 4, np.uint32), threads)
    pool = ThreadPoolExecutor(threads)
    return lambda: list(pool.map(np.max, parts))
