"""Everything that needs a GPU, with no network: `python -m benchmarks.gpu_check --out DIR --group NAME`.

Each stage runs for each backend in a process of its own with a time limit, the most valuable first, and appends to
`DIR/results.jsonl` as it goes. `DIR/log.txt` holds everything that was printed. It exits with status 1 if any stage
fails.
"""

import argparse
import faulthandler
import importlib
import json
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import gpu_plan, gpu_tests
from benchmarks.gpu_plan import Task
from benchmarks.gpu_run import Run, read
from jaxattn.backends.selection import refusal
from jaxattn.backends.target import current_target
from jaxattn.tuning.process import run_limited

_ROOT = Path(__file__).parents[1]
_SLOWDOWN_WITHOUT_A_GPU = 6
_REHEARSED_ON_TRITON = ("flashinfer_timings", "mla", "cascade", "trees")
_TOO_LONG_TO_PRINT = ("kernels", "error", "all_us")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--dry-run", action="store_true", help="use the interpreters, at tiny sizes; needs no GPU")
    mode.add_argument("--emulated", action="store_true", help="use the compiled kernels at tiny sizes, on an emulator")
    choice = parser.add_mutually_exclusive_group()
    groups = [*gpu_plan.GROUPS, "all"]
    choice.add_argument("--group", nargs="+", choices=groups, default=["kernels"], help="each takes under 10 minutes")
    choice.add_argument("--stages", nargs="+", choices=gpu_plan.STAGES)
    parser.add_argument("--without-mosaic", action="store_true", help="as happens when its launch stage fails")
    parser.add_argument("--without-profiler", action="store_true", help="as happens when the profiler stage fails")
    parser.add_argument("--child", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    args.out = args.out.resolve()
    if args.child is not None:
        task = gpu_plan.TASKS[args.child]
        run = Run(args.out, task, dry=args.dry_run, emulated=args.emulated, without_profiler=args.without_profiler)
        return _child(run)

    args.out.mkdir(parents=True, exist_ok=True)
    failed = _parent(gpu_plan.of_stages(args.stages) if args.stages else gpu_plan.of_groups(args.group), args)
    print(f"{'Failed: ' + ', '.join(failed) if failed else 'Passed'}. Results are in {args.out}")
    return 1 if failed else 0


def _parent(tasks: list[Task], args: argparse.Namespace) -> list[str]:
    """Returns what failed. This process must not touch the GPU."""
    unusable = {"mosaic"} if args.without_mosaic else set()
    without_profiler, failed = args.without_profiler, []
    start = time.monotonic()
    for task, deadline in zip(tasks, gpu_plan.deadlines(tasks), strict=True):
        run = Run(args.out, task, dry=args.dry_run, emulated=args.emulated, without_profiler=without_profiler)
        if reason := _why_left_out(run, unusable):
            run.record(left_out=reason)
            continue
        if run.small:
            deadline *= _SLOWDOWN_WITHOUT_A_GPU
        status = _supervise(run, start + deadline - time.monotonic())
        if status in ("failed", "timed out"):
            failed.append(f"{task.stage} on {task.backend}" if task.backend else task.stage)
        if status != "passed" and task.stage == "profiler":
            without_profiler = True
        if status != "passed" and task.stage in ("launch", "mosaic_launch"):
            unusable.add(str(task.backend))
        if unusable == {"triton", "mosaic"}:
            break
    return failed


def _why_left_out(run: Run, unusable: set[str]) -> str | None:
    if run.task.backend in unusable:
        return "it did not launch, or was not wanted"
    if run.emulated and run.task.needs_torch_on_gpu:
        return "Torch's kernels do not run on an emulator"
    if run.task.stage == "profiler" and not run.profile:
        return "only the wall clock is used"
    if run.dry and run.task.backend == "mosaic" and run.task.stage in _REHEARSED_ON_TRITON:
        return "one backend is enough to rehearse it"
    return None


def _supervise(run: Run, seconds: float) -> str:
    """Runs a task's process, and prints and completes its records. Returns its status."""
    tests, log = run.out / gpu_tests.OUTCOMES, run.out / "log.txt"
    earlier_results, earlier_tests, start = len(read(run.results)), len(read(tests)), time.monotonic()
    status = run_limited(_command(run), seconds, log, _environment(run), _ROOT)
    for result in read(run.results)[earlier_results:]:
        print(json.dumps({key: value for key, value in result.items() if key not in (*run.label, *_TOO_LONG_TO_PRINT)}))
        if status == "passed" and "cannot_run" in result:
            status = "left out"
    outcomes = read(tests)[earlier_tests:]
    counts = gpu_tests.summary(outcomes) if outcomes else {}
    run.record(status=status, seconds=round(time.monotonic() - start, 1), **counts)
    if status in ("failed", "timed out"):
        print(*log.read_text(errors="replace").splitlines()[-20:], sep="\n", file=sys.stderr)
    return status


def _command(run: Run) -> list[str]:
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--out", str(run.out)]
    flags = {"--dry-run": run.dry, "--emulated": run.emulated, "--without-profiler": run.without_profiler}
    return [*command, "--child", str(gpu_plan.TASKS.index(run.task)), *(flag for flag, on in flags.items() if on)]


def _environment(run: Run) -> dict[str, str]:
    environment = os.environ | {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "FLASHINFER_NO_DOWNLOAD": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")])),
    }
    if run.dry:
        environment["JAX_PLATFORMS"] = "cpu"
    return environment


def _child(run: Run) -> int:
    faulthandler.register(signal.SIGINT, chain=True)  # at a time-out, this shows where a call into the driver hangs
    if run.task.backend and (reason := refusal(run.backend, current_target())):
        run.record(cannot_run=reason)
        return 1 if run.task.backend == "triton" else 0  # only Mosaic is for one kind of GPU
    module, name = run.task.function.split(".")
    getattr(importlib.import_module(f"benchmarks.{module}"), name)(run)
    if run.failures:
        print(f"Failed: {', '.join(run.failures)}", file=sys.stderr)
    return 1 if run.failures else 0


if __name__ == "__main__":
    sys.exit(main())
