"""The calls of vLLM 0.35's and SGLang 1.0.1's FlashInfer backends, as they write them, against float64."""

import functools

import jax
import numpy as np
import pytest
import torch

from jaxattn.backends import dispatch
from jaxattn.compat import flashinfer
from jaxattn.compat.flashinfer.cascade import merge_state
from jaxattn.compat.flashinfer.decode import fast_decode_plan
from tests import reference
from tests.cases import BF16, E4M3, F16, F32, TOLERANCE, assert_close, bits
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
)

WORKSPACE = np.zeros(64, np.uint8)
SINKS = np.linspace(-1, 3, HEADS, dtype=F32)
SCALE = 0.3
CLOSE = TOLERANCE[BF16]
# An fp8 cache, as each engine lays it out.
FP8 = {"dtype": BF16, "kv_dtype": E4M3, "k_scale": 0.25, "v_scale": 0.5, "kv_axis": None}
VLLM, SGLANG = FP8 | {"layout": "HND"}, FP8 | {"page": 1}
KV_SCALES = {"k_scale": 0.25, "v_scale": 0.5}
TYPES = {"q_data_type": torch.bfloat16, "kv_data_type": torch.float8_e4m3fn}


def vllm_plan_prefill(wrapper, case, lengths=None, **options):
    """Its decodes come first in the page lists, so the prefills' offsets do not start at 0."""
    indptr, indices, last_page_len = page_lists(case, lengths)
    indptr, indices = indptr + 2, np.append([0, 0], indices)
    defaults = {"causal": True, "window_left": -1, "logits_soft_cap": None, "fixed_split_size": -1}
    wrapper.plan(
        qo_indptr=case.starts,
        paged_kv_indptr=indptr,
        paged_kv_indices=indices,
        paged_kv_last_page_len=last_page_len,
        seq_lens=flashinfer.get_seq_lens(indptr, last_page_len, PAGE),
        num_qo_heads=HEADS,
        num_kv_heads=KV_HEADS,
        head_dim_qk=DIM,
        page_size=PAGE,
        sm_scale=SCALE,
        disable_split_kv=False,
        **defaults | TYPES | options,
    )


def vllm_plan_decode(wrapper, case, **options):
    indptr, indices, last_page_len = page_lists(case)
    arguments = {
        "indptr": indptr,
        "indices": indices,
        "last_page_len": last_page_len,
        "num_qo_heads": HEADS,
        "num_kv_heads": KV_HEADS,
        "head_dim": DIM,
        "page_size": PAGE,
        "pos_encoding_mode": "NONE",
        "window_left": -1,
        "logits_soft_cap": None,
        "data_type": None,
        "sm_scale": SCALE,
        "rope_scale": None,
        "rope_theta": None,
        "non_blocking": True,
        "fixed_split_size": -1,
        "disable_split_kv": False,
        "q_len_per_req": 1,
    }
    arguments |= TYPES | options
    if wrapper.is_cuda_graph_enabled and not getattr(wrapper, "vllm_first_call", True):
        fast_decode_plan(wrapper, **arguments)
    else:
        lengths = flashinfer.get_seq_lens(indptr, last_page_len, PAGE)
        wrapper.plan(**arguments, o_data_type=torch.bfloat16, block_tables=None, seq_lens=lengths)
        wrapper.vllm_first_call = False


def vllm_decode_wrapper(graph):
    return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        WORKSPACE,
        "HND",
        use_cuda_graph=graph,
        paged_kv_indptr_buffer=np.zeros(4, np.int32) if graph else None,
        paged_kv_indices_buffer=np.zeros(32, np.int32) if graph else None,
        paged_kv_last_page_len_buffer=np.zeros(3, np.int32) if graph else None,
        use_tensor_cores=True,
        backend="fa2" if graph else "auto",
    )


@jax.jit
def vllm_run(wrapper, q, kv, **options):
    return wrapper.run(q, kv, q_scale=1.0, out=jax.numpy.empty_like(q), kv_cache_sf=None, **KV_SCALES, **options)


