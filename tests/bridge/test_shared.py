import copy
import dataclasses
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxattn as ja
from jaxattn import bridge, torch_backend
from tests import reference
from tests.cases import BF16, E4M3, E5M2, F16, F32, LAYOUTS, arrange, bits
from tests.torch_cases import DEVICES, array, parts, tensor

SHAPE = (4, 2, 4, 2, 16)


def new_cache(device="cpu", pages=4, **options):
    with jax.default_device(jax.devices(device)[0]):
        return ja.KVCache.zeros(pages, 4, 2, 16, **{"dtype": F32} | options)


def write(cache, k, v, slots):
    return cache.write(k, v, slots), None


def bump(cache):
    """Adds 1 to slot 0, and returns what it held."""
    k, v = cache.read(jnp.array([0]))
    k, v, cache = jax.lax.optimization_barrier((k, v, cache))
    return cache.write(k + 1, v + 1, jnp.array([0])), k[0, 0, 0]


def first(shared):
    with shared.torch() as kv:
        return kv.flatten()[0].item()


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("layout", "dtype"), list(zip(LAYOUTS, (BF16, E4M3, F32, E5M2, F16, E4M3), strict=True)), ids=str
)
def test_alternating_writes_match_a_numpy_model(layout, dtype, device):
    rng, scales = np.random.default_rng(0), (0.3, 0.7)
    keywords = {"layout": layout[0], "kv_axis": layout[1], "k_scale": scales[0], "v_scale": scales[1]}
    cache = new_cache(device, pages=64, dtype=dtype, **keywords)
    addresses = [part.unsafe_buffer_pointer() for part in parts(cache.data)]
    shared, model = bridge.SharedKVCache(cache), np.zeros((2, 256, 2, 16), dtype)
    for index in range(1000):
        slots = rng.choice(np.arange(-60, 280), 3, replace=False).astype(np.int32)
        new = (rng.standard_normal((2, 3, 2, 16)) * 10.0 ** rng.integers(-2, 4)).astype(np.float32)
        if rng.random() < 0.5:
            shared.step(write, *new, slots)
        else:
            with shared.torch() as kv:
                bridge.write_kv(kv, *tensor(new, device), tensor(slots, device), **keywords)
        real = (slots >= 0) & (slots < 256)
        for half, values, scale in zip(model, new[:, real], scales, strict=True):
            half[slots[real]] = reference.quantise(values, scale, dtype) if dtype.itemsize == 1 else values
        if index % 100 == 99:
            with shared.torch() as kv:
                assert [part.data_ptr() for part in parts(kv)] == addresses
                assert bits(tuple(map(array, parts(kv)))) == bits(arrange(model.reshape(2, 64, 4, 2, 16), *layout))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_fp8_bytes_do_not_depend_on_the_writer(dtype, device):
    """Every bfloat16 there is: ties, NaN, and 448, 464 and 1000 with their negatives. The rest adds 465."""
    every = np.arange(2**16, dtype=np.uint16).view(BF16).astype(np.float32)
    values = np.concatenate([every, np.linspace(449, 480, 32, dtype=np.float32)]).reshape(-1, 2, 16)
    slots = np.arange(len(values), dtype=np.int32)
    shared = bridge.SharedKVCache(new_cache(device, pages=513, dtype=dtype, k_scale=1.0, v_scale=0.3))
    shared.step(write, values, values, slots)
    with shared.torch() as kv:
        from_jax = array(kv)
        assert np.nanmax(np.abs(from_jax.astype(np.float32))) == (448 if dtype == E4M3 else 57344)
        for write_kv, options in (bridge.write_kv, {}), (torch_backend.write_kv, {"backend": "reference"}):
            kv.view(torch.uint8).zero_()
            write_kv(kv, *tensor(np.stack([values] * 2), device), slots, **shared.keywords(), **options)
            assert bits(array(kv)) == bits(from_jax)


