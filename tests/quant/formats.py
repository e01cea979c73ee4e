"""The formats from their definitions, in float64 and ml_dtypes."""

import ml_dtypes
import numpy as np

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
MIDPOINTS = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])


def normal(*shape, dtype=BF16, seed=0):
    """Each run of 16 has its own size, so that a scale read from the wrong place shows."""
    rng = np.random.default_rng([seed, *shape])
    sizes = np.exp2(rng.uniform(-3, 3, (*shape[:-1], -(-shape[-1] // 16)))).repeat(16, -1)[..., : shape[-1]]
    return (rng.standard_normal(shape) * sizes).astype(dtype)


def f64(x):
    return np.asarray(x).astype(np.float64)


def nibbles(codes):
    codes = np.asarray(codes)
    return np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)


def decode(codes, scales, block=16):
    factors = np.asarray(scales).view(E4M3 if block == 16 else ml_dtypes.float8_e8m0fnu)
    return f64(nibbles(codes).view(ml_dtypes.float4_e2m1fn)) * f64(factors).repeat(block, -1)


def offset(layout, r, c, blocks):
    tiles = -(-blocks // 4)
    if layout == "128x4":
        return ((r // 128) * tiles + c // 4) * 512 + (r % 32) * 16 + ((r % 128) // 32) * 4 + c % 4
    return ((r // 8) * tiles + c // 4) * 32 + (r % 8) * 4 + c % 4


def swizzle(scales, layout="128x4", fill=0):
    (rows, blocks), tile = scales.shape, int(layout.split("x")[0])
    out = np.full((rows + -rows % tile, blocks + -blocks % 4), fill, np.uint8)
    out.reshape(-1)[offset(layout, *np.indices(scales.shape), blocks)] = scales
    return out


def shuffle(x):
    r, out = np.arange(len(x)), np.empty_like(x)
    out[r // 32 * 32 + 8 * (r % 4) + r % 32 // 4] = x
    return out


def assert_product(got, a, b, dtype):
    """`got` is `a @ b.mT` with float32 sums, rounded once to `dtype`."""
    want, sizes = a @ b.mT, np.abs(a) @ np.abs(b).mT
    assert (got.dtype, got.shape) == (dtype, want.shape)
    info = ml_dtypes.finfo(dtype)
    allowed = float(info.eps) / 2 * np.abs(want) + 1e-6 * sizes + float(info.smallest_subnormal)
    assert (np.abs(f64(got) - want) <= allowed).all(), np.max(np.abs(f64(got) - want) / allowed)
