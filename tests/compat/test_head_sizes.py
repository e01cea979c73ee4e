"""Values with a head size of their own, and heads of 512, in the peers' calls."""

import jax
import numpy as np
import pytest

from jaxattn.compat import flash_attn, flashinfer
from tests.cases import F16, assert_close, bits
from tests.compat.flashinfer_cases import DECODE, MIXED, make_case, natural, page_lists, pool, ragged, run

each_size = pytest.mark.parametrize(("dim", "v_dim"), [(192, 128), pytest.param(512, 512, marks=pytest.mark.long)])


@each_size
def test_flashinfers_paged_prefill(dim, v_dim):
    case = make_case(MIXED, dim=dim, v_dim=v_dim, kv_axis=None, layout="HND")
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(None, "HND")
    wrapper.plan(case.starts, *page_lists(case), 6, 2, dim, 4, v_dim, causal=True)
    case.verify(natural(run(wrapper, case.q, case.data(), out=case.q[..., :v_dim])))


@pytest.mark.long
@each_size
def test_flashinfers_other_calls(dim, v_dim):
    case = make_case(DECODE, dim=dim, v_dim=v_dim, kv_axis=None, layout="HND")
    data, (indptr, indices, _), lengths = case.data(), page_lists(case), np.array([9, 14, 3])
    wrapper = flashinfer.BatchAttention("HND")
    wrapper.plan(case.starts, indptr, indices, lengths, 6, 2, dim, v_dim, 4, q_data_type=F16, kv_data_type=F16)
    case.verify(natural(wrapper.run(case.q, data)))
    decode = flashinfer.trtllm_batch_decode_with_kv_cache
    case.verify(natural(decode(case.q, data, None, case.table, lengths, 14, dim**-0.5, return_lse=True)))
    (q, k, v), want = case.requests[0], case.expected()[0][:1]
    assert_close(flashinfer.single_decode_with_kv_cache(q[0], k, v)[None], want, 2e-3)
    assert_close(flashinfer.single_prefill_with_kv_cache(q, k, v), want, 2e-3)


@pytest.mark.long
def test_flashinfers_decode_wrapper_with_heads_of_512():
    case = make_case(DECODE, dim=512)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(None).plan(*page_lists(case), 6, 2, 512, 4)
    case.verify(natural(run(wrapper, case.q, pool(case))))


@pytest.mark.long
@each_size
def test_both_libraries_write_and_flash_attention_reads(dim, v_dim):
    case = make_case(MIXED, dim=dim, v_dim=v_dim, kv_axis=None)
    (k, v, key_starts), (indptr, indices, last), lengths = ragged(case), page_lists(case), np.diff(ragged(case)[2])
    empty = tuple(np.full_like(x, np.nan) for x in case.data())
    requests, positions = flashinfer.get_batch_indices_positions(key_starts, lengths, len(k))
    appended = flashinfer.append_paged_kv_cache(k, v, requests, positions, empty, indices, indptr, last)
    slots = case.table[requests, positions // 4] * 4 + positions % 4
    written = flash_attn.reshape_and_cache_flash(k, v, *empty, slots, "auto", None, None)
    assert bits(appended) == bits(written) == bits(case.data())

    @jax.jit
    def attend(k, v, **keys):
        options = {"causal": True, "return_softmax_lse": True}
        out, lse = flash_attn.flash_attn_varlen_func(case.q, k, v, 5, case.starts, 14, **options, **keys)
        return out, lse.T

    case.verify(attend(*written, seqused_k=lengths, block_table=case.table))
    case.verify(attend(k, v, cu_seqlens_k=key_starts))
