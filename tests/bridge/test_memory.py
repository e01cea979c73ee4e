"""Who holds memory, and for how long. Fakes stand in for a GPU's allocator and events."""

import gc
import os
import warnings
import weakref
from unittest import mock

import jax
import pytest
import torch

import jaxattn as ja
from jaxattn import bridge
from jaxattn.bridge import memory, streams

pytestmark = pytest.mark.floor
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch):
    monkeypatch.setattr(memory, "_warned", set())
    with mock.patch.dict(os.environ), warnings.catch_warnings():
        for name in PREALLOCATE, "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION":
            os.environ.pop(name, None)
        warnings.simplefilter("error", RuntimeWarning)
        yield


def stats(held, used, limit=60):
    return {"pool_bytes": held * 2**30, "bytes_in_use": used * 2**30, "bytes_limit": limit * 2**30}


def gpu(found):
    return mock.Mock(**{"memory_stats.return_value": found})


def new_shared():
    with jax.default_device(jax.devices("cpu")[0]):
        return bridge.SharedKVCache(ja.KVCache.zeros(2, 16, 2, 64))


@pytest.mark.parametrize(
    ("settings", "preallocate"),
    [({}, "false"), ({PREALLOCATE: "true"}, "true"), ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, None)],
)
def test_preallocation_is_turned_off_unless_the_user_chose(settings, preallocate):
    os.environ.update(settings)
    memory.leave_memory_for_torch()
    assert os.environ.get(PREALLOCATE) == preallocate


@pytest.mark.parametrize("settings", [{}, {PREALLOCATE: "false"}, {PREALLOCATE: "0"}])
@pytest.mark.parametrize(
    ("held", "used", "limit"),
    [(60, 33, 60), (32, 17, 60), (60, 0, 80)],
    ids=["rounded up to the limit", "rounded up", "preallocated, with room to grow"],
)
def test_idle_memory_is_reported_once(held, used, limit, settings):
    os.environ.update(settings)
    device = gpu(stats(held, used, limit))
    with pytest.warns(RuntimeWarning, match=f"holds {held}.0 GiB .* uses {used}.0.*XLA_CLIENT_MEM_FRACTION") as seen:
        memory.warn_if_idle(device)
        memory.warn_if_idle(device)
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("found", "settings"),
    [
        (stats(60, 58), {}),
        (stats(4, 0), {}),
        (None, {}),
        ({"bytes_in_use": 2**35, "bytes_limit": 2**36}, {}),
        (stats(60, 33), {PREALLOCATE: "true"}),
        (stats(60, 33), {"XLA_CLIENT_MEM_FRACTION": "0.75"}),
        (stats(60, 33), {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.75"}),
    ],
)
def test_memory_that_is_used_or_was_asked_for_is_not_reported(found, settings):
    os.environ.update(settings)
    with warnings.catch_warnings(record=True, action="always") as seen:
        memory.warn_if_idle(gpu(found))
    assert not seen


def test_growth_after_the_first_use_is_reported_at_the_callers_line():
    shared = new_shared()
    shared._allocation.jax_device = device = gpu(stats(32, 32))
    with shared.torch():
        device.memory_stats.return_value = stats(60, 33)
    with pytest.warns(RuntimeWarning, match="Torch cannot have the rest") as seen, shared.torch():
        pass
    assert [warning.filename for warning in seen] == [__file__]


@pytest.mark.parametrize("bring", [bridge.to_jax, bridge.view_cache])
def test_a_step_keeps_an_imported_argument_until_it_has_run(bring, monkeypatch):
    shared, event, waited = new_shared(), mock.Mock(**{"query.return_value": False}), []

    def record_event():
        assert waited == [stream], "the event must come after the step"
        return event

    stream = mock.Mock(record_event=record_event)
    monkeypatch.setattr(shared._allocation.order, "_joined", stream)
    monkeypatch.setattr(shared._allocation.order, "token", lambda: None)
    monkeypatch.setattr(streams, "_wait_for", lambda array, stream: waited.append(stream))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)

    def step(cache, inputs):
        return cache, jax.tree.leaves(inputs)[0].sum()

    inputs = {"nested": bring(torch.ones(2, 2, 16, 2, 64))}
    imported = weakref.ref(jax.tree.leaves(inputs)[0])
    assert shared.step(step, inputs) == 8192
    del inputs
    for finished in False, True:
        event.query.return_value = finished
        shared.step(step, jax.numpy.ones(1))
        gc.collect()
        assert (imported() is None) == finished
