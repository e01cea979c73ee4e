"""What gives a tensor other memory must not free the memory under JAX."""

import copy
import gc
import io
import subprocess
import sys
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

from jaxattn import bridge

pytestmark = pytest.mark.floor
SHAPE = (4, 2, 4, 2, 16)
CHANGES = {
    "share_memory_": lambda t: t.share_memory_(),
    "share_memory_ of a view": lambda t: t[1].share_memory_(),
    "sending it to a process": ForkingPickler.dumps,
    "resize_": lambda t: t.resize_(2 * t.numel()),
    "resize_ of a view": lambda t: t.detach().resize_(2 * t.numel()),
    "out=": lambda t: torch.zeros(2 * t.numel(), out=t.resize_(0)),
    "set_": lambda t: t.set_(),
    "data =": lambda t: setattr(t, "data", torch.zeros(1)),
    "growing the storage": lambda t: t.untyped_storage().resize_(2 * t.nbytes),
    "emptying the storage": lambda t: t.untyped_storage().resize_(0),
}
VIEWS = {"to_jax": bridge.to_jax, "view_cache": lambda t: bridge.view_cache(t).data}


def churn():
    """The allocator hands freed memory out again."""
    gc.collect(0)
    return [torch.full(SHAPE, -1.0) for _ in range(64)]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_view_keeps_its_values(change, view):
    tensor = torch.full(SHAPE, 7.0)
    array = VIEWS[view](tensor)
    CHANGES[change](tensor)
    del tensor
    others = churn()
    assert array.unsafe_buffer_pointer() not in [other.data_ptr() for other in others]
    assert (np.asarray(array) == 7).all()


@pytest.mark.long
def test_memory_that_would_go_back_to_the_system_is_still_read():
    script = """
import numpy as np, torch
from jaxattn import bridge
from tests.bridge.test_reallocation import CHANGES
for change in CHANGES.values():
    tensor = torch.ones(520, 2, 16, 4, 128)
    cache = bridge.view_cache(tensor)
    change(tensor)
    print(np.asarray(cache.data).min())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["1.0"] * len(CHANGES)


def test_a_viewed_tensor_is_an_ordinary_one():
    tensor = torch.zeros(32)
    array, address = bridge.to_jax(tensor[16:]), tensor.data_ptr()
    tensor += 3
    assert tensor.untyped_storage().device == torch.device("cpu")
    assert (tensor.data_ptr(), array.unsafe_buffer_pointer(), np.asarray(array)[0]) == (address, address + 64, 3)
    torch.save(tensor, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(tensor))
    tensor.resize_(1024)[:] = 5
    assert (np.asarray(bridge.to_jax(tensor)) == 5).all() and (np.asarray(array) == 3).all()
    bridge.to_jax(tensor.share_memory_())
    assert tensor.is_shared()


def test_the_memory_goes_with_its_last_user():
    def tracked():
        memory = np.zeros(2048, np.uint8)
        return torch.from_numpy(memory[-memory.ctypes.data % 64 :][:1024]), weakref.ref(memory)

    tensor, memory = tracked()
    for _ in range(3):
        bridge.to_jax(tensor)
    gc.collect(0)
    assert memory() is not None
    array = bridge.to_jax(tensor)
    tensor.share_memory_()
    assert memory() is not None
    del array
    gc.collect(0)
    assert memory() is None

    tensor, memory = tracked()
    bridge.to_jax(tensor)
    del tensor
    gc.collect(0)
    assert memory() is None


def total(cache):
    return cache, cache.data.sum()


@pytest.mark.parametrize("adopted", [False, True])
@pytest.mark.parametrize("change", [name for name in CHANGES if name != "sending it to a process"])
def test_a_shared_cache_keeps_its_values_and_says_that_the_tensor_has_left(change, adopted):
    tensor = torch.full(SHAPE, 7.0)
    shared = bridge.SharedKVCache.adopt(tensor)
    with pytest.raises(RuntimeError, match=r"pointed at other memory|cannot be resized"):
        if adopted:
            CHANGES[change](tensor)
            tensor.sum()
            shared.step(total)
        else:
            with shared.torch() as kv:
                CHANGES[change](kv)
                kv.sum()
    churn()
    with shared.torch() as kv:
        assert (kv == 7).all()


def test_a_view_of_an_adopted_tensor_outlives_the_shared_cache():
    tensor = torch.full(SHAPE, 7.0)
    shared = bridge.SharedKVCache.adopt(tensor)
    array, allocation = bridge.to_jax(tensor), weakref.ref(shared._allocation)
    tensor.share_memory_()
    del shared
    gc.collect()
    assert allocation() is not None and (np.asarray(array) == 7).all()