def test_a_pytree_of_caches():
    shared = bridge.SharedKVCache({"full": [new_cache()], "windowed": new_cache(kv_axis=None, dtype=E4M3)})
    with shared.torch() as kv:
        kv["full"][0].fill_(5)
        assert [part.dtype for part in kv["windowed"]] == [torch.float8_e4m3fn] * 2

    def both(caches):
        (full, seen), (windowed, _) = bump(caches["full"][0]), bump(caches["windowed"])
        return {"full": [full], "windowed": windowed}, seen

    assert shared.step(both) == 5
    with shared.torch() as kv:
        assert (kv["full"][0].flatten()[0].item(), kv["windowed"][1].flatten()[0].item()) == (6, 1)
    assert shared.keywords()["windowed"]["kv_axis"] is None


def read_the_old_cache(cache):
    ones = jnp.ones((1, 2, 16))
    return cache.write(ones, ones, jnp.array([0])), cache.read(jnp.arange(3))


def drop_the_write(cache):
    cache.write(jnp.ones((1, 2, 16)), jnp.ones((1, 2, 16)), [0])
    return cache, None


def return_the_old_cache(cache):
    return cache, bump(cache)[0].read(jnp.arange(3))


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda cache: (bump(cache), 1 / 0), ZeroDivisionError, "division"),
        (lambda cache: bump(cache)[0], TypeError, r"a pair \(cache, out\)"),
        (lambda cache: bump(cache)[::-1], TypeError, "the cache first"),
        (lambda cache: (new_cache(pages=5), None), TypeError, "as it came"),
        (read_the_old_cache, ValueError, "would copy the cache"),
        (return_the_old_cache, ValueError, "would copy the cache"),
        (lambda cache: (cache, cache.copy_pages([[0, 1]])), ValueError, "the write would be lost"),
        (drop_the_write, ValueError, "the write would be lost"),
    ],
)
@pytest.mark.floor
def test_a_bad_step_raises_and_leaves_the_cache_whole(fn, error, message):
    shared = bridge.SharedKVCache(new_cache())
    with shared.torch() as kv:
        address = kv.fill_(7).data_ptr()
    for _ in range(2):
        with pytest.raises(error, match=message):
            shared.step(fn)
    assert shared.step(bump) == 7
    with shared.torch() as kv:
        assert (kv.data_ptr(), kv.sum()) == (address, 7 * kv.numel() + 64)


def test_fn_gets_a_plain_cache_that_a_loop_can_carry():
    def three_bumps(cache):
        assert type(cache) is ja.KVCache
        assert jax.tree.structure(cache) == jax.tree.structure(new_cache())
        cache, _ = bump(cache)
        return jax.lax.scan(lambda cache, _: bump(cache), cache, length=2)

    shared = bridge.SharedKVCache(new_cache())
    assert shared.step(three_bumps).tolist() == [1, 2]
    assert first(shared) == 3


def test_a_write_to_a_scratch_cache_made_from_the_shared_one_is_not_taken_for_lost():
    def bump_scratch(cache):
        scratch, _ = bump(dataclasses.replace(cache, data=jnp.zeros_like(cache.data[:1])))
        return cache, scratch.data.sum()

    shared = bridge.SharedKVCache(new_cache())
    assert shared.step(bump_scratch) == 64
    assert first(shared) == 0


def test_arguments_that_would_be_misread_are_refused_and_disabling_jit_does_no_harm():
    new = np.ones((1, 2, 16), np.float32)
    with jax.disable_jit():
        shared = bridge.SharedKVCache(new_cache())
        shared.step(bump)
    with pytest.raises(ValueError, match="holds 4294967296, which does not fit in int32"):
        shared.step(write, 5 * new, new, np.array([2**32]))
    with pytest.raises(TypeError, match="to_jax"):
        shared.step(write, new, new, torch.tensor([0]))
    assert first(shared) == 1


def test_writing_what_was_read_copies_nothing():
    shared = bridge.SharedKVCache(new_cache(pages=64))
    with shared.torch() as kv:
        kv[0, :, 1] = 3
    shared.step(lambda cache, slots: write(cache, *cache.read(slots + 1), slots), np.array([0]))
    assert first(shared) == 3


