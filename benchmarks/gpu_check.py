"""Everything that needs a GPU, in one command and with no network: `python -m benchmarks.gpu_check --out DIR`.

Each stage runs in its own process with a time limit, the most basic first, and appends to `DIR/results.jsonl` as it
goes. `DIR/log.txt` holds everything that was printed. It exits with status 1 if any stage fails.
"""

import argparse
import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from jaxattn.tuning.process import run_limited

# Seconds. They add up to less than 10 minutes, and what a stage leaves over passes to the next.
TIME_LIMITS = {
    "launch": 45,
    "mosaic_launch": 35,
    "conformance": 130,
    "mosaic_conformance": 150,
    "timings": 90,
    "check": 45,
    "sweep": 80,
}
_DRY_RUN_SLOWDOWN = 4


def record(out: Path, stage: str, **result: Any) -> None:
    line = json.dumps({"stage": stage, **result})
    with (out / "results.jsonl").open("a") as file:
        print(line, file=file)
    print(line, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--dry-run", action="store_true", help="use the interpreter, at tiny sizes; needs no GPU")
    parser.add_argument("--stages", nargs="+", choices=TIME_LIMITS, default=list(TIME_LIMITS))
    parser.add_argument("--without-mosaic", action="store_true", help="as happens when its launch stage fails")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    out = args.out.resolve()
    if args.child:
        stages = importlib.import_module("benchmarks.gpu_stages")  # the parent must not touch the GPU
        getattr(stages, args.stages[0])(stages.Run(out, args.stages[0], args.dry_run, args.without_mosaic))
        return 0

    out.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    environment |= {"JAX_PLATFORMS": "cpu"} if args.dry_run else {}
    failed, deadline = [], time.monotonic()
    for stage in args.stages:
        command = [sys.executable, "-m", "benchmarks.gpu_check", "--child", "--out", str(out), "--stages", stage]
        deadline += TIME_LIMITS[stage] * (_DRY_RUN_SLOWDOWN if args.dry_run else 1)
        start = time.monotonic()
        command += ["--dry-run"] * args.dry_run + ["--without-mosaic"] * (
            args.without_mosaic or "mosaic_launch" in failed
        )
        status = run_limited(command, deadline - start, out / "log.txt", environment, Path(__file__).parents[1])
        record(out, stage, dry_run=args.dry_run, status=status, seconds=round(time.monotonic() - start, 1))
        if status != "passed":
            failed.append(stage)
            print(*(out / "log.txt").read_text(errors="replace").splitlines()[-20:], sep="\n", file=sys.stderr)
            if stage == "launch":
                break
    print(f"{'Failed: ' + ', '.join(failed) if failed else 'Passed'}. Results are in {out}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
