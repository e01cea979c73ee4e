"""The fp8 formats of the cache, which are stored as bytes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

E4M3 = jnp.dtype(jnp.float8_e4m3fn)
E5M2 = jnp.dtype(jnp.float8_e5m2)
FORMATS = (E4M3, E5M2)


def encode(x: jax.Array, scale: jax.Array, dtype: np.dtype) -> jax.Array:
    """The bytes of `x / scale`, rounded to nearest even. Unlike a bare cast, it saturates."""
    largest = float(jnp.finfo(dtype).max)
    # XLA turns a division by a scalar into a product with its reciprocal, which moves ties. The barrier hides the
    # scalar from it.
    divisor = lax.optimization_barrier(jnp.broadcast_to(scale, x.shape))
    scaled = jnp.clip(x.astype(jnp.float32) / divisor, -largest, largest)
    return jnp.where(jnp.isnan(scaled), 0x7F, lax.bitcast_convert_type(scaled.astype(dtype), jnp.uint8))


def decode(data: jax.Array, dtype: np.dtype, out_dtype: DTypeLike) -> jax.Array:
    """The exact value of each byte. XLA's own conversions take up to twice as long on a CPU."""
    if dtype == E5M2:
        values = lax.bitcast_convert_type(data.astype(jnp.uint16) << 8, jnp.float16).astype(jnp.float32)
    else:
        # Aligned with float16's fields, the byte reads 2**8 too small, subnormals included, and NaN reads 1.875.
        bits = (lax.bitcast_convert_type(data, jnp.int8).astype(jnp.int16) << 7) & -0x4080
        small = lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32)
        values = jnp.where(jnp.abs(small) == 1.875, jnp.nan, small * 256)
    if out_dtype == jnp.bfloat16:  # nothing needs rounding, so keep the upper half
        upper = (lax.bitcast_convert_type(values, jnp.uint32) >> 16).astype(jnp.uint16)
        return lax.bitcast_convert_type(upper, jnp.bfloat16)
    return values.astype(out_dtype)
