"""The FlashInfer calls, against FlashInfer's own signatures and Torch references."""

import importlib
import inspect
import math
import os

import jax
import numpy as np
import pytest
import torch

os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"
import flashinfer
from flashinfer.quantization.nvfp4_quantization_utils import _UNSET
from flashinfer.trace.templates import attention as references
from flashinfer.trace.templates.cascade import merge_state_trace
from flashinfer.trace.templates.page import append_paged_kv_cache_trace, append_paged_mla_kv_cache_trace

from jaxattn.compat import flashinfer as ours
from tests.cases import BF16, E4M3, F32, Case, LatentCase, arrange, assert_close

SIZES = {"heads": 6, "dim": 16, "page": 4, "fill": 0.0}
METHODS = "__init__ plan _plan_impl run run_return_lse begin_forward forward forward_return_lse reset_workspace_buffer"


def tensor(x):
    x = np.asarray(x)
    return torch.tensor(x if x.dtype.kind == "i" else x.astype(F32))


def csr(case):
    return [np.asarray(x) for x in case.batch().to_csr(case.page)]


def by_token(case):
    """A pool of one-token pages, since the wrappers' references take every page to be full."""
    k, v = (tensor(np.concatenate([request[i] for request in case.requests]))[:, None] for i in (1, 2))
    return k, v, tensor(np.cumsum([0, *(keys for _, keys in case.lengths)])), torch.arange(len(k))


def home(call):
    return getattr(call, "func", call).__module__.split(".")[1]


def parameters(fn):
    """A default that is a Torch dtype is given by its name, and one that reads the environment is None."""
    names = {torch.bfloat16: "bfloat16", _UNSET: None}
    return [(p.name, p.kind, names.get(p.default, p.default)) for p in inspect.signature(fn).parameters.values()]


# FlashInfer defines the masked product only beside the CuTe DSL, so `test_cutlass_moe.py` reads it from the source.
@pytest.mark.parametrize("name", sorted({*ours.__all__} - {"grouped_gemm_nt_masked"}))
def test_signatures_are_those_of_the_installed_package(name):
    modules = flashinfer, flashinfer.decode, flashinfer.prefill, flashinfer.fused_moe
    theirs = next(getattr(x, name) for x in modules if hasattr(x, name))
    if not inspect.isclass(theirs):
        assert parameters(getattr(ours, name)) == parameters(theirs)
        return
    for method in METHODS.split():
        # An override that only passes its arguments on says less than the method that it passes them to.
        peers = [getattr(cls, method) for cls in theirs.__mro__[:-1] if method in vars(cls)]
        if peers:
            assert parameters(getattr(getattr(ours, name), method)) in map(parameters, peers), method


@pytest.mark.parametrize("module", ["attention", "cascade", "decode", "fused_moe", "mla", "page", "prefill"])
def test_the_calls_are_in_flashinfers_modules_too(module):
    mine, theirs = (importlib.import_module(f"{package.__name__}.{module}") for package in (ours, flashinfer))
    defined = [name for name in ours.__all__ if hasattr(theirs, name) and home(getattr(theirs, name)) == module]
    assert set(defined) <= set(mine.__all__) <= set(dir(theirs))
    shared = set(mine.__all__) - {"MLAPlanMetadata"}  # FlashInfer has that only in its module too
    assert all(getattr(getattr(ours, module), name) is getattr(ours, name) for name in shared)


@pytest.mark.parametrize("method", ["__init__", "csr", "dense", "dual"])
def test_mla_metadata_has_flashinfers_signatures(method):
    mine, theirs = (getattr(package.mla.MLAPlanMetadata, method) for package in (ours, flashinfer))
    assert parameters(mine) == parameters(theirs)


def test_prefill_wrapper_planned_under_jit():
    case = Case([(5, 9), (1, 8), (3, 3)], **SIZES)

    @jax.jit
    def run(q, kv, starts, *lists):
        wrapper = ours.BatchPrefillWithPagedKVCacheWrapper(None)
        wrapper.plan(starts, *lists, 6, 2, 16, 4, causal=True, sm_scale=0.3, q_data_type=torch.bfloat16)
        return wrapper.run(q, kv, return_lse=True)

    out, lse = run(case.q, case.cache().data, case.starts, *csr(case))
    k, v, *lists = by_token(case)
    want = references.gqa_paged_prefill_trace.reference(tensor(case.q), k, v, tensor(case.starts), *lists, 0.3)
    assert_close(out, want[0].double().numpy(), 1e-2)
    np.testing.assert_allclose(lse, want[1], atol=1e-5)


