"""The arithmetic of NVFP4 and MXFP4, on arrays `[..., k]` whose scales are in the linear layout."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.core import fp8
from jaxattn.quant.common import F32, U8, absmax, finite

NV_BLOCK, MX_BLOCK = 16, 32
LARGEST = 6.0
NV_LARGEST = 448 * LARGEST
_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # between the codes i and i + 1


def encode_nv(x: jax.Array, global_scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Codes and e4m3 scale bytes for float32 `x`. `global_scale` is a scalar or `[groups]`."""
    blocks = _split(x, NV_BLOCK)
    scaled = jnp.abs(blocks) * finite(global_scale)[..., None, None, None]
    # Where the quotient by 6 is exactly between two scales, so is this product: 1 / 6 is only 2**-25 too large.
    wanted = jnp.minimum(absmax(scaled), NV_LARGEST) * (1 / LARGEST)
    scales = jnp.where(jnp.isnan(wanted), 0x7F, lax.bitcast_convert_type(wanted.astype(fp8.E4M3), U8))
    return _pack(blocks, scaled, fp8.decode(scales, fp8.E4M3, F32)[..., None], scales), scales


def encode_mx(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Codes and e8m0 scale bytes: the least power of two that brings a block within 6."""
    blocks = _split(x, MX_BLOCK)
    amax = absmax(blocks)
    # 6 is 1.5 * 2**2, and the sum carries into the exponent where the significand is above 1.5. Past 252, decoded
    # values would overflow.
    exponent = jnp.clip(((lax.bitcast_convert_type(amax, jnp.int32) + 0x3FFFFF) >> 23) - 2, 0, 252)
    scales = jnp.where(jnp.isnan(amax), 0xFF, exponent).astype(U8)
    inverse = lax.bitcast_convert_type((254 - exponent) << 23, F32)
    return _pack(blocks, jnp.abs(blocks) * inverse[..., None], 1.0, scales), scales


def decode(codes: jax.Array, scales: jax.Array, block: int) -> jax.Array:
    """`code * scale` in float32. It is exact, and also fits bfloat16."""
    nibbles = jnp.stack([codes & 0xF, codes >> 4], -1).reshape(*scales.shape, block).astype(jnp.uint32)
    size, half = nibbles & 7, 0x3F000000  # the bits of 0.5; from 1 on, a code is an exponent and one bit after it
    values = lax.bitcast_convert_type(jnp.where(size < 2, size * half, half + (size << 22)) | (nibbles & 8) << 28, F32)
    if block == NV_BLOCK:
        factors = fp8.decode(scales, fp8.E4M3, F32)
    else:
        factors = jnp.where(scales == 0xFF, jnp.nan, lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, F32))
    return (values * factors[..., None]).reshape(*codes.shape[:-1], 2 * codes.shape[-1])


def _split(x: jax.Array, block: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // block, block)


def _pack(blocks: jax.Array, magnitudes: jax.Array, unit: jax.Array | float, scales: jax.Array) -> jax.Array:
    """Round `magnitudes / unit`. Comparing is exact on every device, and XLA's division is not."""
    codes = jnp.signbit(blocks).astype(U8) << 3
    for code, midpoint in enumerate(_MIDPOINTS):
        past = jnp.greater_equal if code % 2 else jnp.greater  # a tie goes to the even code
        codes += past(magnitudes, midpoint * unit).astype(U8)
    codes = jnp.where(scales[..., None] == 0, 0, codes)
    pairs = codes.reshape(*blocks.shape[:-2], blocks.shape[-2] * blocks.shape[-1] // 2, 2)
    return pairs[..., 0] | pairs[..., 1] << 4
