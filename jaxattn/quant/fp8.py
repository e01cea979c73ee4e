"""The fp8 formats of the cache, which are stored as bytes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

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


def decode(data: jax.Array, dtype: np.dtype) -> jax.Array:
    """The float16 value of each byte, which is exact. XLA's own conversion is several times slower on a CPU."""
    bits = data.astype(jnp.uint16)
    if dtype == E5M2:
        return lax.bitcast_convert_type(bits << 8, jnp.float16)
    magnitude = bits & 0x7F
    # Aligned with float16's fields, the byte reads 2**8 too small, subnormals included.
    shifted = jnp.where(magnitude == 0x7F, 0x7E00, magnitude << 7) | ((bits & 0x80) << 8)
    return lax.bitcast_convert_type(shifted, jnp.float16) * 256
