"""Run something that may hang on a GPU."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

GRACE = 4  # seconds between the interrupt and the kill
_WATCH_EVERY = 0.2  # seconds


def run_limited(
    command: list[str],
    seconds: float,
    log: Path,
    environment: Mapping[str, str],
    folder: Path | None = None,
    *,
    watch: Callable[[], None] = lambda: None,
) -> str:
    """Returns "passed", "failed" or "timed out". Whatever the command started is stopped with it.

    `watch` is called again and again while the command runs.
    """
    with log.open("a") as file:
        child = subprocess.Popen(command, stdout=file, stderr=file, cwd=folder, env=environment, start_new_session=True)
        try:
            start = time.monotonic()
            while time.monotonic() - start < seconds:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return "failed" if child.wait(_WATCH_EVERY) else "passed"
                watch()
            if child.poll() is not None:  # it ended during the last watch
                return "failed" if child.returncode else "passed"
            os.killpg(child.pid, signal.SIGINT)  # so that it can report what it has
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(GRACE)
            return "timed out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
