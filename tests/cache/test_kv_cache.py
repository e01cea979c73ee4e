import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from tests.cases import BF16, E4M3, F32, LAYOUTS, SIDE_BY_SIDE, arrange, bits

pytestmark = pytest.mark.floor

POOL = np.random.default_rng(0).standard_normal((3, 2, 6, 4, 2, 16)).astype(BF16)  # layer, kv, page, token, head, dim
NEW = np.ones((2, 2, 16), F32)


def wrap(pool, layout="NHD", kv_axis=1, **options):
    return ja.KVCache.wrap(arrange(pool, layout, kv_axis), layout=layout, kv_axis=kv_axis, **options)


@pytest.mark.parametrize(("layout", "kv_axis"), LAYOUTS)
def test_layouts(layout, kv_axis):
    cache = wrap(POOL, layout, kv_axis)
    zeros = ja.KVCache.zeros(6, 4, 2, 16, layout=layout, kv_axis=kv_axis, num_layers=3)
    assert jax.tree.map(jnp.shape, cache.data) == jax.tree.map(jnp.shape, zeros.data)
    assert (cache.num_layers, cache.num_pages, cache.page_size, cache.num_kv_heads, cache.head_dim) == (3, 6, 4, 2, 16)

    want = POOL[2][:, [5, 0, 2], [1, 0, 3]]
    want[:, 1] = 0
    assert bits(cache.read([21, -1, 11], layer=2)) == bits(tuple(want))

    copied = POOL.copy()
    copied[:, :, [0, 3]] = POOL[:, :, [5, 5]]
    assert bits(cache.copy_pages([[5, 0], [-1, 2], [5, 3]]).data) == bits(arrange(copied, layout, kv_axis))
    out_of_pool = jax.jit(ja.KVCache.copy_pages)(cache, np.array([[5, 0], [6, 1], [1, 6], [1, -1], [5, 3]]))
    assert bits(out_of_pool.data) == bits(arrange(copied, layout, kv_axis))


def test_wrap_shares_memory_and_recognises_a_pair():
    k, v = jnp.zeros((2, 6, 4, 2, 16))
    cache = ja.KVCache.wrap((k, v))
    assert cache.kv_axis is None and cache.data[0] is k and cache.data[1] is v


def test_fp8_is_stored_as_bytes_and_read_with_its_scale():
    x = np.tile(np.array([1, 0.3, -100, 300], F32), (1, 1, 4))
    cache = ja.KVCache.zeros(1, 1, 1, 16, dtype=E4M3, k_scale=0.5, v_scale=2).write(x, x, [0])
    assert cache.data.dtype == np.uint8 and cache.dtype == E4M3
    assert [half[0, 0, :4].tolist() for half in cache.read([0])] == [[1, 0.3125, -96, 224], [1, 0.3125, -96, 288]]
    assert bits(ja.KVCache.wrap(cache.data.view(E4M3)).data) == bits(cache.data)


def test_an_unquantised_cache_applies_scales_on_the_way_out_only():
    cache = ja.KVCache.zeros(1, 4, 2, 16, k_scale=0.25).write(NEW, NEW, [0, 1])
    assert cache.data.max(axis=(0, 2, 3, 4)).tolist() == [1, 1]
    assert [float(half.max()) for half in cache.read([0])] == [0.25, 1]


@pytest.mark.parametrize("donate", [False, True])
def test_swap_between_devices_and_layouts(donate):
    first, second = jax.devices()[:2]
    src, dst = jax.device_put(wrap(POOL), first), jax.device_put(wrap(0 * POOL[:, :, :2], "HND", None), second)
    before = dst.data[0].unsafe_buffer_pointer()
    result = ja.swap_pages(src, dst, [[4, 1]], donate=donate)
    want = 0 * POOL[:, :, :2]
    want[:, :, 1] = POOL[:, :, 4]
    assert result.data[0].devices() == {second}
    assert (result.data[0].unsafe_buffer_pointer() == before) == donate
    assert bits(result.data) == bits(arrange(want, "HND", None))
    assert bits(src.data) == bits(wrap(POOL).data)