@pytest.mark.long
def test_vllm_prefill():
    case = make_case(MIXED, **VLLM)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE, "HND", backend="auto")
    vllm_plan_prefill(wrapper, case, window_left=5, logits_soft_cap=3.0, o_data_type=torch.bfloat16)
    assert (wrapper._window_left, wrapper._logits_soft_cap, wrapper._sm_scale, wrapper._causal) == (5, 3.0, SCALE, True)
    want, _ = case.expected(scale=SCALE, sliding_window=6, soft_cap=3.0)
    assert_close(vllm_run(wrapper, case.q, pool(case)), want, CLOSE)


def test_vllm_replays_a_decode_step_with_padding_and_compiles_nothing(compilations):
    wrapper = vllm_decode_wrapper(graph=True)
    for lengths in DECODE, [(1, 10), (1, 1), (1, 0)], [(1, 21), (1, 16), (1, 17)]:
        case = make_case(lengths, **VLLM)
        compilations.clear()
        vllm_plan_decode(wrapper, case)
        assert (wrapper._window_left, wrapper._logits_soft_cap, wrapper._sm_scale) == (-1, 0.0, SCALE)
        out = vllm_run(wrapper, case.q, pool(case), sinks=SINKS)
        assert_close(out, case.expected(scale=SCALE, sinks=SINKS)[0], CLOSE)
        assert lengths is DECODE or not compilations


@pytest.mark.long
def test_vllm_verifies_drafts_and_takes_the_lse():
    case, wrapper = make_case([(3, 9), (3, 14), (3, 3)], **VLLM), vllm_decode_wrapper(graph=False)
    vllm_plan_decode(wrapper, case, q_len_per_req=3, window_left=5)
    buffers = {"out": np.empty_like(case.q), "lse": np.empty((9, HEADS), F32)}
    result = wrapper.run(
        case.q, pool(case), q_scale=1.0, return_lse=True, kv_cache_sf=None, sinks=None, **KV_SCALES, **buffers
    )
    case.verify(natural(result), scale=SCALE, sliding_window=6)


@pytest.mark.long
def test_vllm_prefill_with_sinks():
    case = make_case(MIXED, **VLLM)
    wrapper = flashinfer.BatchAttentionWithAttentionSinkWrapper(
        WORKSPACE, "HND", backend="auto", head_dim_qk=DIM, head_dim_vo=DIM, window_left=5, **TYPES
    )
    assert isinstance(wrapper, flashinfer.BatchPrefillWithPagedKVCacheWrapper)
    vllm_plan_prefill(wrapper, case, causal=False, window_left=5, o_data_type=torch.bfloat16)
    out = wrapper.run(case.q, pool(case), SINKS, SCALE * case.k_scale, v_scale=case.v_scale, out=np.empty_like(case.q))
    assert_close(out, case.expected(scale=SCALE, causal=False, window=(5, None), sinks=SINKS)[0], CLOSE)


def new_tokens(case):
    """Their keys and values, as they were before the cache rounded them."""
    scales = {1: case.k_scale, 2: case.v_scale}
    rows = [[request[i][-len(request[0]) :].astype(F32) * scales[i] for request in case.requests] for i in scales]
    return [np.concatenate(parts).astype(case.dtype) for parts in rows]


@pytest.mark.long
def test_vllm_context_parallel_prefill():
    case = make_case(MIXED, **VLLM)
    context = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE, "HND")
    vllm_plan_prefill(context, case, [4, 13, 0], causal=False, block_tables=case.table)
    new = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(WORKSPACE)
    new.plan(
        qo_indptr=case.starts,
        kv_indptr=case.starts,
        num_qo_heads=HEADS,
        num_kv_heads=KV_HEADS,
        head_dim_qk=DIM,
        head_dim_vo=DIM,
        causal=True,
        sm_scale=SCALE,
        window_left=-1,
        logits_soft_cap=None,
        q_data_type=torch.bfloat16,
    )
    assert new._causal and not context._causal
    earlier = context.run(case.q, pool(case), return_lse=True, **KV_SCALES)
    case.verify(natural(merge_state(*earlier, *new.run(case.q, *new_tokens(case), return_lse=True))), scale=SCALE)


