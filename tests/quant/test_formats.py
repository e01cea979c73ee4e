"""Quantising, against the worked examples and the definitions."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxattn import quant
from tests.quant import formats
from tests.quant.formats import BF16, E4M3, MIDPOINTS, decode, f64, nibbles, normal

pytestmark = pytest.mark.on_gpu

equal = np.testing.assert_array_equal


def linear(rows, global_scale):
    """Blocks that start with `rows`, in one shape so that they compile once."""
    a = np.zeros((512, 16), np.float32)
    a[: len(rows), : len(rows[0])] = rows
    codes, scales = quant.nvfp4_quantize(a, global_scale, scale_layout="linear")
    return np.asarray(codes)[: len(rows)], np.asarray(scales)[: len(rows)]


@pytest.mark.floor
def test_worked_example():
    a = np.array([[0.5, -1, 2.5, 5, -3.25, 0.125, 1.5, 4] + [0] * 8], BF16)
    codes, scales = quant.nvfp4_quantize(a, 8)
    assert (codes.dtype, scales.dtype, scales.shape) == (np.uint8, np.uint8, (128, 4))
    assert np.asarray(codes).tobytes().hex(" ") == "a1 75 0e 64 00 00 00 00"
    assert np.asarray(scales).tobytes() == b"\x4d" + bytes(511)
    equal(quant.nvfp4_dequantize(codes, scales, 8)[0, :8], np.array([0.5, -1, 3, 6, -4, 0, 2, 4]) * 6.5 / 8)


@pytest.mark.floor
def test_every_e2m1_tie_goes_to_the_even_code_under_every_scale():
    units = f64(np.arange(1, 127, dtype=np.uint8).view(E4M3))[:, None]
    ties = (MIDPOINTS * units).astype(np.float32)
    below, above = np.nextafter(ties, 0), np.nextafter(ties, np.inf)
    for values, want in (ties, [0, 2, 2, 4, 4, 6, 6]), (below, range(7)), (above, range(1, 8)):
        codes, scales = linear(np.hstack([values, -values, 6 * units, 0 * units]), 1)
        equal(scales[:, 0], np.arange(1, 127))
        equal(nibbles(codes), np.tile([*want, *(code + 8 for code in want), 7, 0], (126, 1)))


@pytest.mark.floor
def test_every_e4m3_tie_goes_to_the_even_scale():
    values, lower = f64(np.arange(127, dtype=np.uint8).view(E4M3)), np.arange(126)
    ties = (values[:-1] + values[1:])[:, None] / 2
    for global_scale in 1, 3:
        for nudge, want in (1, lower + lower % 2), (1 - 2**-21, lower), (1 + 2**-21, lower + 1):
            equal(linear(ties * 6 / global_scale * nudge, global_scale)[1][:, 0], want)


@pytest.mark.floor
def test_zeros_underflow_overflow_and_nan():
    rows = [[0, -0.0], [1e-5, -1e-5], [6, -0.0], [1e9, -2000], [np.inf, -np.inf], [3e38, 1], [1, np.nan]]
    codes, scales = linear(rows, 1)
    equal(scales[:, 0], [0, 0, 0x38, 0x7E, 0x7E, 0x7E, 0x7F])
    equal(codes[:6, 0], [0, 0, 0x87, 0xE7, 0xF7, 0x07])
    back = quant.nvfp4_dequantize(codes, scales, 1, scale_layout="linear")
    assert np.isfinite(back[:6]).all() and np.isnan(back[6]).all()


def test_an_all_zero_matrix_with_the_usual_global_scale():
    def there_and_back(a):
        global_scale = 448 * 6 / jnp.abs(a).max()
        return quant.nvfp4_dequantize(*quant.nvfp4_quantize(a, global_scale), global_scale)

    equal(jax.jit(there_and_back)(np.zeros((2, 32), np.float32)), np.zeros((2, 32)))
    a = np.zeros((3, 2, 16), BF16)
    a[1, 1, 3], a[2, 0, 0] = -4, np.inf
    found = quant.nvfp4_global_scale(a)
    equal(found[:2], [1, 672])
    assert 0 < found[2] < np.inf


@pytest.mark.parametrize(("layout", "worked"), [("128x4", 597), ("8x4", 309)])
def test_swizzles(layout, worked):
    one = np.zeros((40, 8), np.uint8)
    one[37, 5] = 1
    assert np.flatnonzero(quant.swizzle_scales(one, layout)).tolist() == [worked]
    scales = np.random.default_rng(0).integers(1, 127, (2, 131, 9), np.uint8)
    swizzled = quant.swizzle_scales(scales.view(E4M3), layout)
    assert swizzled.dtype == E4M3
    equal(np.asarray(swizzled).view(np.uint8), [formats.swizzle(x, layout) for x in scales])
    equal(np.asarray(quant.unswizzle_scales(swizzled, 131, 9, layout)).view(np.uint8), scales)


def test_layouts_and_the_shuffle_hold_the_same_values():
    a = normal(160, 80, dtype=np.float16)
    codes, scales = map(np.asarray, quant.nvfp4_quantize(a, 16, scale_layout="linear"))
    values = decode(codes, scales) / 16
    assert np.linalg.norm(values - a) < 0.11 * np.linalg.norm(f64(a))
    for layout in "128x4", "8x4":
        found = quant.nvfp4_quantize(a, 16, scale_layout=layout)
        equal(found[0], codes)
        equal(found[1], formats.swizzle(scales, layout))
        equal(quant.nvfp4_dequantize(*found, 16, scale_layout=layout), values)
    equal(quant.nvfp4_dequantize(codes, quant.nvfp4_block_scale_interleave(scales), 16), values)
    shuffled = quant.nvfp4_quantize(a, 16, do_shuffle=True)
    equal(shuffled[0], formats.shuffle(codes))
    equal(shuffled[1], formats.swizzle(formats.shuffle(scales)))
    equal(quant.nvfp4_dequantize(*shuffled, 16, shuffled=True, dtype=BF16), values.astype(BF16))
    equal(quant.shuffle_rows(codes), shuffled[0])
    equal(quant.unshuffle_rows(shuffled[0]), codes)


def test_batches_and_masked_groups():
    a, global_scales, mask = normal(3, 5, 48), [16.0, 3.0, 40.0], [5, 0, 2]
    codes, scales = quant.nvfp4_batched_quantize(a, global_scales)
    for i in range(3):
        alone = quant.nvfp4_quantize(a[i], global_scales[i])
        equal(codes[i], alone[0])
        equal(scales[i], alone[1])
        equal(quant.nvfp4_dequantize(codes, scales, global_scales)[i], quant.nvfp4_dequantize(*alone, global_scales[i]))
    live = np.arange(5)[:, None] < np.array(mask)[:, None, None]
    want = quant.nvfp4_batched_quantize(np.where(live, a, BF16(0)), global_scales)
    got = jax.jit(quant.scaled_fp4_grouped_quantize)(np.where(live, a, BF16(np.nan)), np.array(mask), global_scales)
    jax.tree.map(equal, got, want)


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_silu_and_multiply_rounds_to_the_input_dtype_first(dtype):
    a = normal(2, 40, 128, dtype=dtype)
    a[1] *= dtype(2**-9)  # the products are subnormal in float16
    gate, up = np.split(f64(a), 2, -1)
    options = [40, 33], [2.0, 2.0**18]
    want = quant.scaled_fp4_grouped_quantize((gate / (1 + np.exp(-gate)) * up).astype(dtype), *options)
    jax.tree.map(equal, quant.silu_and_mul_scaled_nvfp4_experts_quantize(a, *options), want)
    a[0, 0, :2], a[0, 0, 64:66] = (-np.inf, np.inf), (np.inf, 0)
    assert 0x7F not in np.asarray(quant.silu_and_mul_scaled_nvfp4_experts_quantize(a, *options)[1])


def test_a_cast_in_the_same_program_is_not_skipped():
    a = normal(64, 64, dtype=np.float32)
    fused = jax.jit(lambda a: quant.nvfp4_quantize(a.astype(BF16), 3.0))(a)
    jax.tree.map(equal, fused, quant.nvfp4_quantize(a.astype(BF16), 3.0))


@pytest.mark.floor
def test_mxfp4():
    a = normal(37, 96, dtype=np.float32) * np.exp2(np.arange(-90, 95, 5, dtype=np.float32))[:, None]
    a[:5, :32] = np.array([6, np.nextafter(np.float32(6), 7), 0, -np.inf, np.nan])[:, None]
    codes, swizzled = quant.mxfp4_quantize(a, scale_layout="8x4")
    scales = np.asarray(quant.unswizzle_scales(swizzled, 37, 3, "8x4"))
    equal(scales[:5, 0], [127, 128, 0, 252, 255])
    exponents = np.ceil(np.log2(np.abs(f64(a[5:])).reshape(32, 3, 32).max(-1) / 6))
    equal(scales[5:], exponents + 127)
    want = (a[5:] / np.exp2(exponents).repeat(32, -1)).astype(ml_dtypes.float4_e2m1fn)
    equal(nibbles(codes)[5:], want.view(np.uint8))
    back = quant.mxfp4_dequantize(codes, swizzled, scale_layout="8x4")
    equal(back, decode(codes, scales, 32))
    assert np.isfinite(back[:4]).all()


@pytest.mark.floor
def test_runs_of_128_become_e4m3():
    x = normal(64, 1024)
    x[0, :128], x[1, :2], x[2, :128] = 0, (np.inf, -np.inf), 2e-38
    values, scales = map(np.asarray, quant.fp8_blockscale_quantize(x))
    runs = x[3:].astype(np.float32).reshape(61, 8, 128)
    want = np.abs(runs).max(-1) / np.float32(448)
    equal(scales[3:], want)
    equal(values[3:].view(np.uint8), (runs / want[..., None]).astype(E4M3).reshape(61, -1).view(np.uint8))
    assert scales[0, 0] == 1 and np.isfinite(scales).all() and np.isfinite(f64(values)).all()
    equal(f64(values[1, :2]), [448, -448])


@pytest.mark.floor
def test_runs_of_any_size_keep_their_precision():
    x = (f64(normal(1, 128)) * np.exp2(np.arange(-96, 120, 8))[:, None]).astype(BF16)
    values, scales = quant.fp8_blockscale_quantize(x)
    equal(f64(values), np.broadcast_to(f64(values)[12], x.shape))
    equal(f64(scales), f64(scales)[12] * np.exp2(np.arange(-96, 120, 8))[:, None])


def test_no_rows_and_strict_modes():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        codes, scales = quant.nvfp4_quantize(np.zeros((0, 32), BF16), 1)
        assert quant.nvfp4_dequantize(codes, scales, 1).shape == (0, 32)
        weight = quant.nvfp4_quantize(normal(3, 32), 1)
        assert quant.scaled_fp4_mm(codes, weight[0], scales, weight[1], 1.0).shape == (0, 3)
