"""The TRT-LLM calls, as vLLM and SGLang make them, against float64."""

import math

import jax
import numpy as np
import pytest

from jaxattn.compat import flashinfer
from tests import reference
from tests.cases import BF16, E4M3, F32, Case, assert_close

SIZES = {"heads": 4, "dim": 16, "page": 4, "layout": "HND", "kv_axis": None}
LENGTHS, SINKS, WORKSPACE = np.array([9, 6]), np.arange(4, dtype=F32), np.zeros(8, np.uint8)


def cache_of(case):
    return jax.tree.map(lambda x: np.asarray(x).view(case.kv_dtype), case.cache().data)


def call(function, case, **options):
    """With what every call of the engines has. The tensors are traced."""
    given = {"workspace_buffer": WORKSPACE, "bmm1_scale": 0.3, "bmm2_scale": 1.0, "kv_cache_sf": None} | options
    tensors = {"query": case.q, "kv_cache": cache_of(case), "block_tables": case.table, "seq_lens": LENGTHS}
    tensors |= {name: given.pop(name) for name in [*tensors, "mask"] if name in given}
    return jax.jit(lambda tensors: function(**tensors, **given))(tensors)


def packed(seen):
    """Rows of booleans as XQA's words."""
    padded = np.pad(seen, [(0, 0), (0, -seen.shape[1] % 32)])
    return np.packbits(padded, axis=1, bitorder="little").view(np.uint16)


@pytest.mark.parametrize("ragged", [False, pytest.param(True, marks=pytest.mark.long)])
def test_decode(ragged):
    case = Case([(3 if ragged else 2, 9), (2, 6)], kv_dtype=E4M3, v_scale=0.5, **SIZES)
    queries = {"q_len_per_req": None, "max_q_len": 3, "cum_seq_lens_q": case.starts} if ragged else {"q_len_per_req": 2}
    out, lse = call(
        flashinfer.decode.trtllm_batch_decode_with_kv_cache,
        case,
        max_seq_len=9,
        bmm2_scale=0.5,
        window_left=4,
        sinks=SINKS,
        o_sf_scale=None,
        out=case.q,
        out_dtype=None,
        kv_layout="HND",
        backend="trtllm-gen",
        lse=np.zeros(case.q.shape[:2], F32),
        return_lse=True,
        multi_ctas_kv_counter_buffer=WORKSPACE,
        skip_softmax_threshold_scale_factor=1e-30,
        **queries,
    )
    case.verify((out, lse * math.log(2)), scale=0.3, sliding_window=5, sinks=SINKS)


@pytest.mark.long
@pytest.mark.parametrize("causal", [True, False])
def test_context(causal):
    case = Case([(3, 9), (2, 6)], dtype=E4M3, **SIZES)
    out = call(
        flashinfer.prefill.trtllm_batch_context_with_kv_cache,
        case,
        max_q_len=3,
        max_kv_len=9,
        batch_size=2,
        cum_seq_lens_q=case.starts,
        cum_seq_lens_kv=np.array([0, 3, 5]),
        window_left=-1,
        sinks=SINKS,
        o_sf_scale=None,
        multi_ctas_kv_counter_buffer=WORKSPACE,
        skip_softmax_threshold_scale_factor=None,
        variable_window_token_starts=None,
        variable_window_token_ends=None,
        out=None,
        out_dtype=BF16,
        causal=causal,
    )
    assert_close(out, case.expected(scale=0.3, causal=causal, sinks=SINKS)[0], 1e-2)


@pytest.mark.long
@pytest.mark.parametrize(("ragged", "causal"), [(False, True), (False, False), (True, False)])
def test_xqa_with_the_mask_of_a_block_of_drafts(ragged, causal):
    """Eighteen drafts reach the second word."""
    counts = [18, 2 if ragged else 18]
    case = Case(list(zip(counts, [30, 21], strict=True)), dtype=F32, tokens=23 if ragged else 36, **SIZES)
    rows = [np.tri(count, 18, 0 if causal else 18, dtype=bool) & (np.arange(18) < count) for count in counts]
    mask = np.concatenate([packed(seen) for seen in rows])
    out = call(
        flashinfer.decode.xqa_batch_decode_with_kv_cache,
        case,
        seq_lens=np.array([30, 21]),
        max_seq_len=30,
        window_left=7,
        out=case.q,
        sinks=SINKS,
        kv_layout="HND",
        q_len_per_req=18,
        mask=mask if ragged else mask.reshape(2, 18, 2),
        q_cu_seq_lens=case.starts if ragged else None,
    )
    assert_close(out, case.expected(scale=0.3, causal=causal, window=(7, None), sinks=SINKS)[0], 1e-5)


