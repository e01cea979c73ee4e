"""Run something that may hang on a GPU."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path

GRACE = 4  # seconds between the interrupt and the kill


def run_limited(
    command: list[str], seconds: float, log: Path, environment: Mapping[str, str], folder: Path | None = None
) -> str:
    """Returns "passed", "failed" or "timed out". Whatever the command started is stopped with it."""
    with log.open("a") as file:
        child = subprocess.Popen(command, stdout=file, stderr=file, cwd=folder, env=environment, start_new_session=True)
        try:
            return "failed" if child.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGINT)  # so that it can report what it has
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(GRACE)
            return "timed out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