def slot_pools(case):
    """SGLang's pages hold one token, and have no axis for it."""
    return tuple(x[:, 0] for x in pool(case))


def sglang_plan_prefill(wrapper, case, lengths=None, fixed_split_size=None, **options):
    """Its list of slots ends in entries that were never written."""
    indptr, indices, _ = page_lists(case, lengths)
    wrapper.begin_forward(
        case.starts,
        indptr,
        np.append(indices, np.full(256, -(2**31))),
        np.ones(len(case.lengths), np.int32),
        HEADS,
        KV_HEADS,
        DIM,
        1,
        custom_mask=None,
        non_blocking=True,
        fixed_split_size=fixed_split_size,
        prefix_len_ptr=None,
        token_pos_in_items_ptr=None,
        token_pos_in_items_len=0,
        max_item_len_ptr=None,
        **TYPES | options,
    )


@pytest.mark.long
def test_sglang_extends_a_cached_prefix():
    case = make_case(MIXED, **SGLANG)
    new = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(WORKSPACE, "NHD", backend="cutlass")
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE, "NHD", backend="fa2")
    new.begin_forward(case.starts, case.starts, HEADS, KV_HEADS, DIM, q_data_type=torch.bfloat16, window_left=-1)
    sglang_plan_prefill(paged, case, [4, 13, 0])

    @jax.jit
    def extend(new, paged, q, k, v, kv):
        options = {"sm_scale": SCALE, "window_left": -1, "logits_soft_cap": 3.0}
        own = new.forward_return_lse(q, k, v, causal=True, **options)
        return merge_state(*own, *paged.forward_return_lse(q, kv, causal=False, **options, **KV_SCALES))

    case.verify(natural(extend(new, paged, case.q, *new_tokens(case), slot_pools(case))), scale=SCALE, soft_cap=3.0)


@pytest.mark.long
def test_sglang_layers_with_different_options_share_a_plan():
    case = make_case(MIXED, **SGLANG)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        WORKSPACE,
        "NHD",
        use_cuda_graph=True,
        backend="fa2",
        qo_indptr_buf=np.zeros(4, np.int32),
        paged_kv_indptr_buf=np.zeros(4, np.int32),
        paged_kv_indices_buf=np.zeros(512, np.int32),
        paged_kv_last_page_len_buf=np.ones(3, np.int32),
    )
    assert wrapper.is_cuda_graph_enabled and wrapper._custom_mask_buf is None
    sglang_plan_prefill(wrapper, case, window_left=5, uniform_q_len=5)
    for causal, left, window in (True, 5, (5, None)), (False, -1, (None, None)):
        options = {"causal": causal, "sm_scale": SCALE, "window_left": left, "logits_soft_cap": 0.0}
        out = wrapper.forward(case.q, slot_pools(case), **options, **KV_SCALES)
        assert_close(out, case.expected(scale=SCALE, causal=causal, window=window)[0], CLOSE)
    wrapper.end_forward()


@pytest.mark.long
def test_sglang_prefill_without_a_prefix():
    case = make_case([(5, 5), (1, 1), (3, 3)], dtype=BF16)
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(WORKSPACE, "NHD", backend="auto")
    wrapper.begin_forward(case.starts, case.starts, HEADS, KV_HEADS, DIM, q_data_type=torch.bfloat16, window_left=2)
    out = wrapper.forward(case.q, *ragged(case)[:2], causal=True, sm_scale=SCALE, window_left=2, logits_soft_cap=0.0)
    assert_close(out, case.expected(scale=SCALE, sliding_window=3)[0], CLOSE)


