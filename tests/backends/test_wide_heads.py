"""Conformance: values narrower than keys, heads of up to 512, and K and V side by side."""

import jax
import numpy as np
import pytest

import jaxattn as ja
from tests import reference
from tests.cases import BF16, E4M3, F32, SIDE_BY_SIDE, Case, assert_close, bits, small, untouched

LENGTHS = [(1, 300), (3, 67), (0, 9), (40, 150), (5, 2)]


@pytest.mark.floor
@pytest.mark.parametrize(("kv_dtype", "kv_axis"), [(BF16, None), (E4M3, -1)], ids=str)
def test_values_narrower_than_keys(backend, kv_dtype, kv_axis):
    sizes = {"heads": 4, "dim": 192, "v_dim": 128, "tokens": 52}
    Case(LENGTHS, kv_dtype=kv_dtype, kv_axis=kv_axis, k_scale=0.25, v_scale=0.5, **sizes).check(backend)


@pytest.mark.parametrize("kv_dtype", [BF16, pytest.param(E4M3, marks=pytest.mark.long)], ids=str)
def test_narrower_values_without_a_cache(backend, kv_dtype):
    case = Case(LENGTHS, heads=2, dim=192, v_dim=128, kv_dtype=kv_dtype, kv_axis=None)
    case.verify(case.varlen(backend, causal=False), causal=False)


@pytest.mark.long
@pytest.mark.within_limits("dim", "v_dim")
@pytest.mark.parametrize(("dim", "v_dim"), [(512, 512), (192, 128), (264, 392), (320, 72), (64, 512)])
def test_large_and_unequal_heads_beside_a_head_of_nan(backend, dim, v_dim):
    case = Case([(1, 140), (9, 30)], dim=dim, v_dim=v_dim, kv_axis=-1)
    case.pool[..., 1, :] = np.nan
    out, _ = case.paged(backend)
    assert_close(out[:, :4], case.expected()[0][:, :4], 1e-2)


@pytest.mark.long
@pytest.mark.within_limits("dim", "dtype", "kv_dtype")
@pytest.mark.parametrize(("dim", "dtype", "kv_dtype"), [(512, F32, F32), (512, BF16, E4M3)], ids=str)
def test_heads_of_512_with_and_without_a_cache(backend, dim, dtype, kv_dtype):
    case = Case([(1, 140), (20, 30)], heads=4, dim=dim, dtype=dtype, kv_dtype=kv_dtype)
    case.check(backend, sliding_window=100)
    case.verify(case.varlen(backend))


@pytest.mark.parametrize(("layout", "kv_axis"), SIDE_BY_SIDE)
def test_keys_and_values_side_by_side_in_each_of_vllms_orders(backend, layout, kv_axis):
    case = Case([(1, 150), (3, 19)], layout=layout, kv_axis=kv_axis, num_layers=3, layer=1, **small(backend))
    case.check(backend)
    case.table[:] = [[case.num_pages], [-1]]  # the next layer's or head's pages must stay out of reach
    np.testing.assert_array_equal(case.paged(backend)[0], 0)


@pytest.mark.parametrize(("layout", "kv_axis"), [*SIDE_BY_SIDE, ("HND", None)])
def test_a_write_of_unequal_halves_changes_its_slots_and_nothing_else(backend, layout, kv_axis):
    sizes = {"heads": 3, "kv_heads": 3, "dim": 40, "v_dim": 24, "page": 5, "num_layers": 2}
    case = Case([(1, 20)], kv_dtype=E4M3, layout=layout, kv_axis=kv_axis, k_scale=0.3, v_scale=1.7, **sizes)
    slots = np.array([7, -1, 0, 29, 30, 2**31 - 1, -30, -(2**31)])
    k, v = np.random.default_rng(1).standard_normal((2, 8, 3, 40), F32)
    write = jax.jit(lambda cache, slots: cache.write(k, v[..., :24], slots, layer=1, backend=backend))
    got = write(case.cache(), slots)
    for half, (new, scale) in enumerate([(k, 0.3), (v, 1.7)]):
        case.pool[1, half, [1, 0, 5], [2, 0, 4]] = reference.quantise(new, scale, E4M3)[[0, 2, 3]]
    assert bits(got.data) == bits(case.data())


@pytest.mark.long
@pytest.mark.xdist_group("memory")
def test_offsets_past_32_bits_where_heads_lie_far_apart(backend):
    case = Case([(3, 64)], kv_heads=8, kv_dtype=E4M3)
    table = [[0, 131071, 131072, 150000]]

    @jax.jit
    def run(q, k, v, batch, slots):
        cache = ja.KVCache.zeros(150001, 16, 8, 128, dtype=E4M3, layout="LHBNC", kv_axis=-1, num_layers=1)
        cache = untouched(cache).write(k, v, slots, layer=0, backend=backend)
        return ja.paged_attention(q, cache, batch, layer=0, return_lse=True, backend=backend), cache.data[0, 7, -1, 15]

    q, k, v = (x.astype(BF16) for x in case.requests[0])
    result, last = run(q, k, v, ja.Batch([0, 3], [64], table), ja.Batch([0, 64], [64], table).slots(64, 16))
    case.verify(result)
    assert bits(last[128:]) == bits(case.requests[0][2][-1, 7])
