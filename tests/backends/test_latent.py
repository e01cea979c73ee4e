"""Conformance: multi-head latent attention."""

import jax
import numpy as np
import pytest

import jaxattn as ja
from tests import reference
from tests.backends.test_masks import random_mask, random_ranges
from tests.cases import BF16, E4M3, E5M2, F16, F32, LatentCase, assert_close, bits, finest, is_mosaic, untouched

# Decode, multi-token decode, an empty request, prefill, a chunk, and more queries than keys.
MIXED = [(1, 400), (2, 67), (0, 9), (9, 9), (1, 1), (7, 200), (5, 2)]


def sizes(backend):
    """The smallest that the backend takes."""
    return {"dim": 512, "rope_dim": 64} if is_mosaic(backend) else {"dim": 32, "rope_dim": 8}


@pytest.mark.floor
@pytest.mark.parametrize(("kv_dtype", "kv_axis"), [(BF16, -1), (E4M3, None)], ids=str)
def test_latent_mixed_batch(backend, kv_dtype, kv_axis):
    LatentCase(MIXED, kv_dtype=kv_dtype, kv_axis=kv_axis, k_scale=0.5, tokens=28).check(backend)


@pytest.mark.long
@pytest.mark.within_limits("dtype", "kv_dtype")
@pytest.mark.parametrize(
    ("heads", "dtype", "kv_dtype", "kv_axis"),
    [
        (128, BF16, BF16, None),
        (128, F16, E5M2, -1),
        (32, F16, F16, -1),
        (20, BF16, E4M3, -1),
        (71, E4M3, E4M3, None),
        (3, F32, F32, None),
    ],
    ids=str,
)
def test_latent_heads_and_dtypes(backend, heads, dtype, kv_dtype, kv_axis):
    case = LatentCase([(1, 200), (3, 70)], heads=heads, dtype=dtype, kv_dtype=kv_dtype, kv_axis=kv_axis, tokens=5)
    case.check(backend, q_scale=0.5)


@pytest.mark.long
@pytest.mark.within_limits("dim", "rope_dim", "page")
@pytest.mark.parametrize(
    ("dim", "rope_dim", "page"), [(512, 64, 64), (512, 64, 24), (512, 64, 1), (72, 24, 5), (384, 128, 16)]
)
def test_latent_sizes_in_stacked_layers(backend, dim, rope_dim, page):
    case = LatentCase([(1, 150), (5, 70)], dim=dim, rope_dim=rope_dim, page=page, num_layers=3, layer=1)
    case.check(backend, out_dtype=F32)


@pytest.mark.parametrize("name", ["window", "ranges", "everything"])
def test_latent_options(backend, name):
    case = LatentCase(MIXED, dtype=finest(backend), **sizes(backend))
    per_head = np.linspace(0.01, 0.3, 16)
    options = {
        "window": {"sliding_window": 75, "scale": -0.05},
        "ranges": {"key_ranges": random_ranges(case)},
        "everything": {"causal": False, "soft_cap": 5.0, "alibi_slopes": per_head, "sinks": per_head},
    }
    case.check(backend, **options[name])


@pytest.mark.within_limits("mask")
@pytest.mark.parametrize("mask", ["booleans"])
def test_latent_mask(backend, mask):
    case = LatentCase(MIXED, **sizes(backend))
    case.check(backend, mask=random_mask(case, 400))


@pytest.mark.long
def test_latent_tree_of_drafts(backend):
    case = LatentCase([(2, 70), (5, 30)], **sizes(backend))
    tree = np.array([[1, 0, 0, 0, 0], [0, 1, 0, 0, 0], *np.eye(5)], bool)
    tree[2:, 0] = True
    visible = np.zeros((7, 70), bool)
    visible[:2, :68], visible[:2, 68:], visible[2:, :25], visible[2:, 25:30] = True, tree[:2, :2], True, tree[2:]
    case.compare(case.paged(backend, tree_mask=tree), case.expected(mask=visible))


def test_latent_worked_example(backend):
    """Two latent columns and one rotary column, padded with zeros. The page size is 8, so the table is [2]."""
    dtype, (dim, rope_dim) = finest(backend), sizes(backend).values()

    def padded(rows, width):
        return np.pad(np.array(rows, dtype), ((0, 0), (0, width - len(rows[0]))))

    w_uk, w_uv = np.array([1, 2]), np.array([3, -1])
    cache = ja.LatentCache.zeros(3, 8, latent_dim=dim, rope_dim=rope_dim, dtype=dtype)
    latent, rope = padded([[1, 0], [0, 1], [1, 1]], dim), padded([[0], [1], [-1]], rope_dim)
    cache = cache.write(latent, rope, [16, 17, 18], backend=backend)
    q = padded([2 * w_uk], dim)[None], padded([[1]], rope_dim)[None]
    options = {"scale": 0.5, "return_lse": True, "out_dtype": F32, "backend": backend}
    out, lse = ja.mla_attention(*q, cache, ja.Batch([0, 1], [3], [[2]]), **options)
    within = {"atol": 5e-5, "rtol": 1e-7 if dtype == F32 else 2**-10}
    np.testing.assert_allclose(out[0, 0, :2], [0.5502, 0.8996], **within)
    np.testing.assert_allclose(np.asarray(out[0, 0, :2]) @ w_uv, 0.7509, **within)
    np.testing.assert_allclose(lse, 3.2989, atol=5e-5)


