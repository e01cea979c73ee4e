"""`jaxattn tune`, and what `auto` makes of its findings."""

import dataclasses
import functools
import itertools
import json
import os
import signal
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import jaxattn as ja
from jaxattn import offline
from jaxattn.backends import verdicts
from jaxattn.backends.mosaic.backend import MosaicBackend
from jaxattn.backends.mosaic.kernels.masks import zero_unowned_values
from jaxattn.backends.mosaic.tiles import MosaicTile
from jaxattn.backends.registry import BACKENDS
from jaxattn.backends.selection import load
from jaxattn.backends.target import Gpu, Target
from jaxattn.backends.xla.backend import XlaBackend
from jaxattn.cli.commands import main
from jaxattn.tuning import check, child, command
from tests.cases import F32, Case

H100 = Target("gpu", "NVIDIA H100 80GB HBM3", Gpu(90, 132))
DEVICE = verdicts.device_key(H100)
LAUNCH, WINNER = "8 rows of 128, 16-bit", MosaicTile(8, 64, 6, 6)
FOUND = {"device": DEVICE, "refusal": None}


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "folder", lambda: tmp_path / "jaxattn")
    return verdicts.path_for(DEVICE)


def explain(**sizes):
    case, said = Case([(1, 9)], **sizes), []
    arguments = case.q, case.cache(), case.batch()
    with jax.default_device(offline.describe_gpu("sm_90")):
        jax.eval_shape(lambda *x: said.append(ja.explain(*x)), *arguments)
    return said[0]


def pretend_child(monkeypatch, on_check, on_sweep="pass"):
    """Stands in for the process that would run on a GPU. It can call `say(finding)`."""
    script = f"""
import json, os, sys, time
def say(finding): print(json.dumps(finding), file=open(sys.argv[2], "a"), flush=True)
say({FOUND})
if json.loads(sys.argv[1])["stage"] == "check": {on_check}
else: {on_sweep}
"""
    monkeypatch.setattr(command, "_CHILD", [sys.executable, "-c", script])


def test_auto_takes_mosaic_and_its_winners_only_after_it_has_passed(monkeypatch):
    assert explain().startswith("backend: triton") and "this kind of GPU; run `jaxattn tune`" in explain()
    sweep = {"launch": LAUNCH, "winner": dataclasses.asdict(WINNER), "winner_us": 1, "default_us": 2, "refused": {}}
    pretend_child(monkeypatch, "pass", f"say({sweep}); os.abort()")  # a later tile crashes
    assert main(["tune", "--backend", "mosaic"]) == 0
    assert explain().startswith("backend: mosaic (chosen automatically)")
    case = Case([(1, 9)])
    problem = ja.attention.problems.paged_problem(case.q, case.cache(), case.batch())
    assert [tile for tile, _ in load("mosaic", H100).jobs(problem)] == [WINNER]
    assert verdicts.load(dataclasses.replace(H100, gpu=Gpu(90, 60))).verdicts == {}


def test_the_shipped_table_counts_as_a_pass_unless_tune_disagrees(monkeypatch):
    monkeypatch.setitem(BACKENDS, "mosaic", dataclasses.replace(BACKENDS["mosaic"], passed_on={H100.name}))
    assert explain().startswith("backend: mosaic")
    verdicts.save(DEVICE, "mosaic", verdicts.WRONG, {})
    assert explain().startswith("backend: triton") and "gives wrong results" in explain()


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [({"dim": 96}, "this one is 96"), ({"page": 4}, "multiples of 8"), ({"dtype": F32}, "need float32")],
)
def test_a_call_that_mosaic_declines_goes_to_triton(sizes, reason):
    verdicts.save(DEVICE, "mosaic", verdicts.PASSED, {})
    head, _, mosaic, *_ = explain(**sizes).splitlines()
    assert head == "backend: triton (chosen automatically)" and reason in mosaic


