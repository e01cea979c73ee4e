import jax
import numpy as np
import pytest

from jaxattn.compat import sgl_kernel
from jaxattn.compat.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    merge_attn_states,
    reshape_and_cache_flash,
)
from tests import reference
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
@pytest.mark.long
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


def test_a_write_scales_each_head_of_an_fp8_cache_and_never_a_wider_one():
    key, scales = np.ones((1, 2, 16), BF16), np.array([0.5, 4], F32)
    for dtype, name, want in (E4M3, "fp8_e4m3", [2, 0.25]), (BF16, "auto", [1, 1]), (BF16, "bfloat16", [1, 1]):
        empty = np.zeros((1, 4, 2, 16), dtype)
        for cache in reshape_and_cache_flash(key, key, empty, empty, [3], name, scales, scales):
            assert cache[0, 3, :, 0].astype(F32).tolist() == want


def test_descales_have_no_effect_on_a_16_bit_cache():
    case = Case([(2, 9), (2, 6)], **SIZES)
    new = [np.stack([request[i][-2:] for request in case.requests]) for i in (1, 2)]
    descales = dict.fromkeys(["q_descale", "k_descale", "v_descale"], np.full((2, 2), 3, F32))
    options = {"cache_seqlens": np.array([7, 4]), "block_table": case.table, "causal": True}
    out, *after = jax.jit(lambda *x: flash_attn_with_kvcache(*x, **options, **descales))(
        case.q.reshape(2, 2, 4, 16), *case.pool[0], *new
    )
    assert_close(out.reshape(4, 4, 16), case.expected()[0], 1e-2)
    np.testing.assert_array_equal(np.array(after).astype(F32), case.pool[0].astype(F32))


def rotated(x, angles, interleaved):
    """Each pair of elements is a complex number, which turns by its angle. `angles` is `[T, pairs]`."""
    x, pairs = x.astype(np.float64), np.arange(angles.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles[:, None])
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


@pytest.mark.parametrize(
    ("interleaved", "mask", "positions"),
    [
        (False, {"causal": True}, None),
        pytest.param(True, {"causal": False}, None, marks=pytest.mark.long),
        pytest.param(True, {"causal": False, "window": (3, 1)}, [1, 9], marks=pytest.mark.long),
    ],
)
def test_rotary_with_left_padding(interleaved, mask, positions):
    rng, lengths, leftpad, rows = np.random.default_rng(0), np.array([7, 4]), np.array([3, 0]), np.array([2, 0])
    q, (k, v) = rng.standard_normal((2, 2, 4, 16), F32), rng.standard_normal((2, 2, 2, 2, 16), F32)
    caches, angles = rng.standard_normal((2, 3, 12, 2, 16), F32), rng.uniform(0, 6, (12, 4))
    caches[:, 2, :3] = np.nan
    options = {"causal": mask["causal"], "window_size": mask.get("window", (-1, -1)), "rotary_seqlens": positions}
    tables = np.cos(angles).astype(F32), np.sin(angles).astype(F32)
    run = jax.jit(lambda *x: flash_attn_with_kvcache(*x, rotary_interleaved=interleaved, **options))
    out, *after = run(q, *caches, k, v, *tables, lengths, rows, leftpad)

    want = caches.astype(np.float64)
    for request, (length, first) in enumerate(zip(lengths, positions or lengths, strict=True)):
        own = angles[first : first + 2]
        want[:, rows[request], length : length + 2] = rotated(k[request], own, interleaved), v[request]
        query = rotated(q[request], own[[0, 0]] if mask == {"causal": False} else own, interleaved)
        keys = want[:, rows[request], leftpad[request] : length + 2]
        assert_close(out[request], reference.attention(query, *keys, **mask)[0], 1e-5)
    np.testing.assert_allclose(after, want, atol=1e-6)


