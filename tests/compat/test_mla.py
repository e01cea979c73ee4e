"""Latent attention through FlashInfer's and FlashAttention's calls, against float64."""

import functools
import math

import jax
import numpy as np
import pytest

from jaxattn.compat import flash_attn, flashinfer, sgl_kernel
from jaxattn.compat.flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata
from tests.cases import BF16, E4M3, F16, F32, LatentCase, assert_close, bits
from tests.compat.flashinfer_cases import MIXED, natural, page_lists, run

SINKS = np.linspace(-1, 2, 4, dtype=F32)
trtllm = flashinfer.trtllm_batch_decode_with_kv_cache_mla


def make_case(lengths=MIXED, **options):
    sizes = {"heads": 4, "dim": 32, "rope_dim": 16, "page": 4, "dtype": F32, "scale": 0.2}
    return LatentCase(lengths, **sizes | {"num_pages": 12, "max_pages": 4} | options)


def key_lens(case):
    return np.array([keys for _, keys in case.lengths])


def csr(case):
    return case.starts, *page_lists(case)[:2], key_lens(case)


def planned(case, wrapper=None, **options):
    given = {
        "metadata": MLAPlanMetadata.dense(case.starts, case.table, key_lens(case)),
        "num_heads": case.heads,
        "head_dim_ckv": case.dim,
        "head_dim_kpe": case.rope_dim,
        "page_size": case.page,
        "causal": True,
        "sm_scale": case.scale,
        "q_data_type": case.dtype,
        "kv_data_type": case.kv_dtype,
    }
    return (wrapper or BatchMLAPagedAttentionWrapper(None)).plan(**given | options)


def widened(x, width):
    x = np.asarray(x, F32)
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])


# A worked example: three tokens, and one head whose query is 2 without RoPE and 1 with it.
LATENTS, ROPE, W_UK, W_UV = np.array([[1, 0], [0, 1], [1, 1]]), np.array([[0], [1], [-1]]), [1, 2], [3, -1]


def test_the_worked_example_is_appended_and_gives_its_lse_in_both_bases():
    empty, pages = (np.zeros((3, 2, 16), F32), np.zeros((3, 2, 8), F32)), ([2, 0], [0, 2])
    new = widened(LATENTS, 16), widened(ROPE, 8)
    cache = flashinfer.append_paged_mla_kv_cache(*new, [0, 0, 0], [0, 1, 2], *empty, *pages, [1])
    np.testing.assert_array_equal(np.asarray(cache[0]).reshape(6, 16)[[4, 5, 0]], new[0])

    wrapper = BatchMLAPagedAttentionWrapper(None).plan([0, 1], [0, 2], [2, 0], [3], 1, 16, 8, 2, True, 0.5, F32, F32)
    query = widened([[2 * np.array(W_UK)]], 16), widened([[[1]]], 8)
    out, lse = wrapper.run(*query, *cache, return_lse=True)
    _, natural_lse = wrapper.run(query=query, kv_cache=cache, return_lse=True, return_lse_base_on_e=True)
    np.testing.assert_allclose(out[0, 0, :2], [0.5502, 0.8996], atol=1e-4)
    found = np.dot(out[0, 0, :2], W_UV), natural_lse[0, 0], lse[0, 0]
    np.testing.assert_allclose(found, [0.7509, 3.2989, 4.7593], atol=1e-4)


def test_the_worked_example_unabsorbed_merges_its_context_with_its_new_token():
    k, v = widened(np.column_stack([LATENTS @ W_UK, ROPE]), 192)[:, None], widened((LATENTS @ W_UV)[:, None, None], 128)
    q, states = widened([[[2, 1]]], 192), []
    for keys, causal in (slice(0, 2), False), (slice(2, 3), True):
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(None)
        wrapper.plan([0, 1], [keys.start, keys.stop], 1, 1, 192, 128, causal=causal, sm_scale=0.5, q_data_type=F32)
        states += run(wrapper, q, k, v)
    states += flashinfer.merge_state(*states)
    found = [[out[0, 0, 0], lse[0, 0] * math.log(2)] for out, lse in zip(states[::2], states[1::2], strict=True)]
    np.testing.assert_allclose(found, [[-0.2703, 2.7014], [2, 2.5], [0.7509, 3.2989]], atol=1e-4)


def test_every_form_of_metadata_and_of_arrays_gives_one_result():
    case = make_case()
    dense = {"cum_seq_lens_q": case.starts, "block_tables": case.table, "seq_lens": key_lens(case)}
    want = run(planned(case, lse_mode="base2"), query=case.q, kv_cache=case.data())
    case.verify(natural(want))
    forms = MLAPlanMetadata.csr(*csr(case)), MLAPlanMetadata.dual(*csr(case), **dense)
    for options in {"metadata": forms[0]}, {"metadata": forms[1]}, {"metadata": None, "max_q_len": 5, **dense}:
        assert bits(run(planned(case, lse_mode="base2", **options), query=case.q, kv_cache=case.data())) == bits(want)
    pair = tuple(np.split(case.data(), [32], axis=2))
    case.verify(natural(run(planned(case), query=(case.q, case.queries()), kv_cache=pair)))


