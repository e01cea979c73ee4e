"""What the quantisers and the products share: dtypes, small checks, and rounding that XLA cannot skip."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn.core import checks, placement

BF16, F16, F32, U8 = map(jnp.dtype, ("bfloat16", "float16", "float32", "uint8"))
E8M0 = jnp.dtype(jnp.float8_e8m0fnu)
FLOATS = (BF16, F16, F32)


def compiled[R](fn: Callable[..., R]) -> Callable[..., R]:
    """`jax.jit`, with the keyword-only arguments static, and an error in place of a gradient."""
    static = [p.name for p in inspect.signature(fn).parameters.values() if p.kind is p.KEYWORD_ONLY]
    jitted = jax.jit(placement.per_device(checks.numpy_rules(fn)), static_argnames=static)

    def call(*arrays: Any, **options: Any) -> R:
        return checks.forward_only("jaxattn.quant", functools.partial(jitted, **options), *arrays)

    return call


def one_of(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}")
    return value


def multiple(name: str, shape: tuple[int, ...], axis: int, of: int) -> None:
    if shape[axis] % of:
        raise ValueError(f"axis {axis % len(shape)} of {name} must be a multiple of {of}, got shape {shape}")


def same_size(name: str, x: jax.Array, axis: int, other_name: str, other: jax.Array, other_axis: int) -> None:
    if x.shape[axis] != other.shape[other_axis]:
        raise ValueError(
            f"axis {axis} of {name} must equal axis {other_axis} of {other_name}, "
            f"got shapes {x.shape} and {other.shape}"
        )


def multiplier(name: str, value: checks.Floats) -> jax.Array:
    """A product's scale: a Python number, or a float32 array of one element."""
    if isinstance(value, jax.Array | np.ndarray):
        if not getattr(value, "weak_type", False):
            checks.dtype_among(f"{name}.dtype", value.dtype, [F32])
        value = value.reshape(()) if value.size == 1 else value
    return checks.floats(name, value, [()])


def rounded(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """`x` rounded to `dtype`, in float32. XLA may drop a cast there and back, so that bits depend on fusion."""
    x, info = x.astype(F32), jnp.finfo(dtype)
    normal = lax.reduce_precision(x, info.nexp, info.nmant)
    if dtype != F16:
        return normal
    return jnp.where(jnp.abs(x) < 2.0**-14, jnp.round(x * 2.0**24) * 2.0**-24, normal)  # it flushes subnormals


def finite(x: jax.Array) -> jax.Array:
    """Infinities become the largest float32, so that no 0 * inf or inf / inf follows. NaN stays."""
    largest = float(jnp.finfo(F32).max)
    return jnp.clip(x, -largest, largest)


def absmax(x: jax.Array, axis: int | tuple[int, ...] = -1) -> jax.Array:
    """`max(abs(x))` of float32. It compares bits, because on a CPU some versions of XLA lose a NaN in a maximum."""
    return lax.bitcast_convert_type((lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF).max(axis, initial=0), F32)


def divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """`x / y` for finite float32 and positive `y`. XLA's division can be off in the last bits, which moves ties."""

    def upper_half(z: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(lax.bitcast_convert_type(z, jnp.int32) & -0x1000, F32)

    # Products of 12 bits by 12 bits are exact, and so the remainder is.
    rough, upper = upper_half(x / y), upper_half(y)
    remainder = (x - rough * upper) - rough * (y - upper)
    return jnp.copysign(rough + remainder / y, x)