@pytest.mark.long
@pytest.mark.parametrize("kv_dtype", [E4M3, BF16])
def test_xqa_scales_only_what_is_quantised(kv_dtype):
    scale = 0.5 if kv_dtype == E4M3 else 1.0
    case = Case([(1, 9), (1, 6)], kv_dtype=kv_dtype, k_scale=scale, v_scale=scale, **SIZES)
    q, lengths = case.q[:, None], LENGTHS[:, None].astype(np.uint32)
    arguments = q, *cache_of(case), case.table, lengths, q.astype(kv_dtype), WORKSPACE, None, 2, 4, SINKS.reshape(2, 2)
    out = flashinfer.xqa(*arguments, q_scale=2.0, kv_scale=0.5, sliding_win_size=5, kv_layout="HND", rcp_out_scale=4.0)
    want = case.expected(scale=0.5, sliding_window=5, sinks=SINKS)[0]
    assert out.dtype == kv_dtype
    assert_close(out[:, 0], want * 4 if kv_dtype == E4M3 else want, 1 / 16 if kv_dtype == E4M3 else 1e-2)
    with pytest.raises(ValueError, match=r"an NHD cache with page_size 4 and num_kv_heads 2 has shape \[pages, 4, 2"):
        flashinfer.xqa(*arguments)
    with pytest.raises(ValueError, match="q_seq_len is 2, but q has shape"):
        flashinfer.xqa(*arguments, kv_layout="HND", q_seq_len=2)


@pytest.mark.long
def test_xqa_with_drafts():
    case = Case([(2, 9), (2, 6)], dtype=F32, **SIZES)
    q, mask = case.q.reshape(2, 1, 2, 4, 16), np.stack([packed(np.ones((2, 2), bool))] * 2)
    arguments = q, *cache_of(case), case.table, LENGTHS[:, None], q, None, None, 2, 4
    out = flashinfer.xqa(*arguments, kv_layout="HND", q_seq_len=2, mask=mask)
    assert out.shape == q.shape
    assert_close(out.reshape(case.q.shape), case.expected(causal=False)[0], 1e-5)


@pytest.mark.long
def test_a_table_each_for_keys_and_values_with_a_padding_request():
    case = Case([(1, 9), (1, 6)], dtype=F32, **SIZES)
    keys, values = cache_of(case)
    tables = np.stack([case.table, len(values) - 1 - case.table], axis=1)
    out = call(
        flashinfer.trtllm_batch_decode_with_kv_cache,
        case,
        kv_cache=(keys, values[::-1]),
        block_tables=np.concatenate([tables, 0 * tables[:1]]),
        seq_lens=np.array([9, 6, 1]),
        max_seq_len=9,
        uses_shared_paged_kv_idx=False,
        bmm1_scale_log2=0.7 * math.log2(math.e),
    )
    assert_close(out, case.expected(scale=0.7)[0], 1e-5)


def fmha_v2(case, qkv, input_layout, **options):
    lengths = np.array([keys for _, keys in case.lengths])
    offsets = {"cum_seq_lens_q": case.starts, "cum_seq_lens_kv": np.cumsum([0, *lengths]), "batch_size": 2}
    given = {"workspace_buffer": WORKSPACE, "seq_lens": lengths, "max_q_len": 9, "max_kv_len": 9, **offsets}
    given |= {"bmm1_scale": 0.3, "bmm2_scale": 2.0, "sinks": SINKS, "skip_softmax_threshold_scale_factor": 0.0}
    return jax.jit(lambda qkv: flashinfer.prefill.trtllm_fmha_v2_prefill(qkv, input_layout, **given, **options))(qkv)