def sglang_plan_decode(wrapper, case, **options):
    indptr, indices, last_page_len = page_lists(case)
    if wrapper.is_cuda_graph_enabled:
        wrapper._paged_kv_indices_buf[: len(indices)] = indices
        indices = wrapper._paged_kv_indices_buf
    if getattr(wrapper.begin_forward, "func", None) == flashinfer.fast_decode_plan:
        options["global_override_indptr_cpu"] = indptr
    types = {"data_type": torch.float8_e4m3fn, "q_data_type": torch.bfloat16}
    options = {"non_blocking": True, "fixed_split_size": None, "disable_split_kv": False} | options
    wrapper.begin_forward(indptr, indices, last_page_len, HEADS, KV_HEADS, DIM, 1, **types, **options)


def test_sglang_replays_a_decode_step_and_compiles_nothing(compilations):
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        WORKSPACE,
        "NHD",
        backend="fa2",
        use_cuda_graph=True,
        use_tensor_cores=True,
        paged_kv_indptr_buffer=np.zeros(4, np.int32),
        paged_kv_indices_buffer=np.zeros(32, np.int32),
        paged_kv_last_page_len_buffer=np.ones(3, np.int32),
    )
    forward = jax.jit(lambda wrapper, q, kv: wrapper.forward(q, kv, sm_scale=SCALE, logits_soft_cap=0.0, **KV_SCALES))
    for lengths in DECODE, [(1, 2), (1, 1), (1, 20)]:
        case = make_case(lengths, **SGLANG)
        compilations.clear()
        sglang_plan_decode(wrapper, case)
        assert_close(forward(wrapper, case.q, slot_pools(case)), case.expected(scale=SCALE)[0], CLOSE)
        wrapper.begin_forward = functools.partial(flashinfer.fast_decode_plan, wrapper)
    assert not compilations


@pytest.mark.long
def test_sglang_image_model_attention():
    q, k, v = make_case([(7, 7)]).requests[0]
    out = flashinfer.single_prefill_with_kv_cache(q, k, v, kv_layout="NHD", causal=False, sm_scale=SCALE, backend="fa2")
    assert_close(out, reference.attention(q, k, v, causal=False, scale=SCALE)[0], TOLERANCE[F16])


SPLITS = [
    ({"fixed_split_size": 2048}, True),
    ({"disable_split_kv": True}, True),
    ({"fixed_split_size": -1}, False),
    ({"fixed_split_size": None}, False),
]


@pytest.mark.parametrize(("options", "invariant"), SPLITS)
def test_every_plan_passes_the_engines_wish_for_batch_invariance_to_the_backend(options, invariant, monkeypatch):
    seen = []
    monkeypatch.setattr(dispatch, "attend", lambda _, problem: seen.append(problem.options.batch_invariant))
    case = make_case(DECODE)
    lists, (k, v, key_starts) = page_lists(case), ragged(case)
    decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(None)
    decode.plan(*lists, *SIZES, **options).run(case.q, pool(case))
    fast_decode_plan(decode, *lists, *SIZES, **options).forward(case.q, pool(case))
    prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(None)
    prefill.plan(case.starts, *lists, *SIZES, **options).run(case.q, pool(case))
    unpaged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(None)
    unpaged.plan(case.starts, key_starts, HEADS, KV_HEADS, DIM, **options).run(case.q, k, v)
    assert seen == [invariant] * 4


@pytest.mark.long
@pytest.mark.parametrize("backend_name", ["xla", "triton-interpret"])
def test_with_a_fixed_split_a_request_has_the_same_bits_in_any_batch(backend_name):
    results = []
    for others in [], [(1, 700), (1, 3)]:
        case = make_case([(1, 300), *others], page=16, num_pages=70)
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(None, backend=backend_name)
        wrapper.plan(*page_lists(case), HEADS, KV_HEADS, DIM, 16, fixed_split_size=2048)
        out, lse = wrapper.run(case.q, pool(case), return_lse=True)
        case.verify(natural((out, lse)))
        results.append(bits((out[0], lse[0])))
    assert results[0] == results[1]