@pytest.mark.parametrize(
    ("on_check", "told"),
    [("time.sleep(600)", "it timed out"), ("os.abort()", "it failed"), ("say({'wrong': 'x'})", "wrong results")],
    ids=["hang", "crash", "wrong"],
)
def test_a_check_that_goes_badly_withdraws_a_pass(monkeypatch, on_check, told):
    verdicts.save(DEVICE, "mosaic", verdicts.PASSED, {LAUNCH: dataclasses.asdict(WINNER)})
    pretend_child(monkeypatch, on_check)
    assert main(["tune", "--backend", "mosaic", "--time-limit", "2"]) == 1
    assert explain().startswith("backend: triton") and told in explain()
    assert load("mosaic", H100).tuned == ()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_sweep_keeps_its_winners_and_leaves_no_process(monkeypatch, capsys, store, tmp_path, number):
    tile = dataclasses.asdict(WINNER)
    sweep = {"launch": LAUNCH, "winner": tile, "winner_us": 1, "default_us": 2, "refused": {}}
    leave_pid = f"print(os.getpid(), file=open({str(tmp_path / 'pid')!r}, 'w'), flush=True)"
    pretend_child(monkeypatch, "pass", f"{leave_pid}; say({sweep}); os.kill({os.getpid()}, {number}); time.sleep(60)")
    assert main(["tune", "--backend", "mosaic", "--time-limit", str(10**400)]) == 128 + number
    out, err = capsys.readouterr()
    assert LAUNCH in out and err == f"jaxattn: stopped by {number.name}; the findings so far are in {store}\n"
    assert json.loads(store.read_text())["entries"][0]["tiles"] == {"mosaic": {LAUNCH: tile}}
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_winner_is_stored_while_the_sweep_goes_on(monkeypatch, store, capsys):
    sweep = {"launch": LAUNCH, "winner": dataclasses.asdict(WINNER), "winner_us": 1, "default_us": 2, "refused": {}}
    wait = f"\n    say({sweep})\n    while {LAUNCH!r} not in open({str(store)!r}).read(): time.sleep(0.05)"
    pretend_child(monkeypatch, "pass", wait)
    assert main(["tune", "--backend", "mosaic", "--time-limit", "30"]) == 0
    assert "the sweep" not in capsys.readouterr().out


@pytest.mark.parametrize(("finding", "backend_after"), [({"wrong": "x"}, "triton"), ({"passed": "x"}, "mosaic")])
def test_an_interrupted_check_withdraws_a_pass_only_for_a_wrong_result(monkeypatch, finding, backend_after):
    verdicts.save(DEVICE, "mosaic", verdicts.PASSED, {})
    pretend_child(monkeypatch, f"say({finding}); os.kill({os.getpid()}, {signal.SIGTERM}); time.sleep(60)")
    assert main(["tune", "--backend", "mosaic"]) == 143
    assert explain().startswith(f"backend: {backend_after}")


def test_a_check_that_crashes_does_not_hide_a_later_wrong_result(monkeypatch):
    def ending_with(error):
        def run(backend, small):
            if error:
                raise error

        return types.SimpleNamespace(run=run)

    checks = {"a": ending_with(OSError("crash")), "b": ending_with(check.WrongResult("off")), "c": ending_with(None)}
    monkeypatch.setattr(child, "CHECKS", checks)
    found = {}
    with ThreadPoolExecutor(1) as pool, pytest.raises((OSError, check.WrongResult)):
        child.run_checks("triton", list(checks), pool, found.update, small=True)
    assert (found["failed"], found["wrong"], found["passed"]) == ("a", "b: off", "c")


