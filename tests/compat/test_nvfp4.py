"""NVFP4 caches and outputs in FlashInfer's calls, against float64."""

import functools

import jax
import ml_dtypes
import numpy as np
import pytest

from jaxattn.compat import flashinfer
from tests.cases import BF16, E4M3, F16, F32, TOLERANCE, arrange, assert_close
from tests.compat.flashinfer_cases import (
    DECODE,
    HEADS,
    KV_HEADS,
    MIXED,
    PAGE,
    make_case,
    natural,
    page_lists,
    pool,
    run,
)

LENGTHS = np.array([9, 14, 3])


def nvfp4_case(lengths, layout, dim=32, **options):
    """A case whose values NVFP4 holds exactly, with its codes and its scales as fused caches."""
    case = make_case(lengths, dim=dim, layout=layout, k_scale=0.25, v_scale=0.5, **options)
    rng = np.random.default_rng(0)
    unused = np.isnan(case.pool[0, ..., ::16])
    codes = rng.integers(0, 16, case.pool[0].shape, np.uint8)
    scales = np.where(unused, np.nan, rng.uniform(0.01, 2, unused.shape)).astype(E4M3)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(F32) * np.repeat(scales.astype(F32), 16, axis=-1)
    for i, (q, k, _) in enumerate(case.requests):
        column, token = np.divmod(np.arange(len(k)), PAGE)
        case.requests[i] = q, *values[:, case.table[i, column], token]
    return case, arrange(codes[..., ::2] | codes[..., 1::2] << 4, layout, 1), arrange(scales, layout, 1)


@pytest.mark.long
def test_the_wrappers_and_the_single_call():
    options, scales = {"kv_data_type": "uint8", "window_left": 5}, {"k_scale": 0.25, "v_scale": 0.5}
    case, codes, sf = nvfp4_case(MIXED, "HND")
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(None, "HND")
    wrapper.plan(case.starts, *page_lists(case), HEADS, KV_HEADS, 32, PAGE, causal=True, **options)
    case.verify(natural(run(wrapper, case.q, codes, kv_cache_sf=sf.view(E4M3), **scales)), sliding_window=6)
    with pytest.raises(ValueError, match="a scale for each 8 bytes"):
        wrapper.run(case.q, codes, kv_cache_sf=sf[..., :1])
    with pytest.raises(ValueError, match="the cache has pages 0 to 1"):
        wrapper.run(case.q, codes[:2], kv_cache_sf=sf[:2])
    with pytest.raises(NotImplementedError, match="kv_cache_sf is None"):
        wrapper.run(case.q, codes)

    case, codes, sf = nvfp4_case(DECODE, "NHD")
    codes, sf, plan = tuple(codes.swapaxes(0, 1)), tuple(sf.swapaxes(0, 1)), (*page_lists(case), 6, 2, 32, 4)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(None).plan(*plan, **options)
    case.verify(natural(run(wrapper, case.q, codes, kv_cache_sf=sf, **scales)), sliding_window=6)
    wrapper.plan(*plan, **options, v_sf_swizzled=True)
    with pytest.raises(ValueError, match="a head size that is one of 64; got 4 and 32"):
        wrapper.run(case.q, codes, kv_cache_sf=sf)

    k, v, *sf = (x[case.table[0, :3]].reshape(12, KV_HEADS, -1)[:9] for x in (*codes, *sf))
    want = case.expected(sliding_window=6)[0][:1]
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(None).plan([0, 1], [0, 9], HEADS, KV_HEADS, 32, **options)
    assert_close(run(wrapper, case.q[:1], k, v, kv_cache_sf=sf, **scales)[0], want, TOLERANCE[F16])
    single = jax.jit(flashinfer.single_prefill_with_kv_cache, static_argnames="window_left")
    assert_close(single(case.q[:1], k, v, window_left=5, kv_cache_sf=sf, **scales), want, TOLERANCE[F16])