def test_an_adopted_tensor_that_moves_to_shared_memory_is_noticed():
    kv = torch.zeros(SHAPE)
    shared = bridge.SharedKVCache.adopt(kv)
    kv.share_memory_()
    with pytest.raises(RuntimeError, match="pointed at other memory"):
        shared.step(bump)
    assert shared.step(bump) == 0 and first(shared) == 1


@pytest.mark.floor
def test_a_step_compiles_once(compilations):
    shared = bridge.SharedKVCache(new_cache())
    new = np.ones((1, 2, 16), np.float32)
    compilations.clear()
    for slot in range(3):
        shared.step(write, new, new, np.array([slot], np.int32))
    assert len(compilations) == 1


@pytest.mark.floor
def test_a_repeated_step_is_dispatched_without_jaxs_python():
    shared, called = bridge.SharedKVCache(new_cache()), set()
    for _ in range(2):
        shared.step(bump)
    sys.setprofile(lambda frame, *_: called.add(Path(frame.f_code.co_filename).name))
    try:
        shared.step(bump)
    finally:
        sys.setprofile(None)
    assert "program.py" in called and "pjit.py" not in called


def test_a_step_that_fails_while_running_says_that_the_cache_is_lost():
    def fail(_):
        raise ValueError("on the device")

    kv = torch.zeros(SHAPE)
    shared = bridge.SharedKVCache.adopt(kv)
    with pytest.raises(jax.errors.JaxRuntimeError, match="is lost"):
        shared.step(lambda cache: (cache, jax.pure_callback(fail, jax.ShapeDtypeStruct((), F32), 0)))
    for use in kv.sum, lambda: shared.step(bump), lambda: first(shared):
        with pytest.raises(RuntimeError, match="is lost"):
            use()


def test_turns_do_not_nest():
    shared = bridge.SharedKVCache(new_cache())
    with shared.torch(), pytest.raises(RuntimeError, match="leave it first"):
        shared.step(bump)
    with pytest.raises(RuntimeError, match="inside fn"):
        shared.step(lambda cache: (cache, first(shared)))
    with pytest.raises(TypeError, match=r"inside jax\.jit"):
        jax.jit(lambda: shared.step(bump))()
    with pytest.raises(KeyError), shared.torch() as kv:
        kv.fill_(3)
        raise KeyError
    assert shared.step(bump) == 3


@pytest.mark.floor
def test_a_view_ends_with_its_block():
    shared = bridge.SharedKVCache(new_cache())
    with shared.torch() as kv:
        keys = kv[:, 0]
    shared.step(bump)
    for use in kv.sum, keys.zero_, lambda: bridge.view_cache(kv):
        with pytest.raises(RuntimeError, match="open a new block"):
            use()
    with pytest.raises(RuntimeError, match="pointed at other memory"), shared.torch() as kv:
        kv.data = torch.ones(SHAPE)
    assert first(shared) == 1


@pytest.mark.floor
def test_the_memory_lives_as_long_as_any_view_and_no_longer():
    shared = bridge.SharedKVCache(new_cache())
    allocation = weakref.ref(shared._allocation)
    with shared.torch() as kv:
        escaped = kv.numpy()
    shared.step(bump)
    del shared, kv
    gc.collect()
    assert allocation() and escaped.flat[0] == 1
    del escaped
    gc.collect()
    assert allocation() is None


@pytest.mark.parametrize("device", DEVICES)
def test_two_threads_lose_no_write(device):
    shared = bridge.SharedKVCache(new_cache(device))

    def add(index):
        if index % 3:
            return shared.step(bump)
        with shared.torch() as kv:
            kv[0, :, 0] += 1

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(add, range(300)))
    assert first(shared) == 300


def test_a_thread_does_not_wait_for_ever():
    shared, errors = bridge.SharedKVCache(new_cache(), timeout=0.05), []

    def step():
        with pytest.raises(RuntimeError, match="another thread") as caught:
            shared.step(bump)
        errors.append(caught.value)

    with shared.torch():
        thread = threading.Thread(target=step)
        thread.start()
        thread.join()
    assert errors and shared.step(bump) == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("look", [bridge.to_torch, torch.from_dlpack])
