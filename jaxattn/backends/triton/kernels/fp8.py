"""Between floats and the bytes of e4m3, or with `E5M2` of e5m2. Every architecture gives the same bits."""

import triton
import triton.language as tl


@triton.jit
def decode(data: tl.tensor, E5M2: tl.constexpr, CAPABILITY: tl.constexpr) -> tl.tensor:
    """Bytes to float16, which holds both formats exactly."""
    if E5M2:
        value = (data.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif CAPABILITY >= 89:
        value = data.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Ampere has no e4m3. Aligned with float16's fields, the byte reads 2**8 too small, subnormals included.
        bits = (data.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
        small = bits.to(tl.float16, bitcast=True)
        # Only the NaN byte, which reads 1.875, overflows in the second term, and zero times that is NaN again.
        value = small * 256.0 + (small * 36000.0) * 0.0
    return value


@triton.jit
def encode(x: tl.tensor, E5M2: tl.constexpr) -> tl.tensor:
    """float32 to bytes, saturating and rounding to nearest even."""
    if E5M2:
        data = _round(x, 2, 15, 57344.0)
    else:
        data = _round(x, 3, 7, 448.0)
    return data


@triton.jit
def _round(x: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    DROPPED: tl.constexpr = 23 - MANTISSA
    magnitude = tl.minimum(tl.abs(x), LARGEST)
    # Adding a power of two whose last bit is worth one step of the result makes the adder do the rounding, and leaves
    # the number of steps in the low bits. Subnormals have the step of the smallest exponent.
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, 128 - BIAS)
    rounder = (exponent + DROPPED) << 23
    steps = (magnitude + rounder.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - rounder
    code = ((exponent - (128 - BIAS)) << MANTISSA) + steps
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return tl.where(x == x, code | sign, 0x7F).to(tl.uint8)
