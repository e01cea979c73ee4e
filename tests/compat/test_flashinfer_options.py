"""The FlashInfer calls and options that the engines do not use, against float64."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest

from jaxattn.compat import flashinfer
from tests import reference
from tests.cases import BF16, E4M3, E5M2, F16, F32, TOLERANCE, assert_close
from tests.compat.flashinfer_cases import (
    DECODE,
    DIM,
    HEADS,
    KV_HEADS,
    MIXED,
    PAGE,
    SIZES,
    make_case,
    natural,
    page_lists,
    pool,
    ragged,
    run,
)

SLOPES = 2.0 ** np.array([-2, -4, -6, -8, -1, -3])
SINKS = np.linspace(-1, 3, HEADS, dtype=F32)


def rotated(x, first, theta, scale):
    """Element `i` and element `i + D / 2` are one complex number, which turns with the position."""
    x, half = x.astype(np.float64), DIM // 2
    angles = np.arange(first, first + len(x))[:, None, None] / scale * theta ** (-np.arange(half) / half)
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=2)


def with_rope(case, theta=1e4, scale=1.0, **options):
    results = []
    for q, k, v in case.requests:
        q, k = rotated(q, len(k) - len(q), theta, scale), rotated(k, 0, theta, scale) * case.k_scale
        results.append(reference.attention(q, k, v.astype(np.float64) * case.v_scale, **options))
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


def with_alibi(case, causal, left):
    """As FlashInfer's kernels have it: the bias is signed, and counts a query from its request's first new token."""
    outs, lses = [], []
    for request in case.requests:
        q, k, v = (np.repeat(x.astype(np.float64), HEADS // x.shape[1], axis=1) for x in request)
        offset = np.arange(len(k)) - np.arange(len(q))[:, None]
        scores = np.einsum("qhd,khd->hqk", q, k) * DIM**-0.5 + SLOPES[:, None, None] * offset
        distance = offset - (len(k) - len(q))
        scores[:, (causal & (distance > 0)) | ((left >= 0) & (distance < -left))] = -np.inf
        lses.append(np.logaddexp.reduce(scores, axis=2).T)
        outs.append(np.einsum("hqk,khd->qhd", np.exp(scores - lses[-1].T[..., None]), v))
    return np.concatenate(outs), np.concatenate(lses)


def prefill(kind, case, **options):
    options |= {"q_data_type": case.dtype, "kv_data_type": case.kv_dtype}
    scales = {"k_scale": case.k_scale, "v_scale": case.v_scale}
    if kind == "paged":
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(None)
        wrapper.plan(case.starts, *page_lists(case), *SIZES, **options)
        return natural(run(wrapper, case.q, pool(case), **scales))
    k, v, key_starts = ragged(case)
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(None, "HND")
    wrapper.plan(case.starts, key_starts, HEADS, KV_HEADS, DIM, **options)
    return natural(run(wrapper, case.q, k.swapaxes(0, 1), v.swapaxes(0, 1), **scales))


@pytest.mark.long
@pytest.mark.parametrize(("kind", "causal"), [("paged", True), ("ragged", False)])
def test_rope(kind, causal):
    case = make_case(MIXED if causal else [*MIXED, (4, 2)], dtype=F32, kv_dtype=E4M3, k_scale=0.25, v_scale=0.5)
    result = prefill(kind, case, causal=causal, pos_encoding_mode="ROPE_LLAMA", rope_theta=50.0, rope_scale=2.0)
    case.compare(result, with_rope(case, 50.0, 2.0, causal=causal))


@pytest.mark.long
def test_rope_with_shared_pages_planned_under_jit_and_kept_by_forward():
    case = make_case([(1, 14)], dtype=F32)
    _, indices, _ = page_lists(case)

    @jax.jit
    def decode(q, kv, *lists):
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(None)
        return wrapper.plan(*lists, *SIZES, "ROPE_LLAMA", q_data_type=F32).forward(q, kv)

    out = decode(case.q[[0] * 3], pool(case), np.array([0, 4, 8, 12]), np.tile(indices, 3), np.full(3, 2))
    assert_close(out, with_rope(case)[0][[0] * 3], TOLERANCE[F32])


@pytest.mark.long
@pytest.mark.parametrize(("kind", "causal", "left"), [("ragged", True, -1), ("paged", False, 3)])
def test_alibi(kind, causal, left):
    case = make_case(MIXED if causal else [*MIXED, (4, 2)], dtype=F32)
    result = prefill(kind, case, causal=causal, window_left=left, pos_encoding_mode="ALIBI")
    case.compare(result, with_alibi(case, causal, left))


@pytest.mark.long
def test_every_form_of_the_lse():
    case = make_case(MIXED)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(None)
    wrapper.plan(case.starts, *page_lists(case), *SIZES, causal=True)
    _, want = case.expected()
    for base, layout in itertools.product(["log2", "ln"], ["NH", "HN"]):
        _, lse = wrapper.run_return_lse(case.q, pool(case), lse_base=base, lse_layout=layout, enable_pdl=True)
        lse = lse.T if layout == "HN" else lse
        np.testing.assert_allclose(lse, want / math.log(2) if base == "log2" else want, rtol=1e-5, atol=1e-5)


@pytest.mark.long
def test_seq_lens_and_block_tables_take_over_from_the_page_lists():
    case, longer = make_case(DECODE), [12, 16, 4]
    wrapper, lengths = flashinfer.BatchDecodeWithPagedKVCacheWrapper(None), np.array([9, 14, 3])
    indptr, indices, last_page_len = page_lists(case, longer)
    wrapper.plan(indptr, indices, last_page_len, *SIZES, seq_lens=lengths)
    case.verify(natural(run(wrapper, case.q, pool(case))))
    wrapper.plan(indptr, 0 * indices, last_page_len, *SIZES, seq_lens=lengths, block_tables=case.table[:, :4])
    case.verify(natural(run(wrapper, case.q, pool(case))))
    with pytest.raises(ValueError, match="request 2: seq_lens is 5, but its pages hold 4"):
        wrapper.plan(indptr, indices, last_page_len, *SIZES, seq_lens=[9, 14, 5])


@pytest.mark.long
@pytest.mark.parametrize(("options", "right"), [({"is_causal": False}, None), ({"window_right": 1}, 1)])
def test_drafts_that_see_later_drafts(options, right):
    case = make_case([(3, 9), (3, 14), (3, 3)])
    wrapper = flashinfer.BatchDecodeWithAttentionSinkWrapper(None, q_data_type=F16, kv_data_type=F16)
    wrapper.plan(*page_lists(case), *SIZES, q_len_per_req=3, **options)
    result = run(wrapper, case.q, pool(case), SINKS, 0.3)
    case.verify(natural(result), causal=False, window=(None, right), sinks=SINKS, scale=0.3)


@pytest.mark.long
def test_batch_attention():
    case = make_case(MIXED, dtype=BF16)
    indptr, indices, _ = page_lists(case)
    wrapper = flashinfer.BatchAttention()
    wrapper.plan(case.starts, indptr, indices, np.array([9, 14, 3]), HEADS, KV_HEADS, DIM, DIM, PAGE, True, 0.3, 2.0)
    case.verify(natural(wrapper.run(case.q, pool(case), logits_soft_cap=3.0)), scale=0.3, soft_cap=3.0)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_single_prefill_with_a_scale_for_each_head(dtype):
    q, k, v = make_case([(5, 9)], dtype=dtype).requests[0]
    scales = [np.linspace(0.3, 1.4, heads, dtype=F32) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    call = jax.jit(flashinfer.single_prefill_with_kv_cache_return_lse, static_argnames=["o_dtype", "causal"])
    out, lse = natural(call(q, k, v, *scales, o_dtype=F16, causal=True))
    want = reference.attention(*(x.astype(F32) * scale[:, None] for x, scale in zip((q, k, v), scales, strict=True)))
    assert out.dtype == F16
    assert_close(out, want[0], TOLERANCE[BF16])
    np.testing.assert_allclose(lse, want[1], atol=TOLERANCE[BF16])


@pytest.mark.long
def test_single_decode():
    case = make_case([(1, 9)], dtype=F32, k_scale=0.25, v_scale=0.5)
    q, k, v = case.requests[0]
    options = {"k_scale": 0.25, "v_scale": 0.5, "window_left": 5, "logits_soft_cap": 3.0, "return_lse": True}
    arguments = q[0] / 2, k.swapaxes(0, 1), v.swapaxes(0, 1), "HND", "ROPE_LLAMA"
    out, lse = jax.jit(lambda: flashinfer.single_decode_with_kv_cache(*arguments, q_scale=2.0, **options))()
    case.compare(natural((out[None], lse[None])), with_rope(case, sliding_window=6, soft_cap=3.0))


@pytest.mark.long
def test_sinks_that_are_set_on_the_ragged_wrapper_reach_a_jitted_run():
    case = make_case(MIXED)
    k, v, key_starts = ragged(case)
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(None).plan(case.starts, key_starts, *SIZES[:3])
    wrapper._sinks = SINKS
    case.verify(natural(run(wrapper, case.q, k, v)), causal=False, sinks=SINKS)


@pytest.mark.long
def test_cudnn_decode():
    case = make_case([(3, 9), (3, 14), (3, 3)], layout="HND", kv_axis=None)
    lengths, offsets = np.array([9, 14, 3]).reshape(3, 1, 1, 1), case.starts * HEADS * DIM
    options = {"max_sequence_kv": 14, "actual_seq_lens_kv": lengths, "block_tables": case.table, "q_len_per_req": 3}
    decode = functools.partial(flashinfer.cudnn_batch_decode_with_kv_cache, case.q, *pool(case), 0.3, None, **options)
    result = decode(batch_offsets_q=offsets, batch_offsets_o=offsets[:3], window_left=5, sinks=SINKS, return_lse=True)
    case.verify(natural(result), scale=0.3, sliding_window=6, sinks=SINKS)
    with pytest.raises(NotImplementedError, match="batch_offsets_q must agree"):
        decode(batch_offsets_q=2 * offsets)


def after_prefix(case, *prefixes):
    """What each request gives if the keys and values of `prefixes[i]` come before its own."""
    outs = []
    for (q, k, v), (earlier_k, earlier_v) in zip(case.requests, prefixes, strict=True):
        outs.append(reference.attention(q, np.concatenate([earlier_k, k]), np.concatenate([earlier_v, v]))[0])
    return np.concatenate(outs)


@pytest.mark.long
def test_a_cascade_of_three_levels():
    case = make_case([*MIXED, (0, 6), (0, 5)])
    indptr, indices, last = page_lists(case)
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(3, None)
    # Every request has the first prefix, and only the first two have the second.
    starts = [[0, 9], [0, 6, 9], case.starts[:4]]
    indptrs = [indptr[3:5], indptr[[4, 5, 5]], indptr[:4]]
    wrapper.plan(starts, indptrs, [indices] * 3, [last[3:4], [last[4], 0], last[:3]], *SIZES, causal=True)
    out = jax.jit(lambda wrapper, q, kv: wrapper.run(q, kv))(wrapper, case.q, pool(case))
    first, second = (np.stack(request[1:]) for request in case.requests[3:])
    both = np.concatenate([first, second], axis=1)
    assert out.dtype == F16
    assert_close(out, after_prefix(make_case(MIXED), both, both, first), TOLERANCE[F16])


@pytest.mark.long
def test_the_shared_prefix_wrappers():
    prefix = make_case([(0, 6)], seed=1).requests[0][1:]
    case, wrapper = make_case(DECODE), flashinfer.BatchDecodeWithSharedPrefixPagedKVCacheWrapper(None)
    wrapper.begin_forward(*page_lists(case), *SIZES)
    out = jax.jit(lambda wrapper, *arrays: wrapper.forward(*arrays))(wrapper, case.q, *prefix, pool(case))
    assert_close(out, after_prefix(case, *[prefix] * 3), TOLERANCE[F16])
    case, wrapper = make_case(MIXED), flashinfer.BatchPrefillWithSharedPrefixPagedKVCacheWrapper(None)
    wrapper.begin_forward(case.starts, *page_lists(case), *SIZES)
    out = jax.jit(lambda wrapper, *arrays: wrapper.forward(*arrays, True))(wrapper, case.q, *prefix, pool(case))
    assert_close(out, after_prefix(case, *[prefix] * 3), TOLERANCE[F16])


def test_merged_states_are_attention_over_all_their_keys():
    case = make_case([(3, 9)], dtype=F32)
    q, k, v = case.requests[0]
    parts = [reference.attention(q, k[keys], v[keys], causal=False) for keys in np.split(np.arange(9), [2, 2, 5])]
    outs, lses = (np.stack(x, axis=1).astype(F32) for x in zip(*parts, strict=True))
    outs[:, 1], lses = np.nan, lses / F32.type(math.log(2))  # the second part has no keys
    case.verify(natural(jax.jit(flashinfer.merge_states)(outs, lses)), causal=False)

    mask = np.array([True, False, True])
    got = jax.jit(flashinfer.merge_state_in_place)(outs[:, 0], lses[:, 0], outs[:, 2], lses[:, 2], mask)
    want = reference.attention(q, k[:5], v[:5], causal=False)
    for merged, first in zip(want, parts[0], strict=True):
        merged[1] = first[1]
    case.compare(natural(got), want)


def test_the_indices_of_an_append_put_each_key_in_its_place():
    case = make_case([(2, 9), (0, 14), (3, 3)], kv_axis=None, fill=0.0)
    indptr, indices, last_page_len = page_lists(case)
    new = [np.concatenate([r[i][len(r[i]) - len(r[0]) :] for r in case.requests])[[0, 1, 2, 3, 4, 0]] for i in (1, 2)]

    @jax.jit
    def append(kv):
        lengths = flashinfer.get_seq_lens(indptr, last_page_len, PAGE)
        places = flashinfer.get_batch_indices_positions(case.starts, lengths, 6)
        return lengths, places, flashinfer.append_paged_kv_cache(*new, *places, kv, indices, indptr, last_page_len)

    before = np.stack(pool(case))
    before[:, case.table[[0, 0, 2, 2, 2], [1, 2, 0, 0, 0]], [3, 0, 0, 1, 2]] = 0
    lengths, (requests, positions), after = append(tuple(before))
    assert lengths.tolist() == [9, 14, 3]
    assert (requests.tolist(), positions.tolist()) == ([0, 0, 2, 2, 2, -1], [7, 8, 0, 1, 2, 0])
    np.testing.assert_array_equal(after, pool(case))


@pytest.mark.parametrize("padding", [0, -1, 3])
def test_padded_offsets_give_no_token_to_another_request(padding):
    requests, positions = flashinfer.get_batch_indices_positions([0, 2, 3, padding], [10, 20, 0], 4)
    assert (requests.tolist(), positions.tolist()) == ([0, 0, 1, -1], [8, 9, 19, 0])


def test_what_is_refused_is_named():
    case = make_case(DECODE)
    lists, (k, v, key_starts) = (case.starts, *page_lists(case)), ragged(case)
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(None).plan(*lists, *SIZES)
    unpaged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(None).plan(case.starts, key_starts, *SIZES[:3])
    offsets, kv = (case.starts, key_starts), pool(case)
    single, cascade = flashinfer.single_prefill_with_kv_cache, flashinfer.MultiLevelCascadeAttentionWrapper(2, None)
    for message, call in [
        ("prefix_len_ptr", lambda: paged.plan(*lists, *SIZES, prefix_len_ptr=key_starts)),
        ("jit_args", lambda: flashinfer.BatchPrefillWithPagedKVCacheWrapper(None, jit_args=["a variant"])),
        ("o_scale", lambda: unpaged.run(case.q, k, v, o_scale=2.0)),
        ("logits_soft_cap", lambda: single(case.q, k, v, pos_encoding_mode="ALIBI", logits_soft_cap=3.0)),
        ("'ALIBI'", lambda: cascade.plan(*[[x, x] for x in lists], *SIZES, pos_encoding_mode="ALIBI")),
        ("seq_lens must agree with kv_indptr", lambda: unpaged.plan(*offsets, *SIZES[:3], seq_lens=[9, 14, 2])),
        ("got 1 arguments", lambda: paged.run(case.q, kv, SINKS)),
    ]:
        with pytest.raises(NotImplementedError, match=message):
            call()
    for message, call in [
        ("from 16 to 512, got 520", lambda: paged.plan(*lists, 6, 2, 520, 4)),
        ("head_dim_vo must be a multiple of 8", lambda: unpaged.plan(*offsets, 6, 2, 192, 100)),
        ("head_dim_vo 16, but the values have 32", lambda: unpaged.run(case.q, k, np.tile(v, 2))),
        ("indptr reaches 8, but there are 7", lambda: paged.plan(*lists[:2], lists[2][:7], lists[3], *SIZES)),
        ("lse_base", lambda: paged.run(case.q, kv, return_lse=True, lse_base="log10")),
        ("lse_layout", lambda: paged.run(case.q, kv, return_lse=True, lse_layout="TH")),
        ("'ALIBI', but the plan's is 'NONE'", lambda: paged.forward(case.q, kv, pos_encoding_mode="ALIBI")),
        ("kv_indptr reaches 26, but there are 25", lambda: unpaged.run(case.q, k[:25], v[:25])),
        ("each of the 2 levels, got 1", lambda: cascade.plan(*[[x] for x in lists], *SIZES)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
