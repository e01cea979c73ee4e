"""During a CUDA graph capture, each call is refused before it does anything that would spoil the capture.

A CPU stands in for the capturing device here. `test_streams.py` has the real capture.
"""

import contextlib
import types
from unittest import mock

import jax.numpy as jnp
import pytest
import torch

import jaxattn as ja
from jaxattn import bridge
from jaxattn.bridge import streams
from tests.bridge.capture import refused_first

pytestmark = pytest.mark.floor


@pytest.fixture(scope="module")
def given():
    """Indices are int64 and scales are tensors, because those are read on the host."""
    return types.SimpleNamespace(
        kv=torch.zeros(2, 2, 16, 2, 64),
        x=torch.zeros(1, 2, 64),
        batch=[torch.tensor(each) for each in ([0, 1], [1], [[0]])],
        jax_batch=[jnp.array(each) for each in ([0, 1], [1], [[0]])],
        one=torch.ones(()),
        matrix=torch.zeros(128, 64, dtype=torch.bfloat16),
        cache=ja.KVCache.zeros(2, 16, 2, 64),
        shared=bridge.SharedKVCache(ja.KVCache.zeros(2, 16, 2, 64)),
    )


def storage(g):
    return g.kv, None, g.kv.dtype, "NHD", 1, g.one, g.one, None


OPTIONS = (None, None, None, None, None, 0, None, torch.float32, False, False)
CALLS = {
    "to_jax": lambda g: bridge.to_jax(g.x),
    "to_torch": lambda g: bridge.to_torch(g.jax_batch[0]),
    "view_cache": lambda g: bridge.view_cache(g.kv, k_scale=g.one),
    "view_cache of a pair": lambda g: bridge.view_cache(g.kv.unbind(1)),
    "paged_attention": lambda g: bridge.paged_attention(g.x, g.kv, *g.jax_batch),
    "varlen_attention": lambda g: bridge.varlen_attention(g.x, g.x, g.x, g.jax_batch[0], g.jax_batch[0]),
    "write_kv": lambda g: bridge.write_kv(g.kv, g.x, g.x, g.jax_batch[1]),
    "paged operator": lambda g: torch.ops.jaxattn.paged_attention(g.x, *g.batch, "auto", *storage(g), *OPTIONS),
    "varlen operator": lambda g: torch.ops.jaxattn.varlen_attention(
        g.x, g.x, g.x, g.batch[0], g.batch[0], g.one, g.one, "auto", *OPTIONS
    ),
    "write operator": lambda g: torch.ops.jaxattn.write_kv(g.x, g.x, g.batch[1], *storage(g)),
    "quant": lambda g: bridge.quant.nvfp4_quantize(g.matrix, g.one),
    "SharedKVCache": lambda g: bridge.SharedKVCache(g.cache),
    "adopt": lambda g: bridge.SharedKVCache.adopt([g.kv]),
    "step": lambda g: g.shared.step(lambda cache: (cache, None)),
    "torch": lambda g: g.shared.torch().__enter__(),
    "keywords": lambda g: g.shared.keywords(),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_refused_first(name, given):
    with refused_first():
        CALLS[name](given)


def test_a_compiled_call_is_refused_when_it_runs(given):
    attend = torch.compile(bridge.paged_attention, fullgraph=True, backend="eager")
    assert not attend(given.x, given.kv, *given.batch).any()
    with mock.patch.object(streams, "is_capturing", return_value=True), pytest.raises(RuntimeError, match="capture"):
        attend(given.x, given.kv, *given.batch)


@pytest.mark.parametrize(("captured", "refused"), [(None, False), ("current", True), ("cuda:1", True), ("side", True)])
def test_the_current_stream_and_those_of_the_arguments_are_asked(captured, refused, monkeypatch):
    class Stream:
        def __str__(self):
            return "side"

    current = ["current"]

    @contextlib.contextmanager
    def switch(place):
        current.append(str(place))
        yield
        current.pop()

    fakes = {"Stream": Stream, "device": switch, "stream": switch, "is_initialized": lambda: True}
    for name, fake in (fakes | {"is_current_stream_capturing": lambda: current[-1] == captured}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    streams.refuse_capture(torch.zeros(1), torch.device("cpu"), None, 1.0)  # the host's work spoils nothing
    with pytest.raises(RuntimeError, match="outside the capture") if refused else contextlib.nullcontext():
        streams.refuse_capture(torch.device("cuda:1"), Stream())
