"""Time rivals in turn, so that a slow moment of the machine touches all of them."""

import statistics
import time
from collections.abc import Callable, Mapping

import jax


def interleaved[K](calls: Mapping[K, Callable[[], object]], rounds: int) -> dict[K, float]:
    """The median seconds of each call, after one warm-up. Each call must wait for its own result."""
    samples: dict[K, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in samples.items()}


def repeat(attend: Callable[[jax.Array], jax.Array], count: int, q: jax.Array) -> list[jax.Array]:
    """`count` calls in a row, as a model's layers make. The barriers keep XLA from merging them."""
    outs: list[jax.Array] = []
    for _ in range(count):
        q, outs = jax.lax.optimization_barrier((q, [*outs, attend(q)]))
    return outs