def test_a_graph_wrapper_passed_to_jit_is_replanned_without_compiling(compilations):
    wrapper = ours.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(None, np.zeros(3), np.zeros(8), np.zeros(2), "HND")
    run = jax.jit(lambda wrapper, q, kv: wrapper.run(q, kv, return_lse=True))
    for lengths in [(1, 9), (1, 4)], [(1, 2), (1, 16)]:
        case = Case(lengths, layout="HND", kv_axis=None, num_pages=9, max_pages=4, **SIZES)
        data, lists = case.cache().data, csr(case)
        compilations.clear()
        out, lse = run(wrapper.plan(*lists, 6, 2, 16, 4, "NONE", -1, None, "bfloat16"), case.q, data)
        want = references.gqa_paged_decode_trace.reference(tensor(case.q), *by_token(case), 0.25)
        assert_close(out, want[0].double().numpy(), 1e-2)
        np.testing.assert_allclose(lse, want[1], atol=1e-5)
    assert not compilations


@pytest.mark.long
def test_the_wrappers_options_and_an_fp8_cache():
    case = Case([(5, 9), (1, 8)], kv_dtype=E4M3, k_scale=0.25, v_scale=0.5, **SIZES)
    wrapper = ours.BatchPrefillWithPagedKVCacheWrapper(None)
    plan = case.starts, *csr(case), 6, 2, 16, 4
    types = {"q_data_type": BF16, "kv_data_type": "float8_e4m3fn"}
    sinks, scales = np.arange(6.0), {"q_scale": 2.0, "k_scale": 0.25, "v_scale": 0.5}
    wrapper.plan(*plan, window_left=2, logits_soft_cap=3.0, **types)
    out, lse = wrapper.run(case.q, case.cache().data, sinks=sinks, return_lse=True, **scales)
    case.verify((out, lse * math.log(2)), causal=False, window=(2, None), soft_cap=3.0, sinks=sinks, q_scale=2.0)

    wrapper.plan(*plan, causal=True, pos_encoding_mode="ALIBI", **types)
    slopes = 2.0 ** np.array([-2, -4, -6, -8, -1, -3])
    out = jax.jit(lambda q, kv: wrapper.run(q, kv, **scales))(case.q, case.cache().data.view(E4M3))
    assert_close(out, case.expected(alibi_slopes=slopes, q_scale=2.0)[0], 1e-2)
    with pytest.warns(RuntimeWarning, match="keeps its old plan"):
        wrapper.plan(*plan, **types)


@pytest.mark.long
def test_trtllm_calls():
    case = Case([(2, 9), (2, 6)], layout="HND", **SIZES)
    data, lengths = case.cache().data, np.array([9, 6])
    arguments = case.q, data, None, case.table, lengths, 2, 9, 0.3, 1.5, 2, case.starts, np.array([0, 9, 15])
    converted = [tensor(x) if hasattr(x, "shape") else x for x in arguments]
    want = references.trtllm_batch_context_trace.reference(*converted, window_left=4).double().numpy()
    assert_close(ours.trtllm_batch_context_with_kv_cache(*arguments, 4), want, 1e-2)
    decode = jax.jit(
        lambda q, kv: ours.trtllm_batch_decode_with_kv_cache(q, kv, *arguments[2:5], 9, 0.3, 1.5, 4, q_len_per_req=2)
    )
    assert_close(decode(case.q, data), want, 1e-2)

    out, lse = ours.trtllm_batch_decode_with_kv_cache(case.q[:2], data, None, case.table, [8, 6], 8, return_lse=True)
    converted[:5] = tensor(case.q[:2]), converted[1], None, converted[3], torch.tensor([8, 6])
    assert_close(
        out, references.trtllm_batch_decode_trace.reference(*converted[:6], bmm1_scale=1.0).double().numpy(), 1e-2
    )
    _, lse = ours.trtllm_batch_decode_with_kv_cache(0 * case.q[:2], data, None, case.table, [8, 6], 8, return_lse=True)
    np.testing.assert_allclose(lse[0], 3.0, rtol=1e-6)


def test_the_output_of_fp8_queries_is_fp8_by_default_and_saturates():
    q, kv = np.ones((1, 1, 16), E4M3), np.ones((1, 2, 1, 4, 16), E4M3)
    for scale, options, want in (3.1, {}, 3), (1e3, {}, 448), (3.1, {"out_dtype": F32}, 3.1):
        out = ours.trtllm_batch_decode_with_kv_cache(q, kv, None, [[0]], [4], 4, 1.0, scale, **options)
        assert out.dtype == options.get("out_dtype", E4M3) and float(out[0, 0, 0]) == pytest.approx(want)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_append(layout):
    case = Case([(1, 9), (1, 6)], dtype=F32, **SIZES)
    data, (indptr, indices, last) = arrange(case.pool[0], layout, 1), csr(case)
    k, v = np.random.default_rng(0).standard_normal((2, 3, 2, 16), F32)
    arguments = k, v, np.array([0, 0, 1]), np.array([7, 8, 5]), data, indices, indptr, last
    converted = [tensor(x) for x in arguments]
    append_paged_kv_cache_trace.reference(*converted, layout)
    got = jax.jit(ours.append_paged_kv_cache, static_argnums=8)(*arguments, layout)
    np.testing.assert_array_equal(got, converted[4])
    assert (got != data).any()