@pytest.mark.long
def test_a_wrapper_is_replanned_without_compiling_and_can_be_exported(compilations):
    wrapper = BatchMLAPagedAttentionWrapper(None, True, kv_indices=np.zeros(16, np.int32))
    for lengths in MIXED, [(1, 2), (8, 16), (0, 0)]:
        case = make_case(lengths, dtype=F16)
        planned(case, wrapper, metadata=MLAPlanMetadata.csr(*csr(case)), causal=False)
        compilations.clear()
        result = run(wrapper, query=case.q, kv_cache=case.data())
        compiled = len(compilations)
        case.verify(natural(result), causal=False)
    assert not compiled
    stored = jax.export.export(run)(wrapper, query=case.q, kv_cache=case.data()).serialize()
    case.verify(natural(jax.export.deserialize(stored).call(wrapper, query=case.q, kv_cache=case.data())), causal=False)


@pytest.mark.long
def test_a_plan_under_jit_with_sinks_and_a_table_given_to_run():
    case = make_case(tokens=11)

    @jax.jit
    def attend(metadata, q, kv, **batch):
        wrapper = planned(case, metadata=metadata, use_sinks=True)
        return wrapper.run(query=q, kv_cache=kv, sinks=SINKS, return_lse=True, return_lse_base_on_e=True, **batch)

    case.verify(attend(MLAPlanMetadata.csr(*csr(case)), case.q, case.data()), sinks=SINKS)
    stale = MLAPlanMetadata.dense(case.starts, np.zeros((3, 1), np.int32), np.ones(3, np.int32))
    case.verify(attend(stale, case.q, case.data(), kv_len=key_lens(case), page_table=case.table), sinks=SINKS)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [F16, E4M3])
@pytest.mark.parametrize("kpe_scale", [0.25, 0.01, 3e4])
def test_scales_for_each_part_of_an_fp8_cache(dtype, kpe_scale):
    scale, q_scale = 0.2 / max(kpe_scale, 1), 0.5 if dtype == E4M3 else 1.0
    case = make_case(dtype=dtype, kv_dtype=E4M3, k_scale=0.25, scale=scale)
    scales = {"ckv_scale": 0.25, "kpe_scale": kpe_scale} | ({"q_scale": q_scale} if dtype == E4M3 else {})
    out, _ = run(planned(case, scale_mode="kv-per-tensor"), query=case.q, kv_cache=case.data().view(E4M3), **scales)
    case.requests = [(q, latent, rope.astype(np.float64) * kpe_scale / 0.25) for q, latent, rope in case.requests]
    assert out.dtype == (BF16 if dtype == E4M3 else dtype)
    assert_close(out, case.expected(q_scale=q_scale)[0], 1e-2 if dtype == E4M3 else 2e-3)


@pytest.mark.long
def test_fused_scales_and_an_fp8_output_that_saturates():
    case = make_case(kv_dtype=E4M3, k_scale=0.25)
    wrapper = planned(case, sm_scale=9.0, scale_mode="bmm-scalar", output_dtype=E4M3, output_scale="per-tensor")
    scales = {"bmm1_scale": 0.2 * 0.25, "bmm2_scale": 0.25, "o_scale": 2e-3}
    out, lse = natural(run(wrapper, query=case.q, kv_cache=case.data(), **scales))
    want, want_lse = case.expected()
    assert out.dtype == E4M3 and np.abs(want / 2e-3).max() > 448
    assert_close(out, np.clip(want / 2e-3, -448, 448), 1 / 16)
    np.testing.assert_allclose(lse, want_lse, atol=1e-5)


@pytest.mark.long
def test_an_append_to_an_fp8_cache_saturates_and_skips_padding():
    new = np.full((2, 16), 1e3, F32), np.full((2, 8), 0.3, F32)
    empty = np.zeros((1, 4, 16), E4M3), np.zeros((1, 4, 8), E4M3)
    cache = flashinfer.append_paged_mla_kv_cache(*new, [0, -1], [2, 0], *empty, [0], [0, 1], [3])
    assert [x.dtype for x in cache] == [E4M3, E4M3]
    assert [x[0, :, 0].astype(F32).tolist() for x in cache] == [[0, 0, 448, 0], [0, 0, 0.3125, 0]]


