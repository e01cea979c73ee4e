"""The process that touches the GPU: `python -m jaxattn.tuning.child TASK FILE` appends its findings to FILE."""

import dataclasses
import functools
import json
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxattn.backends import kernels, verdicts
from jaxattn.backends.selection import refusal
from jaxattn.backends.target import current_target
from jaxattn.tuning.check import CHECKS, WrongResult
from jaxattn.tuning.sweep import sweep


def main(stage: str, backend: str, head_dims: list[int], record: Callable[..., None]) -> None:
    target, small = current_target(), backend.endswith("-interpret")
    record(device=verdicts.device_key(target), refusal=(reason := refusal(backend, target)))
    if reason:
        return
    if stage == "check":
        return _check(backend, small, record)
    for head_dim in head_dims:
        for found in sweep(kernels(backend, target), head_dim, small=small):
            record(
                launch=found.launch,
                winner=dataclasses.asdict(found.winner),
                winner_us=found.microseconds[found.winner],
                default_us=found.microseconds[found.default],
                all_us={str(tile): us for tile, us in found.microseconds.items()},
                refused={str(tile): reason for tile, reason in found.refused.items()},
            )


def _check(backend: str, small: bool, record: Callable[..., None]) -> None:
    with ThreadPoolExecutor(4) as pool:
        names = list(CHECKS)[: 1 if small else None]
        for name, future in [(name, pool.submit(CHECKS[name].run, backend, small=small)) for name in names]:
            try:
                future.result()
            except WrongResult as error:
                record(wrong=f"{name}: {error}")
                raise


def _append(path: str, **finding: Any) -> None:
    with open(path, "a") as file:
        print(json.dumps(finding), file=file)


if __name__ == "__main__":
    main(record=functools.partial(_append, sys.argv[2]), **json.loads(sys.argv[1]))
