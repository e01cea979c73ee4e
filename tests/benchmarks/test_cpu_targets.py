import dataclasses

import pytest

from benchmarks import cpu_chart
from benchmarks.cpu_targets import Times, mean_speed_up, verdicts

# Each target is met exactly.
ROWS = {
    **{name: Times(name, "bfloat16", 2, 4, torch=6, read=1, peer=3) for name in ("decode", "skewed", "window")},
    "prefill": Times("prefill", "bfloat16", 100, 200, torch=300, read=1, peer=100, matrix=85),
    "mixed": Times("mixed", "bfloat16", 2, 4, torch=6, read=1, peer=3),
    "fp8": Times("fp8", "bfloat16", 1, 2, torch=1000, read=1),
}


def missed(workload=None, **changes):
    rows = [dataclasses.replace(row, **changes) if name == workload else row for name, row in ROWS.items()]
    return [verdict.name for verdict in verdicts(rows) if verdict.missed]


def test_each_target_can_be_missed():
    assert missed() == missed("decode", peer=None) == []
    assert missed("decode", torch=5.9) == ["decode: speed over Torch"]
    assert missed("skewed", peer=2.9) == ["skewed: speed over the native peer"]
    assert missed("window", read=0.9) == ["window: time over reading its bytes"]
    assert missed("prefill", matrix=84) == ["prefill: share of XLA's matrix rate"]
    assert missed("fp8", torch=0.9) == ["fp8: speed over Torch"]
    assert missed("mixed", torch=2) == ["geometric mean without fp8: speed over Torch"]


def test_the_mean_leaves_out_fp8_and_needs_every_other_workload():
    assert mean_speed_up(list(ROWS.values())) == pytest.approx(3)
    assert mean_speed_up(list(ROWS.values())[1:]) is None


def test_the_chart_names_the_cpu_and_has_no_bar_for_fp8():
    figure = cpu_chart.draw({"bfloat16": list(ROWS.values())}, "2 cores of some CPU", "some versions")
    (axes,) = figure.axes
    rows = [label.get_text() for label in axes.get_yticklabels()]
    assert rows == ["decode", "skewed", "window", "prefill", "mixed", "geometric mean"]
    ours, xla, peer = ([bar.get_width() for bar in bars] for bars in axes.containers)
    assert ours == pytest.approx([3] * 6) and xla == pytest.approx([1.5] * 6) and peer[:5] == [2, 2, 2, 3, 2]
    assert "2 cores of some CPU" in figure.get_suptitle()
