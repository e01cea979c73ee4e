"""Bad input gets an error that names the argument."""

import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from jaxattn import quant as q
from jaxattn.backends import target
from tests.quant.formats import BF16, E4M3, E5M2


def z(*shape, dtype=np.uint8):
    return np.zeros(shape, dtype)


X, GROUPS = z(4, 32, dtype=BF16), z(2, 4, 32, dtype=BF16)
A8, B8 = z(1, 4, 32, dtype=E4M3), z(1, 32, 8, dtype=E4M3)
A4, W4, SCALES = z(4, 16), z(8, 16), z(128, 4)
INPUT, WEIGHT, ONES = z(4, 256, dtype=BF16), z(192, 256, dtype=E4M3), z(2, 2, dtype=np.float32)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "axis 1 of a must be a multiple of 16", lambda: q.nvfp4_quantize(X[:, :24], 1)),
        (ValueError, "axis 1 of a must be a multiple of 32", lambda: q.mxfp4_quantize(X[:, :16])),
        (ValueError, r"a must have shape \[m, k\]", lambda: q.nvfp4_quantize(GROUPS, 1)),
        (TypeError, "a.dtype", lambda: q.nvfp4_quantize(A4, 1)),
        (ValueError, "global_scale must be positive", lambda: q.nvfp4_quantize(X, 0)),
        (ValueError, "global_scale must have shape", lambda: q.nvfp4_quantize(X, [1, 2])),
        (ValueError, "global_scale must have shape", lambda: q.nvfp4_batched_quantize(GROUPS, [1, 2, 3])),
        (ValueError, "scale_layout", lambda: q.nvfp4_quantize(X, 1, scale_layout="4x128")),
        (ValueError, "a, with do_shuffle, must be a multiple of 32", lambda: q.nvfp4_quantize(X, 1, do_shuffle=True)),
        (ValueError, "do_shuffle needs", lambda: q.nvfp4_quantize(X, 1, scale_layout="8x4", do_shuffle=True)),
        (ValueError, "mask must have shape", lambda: q.scaled_fp4_grouped_quantize(GROUPS, [1], 1)),
        (ValueError, "mask must hold numbers of rows", lambda: q.scaled_fp4_grouped_quantize(GROUPS, [1, 5], 1)),
        (TypeError, "mask must hold integers", lambda: q.scaled_fp4_grouped_quantize(GROUPS, [True, False], 1)),
        (ValueError, "of a must", lambda: q.silu_and_mul_scaled_nvfp4_experts_quantize(GROUPS[..., :16], [1, 1], 1)),
        (ValueError, r"scales must have shape \(128, 4\)", lambda: q.nvfp4_dequantize(A4, z(4, 2), 1)),
        (ValueError, "of codes must be a multiple of 16", lambda: q.mxfp4_dequantize(z(4, 8), SCALES)),
        (TypeError, "scales.dtype", lambda: q.mxfp4_dequantize(A4, SCALES.view(E4M3))),
        (TypeError, "dtype must", lambda: q.nvfp4_dequantize(A4, SCALES, 1, dtype=np.int8)),
        (ValueError, r"scales must have shape \(8, 4\)", lambda: q.unswizzle_scales(SCALES, 4, 2, "8x4")),
        (ValueError, "of x must be a multiple of 32", lambda: q.shuffle_rows(A4)),
        (TypeError, "A.dtype", lambda: q.bmm_fp8(GROUPS, B8, 1, 1)),
        (ValueError, "axis 1 of B must equal axis 2 of A", lambda: q.bmm_fp8(A8, B8.mT, 1, 1)),
        (ValueError, "axis 0 of B", lambda: q.bmm_fp8(A8, B8.repeat(2, 0), 1, 1)),
        (ValueError, "backend", lambda: q.bmm_fp8(A8, B8, 1, 1, BF16, "triton")),
        (TypeError, "b.dtype", lambda: q.scaled_fp8_mm(A8[0], B8[0].view(E5M2), 1, 1)),
        (ValueError, "scale_a must have shape", lambda: q.scaled_fp8_mm(A8[0], B8[0], ONES[0], 1)),
        (TypeError, "scale_b.dtype", lambda: q.scaled_fp8_mm(A8[0], B8[0], 1, z(1, dtype=BF16))),
        (TypeError, "out_dtype", lambda: q.scaled_fp8_mm(A8[0], B8[0], 1, 1, E4M3)),
        (ValueError, "of bias", lambda: q.scaled_fp8_mm(A8[0], B8[0], 1, 1, BF16, X[0])),
        (ValueError, "axis 0 of b", lambda: q.mm_fp4(A4, W4, SCALES, SCALES.T)),
        (ValueError, r"b_descale must have shape \(4, 128\)", lambda: q.mm_fp4(A4, W4.T, SCALES, SCALES)),
        (ValueError, "a_descale .* 8x4", lambda: q.mm_fp4(A4, W4.T, SCALES, SCALES.T, use_8x4_sf_layout=True)),
        (ValueError, "block_size", lambda: q.mm_fp4(A4, W4.T, SCALES, SCALES.T, block_size=8)),
        (ValueError, "alpha", lambda: q.mm_fp4(A4, W4.T, SCALES, SCALES.T, np.nan)),
        (ValueError, 'b, with backend="trtllm"', lambda: q.mm_fp4(A4, W4.T, SCALES, SCALES.T, backend="trtllm")),
        (NotImplementedError, "backend .* NVIDIA", lambda: q.mm_fp4(A4, W4.T, SCALES, SCALES.T, backend="triton")),
        (ValueError, "block_scale_a", lambda: q.scaled_fp4_mm(A4, z(32, 16), SCALES, SCALES, 1, BF16, "trtllm")),
        (ValueError, "block_scale_b", lambda: q.scaled_fp4_mm(A4, W4, SCALES, z(8, 2), 1)),
        (ValueError, "weight_scale is required", lambda: q.fp8_blockscale_gemm(INPUT, WEIGHT)),
        (ValueError, "weight_scale must have shape", lambda: q.fp8_blockscale_gemm(INPUT, WEIGHT, None, ONES[:1])),
        (ValueError, "input_scale must be None", lambda: q.fp8_blockscale_gemm(INPUT, WEIGHT, ONES, ONES)),
        (ValueError, "input_scale is required", lambda: q.fp8_blockscale_gemm(WEIGHT, WEIGHT, None, ONES)),
        (ValueError, "weight must be a multiple of 64", lambda: q.fp8_blockscale_gemm(INPUT, WEIGHT[:96])),
        (ValueError, "weight must be a multiple of 128", lambda: q.fp8_blockscale_gemm(X, WEIGHT[:, :32])),
        (TypeError, "weight.dtype", lambda: q.fp8_blockscale_gemm(INPUT, INPUT)),
        (TypeError, "input must be", lambda: q.fp8_blockscale_eligible([1.0], WEIGHT)),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_a_traced_mask_is_checked_on_request(monkeypatch):
    monkeypatch.setenv("JAXATTN_CHECK", "1")
    with pytest.raises(Exception, match="mask must hold numbers of rows"):
        jax.block_until_ready(jax.jit(lambda m: q.scaled_fp4_grouped_quantize(GROUPS, m, 1))(np.array([1, 9])))


def test_there_is_no_gradient():
    for fn in (
        lambda x: q.nvfp4_dequantize(*q.nvfp4_quantize(x, 1), 1).sum(),
        lambda x: q.fp8_blockscale_gemm(x, WEIGHT, None, ONES).sum(),
    ):
        with pytest.raises(NotImplementedError, match="forward only"):
            jax.eval_shape(jax.grad(fn), INPUT)


def test_importing_needs_neither_triton_nor_torch():
    code = "import sys, jaxattn.quant; assert not {'triton', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_gpu_that_triton_cannot_serve_gets_a_warning():
    turing = target.Target("gpu", "Tesla T4", target.Gpu(75, 40))
    with (
        mock.patch("jaxattn.quant.routes.current_target", return_value=turing),
        pytest.warns(match="dequantising a weight"),
    ):
        jax.eval_shape(lambda: q.fp8_blockscale_gemm(INPUT, WEIGHT, None, ONES))
