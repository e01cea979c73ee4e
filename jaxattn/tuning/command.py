"""Run the checks and sweeps in child processes, and store what they find. This process never touches the GPU."""

import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxattn.backends import verdicts
from jaxattn.backends.registry import BACKENDS, INTERPRETERS, PORTABLE
from jaxattn.tuning.process import run_limited

_CHILD = [sys.executable, "-m", "jaxattn.tuning.child"]


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: str  # "passed", "failed" or "timed out"
    findings: list[dict[str, Any]]
    log: str

    def having(self, key: str) -> list[dict[str, Any]]:
        return [finding for finding in self.findings if finding.get(key)]


def run_stage(stage: str, backend: str, head_dims: Sequence[int], seconds: float) -> Outcome:
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    environment |= {"JAX_PLATFORMS": "cpu"} if backend in INTERPRETERS else {}
    with tempfile.TemporaryDirectory() as folder:
        results, log = Path(folder, "results.jsonl"), Path(folder, "log.txt")
        results.touch()
        task = json.dumps({"stage": stage, "backend": backend, "head_dims": head_dims})
        status = run_limited([*_CHILD, task, str(results)], seconds, log, environment)
        lines = results.read_text().split("\n")[:-1]
        return Outcome(status, [json.loads(line) for line in lines], log.read_text(errors="replace"))


def tune(backends: Sequence[str], head_dims: Sequence[int], seconds: float, *, dry_run: bool) -> bool:
    """Whether each backend that can run here passed. A dry run uses the interpreters, and stores nothing."""
    passed, refusals = [], []
    for backend in backends:
        name = BACKENDS[backend].interpreter if dry_run else backend
        assert name is not None
        _say(f"{name}: checking against {PORTABLE.name}...")
        check = run_stage("check", name, head_dims, seconds)
        if not check.findings:
            raise OSError(f"the check {check.status} before it found a device: {_tail(check.log, 1)}")
        device, refusal = check.findings[0]["device"], check.findings[0]["refusal"]
        if refusal:
            _say(f"{name}: cannot run here: {refusal}")
            refusals.append(refusal)
            continue
        verdict = _verdict(name, device, check)
        if not dry_run:  # now, so that an interrupted sweep does not lose it
            _say(f"{name}: stored in {verdicts.save(device, backend, verdict, {})}")
        passed.append(verdict == verdicts.PASSED)
        if passed[-1]:
            winners = _sweep(name, head_dims, seconds)
            if not dry_run:
                verdicts.save(device, backend, verdict, winners)
    if not passed:
        raise NotImplementedError(f"there is nothing to tune: {refusals[0].partition(';')[0]}; --dry-run needs no GPU")
    return all(passed)


def _verdict(name: str, device: str, check: Outcome) -> str:
    if wrong := check.having("wrong"):
        _say(f"{name}: WRONG RESULTS on {device}", *(f"  {finding['wrong']}" for finding in wrong))
        return verdicts.WRONG
    _say(f"{name}: {check.status} on {device}")
    if check.status == "failed":
        _say(_tail(check.log, 10))
    return check.status


def _sweep(name: str, head_dims: Sequence[int], seconds: float) -> dict[str, dict[str, int]]:
    _say(f"{name}: timing tiles...")
    sweep = run_stage("sweep", name, head_dims, seconds)
    for found in sweep.having("launch"):
        tile = ", ".join(f"{field} {value}" for field, value in found["winner"].items())
        times = f"{found['winner_us']:.1f} us a layer; the default takes {found['default_us']:.1f}"
        if found.get("clock") == "wall":
            times += "; by the wall clock, since the profiler did not work"
        _say(f"  {found['launch']}: {tile} ({'interpreted' if name in INTERPRETERS else times})")
        for rival, reason in found["refused"].items():
            _say(f"    not {rival}: {reason}")
    if sweep.status != "passed":
        _say(f"{name}: the sweep {sweep.status}; other launches keep their tiles", _tail(sweep.log, 3))
    return {found["launch"]: found["winner"] for found in sweep.having("launch")}


def _tail(log: str, count: int) -> str:
    return "\n".join(log.splitlines()[-count:])


def _say(*lines: str) -> None:
    print(*lines, sep="\n", flush=True)
