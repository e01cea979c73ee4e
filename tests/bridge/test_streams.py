"""Each test puts a long kernel before a write, so that whoever does not wait for it sees the old values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxattn as ja
from jaxattn import bridge

pytestmark = pytest.mark.gpu
SHAPE = (2, 2, 16, 2, 64)
ROUNDS = (1.0, 2.0, 3.0)  # the first compiles, which hides any race


def keep_torch_busy():
    busy = torch.ones(8192, 8192, device="cuda")
    for _ in range(10):
        busy @ busy


def late(value):
    """`value`, after many products that XLA cannot skip."""
    start = jnp.full((4096, 4096), value)
    busy = jax.lax.fori_loop(0, 100, lambda _, x: jnp.tanh(x @ x), start, unroll=True)
    return value + (busy.max() > 2)


def attend(cache):
    return ja.paged_attention(jnp.ones((1, 2, 64), cache.dtype), cache, ja.Batch([0, 1], [16], [[1]]))


def read(cache):
    return cache, attend(cache)


def write_late(cache, value):
    new = jnp.full((16, 2, 64), late(value))
    return cache.write(new, new, jnp.arange(16, 32)), None


def read_late(cache, value):
    return cache, cache.read(late(value).astype(jnp.int32)[None])[1]


def new_shared():
    return bridge.SharedKVCache(ja.KVCache.zeros(2, 16, 2, 64))


def assert_all(result, value):
    got = result.float().cpu().numpy() if isinstance(result, torch.Tensor) else np.asarray(result, np.float32)
    np.testing.assert_allclose(got, value, rtol=1e-2)


@pytest.fixture(params=["default", "side"])
def stream(request):
    return torch.cuda.Stream() if request.param == "side" else torch.cuda.default_stream()


@pytest.mark.parametrize("named", [False, True])
def test_jax_waits_for_a_torch_write(stream, named):
    shared = new_shared()
    for value in ROUNDS:
        outer = torch.cuda.default_stream() if named else stream
        with torch.cuda.stream(outer), shared.torch(*[stream] * named) as kv, torch.cuda.stream(stream):
            keep_torch_busy()
            kv.fill_(value)
        out = shared.step(read)
        assert value == ROUNDS[0] or not stream.query(), "the host waited for Torch"
        assert_all(out, value)


def test_torch_waits_for_a_jax_write(stream):
    shared = new_shared()
    for value in ROUNDS:
        shared.step(write_late, value)
        with torch.cuda.stream(stream), shared.torch() as kv:
            assert_all(kv[1], value)


def test_torch_waits_for_a_jax_read(stream):
    shared = new_shared()
    for value in ROUNDS:
        out = shared.step(read_late, value)
        with torch.cuda.stream(stream), shared.torch() as kv:
            kv.fill_(value)
        assert_all(out, value - 1)


def test_one_torch_stream_waits_for_another():
    shared = new_shared()
    for value in ROUNDS:
        with torch.cuda.stream(torch.cuda.Stream()), shared.torch() as kv:
            keep_torch_busy()
            kv.fill_(value)
        with shared.torch() as kv:
            assert_all(kv, value)


def test_an_adopted_tensor_is_ordered_without_a_block(stream):
    with torch.cuda.stream(stream):
        kv = torch.zeros(SHAPE, dtype=torch.bfloat16, device="cuda")
        shared = bridge.SharedKVCache.adopt(kv)
        for value in ROUNDS:
            keep_torch_busy()
            kv.fill_(value)
            assert_all(shared.step(read), value)
            shared.step(write_late, 10 * value)
            assert_all(kv[1], 10 * value)


def test_the_operator_and_a_view_follow_the_current_stream(stream):
    with torch.cuda.stream(stream):
        kv = torch.zeros(SHAPE, dtype=torch.bfloat16, device="cuda")
        q, jitted = kv.new_ones(1, 2, 64), jax.jit(attend)
        batch = [torch.tensor(x, dtype=torch.int32, device="cuda") for x in ([0, 1], [16], [[1]])]
        for value in ROUNDS:
            keep_torch_busy()
            kv.fill_(value)
            outs = bridge.paged_attention(q, kv, *batch), bridge.to_torch(jitted(bridge.view_cache(kv)))
            kv.zero_()
            for out in outs:
                assert_all(out, value)


def test_jax_does_not_reuse_memory_that_torch_has_yet_to_read(stream):
    make = jax.jit(lambda value: jnp.full((1024, 1024), value))
    with torch.cuda.stream(stream):
        for value in ROUNDS:
            lent = bridge.to_torch(make(value))
            keep_torch_busy()
            copy = lent.clone()
            del lent
            jax.block_until_ready([make(-1.0) for _ in range(8)])
            assert_all(copy, value)


def test_torch_does_not_reuse_memory_that_a_step_has_yet_to_read(stream):
    def pick_late(cache, values, index):
        return cache, values[late(index).astype(jnp.int32)]

    shared = new_shared()
    with torch.cuda.stream(stream):
        for value in ROUNDS:
            out = shared.step(pick_late, bridge.to_jax(torch.full((2**20,), value, device="cuda")), value)
            others = [torch.full((2**20,), -1.0, device="cuda") for _ in range(8)]
            assert_all(out, value)
            del others


@pytest.mark.parametrize("dtype, view", [(torch.float32, lambda x: x[:, ::2]), (torch.int64, torch.t)])
def test_a_copy_follows_torch_and_outlives_its_source(stream, dtype, view):
    with torch.cuda.stream(stream):
        for value in ROUNDS:
            expected = view(torch.arange(1024).expand(512, 1024) * int(value)).numpy()
            source = torch.zeros(512, 1024, dtype=dtype, device="cuda")
            keep_torch_busy()
            source += torch.arange(1024, device="cuda") * int(value)
            copy = bridge.to_jax(view(source), may_copy=True)
            del source
            others = [torch.full((512, 512), -1.0, device="cuda") for _ in range(8)]
            np.testing.assert_array_equal(copy, expected)
            del others


def test_adopt_finishes_its_copy_before_another_stream_reuses_the_old_memory(monkeypatch):
    kv, copy = torch.ones(SHAPE, dtype=torch.bfloat16, device="cuda"), torch.Tensor.copy_

    def copy_late(tensor, source):
        keep_torch_busy()
        return copy(tensor, source)

    with monkeypatch.context() as patch, torch.cuda.stream(torch.cuda.Stream()):
        patch.setattr(torch.Tensor, "copy_", copy_late)
        shared = bridge.SharedKVCache.adopt(kv)
    torch.zeros_like(kv)
    assert_all(shared.step(read), 1.0)


def test_a_tensor_can_be_adopted_after_a_step_has_viewed_it():
    kv = torch.ones(SHAPE, dtype=torch.bfloat16, device="cuda")
    shared = new_shared()
    out = shared.step(lambda cache, other: (cache, attend(other)), bridge.view_cache(kv))
    assert_all(bridge.SharedKVCache.adopt(kv).step(read), 1)
    assert_all(out, 1)


def test_a_cuda_graph_capture_is_refused_and_goes_on():
    shared, cache, array = new_shared(), ja.KVCache.zeros(2, 16, 2, 64), jnp.ones(4).block_until_ready()
    kv = torch.zeros(SHAPE, dtype=torch.bfloat16, device="cuda")
    x, matrix, count = kv.new_ones(1, 2, 64), kv.new_ones(128, 64), torch.zeros(1, device="cuda")
    starts, lens, table = (torch.tensor(each, device="cuda") for each in ([0, 1], [1], [[1]]))  # int64 is read
    calls = [
        lambda: shared.step(read),
        lambda: shared.torch().__enter__(),
        shared.keywords,
        lambda: bridge.SharedKVCache(cache),
        lambda: bridge.SharedKVCache.adopt(kv),
        lambda: bridge.to_jax(x),
        lambda: bridge.to_torch(array),
        lambda: bridge.view_cache(kv),
        lambda: bridge.paged_attention(x, kv, starts, lens, table),
        lambda: bridge.varlen_attention(x, x, x, starts, starts),
        lambda: bridge.write_kv(kv, x, x, lens),
        lambda: bridge.quant.nvfp4_quantize(matrix, 1.0),
    ]
    jax.block_until_ready(cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            with pytest.raises(RuntimeError, match="outside the capture"):
                call()
            count += 1
    graph.replay()
    assert count.item() == len(calls)


def test_a_side_stream_that_is_being_captured_is_refused():
    shared, side, count = new_shared(), torch.cuda.Stream(), torch.zeros(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        count += 1
        with torch.cuda.stream(torch.cuda.default_stream()), pytest.raises(RuntimeError, match="outside the capture"):
            shared.torch(side).__enter__()
    graph.replay()
    assert count.item() == 1
