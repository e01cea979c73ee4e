import dataclasses
import typing

import numpy as np
import pytest

import jaxattn as ja
from jaxattn.backends.protocol import TiledBackend
from jaxattn.backends.registry import BACKENDS, GPU_BACKENDS, Registration
from jaxattn.backends.target import Gpu, Target
from jaxattn.backends.xla.backend import XlaBackend
from tests.cases import F32, Case

pytestmark = pytest.mark.floor


def test_the_type_of_a_name_lists_the_rows():
    assert set(typing.get_args(ja.BackendName.__value__)) == {"auto", *BACKENDS}


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_a_gpu_backend_can_be_tuned_and_interpreted(name):
    backend = BACKENDS[name].create(Target("gpu", "some card", Gpu(90, 132)))
    interpreted = BACKENDS[BACKENDS[name].interpreter].create(Target("cpu", "cpu", None))
    assert isinstance(backend, TiledBackend) and isinstance(interpreted, type(backend))
    assert dataclasses.replace(backend, gpu=interpreted.gpu) != interpreted  # or jax.jit would take one for the other


class DecodeOnly(XlaBackend):
    """A backend that the package knows nothing of. It marks its results, so that one can see who ran."""

    def decline(self, problem):
        return None if problem.lengths.num_tokens <= problem.lengths.num_requests else "it only decodes"

    def plan(self, problem):
        return problem.lengths.seq_lens.sum()

    def attend(self, plan, problem):
        out, lse = super().attend(None, problem)
        return out + plan, lse

    def write(self, pages, k, v, slots):
        return super().write(pages, 2 * k, v, slots)


@pytest.fixture
def one_more_row(monkeypatch):
    row = Registration(name="decode", title="Decode", source=f"{__name__}:DecodeOnly", platform="cpu", automatic=True)
    others = dict(BACKENDS)
    monkeypatch.setitem(BACKENDS, "decode", row)
    for name in others:  # so that the new row comes first
        BACKENDS[name] = BACKENDS.pop(name)


@pytest.mark.long
def test_a_new_backend_needs_only_its_class_and_a_row(one_more_row):
    decode, prefill = Case([(1, 9), (1, 3)], dim=16, dtype=F32), Case([(4, 9)], dim=16, dtype=F32)
    for name in "auto", "decode":
        np.testing.assert_allclose(decode.paged(name)[0] - 12, decode.expected()[0], atol=1e-5)
    prefill.check("auto")
    assert 'not decode: it only decodes; use "xla"' in ja.explain(prefill.q, prefill.cache(), prefill.batch())
    with pytest.raises(NotImplementedError, match="it only decodes"):
        prefill.paged("decode")
    ones = np.ones((1, 2, 16), np.float32)
    assert (decode.cache().write(ones, ones, [0]).read([0])[0] == 2).all()