def test_only_wrong_results_turn_auto_away_from_triton():
    verdicts.save(DEVICE, "triton", "timed out", {})
    assert explain().startswith("backend: triton")
    verdicts.save(DEVICE, "triton", verdicts.WRONG, {})
    assert explain().startswith("backend: xla")


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-20],
        lambda text: b"",
        lambda text: b"[]",
        lambda text: b"\xff\xfe\x00",
        lambda text: text.replace(b'"keys": 64', b'"keys": 63'),
        lambda text: text.replace(b'"format": 1', b'"format": 2'),
    ],
    ids=["cut short", "empty", "other JSON", "not text", "a changed digit", "a later format"],
)
def test_a_damaged_file_is_ignored_with_a_warning_and_then_replaced(store, damage):
    verdicts.save(DEVICE, "mosaic", verdicts.PASSED, {LAUNCH: dataclasses.asdict(WINNER)})
    store.write_bytes(damage(store.read_bytes()))
    with pytest.warns(RuntimeWarning, match="ignoring .* cannot be read .* run `jaxattn tune`"):
        assert explain().startswith("backend: triton")
    with pytest.warns(RuntimeWarning, match="replacing"):
        verdicts.save(DEVICE, "mosaic", verdicts.PASSED, {})
    assert explain().startswith("backend: mosaic")


def test_findings_from_other_versions_are_ignored_with_a_warning_but_kept(store, monkeypatch):
    with monkeypatch.context() as patch:
        older = verdicts.versions() | {"jax": "0.1"}
        patch.setattr(verdicts, "versions", lambda: older)
        verdicts.save(DEVICE, "mosaic", verdicts.PASSED, {})
    with pytest.warns(RuntimeWarning, match="made with other versions"):
        assert explain().startswith("backend: triton")
    verdicts.save(DEVICE, "triton", verdicts.PASSED, {})
    assert [list(entry["verdicts"]) for entry in json.loads(store.read_text())["entries"]] == [["mosaic"], ["triton"]]


def test_without_a_gpu_there_is_nothing_to_tune(store, capsys):
    assert main(["tune", "--backend", "triton"]) == 1
    assert "nothing to tune: it needs an NVIDIA GPU" in capsys.readouterr().err and not store.parent.exists()


@pytest.mark.mosaic
def test_a_dry_run_checks_and_sweeps_but_stores_nothing(store, capsys):
    assert main(["tune", "--dry-run", "--backend", "mosaic", "--head-dim", "64"]) == 0
    out = capsys.readouterr().out
    assert "mosaic-interpret: passed on cpu" in out and out.count("(interpreted)") == 2 and not store.parent.exists()


@pytest.mark.mosaic
@pytest.mark.parametrize(
    "name",
    ["fp8, stacked layers", "no cache", "chunks and spans, K beside V", "MLA, draft tokens in chunks, stacked layers"],
)
def test_the_checks_that_rearrange_the_cache_pass_in_the_interpreter(name, compilations):
    check.CHECKS[name].run("mosaic-interpret", small=True)
    assert compilations


def test_the_checks_reach_each_kind_of_mosaic_launch(monkeypatch):
    """A pass turns all of them on."""
    mosaic, reached = MosaicBackend(H100.gpu), set()

    def note(backend, problem):
        assert mosaic.decline(problem) is None
        pool = problem.pages.pool
        for tile, _ in mosaic.jobs(problem):
            reached.add((pool.head_dim, pool.quantised, tile.wide))
            reached.update({("ranges", tile.wide)} if problem.mask.ranges is not None else ())
            reached.update({("side by side", pool.quantised)} if pool.kv_axis == -1 else ())
        raise InterruptedError

    monkeypatch.setattr(XlaBackend, "plan", note)
    for each in check.CHECKS.values():
        with pytest.raises(InterruptedError):
            jax.eval_shape(functools.partial(each._attend, "xla"), *each.workload.shapes())
    both = False, True
    assert reached >= {
        *itertools.product((128, 192, 576), both, both),
        *itertools.product(("ranges", "side by side"), both),
    }


@pytest.mark.mosaic
def test_the_check_sees_nan_from_the_rest_of_a_page(monkeypatch):
    def only_in_prefill(spec, *arguments, **keywords):
        if spec.tile.wide:
            zero_unowned_values(spec, *arguments, **keywords)

    monkeypatch.setattr("jaxattn.backends.mosaic.kernels.decode.zero_unowned_values", only_in_prefill)
    MosaicBackend.attend.clear_cache()
    with pytest.raises(check.WrongResult, match="by nan"):
        check.CHECKS["mixed batch"].run("mosaic-interpret", small=True)
    MosaicBackend.attend.clear_cache()
