"""The stages of `benchmarks.gpu_check` for shared prefixes and draft trees."""

import functools

import jax
import numpy as np

import jaxattn as ja
from benchmarks.gpu_run import Run, fields_of
from benchmarks.workloads import CASCADE, TREES
from jaxattn.offline.workloads import Workload
from jaxattn.tuning.layers import Layers
from jaxattn.tuning.timing import TimedStep

_TOLERANCE = 2e-2  # for each token: twice what either backend is allowed


def cascade(run: Run) -> None:
    """Beside plain attention on the same shared pages."""
    _compare(run, "cascade", run.sized(CASCADE))


def trees(run: Run) -> None:
    """Beside causal attention for as many tokens."""
    names = ["tree"] if run.small else list(TREES)
    for name in names:
        with run.attempt(name):
            _compare(run, name, run.sized(TREES[name]))


def _compare(run: Run, name: str, workload: Workload) -> None:
    layers = Layers(workload, run.layers)
    copies, batch = layers.arguments()
    steps = {}
    plain = functools.partial(ja.paged_attention, sliding_window=workload.sliding_window)
    for label, attend in ("ours", workload.attend), ("plain", plain):
        program = layers.compile(functools.partial(attend, backend=run.backend))
        steps[label] = TimedStep(functools.partial(program, copies, batch), layers.count)

    reference = functools.partial(ja.paged_attention, backend="xla", **workload.options)
    want = np.asarray(jax.jit(reference)(*copies[0], batch), np.float32)
    got = np.asarray(steps["ours"].run()[-1], np.float32)
    difference = float(np.max(np.linalg.norm(got - want, axis=(1, 2)) / np.linalg.norm(want, axis=(1, 2))))
    times = run.measure(steps)
    run.record(
        workload=name, difference_from_xla=difference, **fields_of(times["ours"]), plain=fields_of(times["plain"])
    )
    if not difference <= _TOLERANCE:
        raise AssertionError(f"{name} on {run.backend} differs from xla by {difference:.2g}")