def test_append_latents():
    case = LatentCase([(1, 9), (1, 6)], dtype=F32, kv_axis=None, page=4, fill=0.0)
    (indptr, indices, last), rng = csr(case), np.random.default_rng(0)
    new = rng.standard_normal((3, 512), F32), rng.standard_normal((3, 64), F32)
    arguments = *new, np.array([0, 0, 1]), np.array([7, 8, 5]), *case.data(), indices, indptr, last
    wanted = append_paged_mla_kv_cache_trace.reference(*map(tensor, arguments))
    for got, want, old in zip(jax.jit(ours.append_paged_mla_kv_cache)(*arguments), wanted, case.data(), strict=True):
        np.testing.assert_array_equal(got, want)
        assert (got != old).any()


def test_the_mla_wrapper_in_its_deprecated_form():
    """The pages are full, since the reference takes no lengths."""
    case = LatentCase([(5, 12), (1, 8)], heads=4, kv_axis=None, page=4)
    lists = case.starts, *csr(case)[:2]
    wrapper = ours.mla.BatchMLAPagedAttentionWrapper(None, backend="fa3")
    wrapper.plan(*lists, np.array([12, 8]), 4, 512, 64, 4, True, case.scale, torch.bfloat16, torch.bfloat16)
    out, lse = jax.jit(lambda wrapper, *x: wrapper.run(*x, return_lse=True))(wrapper, *case.queries(), *case.data())
    want = references.mla_paged_prefill_trace.reference(
        *map(tensor, (*case.queries(), *case.data(), *lists)), case.scale
    )
    assert_close(out, want[0].double().numpy(), 1e-2)
    np.testing.assert_allclose(lse, want[1], atol=1e-5)


@pytest.mark.long
def test_mla_decode_on_an_fp8_cache_with_a_scale_for_each_part():
    case = LatentCase([(1, 12), (1, 8)], heads=4, kv_dtype=E4M3, kv_axis=None, page=4)
    lists, scales = csr(case)[:2], {"ckv_scale": 0.7, "kpe_scale": 1.9}
    wrapper = ours.BatchMLAPagedAttentionWrapper(None)
    wrapper.plan(case.starts, *lists, [12, 8], 4, 512, 64, 4, False, case.scale, BF16, torch.float8_e4m3fn)
    out = wrapper.run(*case.queries(), *case.data(), **scales)
    data = (torch.tensor(x).view(torch.float8_e4m3fn) for x in case.data())
    arguments = *map(tensor, case.queries()), *data, *map(tensor, lists), case.scale
    assert_close(out, references.mla_paged_decode_trace.reference(*arguments, **scales)[0].double().numpy(), 1e-2)


@pytest.mark.long
def test_trtllm_mla():
    """Each request has one token, since the reference applies no causal mask."""
    case = LatentCase([(1, 41), (1, 6)], page=32)
    arguments = case.q[:, None], case.data()[:, None], None, 128, 512, 64, case.table, np.array([41, 6]), 41
    converted = [tensor(x) if hasattr(x, "shape") else x for x in arguments]
    scales = {"bmm1_scale": case.scale, "bmm2_scale": 1.5}
    want = references._trtllm_batch_decode_mla_reference(*converted, **scales)
    out = ours.trtllm_batch_decode_with_kv_cache_mla(*arguments, **scales)
    assert out.shape == want.shape
    assert_close(out[:, 0], want[:, 0].double().numpy(), 1e-2)


def test_merge_state():
    rng = np.random.default_rng(0)
    states = [rng.standard_normal(shape, F32) for shape in [(3, 2, 16), (3, 2)] * 2]
    for got, want in zip(ours.merge_state(*states), merge_state_trace.reference(*map(tensor, states)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_what_is_not_implemented_or_does_not_match_the_plan_raises():
    case = Case([(1, 9)], **SIZES)
    wrapper, plan = ours.BatchDecodeWithPagedKVCacheWrapper(None), (*csr(case), 6, 2, 16, 4)
    arguments = case.q, case.cache().data
    for error, message, call in [
        (ValueError, "call plan before run", lambda: wrapper.run(*arguments)),
        (ValueError, "'ROPE'", lambda: wrapper.plan(*plan, "ROPE")),
        (NotImplementedError, "'fa9'", lambda: ours.BatchPrefillWithPagedKVCacheWrapper(None, backend="fa9")),
        (ValueError, "kv_data_type float16, but .* bfloat16", lambda: wrapper.plan(*plan).run(*arguments)),
        (ValueError, "1 rows, got 2", lambda: wrapper.plan(*plan, q_data_type=BF16).run(case.q[[0, 0]], arguments[1])),
        (ValueError, "return_lse=True", lambda: wrapper.run(*arguments, lse=np.zeros((1, 6)))),
        (NotImplementedError, "kv_cache_sf", lambda: wrapper.run(*arguments, kv_cache_sf=np.zeros(2))),
    ]:
        with pytest.raises(error, match=message):
            call()
