"""The hardware check's plan, and what it keeps when a stage goes badly."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu_check, gpu_plan
from benchmarks.gpu_run import Run, read
from jaxattn.tuning import process

ROOT = Path(__file__).parents[2]
COMMANDS = ["kernels"], ["flashinfer", "drafts"], ["bridge", "moe", "quant", "tune"]


def test_the_first_command_gives_launch_then_conformance_then_timings():
    assert [(task.stage, task.backend) for task in gpu_plan.of_groups(["all"])[:7]] == [
        ("launch", "triton"),
        ("mosaic_launch", "mosaic"),
        ("profiler", None),
        ("conformance", "triton"),
        ("mosaic_conformance", "mosaic"),
        ("timings", "triton"),
        ("timings", "mosaic"),
    ]
    assert gpu_plan.of_groups(["kernels"]) == gpu_plan.TASKS[:7]


def test_three_commands_of_ten_minutes_run_everything_and_all_fits_half_an_hour():
    assert [task for groups in COMMANDS for task in gpu_plan.of_groups(groups)] == gpu_plan.TASKS
    for groups in *COMMANDS, *([name] for name in gpu_plan.GROUPS):
        assert 540 < gpu_plan.deadlines(gpu_plan.of_groups(groups))[-1] + process.GRACE < 590
    assert gpu_plan.deadlines(gpu_plan.TASKS)[-1] + process.GRACE < 28 * 60


def test_every_task_names_a_function():
    for task in gpu_plan.TASKS:
        module, name = task.function.split(".")
        assert callable(getattr(importlib.import_module(f"benchmarks.{module}"), name))


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the command with processes that end as `statuses` says, and returns its status and their flags."""

    def run(statuses, *flags):
        started = {}

        def pretend(command, seconds, log, *_):
            log.touch()
            task = gpu_plan.TASKS[int(command[command.index("--child") + 1])]
            started[task.stage, task.backend] = command
            return statuses.get((task.stage, task.backend), "passed")

        monkeypatch.setattr(gpu_check, "run_limited", pretend)
        return gpu_check.main(["--out", str(tmp_path), *flags]), started

    return run


@pytest.mark.parametrize("stage", ["timings", "flashinfer_timings", "mla", "cascade", "trees", "check", "sweep"])
@pytest.mark.parametrize("name", ["triton", "mosaic"])
def test_one_backends_hang_ends_nothing_else(check, stage, name):
    status, started = check({(stage, name): "timed out"}, "--group", "all")
    assert status == 1 and len(started) == len(gpu_plan.TASKS)
    assert {(stage, "triton"), (stage, "mosaic")} <= started.keys()


@pytest.mark.parametrize(("stage", "name"), [("launch", "triton"), ("mosaic_launch", "mosaic")])
def test_a_backend_that_does_not_launch_is_left_out_and_the_other_is_not(check, stage, name):
    status, started = check({(stage, name): "failed"})
    others = {(task.stage, task.backend) for task in gpu_plan.GROUPS["kernels"] if task.backend != name}
    assert status == 1 and started.keys() == others | {(stage, name)}


def test_nothing_runs_if_nothing_launches(check):
    status, started = check({("launch", "triton"): "failed"}, "--without-mosaic", "--group", "all")
    assert status == 1 and list(started) == [("launch", "triton")]


@pytest.mark.parametrize("outcome", ["passed", "failed"])
def test_timings_avoid_a_profiler_that_crashed(check, outcome):
    _, started = check({("profiler", None): outcome})
    assert ("--without-profiler" in started["timings", "mosaic"]) == (outcome == "failed")


@pytest.mark.parametrize("flags", [[], ["--dry-run"], ["--emulated"]])
def test_only_a_gpus_records_are_timings(check, tmp_path, flags):
    assert check({}, "--group", "all", *flags)[0] == 0
    assert {result["not_a_timing"] for result in read(tmp_path / "results.jsonl")} == {bool(flags)}


def test_a_stage_goes_on_after_an_error_and_saves_it(tmp_path):
    run = Run(tmp_path, gpu_plan.TASKS[0])
    for divisor in 0, 1:
        with run.attempt(f"over {divisor}"):
            run.record(quotient=1 / divisor)
    first, second = read(run.results)
    assert run.failures == ["over 0"] and "ZeroDivisionError" in first["error"] and second["quotient"] == 1


@pytest.mark.long
def test_a_killed_pytest_leaves_its_tracebacks_and_counts(tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text("""
import os, signal
def test_right(): assert 1 + 1 == 2
def test_wrong(): assert 1 + 1 == 3, "the kernel is wrong"
def test_hangs(): os.killpg(0, signal.SIGKILL)  # as the time limit does in the end
""")
    script = f"""
from pathlib import Path
from benchmarks import gpu_plan, gpu_run, gpu_tests
out = Path({str(tmp_path)!r})
gpu_tests.run_tests(gpu_run.Run(out, gpu_plan.TASKS[3]), [str(out), "-c", "/dev/null", "--rootdir", str(out)])
"""
    monkeypatch.setattr(gpu_check, "_command", lambda run: [sys.executable, "-c", script])
    assert gpu_check.main(["--out", str(tmp_path), "--stages", "conformance"]) == 1
    failure, total = read(tmp_path / "results.jsonl")
    assert "the kernel is wrong" in failure["error"]
    assert (total["tests"], total["failures"], total["unfinished"]) == (3, 1, ["test_some.py::test_hangs"])


@pytest.mark.long
def test_a_checkout_that_is_not_installed_has_the_torch_packages():
    """`-S` keeps Python from reading the file by which an editable install finds them."""
    names = ["jaxattn.bridge", "jaxattn.torch_backend", "jaxattn.torch_common"]
    script = f"import importlib, json; print(json.dumps([importlib.import_module(name).__file__ for name in {names}]))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-S", "-c", script], cwd=ROOT, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout) == [str(ROOT / name.removeprefix("jaxattn.") / "__init__.py") for name in names]