@pytest.mark.parametrize("layout", [layout for layout, _ in SIDE_BY_SIDE])
def test_pages_move_into_and_within_each_side_by_side_order(layout):
    moved = ja.swap_pages(wrap(POOL), wrap(0 * POOL, layout, -1), [[4, 1]]).copy_pages([[1, 5]])
    want = 0 * POOL
    want[:, :, [1, 5]] = POOL[:, :, [4, 4]]
    assert bits(moved.data) == bits(arrange(want, layout, -1))
    assert bits(moved.read([21], layer=2)) == bits(tuple(POOL[2, :, 4, 1]))


def test_swap_names_the_remedy_for_pinned_memory():
    pinned = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    with pytest.raises(NotImplementedError, match="on the CPU device instead"):
        ja.swap_pages(wrap(POOL), jax.device_put(wrap(POOL), pinned), [[0, 1]])


def test_swap_from_and_to_numpy():
    host = ja.swap_pages(wrap(POOL), jax.device_get(wrap(0 * POOL)), [[4, 1]])
    back = ja.swap_pages(jax.device_get(host), wrap(0 * POOL), [[1, 2]])
    np.testing.assert_array_equal(back.data[:, 2], POOL[:, :, 4])


@pytest.mark.parametrize(("layout", "kv_axis"), LAYOUTS + SIDE_BY_SIDE)
@pytest.mark.long
def test_no_step_holds_memory_that_grows_with_the_pool(layout, kv_axis):
    def step(cache, q, batch, pairs):
        def layer(cache, index):
            slots = batch.slots(2, 4)
            cache = cache.copy_pages(pairs).write(q, q, slots, layer=index)
            return cache, (ja.paged_attention(q, cache, batch, layer=index), cache.read(slots, layer=index))

        return jax.lax.scan(layer, cache, jnp.arange(3))

    options = {"dtype": E4M3 if kv_axis else BF16, "layout": layout, "kv_axis": kv_axis, "num_layers": 3}
    cache = jax.eval_shape(lambda: ja.KVCache.zeros(2**20, 4, 2, 16, **options))
    arguments = cache, NEW[:1].repeat(2, 0), ja.Batch([0, 2], [3], [[0]]), np.zeros((1, 2), np.int32)
    memory = jax.jit(step, donate_argnums=0).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**20 < 2**29 < memory.alias_size_in_bytes


def test_donating_a_cache_leaves_the_callers_scale_alone():
    scale = jnp.float32(2)
    cache = ja.KVCache.zeros(1, 4, 2, 16, kv_axis=None, k_scale=scale, v_scale=scale)
    jax.jit(lambda cache: cache.write(NEW, NEW, [0, 1]), donate_argnums=0)(cache)
    assert scale == 2


