"""The stages of `benchmarks.gpu_check` for shared prefixes and draft trees."""

import dataclasses
import functools

import jax

from benchmarks.gpu_stages import Run
from jaxattn.offline.workloads import CASCADE, TREES, Workload
from jaxattn.tuning.timing import repeat

_TOLERANCE = 2e-2  # for each token: twice what either backend is allowed


def cascade(run: Run) -> None:
    """Beside plain attention on the same shared pages."""
    _compare(run, "cascade", run.sized(CASCADE))


def trees(run: Run) -> None:
    """Beside causal attention for as many tokens."""
    for name in list(TREES)[: 1 if run.dry else None]:
        _compare(run, name, run.sized(TREES[name]))


def _compare(run: Run, name: str, workload: Workload) -> None:
    arguments, plain = workload.arguments(), dataclasses.replace(workload, shared_keys=0, tree=False)

    def step(workload: Workload, backend: str, count: int, q: jax.Array, *rest: object) -> list[jax.Array]:
        return repeat(lambda q: workload.attend(q, *rest, backend=backend), count, q)  # type: ignore[arg-type]

    reference = dataclasses.replace(workload, shared_keys=0)
    want = jax.jit(functools.partial(step, reference, "xla", 1))(*arguments)[0].astype("float32")
    for backend in run.backends("triton", "mosaic"):
        calls = {
            label: functools.partial(jax.jit(functools.partial(step, each, backend, run.layers)), *arguments)
            for label, each in {"layer_us": workload, "plain_us": plain}.items()
        }
        norm = functools.partial(jax.numpy.linalg.norm, axis=(1, 2))
        difference = float((norm(calls["layer_us"]()[-1] - want) / norm(want)).max())
        times = {label: us / run.layers for label, us in run.microseconds(dict(calls)).items()}
        run.record(workload=name, backend=backend, difference_from_xla=difference, **times)
        if not difference <= _TOLERANCE:
            raise AssertionError(f"{name} on {backend} differs from xla by {difference:.2g}")
