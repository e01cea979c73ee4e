"""Everything that needs a GPU, with no network: `python -m benchmarks.gpu_check --out DIR --group NAME`.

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

# Each stage's module in `benchmarks`, where it is a function of the same name, and its seconds. A group's add up to
# less than 10 minutes, and what a stage leaves over passes to the next.
GROUPS = {
    "kernels": {
        "launch": ("gpu_stages", 45),
        "mosaic_launch": ("gpu_stages", 35),
        "conformance": ("gpu_stages", 130),
        "mosaic_conformance": ("gpu_stages", 150),
        "timings": ("gpu_stages", 90),
        "check": ("gpu_stages", 45),
        "sweep": ("gpu_stages", 80),
    },
    "drafts": {"cascade": ("gpu_drafts", 120), "trees": ("gpu_drafts", 180)},
    "bridge": {"bridge": ("gpu_torch", 150), "flashinfer_parity": ("gpu_torch", 420)},
    "flashinfer": {"flashinfer_timings": ("gpu_torch", 570)},
    "quant": {"quant": ("gpu_quant", 150), "quant_flashinfer": ("gpu_quant", 420)},
}
STAGES = {name: stage for group in GROUPS.values() for name, stage in group.items()}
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
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--group", choices=[*GROUPS, "all"], default="kernels", help="each takes under 10 minutes")
    choice.add_argument("--stages", nargs="+", choices=STAGES)
    parser.add_argument("--without-mosaic", action="store_true", help="as happens when its launch stage fails")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    out, stages = args.out.resolve(), args.stages or list(GROUPS.get(args.group, STAGES))
    if args.child:
        from benchmarks.gpu_stages import Run  # the parent must not touch the GPU

        function = getattr(importlib.import_module(f"benchmarks.{STAGES[stages[0]][0]}"), stages[0])
        function(Run(out, stages[0], args.dry_run, args.without_mosaic))
        return 0

    out.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    environment |= {"FLASHINFER_NO_DOWNLOAD": "1"}
    environment |= {"JAX_PLATFORMS": "cpu"} if args.dry_run else {}
    failed, deadline = [], time.monotonic()
    for stage in stages:
        command = [sys.executable, "-m", "benchmarks.gpu_check", "--child", "--out", str(out), "--stages", stage]
        deadline += STAGES[stage][1] * (_DRY_RUN_SLOWDOWN if args.dry_run else 1)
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
