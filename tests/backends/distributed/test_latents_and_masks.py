"""Latent caches, side-by-side caches, ranges and masks on 8 simulated devices."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn as ja
from jaxattn import offline
from tests.backends.distributed.test_sharding import LENGTHS, SCHEMES, collectives, lay_out, make_sharding, spread
from tests.backends.test_masks import random_mask, random_ranges
from tests.cases import BF16, E4M3, Case, LatentCase, bits


def new_tokens(case, rows):
    return [spread(np.concatenate([request[i] for request in case.requests]).astype(BF16), rows) for i in (1, 2)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("kernels", "scheme"),
    [
        *(("cpu", scheme) for scheme in SCHEMES),
        ("xla", "all three"),
        ("triton-interpret", "all three"),
        pytest.param("mosaic-interpret", "all three", marks=pytest.mark.mosaic),
    ],
)
def test_writing_and_attending_to_latents(kernels, scheme):
    sizes = {"dim": 512, "rope_dim": 64} if kernels == "mosaic-interpret" else {"dim": 32, "rope_dim": 8}
    case = LatentCase(LENGTHS, heads=8, kv_dtype=E4M3 if scheme == "all three" else BF16, **sizes)
    sharding = make_sharding(scheme, kind=AxisType.Explicit if scheme == "all three" else AxisType.Auto)
    whole, key_rows, batch, rows = lay_out(case, sharding)
    options = {"scale": case.scale, "sinks": np.arange(8.0)}

    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache, q, latent, rope, whole, batch):
        cache = cache.write(latent[:, 0], rope[:, 0], whole.slots(len(latent), 16), layer=1, backend=kernels)
        return ja.mla_attention(*q, cache, batch, layer=1, return_lse=True, backend=kernels, **options), cache

    kind = {"latent_dim": case.dim, "rope_dim": case.rope_dim, "dtype": case.kv_dtype, "num_layers": 2}
    cache = ja.LatentCache.zeros(56 * sharding.size(sharding.pages), 16, **kind, sharding=sharding)
    result, _ = step(cache, [spread(q, rows) for q in case.queries()], *new_tokens(case, key_rows), whole, batch)
    case.verify([np.asarray(x)[rows[0]] for x in result], **options)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kernels", "scheme", "option"),
    [
        ("cpu", "all three", "key_ranges"),
        ("cpu", "context", "mask"),
        ("xla", "all three", "mask"),
        ("xla", "heads", "key_ranges"),
        ("triton-interpret", "all three", "mask"),
    ],
)
def test_ranges_and_masks_on_narrower_values_beside_their_keys(kernels, scheme, option):
    case, sharding = Case(LENGTHS, dim=24, v_dim=16), make_sharding(scheme)
    whole, key_rows, batch, rows = lay_out(case, sharding)
    seen = random_mask(case, 300) if option == "mask" else random_ranges(case)

    @jax.jit
    def step(cache, q, k, v, whole, batch, seen):
        cache = cache.write(k, v, whole.slots(len(k), 16), backend=kernels)
        return ja.paged_attention(q, cache, batch, return_lse=True, backend=kernels, **{option: seen})

    cache = ja.KVCache.zeros(
        56 * sharding.size(sharding.pages), 16, 2, 24, v_head_dim=16, kv_axis=-1, sharding=sharding
    )
    result = step(cache, spread(case.q, rows), *new_tokens(case, key_rows), whole, batch, spread(seen, rows))
    case.verify([np.asarray(x)[rows[0]] for x in result], **{option: seen})


@pytest.mark.long
@pytest.mark.parametrize("option", ["key_ranges", "mask"])
def test_ranges_and_masks_where_a_context_has_its_pages_on_any_devices(option):
    case = Case([(1, 90), (0, 20), (37, 70), (3, 1)], heads=4, dim=16, page=8, num_pages=32)
    mesh = Mesh(jax.devices()[:2], ("a",))
    data = jax.device_put(case.cache().data, NamedSharding(mesh, P("a")))
    cache = ja.KVCache.wrap(data, sharding=ja.CacheSharding(mesh, context="a"))
    options = {option: random_mask(case, 90) if option == "mask" else random_ranges(case)}
    attend = jax.jit(functools.partial(ja.paged_attention, return_lse=True, **options))
    case.verify(attend(case.q, cache, case.batch()), **options)


@pytest.mark.long
@pytest.mark.parametrize("scheme", ["heads", "all three"])
def test_reading_copying_and_swapping_latents_are_as_on_one_device(scheme):
    slots, new = np.array([0, 5, 6, 7, 18, 20, 30, 31]), np.random.default_rng(0).standard_normal((8, 24), "f4")
    zeros, results = functools.partial(ja.LatentCache.zeros, latent_dim=16, rope_dim=8), []
    for sharding in None, make_sharding(scheme):
        cache = zeros(8, 4, sharding=sharding).write(new[:, :16], new[:, 16:], slots).copy_pages([[1, 6]])
        host = ja.swap_pages(cache, zeros(2, 4), [[7, 1]])
        results.append(bits(ja.swap_pages(host, cache, [[1, 2]]).read(np.arange(32))))
    assert results[0] == results[1]


@pytest.mark.machine_code
@pytest.mark.parametrize("kernels", ["triton", "mosaic"])
@pytest.mark.usefixtures("without_listings")
def test_with_128_heads_on_8_h100s_nothing_travels(kernels):
    sharding = make_sharding("heads", offline.describe_gpus(8))
    cache = jax.eval_shape(lambda: ja.LatentCache.zeros(2**16, 16, sharding=sharding))
    by_heads = NamedSharding(sharding.mesh, P(None, sharding.heads))
    q = [jax.ShapeDtypeStruct((64, 128, width), BF16, sharding=by_heads) for width in (512, 64)]
    new = [jax.ShapeDtypeStruct((64, width), BF16, sharding=NamedSharding(sharding.mesh, P())) for width in (512, 64)]

    def step(cache, batch, q, new):
        cache = cache.write(*new, batch.slots(64, 16), backend=kernels)
        return cache, ja.mla_attention(*q, cache, batch, scale=0.1, backend=kernels)

    batch = ja.Batch.from_lengths([], [], [], max_requests=64, max_pages=256)
    report = offline.report(step, cache, batch, q, new, donate_argnums=0)
    assert report.aliased_bytes >= cache.data.size * 2 and report.temp_bytes < 2**24
    assert not collectives(report.hlo) and not any(kernel.spill_bytes for kernel in report.kernels)