def test_trtllm_verifies_several_tokens_of_each_request():
    case = make_case([(2, 9), (2, 6)])
    given = {"bmm1_scale": 0.2, "bmm2_scale": 1.5, "sinks": [SINKS], "return_lse": True}
    attend = functools.partial(trtllm, case.q.reshape(2, 2, 4, 48), case.data()[:, None], None, 128, 32, 16, **given)
    out, lse = attend(case.table, [9, 6], 9)
    want, want_lse = case.expected(sinks=SINKS)
    assert out.shape == (2, 2, 4, 32)
    case.compare(natural((out.reshape(4, 4, 32), lse)), (1.5 * want, want_lse))
    _, lse = attend(case.table, [9, 6], 9, lse=np.zeros((2, 2, 4), F32), return_lse_base="basee")
    np.testing.assert_allclose(lse, want_lse.reshape(2, 2, 4), atol=1e-5)
    with pytest.raises(ValueError, match="request 1: seq_lens is 17"):
        attend(case.table, [9, 17], 17)


@pytest.mark.long
@pytest.mark.parametrize(("kernel", "base"), [("auto", math.e), ("trtllm-gen", 2), ("cute-dsl", math.e)])
def test_trtllm_with_ragged_fp8_queries_has_its_backends_base(kernel, base):
    case = make_case(dtype=E4M3, k_scale=0.25)

    @jax.jit
    def attend(q, kv, table, lengths, **given):
        return trtllm(q, kv, None, 128, 32, 16, table, lengths, 14, backend=kernel, return_lse=True, **given)

    given = {"bmm1_scale": 0.2 * 0.25, "bmm2_scale": 0.25, "cum_seq_lens_q": case.starts}
    out, lse = attend(case.q, case.data().view(E4M3), case.table, key_lens(case), **given)
    case.verify((out, lse * math.log(base)))


def flash_operands(case):
    """FlashAttention calls the rotary parts `q` and `k`, and the latent parts `qv` and `v`."""
    (qv, q), (v, k) = case.queries(), case.data()
    return q, k[:, :, None], v[:, :, None], qv


def test_vllms_flash_attention_call_with_its_default_scale():
    case = make_case(kv_axis=None, scale=48**-0.5)
    q, k, v, qv = flash_operands(case)
    given = {"seqused_k": key_lens(case), "block_table": case.table, "causal": True, "return_softmax_lse": True}
    out, lse = flash_attn.flash_attn_varlen_func(q, k, v, 5, case.starts, 14, q_v=qv, fa_version=3, **given)
    case.verify((out, lse.T))


@pytest.mark.long
def test_sglangs_flash_attention_call_appends_latents_and_attends_in_chunks():
    case = make_case([(2, 9), (2, 6)], kv_axis=None, rope_dim=8)
    q, k, v, qv = flash_operands(case)
    new_v, new_k = (np.stack([request[i][-2:] for request in case.requests]) for i in (1, 2))
    before = [x.copy() for x in (k, v)]
    for x in before:
        x.reshape(48, -1)[np.asarray(case.batch().slots(4, 4))] = np.nan
    given = {"cache_seqlens": np.array([7, 4]), "page_table": case.table, "softmax_scale": 0.2, "causal": True}
    attend = jax.jit(functools.partial(sgl_kernel.flash_attn_with_kvcache, attention_chunk=5, **given))
    out, *after = attend(q.reshape(2, 2, 4, 8), *before, new_k, new_v, qv.reshape(2, 2, 4, 32))
    assert_close(out.reshape(4, 4, 32), case.expected(key_ranges=[[5, 8], [5, 9], [0, 5], [5, 6]])[0], 1e-5)
    assert bits(tuple(after)) == bits((k, v))


CASE, FP8_CASE = make_case(), make_case(kv_dtype=E4M3)
PAIR = tuple(np.split(CASE.data(), [32], axis=2))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sm_scale": None}, TypeError, "plan is missing sm_scale"),
        ({"metadata": None}, TypeError, "plan needs metadata"),
        ({"metadata": csr(CASE)}, TypeError, "metadata must be"),
        ({"qo_indptr": CASE.starts}, ValueError, "not both"),
        ({"metadata": MLAPlanMetadata(*csr(CASE)[:3])}, ValueError, "kv_len_arr is None"),
        ({"metadata": MLAPlanMetadata(*csr(CASE)[:3], [9, 14])}, ValueError, "got 4, 4 and 2"),
        (
            {"metadata": MLAPlanMetadata(*csr(CASE)[:3], [9, 14, 5])},
            ValueError,
            "kv_len_arr is 5, but its pages hold 4",
        ),
        ({"metadata": MLAPlanMetadata(*csr(CASE), CASE.starts, CASE.table, [9, 13, 3])}, ValueError, "one batch"),
        ({"lse_mode": "log2"}, ValueError, "lse_mode must be one of"),
        ({"head_dim_ckv": 576}, ValueError, "head_dim_ckv must be a multiple of 8 from 16 to 512"),
        ({"head_dim_kpe": 0}, NotImplementedError, "head_dim_kpe cannot be 0"),
        ({"kv_data_type": "int8"}, TypeError, "kv_data_type"),
        ({"use_profiler": True}, NotImplementedError, "use_profiler"),
    ],
)
def test_plan_refuses(options, error, message):
    with pytest.raises(error, match=message):
        planned(CASE, **options)


