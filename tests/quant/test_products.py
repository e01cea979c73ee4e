"""The products, against float64 on the decoded operands."""

from unittest import mock

import jax
import numpy as np
import pytest

from jaxattn import quant
from jaxattn.backends.target import Gpu
from jaxattn.quant import fp4_products, fp8_products, launches
from tests.quant import formats
from tests.quant.formats import BF16, E4M3, E5M2, assert_product, decode, f64, normal
from tests.traffic import count_traffic

F16, F32 = np.float16, np.float32


@pytest.fixture
def route(request):
    """XLA, or the interpreted kernel as it is compiled for a GPU of this capability. A GPU runs its own kernel."""
    if request.param == "xla" or jax.default_backend() == "gpu":
        yield "xla" if request.param == "xla" else "triton"
        return
    with mock.patch.object(launches, "INTERPRETED", Gpu(request.param, 8)):
        yield "triton-interpret"


def fp4_operand(rows, k, block=16, layout="128x4"):
    """Random codes and scales, and their values. The padding of the scales is NaN."""
    rng = np.random.default_rng([rows, k])
    codes = rng.integers(0, 256, (rows, k // 2), np.uint8)
    scales = rng.integers(*((0, 0x58) if block == 16 else (120, 131)), (rows, k // block), np.uint8)
    return codes, formats.swizzle(scales, layout, fill=0xFF), decode(codes, scales, block)


@pytest.mark.on_gpu
@pytest.mark.parametrize(("left", "right", "dtype"), [(E4M3, E4M3, BF16), (E5M2, E4M3, F16), (E5M2, E5M2, F32)])
def test_bmm_fp8(left, right, dtype):
    a, b = normal(3, 5, 200, dtype=left), normal(3, 33, 200, dtype=right)
    got = quant.bmm_fp8(a, b.mT, 0.3, np.full((1, 1), 0.011, F32), dtype)
    assert_product(got, f64(a) * 0.3, f64(b) * 0.011, dtype)


@pytest.mark.on_gpu
def test_sums_that_overflow_float16_are_scaled_first():
    a = np.full((1, 2, 64), 448, E4M3)
    np.testing.assert_array_equal(quant.bmm_fp8(a, a.mT, 1 / 448, 1 / 448, F16), np.full((1, 2, 2), 64))


@pytest.mark.on_gpu
def test_the_bias_is_added_after_rounding():
    a, b, bias = normal(7, 48, dtype=E4M3), normal(40, 48, dtype=E4M3), normal(40) * BF16(8)
    plain = quant.scaled_fp8_mm(a, b.T, 0.3, 0.7, BF16)
    assert_product(plain, f64(a) * 0.3, f64(b) * 0.7, BF16)
    want = (f64(plain) + f64(bias)).astype(BF16)
    assert (want != (f64(a) @ f64(b).T * 0.21 + f64(bias)).astype(BF16)).any()
    np.testing.assert_array_equal(quant.scaled_fp8_mm(a, b.T, 0.3, 0.7, BF16, bias), want)


def test_the_expressions_that_gpus_compile_give_the_same_products():
    a, b = normal(2, 1, 40, dtype=E4M3), normal(2, 17, 40, dtype=E5M2)
    with mock.patch.object(jax.lax, "DotAlgorithmPreset", mock.Mock(ANY_F8_ANY_F8_F32=None)):  # a CPU has none
        assert_product(jax.jit(fp8_products._native)(a, b), f64(a), f64(b), F32)
    for block in 16, 32:
        (a, a_scales, a_values), (b, b_scales, b_values) = fp4_operand(5, 128, block), fp4_operand(9, 128, block)
        linear = [quant.unswizzle_scales(x, rows, 128 // block) for x, rows in ((a_scales, 5), (b_scales, 9))]
        assert_product(
            jax.jit(fp4_products.scaled_dot, static_argnums=4)(a, b, *linear, block), a_values, b_values, F32
        )


@pytest.mark.floor
@pytest.mark.on_gpu
@pytest.mark.parametrize(
    ("route", "m", "n", "k", "block", "layout", "dtype"),
    [
        ("xla", 131, 70, 80, 16, "128x4", BF16),
        ("xla", 5, 130, 96, 32, "8x4", F16),
        (100, 131, 140, 272, 16, "128x4", BF16),
        (100, 5, 33, 2016, 32, "8x4", F32),  # split, with a ragged last step
        (90, 3, 70, 1024, 16, "8x4", F16),  # the operands swapped, and split
        (80, 70, 130, 160, 32, "128x4", F32),
        (80, 1100, 130, 48, 16, "128x4", F32),  # a second, shorter band of tiles
    ],
    indirect=["route"],
)
def test_mm_fp4(route, m, n, k, block, layout, dtype):
    (a, a_scales, a_values), (b, b_scales, b_values) = fp4_operand(m, k, block, layout), fp4_operand(n, k, block)
    got = quant.mm_fp4(a, b.T, a_scales, b_scales.T, 0.003, dtype, block, layout == "8x4", route)
    assert_product(got, a_values * 0.003, b_values, dtype)


@pytest.mark.on_gpu
@pytest.mark.parametrize(
    ("kernel", "m", "layout"), [("cutlass", 32, "128x4"), ("trtllm", 32, "8x4"), ("trtllm", 33, "128x4")]
)
def test_scaled_fp4_mm_takes_operands_as_each_flashinfer_kernel_does(kernel, m, layout):
    x, w, shuffled = normal(m, 64), normal(96, 64), kernel == "trtllm"
    a, b = quant.nvfp4_quantize(x, 32, scale_layout=layout), quant.nvfp4_quantize(w, 8, do_shuffle=shuffled)
    got = quant.scaled_fp4_mm(a[0], b[0], a[1].view(E4M3), b[1], 1 / 256, BF16, kernel)
    x, w = quant.nvfp4_dequantize(*a, 32, scale_layout=layout), quant.nvfp4_dequantize(*b, 8, shuffled=shuffled)
    assert_product(got, f64(x), f64(w), BF16)


@pytest.mark.floor
@pytest.mark.on_gpu
@pytest.mark.parametrize(
    ("route", "m", "n", "k", "group", "dtype"),
    [
        ("xla", 5, 192, 256, 128, BF16),
        ("xla", 5, 192, 256, 1, F16),
        (90, 5, 192, 1024, 128, BF16),  # the operands swapped, and split
        (90, 130, 192, 256, 128, F32),
        (90, 40, 64, 256, 1, F32),
        (80, 70, 192, 128, 1, BF16),
    ],
    indirect=["route"],
)
def test_fp8_blockscale_gemm(route, m, n, k, group, dtype):
    x, w = normal(m, k), normal(n, k, dtype=E4M3)
    x[0, :128] = 0
    w_scales = np.random.default_rng(0).uniform(0.01, 0.1, (-(-n // group), k // 128)).astype(F32)
    values, scales = quant.fp8_blockscale_quantize(x)
    operands = (x, w, None) if group == 128 else (values, w, scales)
    got = quant.fp8_blockscale_gemm(*operands, w_scales, dtype, backend=route)
    weights = f64(w) * w_scales.repeat(group, 0)[:n].repeat(128, 1)
    assert_product(got, f64(values) * f64(scales).repeat(128, 1), weights, dtype)


def test_a_small_batch_reads_the_weight_once():
    w = normal(128, 1024, dtype=E4M3)
    with count_traffic() as traffic:
        out = quant.fp8_blockscale_gemm(normal(16, 1024), w, None, np.ones((1, 8), F32), backend="triton-interpret")
        out.block_until_ready()
    assert traffic["load", "A"] == w.nbytes


def test_eligibility():
    def eligible(input=BF16, weight=E4M3, out=BF16, n=192, k=256):
        shapes = jax.ShapeDtypeStruct((4, k), input), jax.ShapeDtypeStruct((n, k), weight)
        return quant.fp8_blockscale_eligible(*shapes, out)

    assert eligible() is True
    for change in {"input": F16}, {"input": E4M3}, {"weight": E5M2}, {"out": F16}, {"n": 96}, {"k": 192}:
        assert eligible(**change) is False, change


def test_scales_are_data(compilations):
    a = normal(1, 3, 16, dtype=E4M3)
    first = quant.bmm_fp8(a, a.mT, 1.0, 1.0)
    compilations.clear()
    np.testing.assert_array_equal(quant.bmm_fp8(a, a.mT, 0.5, 4.0), np.asarray(first) * 2)
    assert not compilations