@pytest.mark.floor
def test_a_cache_with_a_live_view_is_not_taken_over(look, device):
    cache = new_cache(device)
    view = look(cache.data).fill_(2)
    with pytest.raises(ValueError, match="Drop every Torch or NumPy view"):
        bridge.SharedKVCache(cache)
    assert view.flatten()[0].item() == 2
    del view
    assert bridge.SharedKVCache(cache).step(bump) == 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.floor
def test_an_earlier_host_copy_does_not_hide_a_write(device):
    cache = new_cache(device, dtype=BF16)
    assert not np.asarray(cache.data).any()
    shared = bridge.SharedKVCache(cache)
    with shared.torch() as kv:
        assert not np.asarray(bridge.view_cache(kv).data).any()
        kv.fill_(4)
        assert (np.asarray(bridge.view_cache(kv).data) == 4).all()
    assert shared.step(bump) == 4


def test_what_cannot_be_taken_over():
    cache = new_cache()
    for given, error, message in [
        (torch.zeros(SHAPE), TypeError, "adopt"),
        ([], TypeError, "must be a KVCache"),
        (bridge.view_cache(torch.zeros(SHAPE)), ValueError, "adopt"),
        (ja.KVCache.wrap(bridge.to_jax(torch.zeros(SHAPE))), ValueError, "adopt"),
        ([cache, cache], ValueError, "one array twice"),
        ([cache, jax.device_put(new_cache(), jax.devices("cpu")[1])], ValueError, "one device"),
    ]:
        with pytest.raises(error, match=message):
            bridge.SharedKVCache(given)
    shared = bridge.SharedKVCache(cache)
    with pytest.raises(ValueError, match="another SharedKVCache"):
        bridge.SharedKVCache(cache)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(shared)


@pytest.mark.parametrize("device", DEVICES)
def test_an_adopted_tensor_stays_live(device):
    memory = torch.arange(np.prod(SHAPE), dtype=torch.float32, device=device).view(SHAPE)
    kv, before = memory.transpose(2, 3), memory.transpose(2, 3).clone()
    shared = bridge.SharedKVCache.adopt(kv, layout="HND")
    assert torch.equal(kv, before)
    kv[0, 0, 0, 0] = 10
    assert shared.step(bump) == 10
    assert kv.flatten()[0].item() == 11
    with shared.torch() as lent:
        assert lent.data_ptr() == kv.data_ptr()
    with pytest.raises(RuntimeError, match="adopt moved this memory"):
        memory.zero_()
    with pytest.raises(ValueError, match="already views"):
        bridge.SharedKVCache.adopt(kv, layout="HND")
    del shared, lent
    gc.collect()
    assert kv.flatten()[0].item() == 11


@pytest.mark.floor
def test_adopting_layers_pairs_and_bytes():
    with torch.inference_mode():
        layers = [torch.zeros(SHAPE, dtype=torch.uint8).unbind(1) for _ in range(2)]
    shared = bridge.SharedKVCache.adopt(layers, dtype=torch.float8_e4m3fn, v_scale=0.5)
    shared.step(lambda caches: ([caches[0], bump(caches[1])[0]], None))
    assert [part.flatten()[0].item() for pair in layers for part in pair] == [0, 0, 0x38, 0x40]


def test_what_cannot_be_adopted_is_left_alone():
    stack = torch.ones(3, *SHAPE)
    with pytest.raises(ValueError, match="adopt the whole allocation"):
        bridge.SharedKVCache.adopt(stack[1])
    view = bridge.view_cache(stack)
    with pytest.raises(ValueError, match="drop it first"):
        bridge.SharedKVCache.adopt(stack)
    assert view.data.unsafe_buffer_pointer() == stack.data_ptr() and stack.all()


def test_an_adopted_tensor_that_was_repointed_is_reported():
    kv = torch.zeros(SHAPE)
    shared = bridge.SharedKVCache.adopt(kv)
    kv.data = torch.ones(SHAPE)
    with pytest.raises(RuntimeError, match="no longer reach the cache"):
        shared.step(bump)
    assert shared.step(bump) == 0
