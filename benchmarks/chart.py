"""Chart our speed beside FlashInfer's, from the results of `benchmarks.gpu_check`: `python -m benchmarks.chart DIR`.

It needs matplotlib and no GPU, so the results can be measured on one machine and drawn on another.
"""

import argparse
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.gpu_run import read

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

type SpeedUps = dict[str, dict[str, float]]  # the peer's time over ours, by backend and then by workload

_STAGE = "flashinfer_timings"
MEAN = "geometric mean"
_COLOURS = ("#0072b2", "#e69f00", "#009e73")  # distinct to the colour-blind


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the --out folder of gpu_check, or its results.jsonl")
    parser.add_argument("--out", type=Path, metavar="FILE", help="SVG, PNG or PDF; default: flashinfer.svg beside them")
    args = parser.parse_args(argv)
    results = args.results / "results.jsonl" if args.results.is_dir() else args.results
    out = args.out or results.with_name("flashinfer.svg")
    try:
        draw(read_timings(results)).savefig(out)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"error: cannot chart {results}: {error}", file=sys.stderr)
        return 1
    print(f"Drew {out}")
    return 0


def read_timings(path: Path) -> list[dict[str, Any]]:
    """The timings beside FlashInfer. A chart has one title, so all have the device and the peer of the latest."""
    if not path.is_file():
        raise ValueError("there is no such file")
    timings = [result for result in read(path) if result.get("stage") == _STAGE and "speed_up" in result]
    if not timings:
        raise ValueError(f"it has no timing from the {_STAGE} stage; run gpu_check with --group flashinfer")
    alike = [timing for timing in timings if _setting(timing) == _setting(timings[-1])]
    if left_out := len(timings) - len(alike):
        print(f"warning: earlier timings of another device or peer are left out: {left_out}", file=sys.stderr)
    return alike


def _setting(timing: Mapping[str, Any]) -> tuple[str, str]:
    return timing["device"], timing["peer"]


def speed_ups(timings: Sequence[Mapping[str, Any]]) -> SpeedUps:
    """The latest for each backend and workload. A backend that ran every workload also gets their mean."""
    found: SpeedUps = {}
    for timing in timings:
        found.setdefault(timing["backend"], {})[timing["workload"]] = timing["speed_up"]
    workloads = {timing["workload"] for timing in timings}
    for ratios in found.values():
        if ratios.keys() == workloads:
            ratios[MEAN] = statistics.geometric_mean(ratios.values())
    return found


def draw(timings: Sequence[Mapping[str, Any]]) -> "Figure":
    """A bar for each workload and backend. A dashed line marks the peer."""
    from matplotlib.figure import Figure  # late, because the floor version set lacks it

    device, peer = _setting(timings[-1])
    by_backend = speed_ups(timings)
    rows = [*dict.fromkeys(timing["workload"] for timing in timings), MEAN]
    figure = Figure(figsize=(8, 1.6 + 0.25 * len(rows) * len(by_backend)), layout="constrained")
    axes = figure.subplots()
    draw_bars(axes, by_backend, rows, peer)
    axes.set_xlabel("The peer's time over ours (higher is better)")
    axes.set_title("Dry run: these are not GPU timings" if timings[-1]["dry_run"] else f"Speed over {peer} on {device}")
    figure.legend(loc="outside lower center", ncols=len(by_backend) + 1, frameon=False)
    return figure


def draw_bars(axes: "Axes", by_backend: SpeedUps, rows: Sequence[str], peer: str) -> None:
    """A group of labelled bars for each row, and the peer's line at 1."""
    axes.set_prop_cycle(color=_COLOURS)
    height = 0.8 / len(by_backend)
    for index, (backend, ratios) in enumerate(by_backend.items()):
        offset = (index - (len(by_backend) - 1) / 2) * height
        places = [rows.index(workload) + offset for workload in ratios]
        bars = axes.barh(places, list(ratios.values()), height, label=backend)
        axes.bar_label(bars, fmt="{:.2f}×", padding=3, bbox={"facecolor": "white", "linewidth": 0, "pad": 0})
    axes.axvline(1, color="black", linestyle="--", linewidth=1, label=peer)
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    axes.margins(x=0.12)  # room for the labels


if __name__ == "__main__":
    sys.exit(main())
