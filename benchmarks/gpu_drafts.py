"""The stages of `benchmarks.gpu_check` for shared prefixes and draft trees."""

import dataclasses
import functools

import jax
import numpy as np

from benchmarks.gpu_run import Run, fields_of
from jaxattn.offline.workloads import CASCADE, TREES, Workload
from jaxattn.tuning.layers import Layers
from jaxattn.tuning.timing import Step

_TOLERANCE = 2e-2  # for each token: twice what either backend is allowed


def cascade(run: Run) -> None:
    """Beside plain attention on the same shared pages."""
    _compare(run, "cascade", run.sized(CASCADE))


def trees(run: Run) -> None:
    """Beside causal attention for as many tokens."""
    for name in list(TREES)[: 1 if run.small else None]:
        with run.attempt(name):
            _compare(run, name, run.sized(TREES[name]))


def _compare(run: Run, name: str, workload: Workload) -> None:
    layers = Layers(workload, run.layers)
    copies, batch = layers.arguments()
    steps = {}
    for label, each in {"ours": workload, "plain": dataclasses.replace(workload, shared_keys=0, tree=False)}.items():
        program = layers.compile(functools.partial(each.attend, backend=run.backend))
        steps[label] = Step(functools.partial(program, copies, batch), layers.count)

    reference = functools.partial(dataclasses.replace(workload, shared_keys=0).attend, backend="xla")
    want = np.asarray(jax.jit(reference)(*copies[0], batch), np.float32)
    got = np.asarray(steps["ours"].run()[-1], np.float32)
    difference = float(np.max(np.linalg.norm(got - want, axis=(1, 2)) / np.linalg.norm(want, axis=(1, 2))))
    times = run.measure(steps)
    run.record(
        workload=name, difference_from_xla=difference, **fields_of(times["ours"]), plain=fields_of(times["plain"])
    )
    if not difference <= _TOLERANCE:
        raise AssertionError(f"{name} on {run.backend} differs from xla by {difference:.2g}")
