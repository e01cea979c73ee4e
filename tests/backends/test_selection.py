import importlib.util
import warnings

import jax
import pytest

import jaxattn as ja
from jaxattn import offline
from jaxattn.backends import registry, selection, verdicts
from jaxattn.backends.target import Gpu, Target
from tests.cases import Case

pytestmark = pytest.mark.floor

CASE = Case([(1, 9)], dim=16)


def explain(**options):
    return ja.explain(CASE.q, CASE.cache(), CASE.batch(), **options)


def test_a_cpu_gets_the_native_kernel_and_is_told_why():
    head, _, *others = explain().splitlines()
    assert head == "backend: cpu (chosen automatically)"
    assert len(others) == len(registry.BACKENDS) - 1
    assert others[1].startswith("not triton: it needs an NVIDIA GPU, and the target is cpu")


def test_the_target_is_the_default_device_even_if_it_is_only_described():
    arguments = CASE.q.astype("f4"), CASE.cache(), CASE.batch()
    said = []
    with jax.default_device(offline.describe_gpu("sm_90")):
        jax.eval_shape(lambda *x: said.append(ja.explain(*x)), *arguments)
    assert said[0].startswith("backend: triton (chosen automatically)\ntarget: NVIDIA H100")


def test_the_environment_overrides_auto_only(monkeypatch):
    monkeypatch.setenv("JAXATTN_BACKEND", "triton-interpret")
    assert explain().startswith("backend: triton-interpret (named by JAXATTN_BACKEND)")
    assert explain(backend="xla").startswith("backend: xla (named by backend)")
    monkeypatch.setenv("JAXATTN_BACKEND", "fast")
    with pytest.raises(ValueError, match=r"JAXATTN_BACKEND must be .* got 'fast'"):
        explain()


def test_a_named_backend_that_cannot_run_gives_the_remedy():
    with pytest.raises(NotImplementedError, match='"triton-interpret" on a CPU'):
        CASE.paged("triton")
    with pytest.raises(NotImplementedError, match="needs an NVIDIA GPU"):
        CASE.cache().write(CASE.q[:, :2], CASE.q[:, :2], [0], backend="triton")
    assert explain(backend="triton").startswith("backend: none")


def warnings_on(arch, case, backend="auto"):
    arguments = case.q, case.cache(), case.batch()
    problem, described = ja.attention.problems.paged_problem(*arguments), offline.devices.card(arch)
    with warnings.catch_warnings(record=True, action="always") as caught:
        selection.choose(backend, Target("gpu", described.name, described.gpu), problem).require()
    return [str(warning.message) for warning in caught]


def test_a_hopper_gpu_is_told_once_that_tuning_turns_mosaic_on(monkeypatch):
    selection._warn_once.cache_clear()
    suited = Case([(1, 9)])
    assert (
        not warnings_on("sm_80", suited) + warnings_on("sm_90", CASE) + warnings_on("sm_90", suited, backend="triton")
    )
    for verdict in verdicts.PASSED, verdicts.WRONG:
        with monkeypatch.context() as patch:
            patch.setattr(verdicts, "load", lambda _, verdict=verdict: verdicts.Findings({"mosaic": verdict}, {}))
            assert not warnings_on("sm_90", suited)
    (message,) = warnings_on("sm_90", suited) + warnings_on("sm_90", suited)
    assert "faster Mosaic kernels" in message and "run `jaxattn tune`" in message


@pytest.mark.parametrize(("capability", "reason"), [(75, "compute capability 8.0"), (90, "Triton is not installed")])
def test_falling_back_to_xla_on_a_gpu_warns_once(monkeypatch, capability, reason):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    target = Target("gpu", "some card", Gpu(capability, 40))
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        assert [selection.choose(name, target).require() for name in ("auto", "auto", "xla")] == ["xla"] * 3
    assert len(caught) == 1
