import jax
import numpy as np
import pytest

from jaxattn.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache, reshape_and_cache_flash
from tests.cases import BF16, E4M3, F32, Case, assert_close

SIZES = {"heads": 4, "dim": 16, "page": 4, "kv_axis": None}


def test_varlen_without_a_cache_and_the_lse_of_an_empty_row():
    case = Case([(3, 9), (2, 0), (4, 4)], dtype=F32, **SIZES)
    k, v = (np.concatenate([request[i] for request in case.requests]) for i in (1, 2))
    slopes = np.linspace(0.1, 0.4, 4)
    options = {"window_size": (2, 1), "softcap": 2.0, "alibi_slopes": slopes, "return_softmax_lse": True}
    for version, empty in (2, np.inf), (3, -np.inf):
        out, lse = flash_attn_varlen_func(case.q, k, v, 4, case.starts, 9, [0, 9, 9, 13], fa_version=version, **options)
        assert (lse[:, 3:5] == empty).all()
    case.verify((out, lse.T), causal=False, window=(2, 1), soft_cap=2.0, alibi_slopes=slopes)


def test_paged_fp8_with_a_descale_for_each_request_and_head():
    case = Case([(3, 9), (1, 6)], dtype=E4M3, **SIZES)
    q_descale, k_descale, v_descale = np.random.default_rng(0).uniform(0.3, 2, (3, 2, 2))
    descales, sinks = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}, np.arange(4.0)

    @jax.jit
    def run(q, k, v, descales):
        options = {"seqused_k": [9, 6], "block_table": case.table, "causal": True, "s_aux": sinks, "fa_version": 3}
        return flash_attn_varlen_func(q, k, v, 3, case.starts, 9, **options, **descales)

    out = run(case.q, *case.pool[0], descales)
    want = case.expected(q_scale=q_descale * k_descale, sinks=sinks)[0]
    assert out.dtype == BF16
    assert_close(out, want * v_descale[[0, 0, 0, 1]].repeat(2, axis=1)[..., None], 1e-2)


@pytest.mark.parametrize("paged", [True, False])
def test_with_kvcache_appends_first_and_returns_the_caches(paged):
    case = Case([(2, 9), (2, 6)], dtype=F32, **SIZES | ({} if paged else {"page": 12}))
    new = [np.stack([request[i][-2:] for request in case.requests]) for i in (1, 2)]
    before = case.pool[0].copy()
    before.reshape(2, -1, 2, 16)[:, np.asarray(case.batch().slots(4, case.page))] = np.nan
    where = {"block_table": case.table} if paged else {"cache_batch_idx": case.table[:, 0]}
    sinks = np.arange(4.0) if paged else None
    options = {"cache_seqlens": np.array([7, 4]), "causal": True, "return_softmax_lse": True, "s_aux": sinks, **where}
    out, lse, *after = jax.jit(lambda *x: flash_attn_with_kvcache(*x, **options))(
        case.q.reshape(2, 2, 4, 16), *before, *new
    )
    case.verify((out.reshape(4, 4, 16), lse.swapaxes(1, 2).reshape(4, 4)), sinks=sinks)
    np.testing.assert_array_equal(after, case.pool[0])


def test_what_is_appended_to_an_fp8_cache_is_divided_by_its_descale():
    ones, cache = np.ones((1, 1, 1, 16), BF16), np.zeros((1, 4, 1, 16), E4M3)
    out, k, v = flash_attn_with_kvcache(ones, cache, cache, ones, ones, cache_seqlens=0, k_descale=2.0, v_descale=0.25)
    assert [float(x[0, 0, 0, 0]) for x in (out, k, v)] == [1, 0.5, 4]


def test_reshape_and_cache_flash():
    key, empty = np.zeros((3, 1, 16), F32), np.zeros((2, 4, 1, 16), np.uint8)
    key[0, 0, :4] = 1, 0.3, -100, 300
    k_cache, v_cache = reshape_and_cache_flash(key, key, empty, empty, np.array([5, -1]), "fp8", 0.5, 1.0)
    assert np.asarray(k_cache[1, 1, 0, :4]).tobytes().hex() == "4032f47e" and np.count_nonzero(v_cache) == 4
    with pytest.raises(ValueError, match="kv_cache_dtype must be one of"):
        reshape_and_cache_flash(key, key, empty, empty, [5], "fp8_e3m4", 1.0, 1.0)


def test_refusals():
    x = np.zeros((2, 1, 16), F32)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn_varlen_func(x, x, x, 2, [0, 2], 2, [0, 2], dropout_p=0.1)
    with pytest.raises(ValueError, match="exactly one of cu_seqlens_k and seqused_k"):
        flash_attn_varlen_func(x, x, x, 2, [0, 2], 2, [0, 2], [2])
    with pytest.raises(ValueError, match="seq_lens is 3"):
        flash_attn_with_kvcache(*[x[None]] * 5, cache_seqlens=1)
    with pytest.raises(ValueError, match="seq_lens is 3"):
        flash_attn_with_kvcache(*[x[None]] * 3, cache_seqlens=3, num_splits=np.int32(0))