@pytest.mark.long
@pytest.mark.parametrize(("layout", "kv_axis", "causal"), [("NHD", 1, True), ("HND", None, False)])
def test_fmha_v2_on_pages(layout, kv_axis, causal):
    case = Case([(3, 9), (2, 6)], **SIZES | {"layout": layout, "kv_axis": kv_axis})
    table = case.table if kv_axis else np.stack([case.table, case.table + 100], axis=1)
    mask = {"mask_mode": "causal", "window_left": 4} if causal else {"mask_mode": "padding", "window_left": -1}
    out = fmha_v2(case, (case.q, cache_of(case)), f"Q_PAGED_KV_{layout}", block_tables=table, out_dtype=BF16, **mask)
    want, _ = case.expected(scale=0.3, causal=causal, window=(4 if causal else None, None), sinks=SINKS)
    assert_close(out, 2 * want, 1e-2)


@pytest.mark.long
@pytest.mark.parametrize("input_layout", ["PACKED_QKV", "CONTIGUOUS_Q_KV", "SEPARATE_Q_K_V", "Q_PAGED_KV_HND"])
def test_fmha_v2_in_chunks(input_layout):
    case = Case([(9, 9), (6, 6)], dtype=F32, **SIZES | {"heads": 4, "kv_heads": 4, "kv_axis": 1})
    q, k, v = (np.concatenate(part) for part in zip(*case.requests, strict=True))
    qkv = {
        "PACKED_QKV": np.stack([q, k, v], axis=1),
        "CONTIGUOUS_Q_KV": (q, np.stack([k, v], axis=1)),
        "SEPARATE_Q_K_V": (q, k, v),
        "Q_PAGED_KV_HND": (q, cache_of(case)),
    }[input_layout]
    mask = {"mask_mode": "CHUNKED", "chunked_attention_size": 8}
    out = fmha_v2(case, qkv, input_layout, block_tables=case.table, logits_soft_cap_scale=2.0, **mask)
    chunks = slice(0, 8), slice(8, 9), slice(9, 15)
    want = [reference.attention(q[c], k[c], v[c], scale=0.3, soft_cap=2.0, sinks=SINKS)[0] for c in chunks]
    assert_close(out, 2 * np.concatenate(want), 1e-5)


@pytest.mark.long
def test_fmha_v2_in_chunks_with_a_window_on_a_context():
    case = Case([(7, 9), (2, 6)], dtype=F32, **SIZES)
    mask = {"mask_mode": "CHUNKED", "chunked_attention_size": 4, "window_left": 2}
    out = fmha_v2(case, (case.q, cache_of(case)), "Q_PAGED_KV_HND", block_tables=case.table, **mask)
    ranges = [[0, 3], [1, 4], [4, 5], [4, 6], [4, 7], [5, 8], [8, 9], [4, 5], [4, 6]]
    assert_close(out, 2 * case.expected(scale=0.3, sinks=SINKS, key_ranges=ranges)[0], 1e-5)


def test_context_with_variable_windows_and_narrower_values():
    case = Case([(3, 9), (2, 6)], dtype=F32, **SIZES | {"dim": 24, "v_dim": 16})
    first, last = np.array([[0, 2, 7, 1, 5], [8, 4, 7, 5, np.iinfo(np.int32).max]])
    out = call(
        flashinfer.trtllm_batch_context_with_kv_cache,
        case,
        max_q_len=3,
        max_kv_len=9,
        batch_size=2,
        cum_seq_lens_q=case.starts,
        cum_seq_lens_kv=None,
        out=case.q[..., :16],
        variable_window_token_starts=first,
        variable_window_token_ends=last,
    )
    assert_close(out, case.expected(scale=0.3, key_ranges=np.column_stack([first, last + 1]))[0], 1e-5)


@pytest.mark.long
@pytest.mark.parametrize("left", [-1, 20])
def test_a_mask_for_more_drafts_than_a_tree_holds(left):
    case = Case([(70, 81), (3, 30)], dtype=F32, tokens=75, **SIZES)
    drafts = np.random.default_rng(0).random((73, 70)) < 0.5
    given = {"seq_lens": np.array([81, 30]), "q_len_per_req": None, "max_q_len": 70, "cum_seq_lens_q": case.starts}
    decode = flashinfer.trtllm_batch_decode_with_kv_cache
    out = call(decode, case, max_seq_len=81, window_left=left, mask=packed(drafts), **given)
    seen = np.ones((75, 81), bool)
    seen[:70, 11:], seen[70:73, 27:30] = drafts[:70], drafts[70:, :3]
    if left >= 0:
        seen[:73] &= np.r_[11:81, 27:30][:, None] - np.arange(81) <= left
    assert_close(out, case.expected(scale=0.3, mask=seen)[0], 1e-5)


