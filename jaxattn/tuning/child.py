"""The process that touches the GPU: `python -m jaxattn.tuning.child TASK FILE` appends its findings to FILE."""

import dataclasses
import functools
import json
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from typing import Any

from jaxattn.backends import verdicts
from jaxattn.backends.protocol import TiledBackend
from jaxattn.backends.registry import INTERPRETERS
from jaxattn.backends.selection import load, refusal
from jaxattn.backends.target import current_target
from jaxattn.tuning.check import CHECKS, WrongResult
from jaxattn.tuning.sweep import sweep


def main(stage: str, backend: str, head_dims: list[int], record: Callable[..., None]) -> None:
    target, small = current_target(), backend in INTERPRETERS
    record(device=verdicts.device_key(target), refusal=(reason := refusal(backend, target)))
    if reason:
        return
    if stage == "check":
        with ThreadPoolExecutor(4) as pool:
            names = list(CHECKS)
            run_checks(backend, names[:1] if small else names, pool, record, small=small)
    else:
        for head_dim in head_dims:
            run_sweep(backend, head_dim, record, small=small, profile=not small)


def run_checks(backend: str, names: Sequence[str], pool: Executor, record: Callable[..., None], *, small: bool) -> None:
    """Records each check as it ends. If any did not pass, raises the first error after the last check."""
    futures = {pool.submit(CHECKS[name].run, backend, small=small): name for name in names}
    errors = []
    for future in as_completed(futures):
        name, error = futures[future], future.exception()
        if error is None:
            record(passed=name)
            continue
        errors.append(error)
        if isinstance(error, WrongResult):
            record(wrong=f"{name}: {error}")
        else:
            record(failed=name, error="".join(traceback.format_exception(error)))
    if errors:
        raise errors[0]


def run_sweep(backend: str, head_dim: int, record: Callable[..., None], *, small: bool, profile: bool) -> None:
    tiled = load(backend, current_target())
    assert isinstance(tiled, TiledBackend)
    for found in sweep(tiled, head_dim, small=small, profile=profile):
        record(
            launch=found.launch,
            winner=dataclasses.asdict(found.winner),
            winner_us=found.microseconds[found.winner],
            default_us=found.microseconds[found.default],
            all_us={str(tile): us for tile, us in found.microseconds.items()},
            refused={str(tile): reason for tile, reason in found.refused.items()},
            clock=found.clock,
        )


def _append(path: str, **finding: Any) -> None:
    with open(path, "a") as file:
        print(json.dumps(finding), file=file)


if __name__ == "__main__":
    main(record=functools.partial(_append, sys.argv[2]), **json.loads(sys.argv[1]))