@pytest.mark.parametrize(
    ("plan", "options", "error", "message"),
    [
        ({}, {"q_nope": CASE.q}, TypeError, "either query, or both q_nope and q_pe"),
        ({}, {"query": CASE.q[:, :2]}, ValueError, r"query must have shape \[T, Hq, 48\], with the plan's 4"),
        ({}, {"query": CASE.q.astype(F16)}, TypeError, "query.dtype"),
        ({}, {"query": CASE.q[:8]}, ValueError, "reaches 9, but there are 8"),
        ({}, {"kv_cache": PAIR[::-1]}, ValueError, r"ckv_cache must have shape \[pages, P, 32\]"),
        ({}, {"kv_cache": (PAIR[0], PAIR[1][:3])}, ValueError, "kpe_cache must have the length and the dtype"),
        ({}, {"kv_cache": CASE.data()[:3]}, ValueError, "the cache has pages 0 to 2"),
        ({}, {"out": CASE.q}, ValueError, r"out must have shape \(9, 4, 32\)"),
        ({}, {"o_scale": 2.0}, ValueError, "o_scale is for an fp8 output"),
        ({}, {"ckv_scale": 1.0, "kpe_scale": 1.0}, ValueError, "are for an fp8 cache"),
        ({}, {"bmm1_scale": 1.0}, ValueError, "bmm1_scale and bmm2_scale come together"),
        ({"kv_data_type": E4M3}, {"kv_cache": FP8_CASE.data()}, ValueError, "ckv_scale and kpe_scale are required"),
        ({}, {"ckv_scale_arr": np.ones((12, 4, 4))}, NotImplementedError, "ckv_scale_arr"),
        ({"lse_mode": "basee"}, {"return_lse": True}, ValueError, "lse_mode is 'basee'"),
        ({"use_sinks": True}, {}, ValueError, "use_sinks says that run is given sinks"),
    ],
)
def test_run_refuses(plan, options, error, message):
    with pytest.raises(error, match=message):
        planned(CASE, **plan).run(**{"query": CASE.q, "kv_cache": CASE.data()} | options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sparse_mla_top_k": 4}, NotImplementedError, "sparse_mla_top_k"),
        ({"kv_cache": np.zeros((2, 4, 80), np.uint8)}, NotImplementedError, "rows of 80 bytes hold their own scales"),
        ({"kv_cache": np.zeros((2, 2, 4, 48), F32)}, ValueError, r"kv_cache must have shape \[pages, 1, P"),
        ({"kv_lora_rank": 16}, ValueError, r"kv_lora_rank \+ qk_rope_head_dim is 32"),
        ({"query": CASE.q}, ValueError, r"query must have shape \[B, Lq, Hq"),
        ({"seq_lens": [9]}, ValueError, "each of the 3 requests of query, got 1 and 3"),
        ({"return_lse_base": "ln"}, ValueError, "return_lse_base must be one of"),
        ({"lse": np.zeros(3), "return_lse": True}, ValueError, "lse must have shape"),
    ],
)
def test_trtllm_refuses(options, error, message):
    given = {"query": CASE.q[:3, None], "kv_cache": CASE.data(), "block_tables": CASE.table, "seq_lens": key_lens(CASE)}
    given |= {"qk_nope_head_dim": 128, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "max_seq_len": 14}
    with pytest.raises(error, match=message):
        trtllm(workspace_buffer=None, **given | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"append_ckv": np.zeros((1, 16), F32)}, r"append_ckv must have shape \[len\(positions\), 32\]"),
        ({"kpe_cache": PAIR[1][:3]}, "kpe_cache must have the pages of ckv_cache"),
        ({"positions": [4]}, "token 0 has no page"),
    ],
)
def test_append_refuses(options, message):
    given = {"append_ckv": np.zeros((1, 32), F32), "append_kpe": np.zeros((1, 16), F32), "positions": [0]}
    given |= {"ckv_cache": PAIR[0], "kpe_cache": PAIR[1], "kv_indices": [0], "kv_indptr": [0, 1]}
    with pytest.raises(ValueError, match=message):
        flashinfer.append_paged_mla_kv_cache(batch_indices=[0], kv_last_page_len=[1], **given | options)