@pytest.mark.long
def test_ragged_with_fp8_values_of_a_smaller_head():
    case = Case([(3, 9), (2, 6)], **SIZES | {"dim": 24})
    case.requests = [(q, k, v.astype(E4M3)) for q, k, v in case.requests]
    q, k, v = (np.concatenate(part) for part in zip(*case.requests, strict=True))
    lengths = LENGTHS.reshape(2, 1, 1, 1)
    rest = WORKSPACE, lengths, 3, 9, 0.3, 2.0, -1, 2, 4, case.starts, np.array([0, 9, 15]), False, True, True, SINKS
    attend = flashinfer.prefill.trtllm_ragged_attention_deepseek
    out, lse = jax.jit(lambda *x: attend(*x, *rest, backend="trtllm-native"))(q, k, v[..., :16])
    want, want_lse = case.expected(scale=0.3, sliding_window=5, sinks=SINKS)
    case.compare((out, lse * math.log(2)), (2 * want[..., :16], want_lse))


Q, KV = np.zeros((2, 1, 16), F32), np.zeros((2, 2, 1, 4, 16), F32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "trtlm"}, ValueError, "backend must be one of auto, trtllm-gen, xqa, cake; got 'trtlm'"),
        ({"kv_cache_sf": (KV, KV), "backend": "xqa"}, NotImplementedError, "kv_cache_sf is implemented only for NVFP4"),
        ({"o_sf_scale": 2.0}, ValueError, "need out_dtype='nvfp4'"),
        ({"out_dtype": "nvfp4"}, ValueError, "needs an o_sf_scale"),
        ({"out_dtype": "nvfp4", "out": Q}, ValueError, "out an FP4Tensor or None"),
        ({"enable_block_sparse_attention": True}, NotImplementedError, "enable_block_sparse_attention"),
        ({"o_scale": 0.5}, ValueError, "o_scale is for an fp8 output"),
        ({"q_len_per_req": 1}, ValueError, r"query must have B \* q_len_per_req = 1 rows, got 2"),
        ({"mask": np.zeros((1, 2, 1), np.uint16)}, ValueError, "mask must have a row of 2 words for each new token"),
    ],
)
def test_decode_refuses(options, error, message):
    with pytest.raises(error, match=message):
        flashinfer.trtllm_batch_decode_with_kv_cache(Q, KV, None, [[0]], [4], 4, **{"q_len_per_req": 2} | options)


WINDOWS = {"variable_window_token_starts": [0, 0], "variable_window_token_ends": [1, 1]}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"uses_spcompress": 1}, NotImplementedError, "uses_spcompress"),
        ({"variable_window_token_starts": [0, 0]}, ValueError, "variable_window_token_ends come together"),
        (WINDOWS | {"window_left": 1}, ValueError, "without window_left"),
        (WINDOWS | {"variable_window_token_ends": [1]}, ValueError, "must have 2 entries, got 2 and 1"),
    ],
)
def test_context_refuses(options, error, message):
    with pytest.raises(error, match=message):
        flashinfer.trtllm_batch_context_with_kv_cache(Q, KV, None, [[0]], [4], 2, 4, 1, 1, 1, [0, 2], None, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"save_softmax_stats": True}, NotImplementedError, "save_softmax_stats"),
        ({"pos_encoding_mode": "alibi"}, NotImplementedError, "pos_encoding_mode='alibi'"),
        ({"mask_mode": "custom"}, ValueError, "mask_mode must be one of"),
        ({"mask_mode": "padding", "window_left": 3}, ValueError, "need a causal mask_mode"),
        ({"block_tables": [[[0, 1], [3, 2]]]}, ValueError, "plus one constant, but they differ by 1 and by 3"),
        ({}, ValueError, "needs block_tables"),
    ],
)
def test_fmha_v2_refuses(options, error, message):
    with pytest.raises(error, match=message):
        flashinfer.trtllm_fmha_v2_prefill((Q, KV), "Q_PAGED_KV_HND", None, [4], 2, 4, 1, 1, 1, [0, 2], None, **options)
