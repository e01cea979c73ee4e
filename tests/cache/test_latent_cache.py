import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from tests.cases import BF16, E4M3, F32, bits

POOL = np.random.default_rng(0).standard_normal((3, 6, 4, 40)).astype(BF16)  # layers, pages, tokens, 32 + 8
Q = np.zeros((1, 2, 32), BF16), np.zeros((1, 2, 8), BF16)
BATCH = ja.Batch([0, 1], [3], [[0]])
FORMS = ["packed", "pair"]


def stored(pool, form):
    return pool if form == "packed" else (pool[..., :32], pool[..., 32:])


def wrap(pool, form="packed", **options):
    return ja.LatentCache.wrap(stored(pool, form), latent_dim=32, **options)


def attend(q_latent=Q[0], q_rope=Q[1], cache=None, **options):
    return ja.mla_attention(q_latent, q_rope, cache or wrap(POOL[0]), BATCH, **{"scale": 1.0} | options)


@pytest.mark.parametrize("form", FORMS)
def test_reading_and_copying_pages(form):
    cache = wrap(POOL, form)
    assert (cache.num_layers, cache.num_pages, cache.page_size, cache.latent_dim, cache.rope_dim) == (3, 6, 4, 32, 8)
    want = np.stack([POOL[2, 5, 1], np.zeros(40, BF16)])
    assert bits(cache.read([21, -1], layer=2)) == bits(stored(want, "pair"))
    copied = POOL.copy()
    copied[:, [0, 3]] = POOL[:, [4, 4]]
    assert bits(cache.copy_pages([[4, 0], [-1, 2], [4, 3]]).data) == bits(stored(copied, form))


def test_fp8_is_stored_as_bytes_with_one_scale_for_each_layer():
    cache = ja.LatentCache.zeros(2, 4, latent_dim=32, rope_dim=8, dtype="fp8", num_layers=2, scale=[1, 0.5])
    cache = cache.write(np.full((1, 32), 3, F32), np.full((1, 8), -1000, F32), [5], layer=1)
    assert cache.data.dtype == np.uint8 and np.asarray(cache.data).view(E4M3)[1, 1, 1, [0, 39]].tolist() == [6, -448]
    assert [float(x[0, 0]) for x in cache.read([5], layer=1)] == [3, -224]


def test_swap_between_devices_and_forms():
    first, second = jax.devices()[:2]
    src, dst = jax.device_put(wrap(POOL), first), jax.device_put(wrap(0 * POOL[:, :2], "pair"), second)
    want = 0 * POOL[:, :2]
    want[:, 1] = POOL[:, 4]
    result = ja.swap_pages(src, dst, [[4, 1]])
    assert result.data[0].devices() == {second} and bits(result.data) == bits(stored(want, "pair"))


def test_keeping_a_path_moves_the_latents_and_their_rotary_keys():
    want = POOL.copy()
    want[:, 1, :2] = POOL[:, 1, [1, 3]]
    assert bits(ja.keep_path(wrap(POOL), ja.Batch([0, 4], [8], [[0, 1]]), [[1, 3]]).data) == bits(want)


@pytest.mark.long
@pytest.mark.parametrize("kernels", ["cpu", "xla"])
@pytest.mark.parametrize(("form", "dtype"), [("packed", BF16), ("packed", E4M3), ("pair", BF16)], ids=str)
def test_no_step_holds_memory_that_grows_with_the_pool(kernels, form, dtype):
    def step(cache, q_latent, q_rope, batch, pairs):
        def layer(cache, index):
            new = q_latent[:, 0], q_rope[:, 0], batch.slots(1, 4)
            cache = cache.copy_pages(pairs).write(*new, layer=index, backend=kernels)
            return cache, ja.mla_attention(q_latent, q_rope, cache, batch, scale=1.0, layer=index, backend=kernels)

        return jax.lax.scan(layer, cache, jnp.arange(3))

    shape = 3, 2**21, 4, 40
    cache = jax.eval_shape(lambda: wrap(jnp.zeros(shape, np.uint8 if dtype == E4M3 else dtype), form, dtype=dtype))
    lowered = jax.jit(step, donate_argnums=0).lower(cache, *Q, BATCH, np.zeros((1, 2), np.int32))
    memory = lowered.compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**20 < 2**29 < memory.alias_size_in_bytes


def test_an_exported_function_takes_a_latent_cache():
    function = jax.jit(lambda cache: attend(cache=cache, backend="xla"))
    stored_function = jax.export.export(function)(wrap(POOL[0])).serialize()
    assert bits(jax.export.deserialize(stored_function).call(wrap(POOL[1]))) == bits(function(wrap(POOL[1])))


zeros = functools.partial(ja.LatentCache.zeros, 1, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: zeros(latent_dim=520), ValueError, "latent_dim must be a multiple of 8 from 16 to 512, got 520"),
        (lambda: zeros(rope_dim=4), ValueError, "rope_dim must be a multiple of 8 from 8 to 128, got 4"),
        (lambda: zeros(dtype=jnp.int8), TypeError, "dtype must be one of .* got int8"),
        (lambda: zeros(scale=0), ValueError, "scale must be positive"),
        (lambda: ja.LatentCache.wrap(POOL), ValueError, "data's last axis must hold latent_dim=512"),
        (lambda: wrap(POOL[0, 0]), ValueError, r"data must have shape \[page, token, dim\]"),
        (lambda: ja.LatentCache.wrap((POOL[..., :32], POOL[0, ..., 32:])), ValueError, "latent and rope must be alike"),
        (lambda: ja.LatentCache.wrap(stored(POOL, "pair"), latent_dim=16), ValueError, "latent_dim is 16"),
        (lambda: wrap(POOL[0]).write(Q[0], Q[1], [0]), ValueError, "latent must"),
        (lambda: wrap(POOL[0]).write(Q[0][0], Q[0][0], [0, 1]), ValueError, r"rope must have shape .* got \(2, 32\)"),
        (lambda: ja.swap_pages(wrap(POOL), ja.KVCache.zeros(1, 4, 1, 32), [[0, 0]]), TypeError, "a LatentCache"),
        (lambda: ja.swap_pages(wrap(POOL), wrap(POOL, scale=2), [[0, 1]]), ValueError, "agree on scale"),
        (lambda: attend(scale=None), TypeError, "scale is required"),
        (lambda: attend(q_latent=np.zeros((1, 2, 40), BF16)), ValueError, "q_latent"),
        (lambda: attend(q_rope=np.zeros((1, 1, 8), BF16)), ValueError, "q_rope"),
        (lambda: attend(q_rope=Q[1].astype(F32)), TypeError, "q_rope"),
        (lambda: attend(cache=wrap(POOL)), ValueError, "layer is required"),
        (lambda: attend(cache=ja.KVCache.zeros(1, 4, 1, 32)), TypeError, "cache must be a LatentCache"),
        (lambda: attend(slidng_window=3), TypeError, "slidng_window"),
        (lambda: ja.paged_attention(Q[0], wrap(POOL[0]), BATCH), TypeError, "mla_attention"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