def interleaved(scales, layout):
    """FlashInfer's rule for the scales of a page and head: (t, s) goes to (t // 4) * 4 * S + s * 4 + t % 4."""
    k, v = scales.swapaxes(0, 1)
    tiles = v if layout == "HND" else v.swapaxes(1, 2)
    t, s = np.indices(tiles.shape[2:])
    flat = np.zeros((*tiles.shape[:2], t.size), tiles.dtype)
    flat[..., t // 4 * 4 * tiles.shape[3] + s * 4 + t % 4] = tiles
    tiles = flat.reshape(tiles.shape)
    return k, tiles if layout == "HND" else tiles.swapaxes(1, 2)


@pytest.mark.long
@pytest.mark.parametrize(("kernel", "stated"), [("trtllm-gen", False), ("fa2", True)])
def test_a_wrapper_reads_interleaved_scales_after_a_fast_plan(kernel, stated):
    case, codes, sf = nvfp4_case(DECODE, "NHD", dim=128)
    plan = *page_lists(case), HEADS, KV_HEADS, 128, PAGE
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(None, backend=kernel)
    flashinfer.fast_decode_plan(wrapper.plan(*plan, kv_data_type="uint8", v_sf_swizzled=stated), *plan)
    case.verify(natural(run(wrapper, case.q, codes, kv_cache_sf=interleaved(sf, "NHD"), k_scale=0.25, v_scale=0.5)))


@pytest.mark.long
@pytest.mark.parametrize(
    ("kernel", "dtype", "tables"),
    [
        ("auto", E4M3, "small"),
        ("trtllm-gen", BF16, "larger than the cache"),
        ("xqa", BF16, "small"),
        ("auto", E4M3, "two"),
    ],
)
def test_trtllm_decode(kernel, dtype, tables):
    width = 20 if tables == "larger than the cache" else None
    case, codes, sf = nvfp4_case(DECODE, "HND", dim=128, dtype=dtype, kv_dtype=BF16, max_pages=width)
    (k, v), (k_sf, v_sf) = codes.swapaxes(0, 1), sf.swapaxes(0, 1) if kernel == "xqa" else interleaved(sf, "HND")
    table, options = case.table, {"backend": kernel, "out_dtype": F32, "uses_shared_paged_kv_idx": tables != "two"}
    if tables == "two":
        v, v_sf, table = v[::-1], v_sf[::-1], np.stack([table, len(v) - 1 - table], axis=1)
    decode = jax.jit(functools.partial(flashinfer.trtllm_batch_decode_with_kv_cache, **options))
    out = decode(case.q, (k, v), None, table, LENGTHS, 14, 0.25 * 0.1, 0.5, kv_cache_sf=(k_sf, v_sf))
    assert_close(out, case.expected(scale=0.1)[0], 1e-2)


def test_the_layout_of_the_scales_is_not_guessed():
    case, codes, sf = nvfp4_case(DECODE, "HND", dim=64)
    with pytest.raises(ValueError, match="name the backend that it was written for"):
        flashinfer.trtllm_batch_decode_with_kv_cache(case.q, codes, None, case.table, LENGTHS, 14, kv_cache_sf=sf)


@pytest.mark.long
def test_trtllm_context():
    case, codes, sf = nvfp4_case(MIXED, "NHD", dim=64)
    options = {"kv_layout": "NHD", "kv_cache_sf": interleaved(sf, "NHD"), "return_lse": True}
    context = jax.jit(functools.partial(flashinfer.trtllm_batch_context_with_kv_cache, **options))
    case.verify(
        natural(context(case.q, codes, None, case.table, LENGTHS, 5, 14, 0.025, 0.5, 3, case.starts, None)), scale=0.1
    )


def scales_in_order(buffer):
    """By the 128x4 layout's own formula for where a row's block lies."""
    row, block = np.indices(buffer.shape)
    place = row // 128 * 128 * buffer.shape[1] + block // 4 * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    return np.asarray(buffer).ravel()[place]


def assert_is_nvfp4_of(tensor, want, global_scale):
    """Each scale and each code is the nearest, but for the rounding of attention itself."""
    blocks = want.reshape(len(want), -1, 16) * global_scale
    rows = slice(tensor.scale_start_index, tensor.scale_start_index + len(want))
    scales = scales_in_order(tensor.scale)[rows, : blocks.shape[1], None].astype(np.float64)
    np.testing.assert_allclose(scales, np.abs(blocks).max(axis=2, keepdims=True) / 6, rtol=1 / 16 + 2e-3)
    codes = np.stack([np.asarray(tensor.data) & 15, np.asarray(tensor.data) >> 4], axis=-1)
    got = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64).reshape(blocks.shape)
    nearest = (blocks / scales).astype(ml_dtypes.float4_e2m1fn).astype(np.float64)
    assert (np.abs(got - blocks / scales) <= np.abs(nearest - blocks / scales) + 0.02).all()
    assert tensor.original_shape == want.shape


@pytest.mark.long
def test_decode_and_prefill_fill_one_buffer_of_scales_as_in_vllm():
    decode, prefill = make_case(DECODE, layout="HND"), make_case(MIXED, layout="HND", seed=1)

    @jax.jit
    def attend(scale):
        out = flashinfer.FP4Tensor(np.zeros((9, HEADS, 8), np.uint8), scale, scale_start_index=125)
        arguments = prefill.q, pool(prefill), None, prefill.table, LENGTHS, 5, 14, 0.25, 1.0, 3, prefill.starts, None
        first = flashinfer.trtllm_batch_context_with_kv_cache(*arguments, out=out, o_sf_scale=300.0)
        out = flashinfer.FP4Tensor(np.zeros((3, HEADS, 8), np.uint8), first.scale)
        arguments = decode.q, pool(decode), None, decode.table, LENGTHS, 14, 0.25
        return first, flashinfer.trtllm_batch_decode_with_kv_cache(*arguments, out=out, o_sf_scale=300.0)

    first, second = attend(np.full((256, 8), 7, E4M3))
    assert_is_nvfp4_of(flashinfer.FP4Tensor(first.data, second.scale, 125, (9, HEADS, 16)), prefill.expected()[0], 300)
    assert_is_nvfp4_of(second, decode.expected()[0], 300)
    assert (np.delete(scales_in_order(second.scale), np.r_[:3, 125:134], axis=0).astype(F32) == 7).all()


@pytest.mark.long
def test_an_output_by_name_with_its_lse():
    case = make_case(DECODE, layout="HND")
    decode = functools.partial(
        flashinfer.trtllm_batch_decode_with_kv_cache, case.q, pool(case), None, case.table, LENGTHS, 14, 0.25
    )
    out, lse = natural(decode(out_dtype="nvfp4", o_sf_scale=20.0, o_sf_vec_size=16, return_lse=True))
    assert out.scale.shape == (128, 8) and out.scale.dtype == E4M3
    assert_is_nvfp4_of(out, case.expected()[0], 20)
    np.testing.assert_allclose(lse, case.expected()[1], atol=2e-3)
    with pytest.raises(ValueError, match=r"out.scale must have shape \(256, 8\), for 3 rows from row 126"):
        decode(out=flashinfer.FP4Tensor(out.data, out.scale, 126), o_sf_scale=20.0)