@pytest.mark.long
def test_absorbed_equals_unabsorbed(backend):
    """At DeepSeek's sizes: in float64, and as this backend computes it in chunks of 192/128."""
    dtype, heads, new, context = finest(backend), 4, 6, 70
    case = LatentCase([(new, context + new)], heads=heads, dtype=dtype)
    _, latent, rope = (x.astype(np.float64) for x in case.requests[0])
    rng = np.random.default_rng(3)
    q, (w_uk, w_uv) = rng.standard_normal((new, heads, 192)), rng.standard_normal((2, heads, 128, 512)) / 512**0.5
    k = np.concatenate([np.einsum("hdc,jc->jhd", w_uk, latent[:, 0]), rope.repeat(heads, axis=1)], axis=-1)
    v = np.einsum("hdc,jc->jhd", w_uv, latent[:, 0])
    want_out, want_lse = reference.attention(q, k, v)
    tolerance = 1e-5 if dtype == F32 else 2e-3

    case.q[:] = np.concatenate([np.einsum("thd,hdc->thc", q[..., :128], w_uk), q[..., 128:]], axis=-1)
    out, lse = case.paged(backend, scale=192**-0.5)
    assert_close(np.einsum("thc,hdc->thd", np.asarray(out, np.float64), w_uv), want_out, tolerance)
    np.testing.assert_allclose(lse, want_lse, atol=tolerance)

    def unabsorbed(keys, causal):
        arrays = (x.astype(dtype) for x in (q, k[keys], v[keys]))
        return ja.varlen_attention(
            *arrays, [0, new], [0, len(k[keys])], causal=causal, return_lse=True, backend=backend
        )

    out, lse = ja.merge_states(*unabsorbed(slice(context), False), *unabsorbed(slice(context, None), True))
    assert_close(out, want_out, tolerance)
    np.testing.assert_allclose(lse, want_lse, atol=tolerance)


@pytest.mark.parametrize("kv_dtype", [BF16, pytest.param(E4M3, marks=pytest.mark.long)], ids=str)
def test_what_a_latent_pool_held_before_changes_no_bit(backend, kv_dtype):
    results = []
    for fill in 0.0, np.nan, np.inf:
        case = LatentCase([(1, 1), (5, 13), (1, 17), (2, 129)], kv_dtype=kv_dtype, **sizes(backend))
        latent, rope = (np.concatenate([request[i][:, 0] for request in case.requests]).astype(BF16) for i in (1, 2))
        case.pool[:] = np.float32(fill).astype(kv_dtype)
        slots = ja.Batch.from_lengths([1, 13, 17, 129], [1, 13, 17, 129], case.table).slots(len(latent), 16)
        cache = case.cache().write(latent, rope, slots, backend=backend)
        options = {"scale": case.scale, "return_lse": True, "backend": backend}
        results.append(ja.mla_attention(*case.queries(), cache, case.batch(), **options))
        case.verify(results[-1])
    assert bits(results[0]) == bits(results[1]) == bits(results[2])


def test_latent_requests_without_keys_and_with_bad_pages(backend):
    case = LatentCase([(1, 5), (1, 0), (1, 300), (5, 0), (1, 40), (5, 40)], **sizes(backend))
    case.table[4:, :3] = [[-1, case.num_pages, 2**31 - 1], [-(2**31), 2**27, -5]]
    want = case.expected()[0]
    want[8:] = 0  # pages outside the pool read as zeros
    out, lse = case.paged(backend)
    assert_close(out, want, 1e-2)
    assert np.isneginf(np.asarray(lse)[[1, 3, 7]]).all()


@pytest.mark.long
def test_latent_batch_invariant_bits_do_not_depend_on_neighbours(backend):
    def run(neighbours, **more):
        case = LatentCase([(1, 1100), (5, 253), *neighbours], **sizes(backend), **more)
        out, lse = case.paged(backend, batch_invariant=True)
        case.verify((out, lse))
        return bits((out[:6], lse[:6]))

    assert run([]) == run([(1, 700), (9, 60)], max_pages=200)


@pytest.mark.parametrize("kv_axis", [-1, None])
def test_a_latent_write_changes_its_slots_and_nothing_else(backend, kv_axis):
    shape = {"dim": 40, "rope_dim": 8, "page": 5, "num_layers": 2}
    case = LatentCase([(1, 20)], kv_dtype=E4M3, kv_axis=kv_axis, k_scale=0.3, **shape)
    slots = np.array([7, -1, 0, 29, 30, 2**31 - 1, -30, -(2**31)])
    new = np.random.default_rng(1).standard_normal((2, 8, 40), F32) * 100  # some saturate
    write = jax.jit(lambda cache, slots: cache.write(new[0], new[1, :, :8], slots, layer=1, backend=backend).data)
    got = write(case.cache(), slots)
    case.pool[1][:, [1, 0, 5], [2, 0, 4], 0] = reference.quantise(new, 0.3, E4M3)[:, [0, 2, 3]]
    assert bits(got) == bits(case.data())


@pytest.mark.long
@pytest.mark.xdist_group("memory")
def test_latent_offsets_past_32_bits(backend):
    case = LatentCase([(3, 64)], kv_dtype=E4M3)
    table = [[0, 233016, 233017, 466040]]

    @jax.jit
    def run(q, latent, rope, batch, slots):
        cache = untouched(ja.LatentCache.zeros(466041, 16, dtype=E4M3)).write(latent, rope, slots, backend=backend)
        return ja.mla_attention(*q, cache, batch, scale=case.scale, return_lse=True, backend=backend), cache.data[
            -1, 15
        ]

    latent, rope = (x[:, 0].astype(BF16) for x in case.requests[0][1:])
    slots = ja.Batch([0, 64], [64], table).slots(64, 16)
    result, last = run(case.queries(), latent, rope, ja.Batch([0, 3], [64], table), slots)
    case.verify(result)
    assert bits(last[512:]) == bits(case.requests[0][2][-1])
