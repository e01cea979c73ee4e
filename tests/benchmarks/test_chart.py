import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import chart
from benchmarks.gpu_plan import GROUPS, TASKS, of_stages
from benchmarks.gpu_run import Run

TASK_OF = {task.backend: task for task in of_stages(["flashinfer_timings"])}


def record(folder, name, workload, speed_up, dry=False, device="a GPU"):
    Run(folder, TASK_OF[name], dry).record(workload=workload, peer="a peer", device=device, speed_up=speed_up)


def drawn(folder):
    """The title, and each backend's bars by the label of their row."""
    (axes,) = chart.draw(chart.read_timings(folder / "results.jsonl")).axes
    rows = [label.get_text() for label in axes.get_yticklabels()]
    bars = {
        each.get_label(): {rows[round(bar.get_center()[1])]: bar.get_width() for bar in each}
        for each in axes.containers
    }
    return axes.get_title(), bars


def test_the_latest_timings_are_drawn_and_only_a_backend_that_ran_everything_has_a_mean(tmp_path):
    record(tmp_path, "mosaic", "decode", 9.0)
    record(tmp_path, "mosaic", "prefill", 0.5)
    record(tmp_path, "triton", "prefill", 0.7)
    record(tmp_path, "mosaic", "decode", 8.0)
    Run(tmp_path, TASK_OF["triton"]).record(status="timed out")
    Run(tmp_path, GROUPS["drafts"][0]).record(workload="another stage", speed_up=3.0)
    title, bars = drawn(tmp_path)
    assert title == "Speed over a peer on a GPU"
    assert bars == {
        "mosaic": {"decode": 8.0, "prefill": 0.5, "geometric mean": pytest.approx(2.0)},
        "triton": {"prefill": 0.7},
    }


def test_a_dry_run_says_so_and_is_not_mixed_with_another_devices_timings(tmp_path, capsys):
    record(tmp_path, "triton", "decode", 2.0)
    record(tmp_path, "triton", "fp8", 1.0, dry=True, device="cpu")
    title, bars = drawn(tmp_path)
    assert title == "Dry run: these are not GPU timings"
    assert bars == {"triton-interpret": {"fp8": 1.0, "geometric mean": 1.0}}
    assert "left out: 1" in capsys.readouterr().err


def test_the_command_takes_a_folder_or_a_file(tmp_path):
    record(tmp_path, "triton", "decode", 2.0)
    assert chart.main([str(tmp_path)]) == 0
    assert ElementTree.parse(tmp_path / "flashinfer.svg").getroot().tag.endswith("svg")
    assert chart.main([str(tmp_path / "results.jsonl"), "--out", str(tmp_path / "a.png")]) == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_results_without_timings_are_an_error(tmp_path, capsys):
    assert chart.main([str(tmp_path)]) == 1
    assert "no such file" in capsys.readouterr().err
    Run(tmp_path, TASK_OF["triton"]).record(status="failed")
    assert chart.main([str(tmp_path)]) == 1
    assert "--group flashinfer" in capsys.readouterr().err


@pytest.mark.long
def test_no_stage_of_the_gpu_check_imports_matplotlib_or_transformers():
    modules = sorted({f"benchmarks.{task.function.split('.')[0]}" for task in TASKS})
    hide = "import sys; sys.modules.update(matplotlib=None, transformers=None)"
    subprocess.run([sys.executable, "-c", f"{hide}; import benchmarks.gpu_check, {', '.join(modules)}"], check=True)
