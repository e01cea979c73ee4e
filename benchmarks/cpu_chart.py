"""Chart the speed over Torch of each rival in `benchmarks.cpu`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from benchmarks.chart import MEAN, SpeedUps, draw_bars
from benchmarks.cpu_targets import IN_THE_MEAN, Times, mean_speed_up

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LABELS = {"default": "jaxattn", "xla": 'jaxattn, backend="xla"', "peer": "OpenVINO PagedAttention"}


def speed_ups(rows: Sequence[Times]) -> SpeedUps:
    """For the workloads in the mean, and the mean itself. A rival that ran none of them is left out."""
    found: SpeedUps = {}
    for rival, label in _LABELS.items():
        for row in rows:
            if row.workload in IN_THE_MEAN and (seconds := getattr(row, rival)) is not None:
                found.setdefault(label, {})[row.workload] = row.torch / seconds
        if (mean := mean_speed_up(rows, rival)) is not None:
            found[label][MEAN] = mean
    return found


def draw(by_dtype: Mapping[str, Sequence[Times]], machine: str, versions: str) -> "Figure":
    """A panel for each dtype. A dashed line marks Torch."""
    from matplotlib.figure import Figure  # late, because the floor version set lacks it

    figure = Figure(figsize=(9, 5), layout="constrained")
    panels = figure.subplots(1, len(by_dtype), sharex=True, squeeze=False)[0]
    for axes, (dtype, rows) in zip(panels, by_dtype.items(), strict=True):
        by_rival = speed_ups(rows)
        draw_bars(axes, by_rival, list(by_rival[_LABELS["default"]]), "Torch gather + SDPA")
        axes.set_title(dtype)
        axes.set_xlabel("Speed over Torch (higher is better)")
    figure.suptitle(f"Paged attention on {machine}\n{versions}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure
