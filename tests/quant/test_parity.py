"""Parity with FlashInfer: its own Torch references on a CPU, and its kernels on a GPU."""

import inspect
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks import gpu_quant
from benchmarks.gpu_quant import difference, normal
from jaxattn.bridge import quant as ours
from jaxattn.torch_backend import entry_points
from jaxattn.torch_backend import quant as theirs
from tests.quant.formats import E4M3, MIDPOINTS, f64, nibbles

pytestmark = pytest.mark.floor

E4M3_VALUES = f64(np.arange(127, dtype=np.uint8).view(E4M3))


@pytest.fixture(scope="module")
def templates():
    with mock.patch.dict("os.environ", FLASHINFER_NO_DOWNLOAD="1"):
        from flashinfer.trace.templates import attn_scores, gemm, moe, quantize

    return mock.Mock(spec=[], attn_scores=attn_scores, gemm=gemm, moe=moe, quantize=quantize)


def spread(*shape):
    return normal("cpu", *shape) * normal("cpu", shape[0], shape[1] // 16, seed=1).exp().repeat_interleave(16, 1)


def near(values, ties):
    """Within a few roundings of float32."""
    upper = np.searchsorted(ties, values).clip(1, len(ties) - 1)
    return np.minimum(np.abs(values / ties[upper] - 1), np.abs(values / ties[upper - 1] - 1)) < 3e-7


def assert_equal_away_from_ties(got, want, x, global_scale):
    scaled = x.double().abs().numpy() * float(global_scale)
    scales = want[1].view(torch.uint8).numpy()
    unsure = near(scaled.reshape(len(x), -1, 16).max(-1) / 6, (E4M3_VALUES[:-1] + E4M3_VALUES[1:]) / 2)
    np.testing.assert_array_equal(got[1].numpy()[~unsure], scales[~unsure])
    unsure = unsure.repeat(16, 1) | near(scaled / E4M3_VALUES[scales].repeat(16, 1), MIDPOINTS)
    np.testing.assert_array_equal(nibbles(got[0])[~unsure], nibbles(want[0])[~unsure])
    assert unsure.mean() < 0.02


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_nvfp4_bytes(templates, dtype):
    x = (spread(200, 1040).float() * 1.001).to(dtype)
    global_scale = ours.nvfp4_global_scale(x)
    want = templates.quantize.nvfp4_quantize_trace.reference(x, global_scale)
    assert_equal_away_from_ties(ours.nvfp4_quantize(x, global_scale, scale_layout="linear"), want, x, global_scale)
    values = templates.moe._unpack_fp4_e2m1(want[0]) * want[1].float().repeat_interleave(16, 1) / global_scale
    torch.testing.assert_close(
        ours.nvfp4_dequantize(*want, global_scale, scale_layout="linear"), values, rtol=3e-7, atol=0
    )


def test_silu_and_multiply_bytes(templates):
    x, global_scale = normal("cpu", 100, 512), torch.tensor(97.3)
    want = templates.quantize.silu_and_mul_nvfp4_quantize_trace.reference(x, global_scale)
    got = ours.silu_and_mul_scaled_nvfp4_experts_quantize(x[None], [100], global_scale, scale_layout="linear")
    assert torch.equal(got[0][0], want[0]) and torch.equal(got[1][0], want[1])


def test_mxfp4_bytes(templates):
    """This reference rounds scales up, as FlashInfer's kernel does; `mxfp4_quantize_trace`'s rounds them down."""
    x = spread(200, 1024).float()
    codes, scales = templates.attn_scores._per_token_cast_to_fp4(x)
    got = ours.mxfp4_quantize(x, scale_layout="linear")
    assert torch.equal(got[1], scales.view(torch.uint8))
    units = np.exp2(got[1].numpy() - 127.0).repeat(32, 1)
    sure = ~np.isin(np.abs(x.numpy()) / units, MIDPOINTS[1::2])  # it sends every tie down, and has no -0
    unsigned_zeros = np.where(nibbles(got[0]) == 8, 0, nibbles(got[0]))
    np.testing.assert_array_equal(unsigned_zeros[sure], nibbles(codes.view(torch.uint8))[sure])
    assert sure.mean() > 0.98


def test_the_swizzle_and_the_shuffle(templates):
    from flashinfer.utils import get_shuffle_matrix_a_row_indices

    scales = torch.randint(1, 255, (160, 7), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert torch.equal(templates.gemm._unswizzle_sf_128x4(ours.nvfp4_block_scale_interleave(scales), 160, 7), scales)
    assert torch.equal(ours.shuffle_rows(scales), scales[get_shuffle_matrix_a_row_indices(scales, 128)])


@pytest.fixture(scope="module")
def products():
    return dict(gpu_quant.products(5, 192, 256, "cpu"))


def test_products_on_flashinfers_references(templates, products):
    gemm = templates.gemm
    for product in products.values():
        assert difference(product.call(ours, *product.operands), product.want) < gpu_quant.TOLERANCE
    a, b, scale = products["bmm_fp8"].operands
    want = gemm.bmm_fp8_trace.reference(a, b.mT, scale, scale, torch.float32)
    assert difference(ours.bmm_fp8(a, b.mT, scale, scale, torch.float32), want) < 1e-6
    x, weight, weight_scales = products["fp8_blockscale_gemm"].operands
    values, scales = ours.fp8_blockscale_quantize(x)
    want = gemm.fp8_blockscale_gemm_sm90_trace.reference(values, weight, scales, weight_scales, out_dtype=torch.float32)
    assert difference(ours.fp8_blockscale_gemm(x, weight, None, weight_scales, torch.float32), want) < 1e-6


class BoundError(Exception):
    """Carries the arguments of a call, by the names in FlashInfer's installed signature."""


def arguments_for_flashinfer(call, *args):
    def bind(entry_point, *args, **kwargs):
        raise BoundError(inspect.signature(entry_point.resolve()).bind(*args, **kwargs).arguments)

    with mock.patch.object(entry_points.EntryPoint, "__call__", bind), pytest.raises(BoundError) as bound:
        call(*args)
    return bound.value.args[0]


def test_every_call_fits_flashinfers_signatures(templates, products):
    for call in gpu_quant.quantisers("cpu").values():
        assert all(x.is_contiguous() for x in arguments_for_flashinfer(call, theirs).values() if torch.is_tensor(x))
    passed = {name: arguments_for_flashinfer(p.call, theirs, *p.operands) for name, p in products.items()}
    assert passed["bmm_fp8"]["B"].mT.is_contiguous() and passed["scaled_fp8_mm"]["B"].shape == (1, 256, 192)
    assert passed["scaled_fp4_mm"]["b"].T.is_contiguous() and passed["scaled_fp4_mm"]["b_descale"].shape == (16, 256)
    assert passed["scaled_fp4_mm"]["use_nvfp4"] and not passed["mm_fp4 (MXFP4)"]["use_nvfp4"]

    x, weight, weight_scales = products["fp8_blockscale_gemm"].operands
    values, scales = ours.fp8_blockscale_quantize(x)
    found = arguments_for_flashinfer(theirs.fp8_blockscale_gemm, values, weight, scales, weight_scales)["input_scale"]
    assert torch.equal(found, scales) and found.stride() == (1, 8)
    with pytest.raises(NotImplementedError, match="weight_scale"):
        theirs.fp8_blockscale_gemm(x, weight, None, torch.ones(192, 2))


def test_flashinfers_views_of_groups_are_put_back_in_memory_order():
    """Only the translation: the views are made here, with junk where FlashInfer writes nothing."""
    a, mask = normal("cpu", 2, 170, 96), torch.tensor([133, 37])
    want = ours.scaled_fp4_grouped_quantize(a, mask, 9.0)
    codes, scales = ours.nvfp4_batched_quantize(a, 9.0)
    scales = scales.masked_fill(scales == 0, 0xFF).view(torch.float8_e4m3fn).view(2, 2, 2, 32, 4, 4)
    got = theirs._grouped(lambda *_: (codes.permute(1, 2, 0), scales.permute(3, 4, 1, 5, 2, 0)), a, mask, 9.0)
    assert gpu_quant.moved_bytes(got, want) == 0


def need_peer(kind):
    if reason := gpu_quant.why_no_peer(kind):
        pytest.skip(reason)


@pytest.mark.gpu
def test_bytes_on_flashinfers_kernels():
    need_peer("fp4")
    for name, call in gpu_quant.quantisers("cuda").items():
        assert gpu_quant.moved_bytes(call(ours), call(theirs)) <= gpu_quant.MOST_TIES, name


@pytest.mark.gpu
@pytest.mark.parametrize("kind", gpu_quant.PEER_GPUS)
def test_products_on_flashinfers_kernels(kind):
    need_peer(kind)
    for rows in 5, 200:
        for name, product in gpu_quant.products(rows, 256, 1024, "cuda"):
            if product.kind == kind:
                got, want = (product.call(module, *product.operands) for module in (ours, theirs))
                assert difference(got, want) < gpu_quant.PEER_TOLERANCE, name