def test_a_traced_int64_slot_does_not_wrap_round():
    with jax.enable_x64():
        cache = jax.jit(lambda slots: wrap(POOL).write(NEW, NEW, slots, layer=0))(np.array([2**32, 1 - 2**32]))
    assert bits(cache.data) == bits(wrap(POOL).data)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ja.KVCache.zeros(1, 0, 2, 16), ValueError, "page_size must be at least 1, got 0"),
        (lambda: ja.KVCache.zeros(1.0, 4, 2, 16), TypeError, "num_pages must be an int"),
        (lambda: ja.KVCache.zeros(1, 4, 2, 20), ValueError, "head_dim must be a multiple of 8 from 16 to 512, got 20"),
        (lambda: ja.KVCache.zeros(1, 4, 2, 520), ValueError, "head_dim"),
        (lambda: ja.KVCache.zeros(1, 4, 2, 32, v_head_dim=20, kv_axis=None), ValueError, "v_head_dim .* got 20"),
        (lambda: ja.KVCache.zeros(1, 4, 2, 32, v_head_dim=16), ValueError, "pass kv_axis=None for a pair, or -1"),
        (lambda: ja.KVCache.zeros(1, 4, 2, 16, layout="BLHNC", kv_axis=-1), ValueError, "num_layers is required"),
        (lambda: ja.KVCache.zeros(1, 4, 2, 16, layout="BLHNC", num_layers=2), ValueError, "kv_axis"),
        (lambda: ja.KVCache.zeros(2**27, 16, 2, 16), ValueError, r"num_pages \* page_size must be below 2\*\*31"),
        (lambda: ja.KVCache.zeros(1, 4, 2, 16, layout="nhd"), ValueError, "layout must be 'NHD' or 'HND'"),
        (lambda: ja.KVCache.zeros(1, 4, 2, 16, kv_axis=2), ValueError, "kv_axis"),
        (lambda: ja.KVCache.zeros(1, 4, 2, 16, dtype=jnp.int8), TypeError, "dtype must be one of .* got int8"),
        (lambda: ja.KVCache.zeros(1, 4, 2, 16, k_scale=0), ValueError, "k_scale must be positive"),
        (lambda: ja.KVCache.zeros(1, 4, 2, 16, k_scale=jnp.zeros(())), ValueError, "k_scale must be positive"),
        (lambda: ja.KVCache.zeros(1, 4, 2, 16, v_scale=[1, 2]), ValueError, "v_scale must have shape"),
        (lambda: ja.KVCache.wrap(POOL), ValueError, r"data must have shape \[page, 2, token, head, dim\]"),
        (lambda: ja.KVCache.wrap(POOL, kv_axis=None), TypeError, "pair"),
        (lambda: ja.KVCache.wrap((POOL[0, 0], POOL[0, 1, :1])), ValueError, "k and v must be alike"),
        (lambda: wrap(np.zeros(POOL.shape, np.uint8)), ValueError, "dtype must name its format"),
        (lambda: wrap(POOL.astype(np.float64)), TypeError, "got float64"),
        (lambda: wrap(POOL, dtype=E4M3), ValueError, "does not convert"),
        (lambda: jax.jit(ja.KVCache.wrap)(POOL[0].swapaxes(0, 1).astype(E4M3)), TypeError, "pass it as uint8"),
        (lambda: wrap(POOL).read([0]), ValueError, "layer is required"),
        (lambda: wrap(POOL).read([0], layer=3), ValueError, "layer is 3, but the cache has 0 to 2"),
        (lambda: wrap(POOL).read([0], layer=-1), ValueError, "layer is -1"),
        (lambda: wrap(POOL[0]).read([0], layer=0), ValueError, "no layer axis"),
        (lambda: wrap(POOL[0]).write(NEW, NEW, [0]), ValueError, r"k must have shape .* got \(2, 2, 16\)"),
        (lambda: wrap(POOL[0]).write(NEW, NEW, [0, 24]), ValueError, r"slots\[1\] is 24"),
        (lambda: wrap(POOL[0]).write(NEW, NEW, [0, 2**32]), ValueError, "slots holds 4294967296"),
        (lambda: wrap(POOL[0]).write(NEW, NEW, [0.0, 1.0]), TypeError, "slots must hold integers"),
        (lambda: wrap(POOL).copy_pages([[0, 1], [2, 1]]), ValueError, "page 1 as a destination more than once"),
        (lambda: wrap(POOL).copy_pages([[0, 1], [1, 2]]), ValueError, "page 1 as both"),
        (lambda: wrap(POOL).copy_pages([[0, 6]]), ValueError, "is 6, but the cache has 0 to 5"),
        (lambda: wrap(POOL).copy_pages([[0, 1, 2]]), ValueError, r"shape \[n, 2\]"),
        (lambda: ja.swap_pages(wrap(POOL), wrap(POOL.astype(F32)), [[0, 1]]), ValueError, "agree on dtype"),
        (lambda: ja.swap_pages(wrap(POOL), wrap(POOL, v_scale=2), [[0, 1]]), ValueError, "agree on v_scale"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
