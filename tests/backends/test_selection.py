import importlib.util

import jax
import pytest

import jaxattn as ja
from jaxattn import offline
from jaxattn.backends import selection
from jaxattn.backends.target import Gpu, Target
from tests.cases import Case

pytestmark = pytest.mark.floor

CASE = Case([(1, 9)], dim=16)


def explain(**options):
    return ja.explain(CASE.q, CASE.cache(), CASE.batch(), **options)


def test_a_cpu_gets_xla_and_is_told_why():
    head, _, *others = explain().splitlines()
    assert head == "backend: xla (chosen automatically)"
    assert len(others) == len(selection.BACKENDS) - 1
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


@pytest.mark.parametrize(("capability", "reason"), [(75, "compute capability 8.0"), (90, "Triton is not installed")])
def test_falling_back_to_xla_on_a_gpu_warns_once(monkeypatch, capability, reason):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    target = Target("gpu", "some card", Gpu(capability, 40))
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        assert [selection.choose(name, target).require() for name in ("auto", "auto", "xla")] == ["xla"] * 3
    assert len(caught) == 1