def in_chunks(q, k, v, size, **options):
    """Token by token, over the keys of the token's own chunk that its mask allows."""
    out, (left, right) = np.zeros(q.shape), options.pop("window")
    for row, position in enumerate(range(len(k) - len(q), len(k))):
        keys = np.arange(len(k))
        seen = (keys // size == position // size) & (keys >= position - left) & (keys <= position + right)
        out[row] = reference.attention(q[row : row + 1], k[seen], v[seen], causal=False, **options)[0][0]
    return out


@pytest.mark.long
@pytest.mark.parametrize(("paged", "size", "window"), [(True, 6, (99, 0)), (True, 8, (3, 2)), (False, 3, (99, 99))])
def test_chunks(paged, size, window, monkeypatch):
    monkeypatch.setenv("JAXATTN_CHECK", "1")
    case, sinks = Case([(9, 20), (0, 3), (1, 13), (5, 2)], dtype=F32, tokens=17, **SIZES), np.arange(4.0)
    lengths = np.array([20, 3, 13, 2])
    k, v = case.pool[0] if paged else (np.concatenate([request[i] for request in case.requests]) for i in (1, 2))
    where = {"page_table": case.table, "seqused_k": lengths} if paged else {}
    options = {"attention_chunk": size, "window_size": window, "sinks": sinks, **where}
    key_starts = None if paged else np.cumsum([0, *lengths])
    out = jax.jit(lambda *x: sgl_kernel.flash_attn_varlen_func(*x, **options))(case.q, k, v, case.starts, key_starts)
    want = [in_chunks(*request, size, window=window, sinks=sinks) for request in case.requests]
    assert_close(out, np.concatenate([*want, np.zeros((2, 4, 16))]), 1e-5)


@pytest.mark.long
def test_padded_offsets_move_no_token():
    """Under `jax.jit` they are read as everywhere else: by the append, the rotary embedding and the attention."""
    rng, angles = np.random.default_rng(0), np.random.default_rng(1).uniform(0, 6, (8, 8))
    (q, k, v), caches = rng.standard_normal((3, 4, 2, 16), F32), rng.standard_normal((2, 4, 8, 2, 16), F32)

    @jax.jit
    def run(starts):
        offsets = {"cu_seqlens_q": starts, "cu_seqlens_k_new": starts}
        tables = np.cos(angles).astype(F32), np.sin(angles).astype(F32)
        lengths, leftpad = np.array([2, 0, 5, 0]), np.array([1, 0, 2, 0])
        return flash_attn_with_kvcache(q, *caches, k, v, *tables, lengths, None, leftpad, causal=True, **offsets)

    out, *after = run(np.array([0, 3, 0, 4, -1]))
    want = caches.astype(np.float64)
    for request, rows, length, first in (0, slice(0, 3), 2, 1), (2, slice(3, 4), 5, 2):
        new = slice(length, length + len(q[rows]))
        want[:, request, new] = rotated(k[rows], angles[new], True), v[rows]
        keys = want[:, request, first : new.stop]
        assert_close(out[rows], reference.attention(rotated(q[rows], angles[new], True), *keys)[0], 1e-5)
    np.testing.assert_allclose(after, want, atol=1e-6)


@pytest.mark.long
def test_head_sizes_of_their_own():
    rng, key_size, value_size = np.random.default_rng(0), 11, 20
    q, k = rng.standard_normal((2, 2, 6, 2, key_size), F32)
    v = rng.standard_normal((2, 6, 2, value_size), F32)
    want = np.concatenate([reference.attention(*request)[0] for request in zip(q, k, v, strict=True)])
    run = jax.jit(lambda *x: flash_attn_with_kvcache(*x, cache_seqlens=0, causal=True))
    out, *after = run(q, 0 * k, 0 * v, k, v)
    for got, written in zip(after, (k, v), strict=True):
        np.testing.assert_array_equal(got, written)
    for result in out, jax.jit(lambda *x: flash_attn_func(*x, 0.0, None, True))(q, k, v):
        assert_close(result.reshape(12, 2, value_size), want, 1e-5)


@pytest.mark.parametrize("num_splits", [1, 32])
def test_one_split_asks_for_batch_invariance(num_splits, monkeypatch):
    problems, x = [], np.zeros((1, 1, 1, 16), F32)
    monkeypatch.setattr(
        "jaxattn.backends.dispatch.attend", lambda backend, problem: problems.append(problem) or problem.q
    )
    with jax.disable_jit():  # or a trace with the stand-in would be kept
        jax.eval_shape(lambda: flash_attn_varlen_func(x[0], x[0], x[0], 1, [0, 1], 1, [0, 1], num_splits=num_splits))
        jax.eval_shape(lambda: flash_attn_with_kvcache(x, x, x, num_splits=num_splits))
        jax.eval_shape(lambda: sgl_kernel.flash_attn_with_kvcache(x, x, x, cache_leftpad=[0], num_splits=num_splits))
    assert [problem.options.batch_invariant for problem in problems] == [num_splits == 1] * 3


@pytest.mark.long
def test_with_one_split_a_request_has_the_same_bits_in_any_batch():
    def first_request(lengths):
        case = Case(lengths, dtype=F32, **SIZES | {"page": 16})
        options = {"seqused_k": [keys for _, keys in lengths], "block_table": case.table, "num_splits": 1}
        run = jax.jit(lambda *x: flash_attn_varlen_func(*x, 0, case.starts, 0, causal=True, **options))
        return np.asarray(run(case.q, *case.pool[0]))[:1].tobytes()

    assert first_request([(1, 700)]) == first_request([(1, 700), (70, 3000), (1, 5)])


def test_merge_attn_states():
    rng = np.random.default_rng(0)
    outs, lses = rng.standard_normal((2, 5, 2, 16), F32), rng.standard_normal((2, 2, 5), F32)
    weights = np.exp(lses.astype(np.float64))
    lses[0, :, 1], lses[1, :, 2], lses[0, :, 2] = np.inf, -np.inf, np.inf  # FlashAttention 2 and 3 without keys
    outs[0, 1], outs[:, 2], outs[0, 4] = np.nan, np.nan, np.nan
    weights[0, :, 1], weights[:, :, 2], weights[0, :, 4] = 0, 0, 0
    total = weights.sum(axis=0)
    want = np.einsum("sht,sthd->thd", weights / np.where(total, total, 1), np.nan_to_num(outs))

    states = outs[0], lses[0], outs[1], lses[1]
    out, lse = jax.jit(merge_attn_states)(outs[0], *states, lses[0], 4)
    assert_close(out, want, 1e-5)
    np.testing.assert_allclose(np.exp(lse), total, rtol=1e-5)
    narrow = jax.jit(merge_attn_states)(outs[0].astype(E4M3), *states, None, 4, 0.002)
    np.testing.assert_array_equal(narrow, reference.quantise(want, 0.002, E4M3))


X = np.zeros((2, 1, 16), F32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_p": 0.1}, NotImplementedError, "dropout_p"),
        ({"q_v": X}, NotImplementedError, "q_v"),
        ({"mask_mod": max}, NotImplementedError, "mask_mod"),
        ({"cp_world_size": 2}, NotImplementedError, "cp_world_size"),
        ({"v": np.zeros((2, 1, 520), F32)}, NotImplementedError, "head sizes up to 512, got 520"),
        ({"q": np.zeros((2, 1, 12), F32)}, ValueError, "q must have the keys' head_dim of 16"),
        ({"cu_seqlens_k": None}, ValueError, "give cu_seqlens_k or seqused_k"),
        ({"seqused_k": [1, 1]}, ValueError, "seqused_k must have an entry for each of the 1 requests"),
        ({"s_aux": [0.0], "sinks": [0.0]}, ValueError, "two names for one argument"),
        ({"fa_version": 5}, ValueError, "fa_version must be 2, 3 or 4"),
        ({"out": X[:1]}, ValueError, "out must have shape"),
        ({"out": X, "output_scale": 1.0}, TypeError, "with output_scale the output must be float8_e4m3fn"),
    ],
)
def test_varlen_refuses(options, error, message):
    given = {"q": X, "k": X, "v": X, "cu_seqlens_q": [0, 2], "cu_seqlens_k": [0, 2]} | options
    with pytest.raises(error, match=message):
        flash_attn_varlen_func(**given, max_seqlen_q=2, max_seqlen_k=2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": X[None], "v": X[None], "cache_seqlens": 1}, ValueError, "seq_lens is 3"),
        ({"cache_seqlens": 3, "num_splits": np.int32(0)}, ValueError, "seq_lens is 3"),
        ({"cache_leftpad": [3]}, ValueError, "cache_leftpad is 3, but must be from 0 to its 2 keys"),
        ({"k": X[None]}, ValueError, "k and v come together"),
        ({"k": X[None, ..., :8], "v": X[None], "cache_seqlens": 0}, ValueError, "k must have k_cache's heads"),
        ({"rotary_cos": X[0], "rotary_sin": X[0]}, ValueError, "need new keys"),
        (
            {"k": X[None], "v": X[None], "cache_seqlens": 0, "rotary_cos": X[0, :, :8], "rotary_sin": X[0, :, :8]}
            | {"causal": True},
            ValueError,
            "positions 0 to 1, but rotary_cos has 1 rows",
        ),
        ({"qv": X}, ValueError, r"qv must have shape \[B, Lq, Hq, Dv\]"),
        ({"qv": X[None, ..., :8]}, ValueError, "qv must have q's shape and v's head size"),
        ({"qv": X[None], "only_qv": True}, NotImplementedError, "only_qv"),
        ({"score_mod": max}, NotImplementedError, "score_mod"),
    ],
)
def test_with_kvcache_refuses(options, error, message):
    with pytest.raises(error, match=message):
        sgl_kernel.flash_attn_with_kvcache(X[None], X[None], X[None], **options)
