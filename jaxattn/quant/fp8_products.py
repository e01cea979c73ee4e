"""Products of fp8 matrices with one scale each. XLA hands them to cuBLASLt."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxattn.core import checks, fp8
from jaxattn.quant import routes
from jaxattn.quant.common import F32, FLOATS, compiled, multiplier, one_of, rounded, same_size

# The last three are FlashInfer's kernels, which all take the same operands.
_BACKENDS = ("auto", "xla", "cublas", "cudnn", "cutlass")


def bmm_fp8(
    A: jax.Array,
    B: jax.Array,
    A_scale: checks.Floats,
    B_scale: checks.Floats,
    dtype: DTypeLike = jnp.bfloat16,
    backend: str = "auto",
) -> jax.Array:
    """`(A @ B) * A_scale * B_scale`, for batches of fp8 matrices.

    Args:
        A: The left operands, as e4m3 or e5m2 `[b, m, k]`.
        B: The right operands, as e4m3 or e5m2 `[b, k, n]`.
        A_scale: The scale of `A`: a number, or a float32 array of one element.
        B_scale: The scale of `B`, likewise.
        dtype: The result's dtype.
        backend: `"auto"`, `"xla"`, or FlashInfer's `"cublas"`, `"cudnn"` or `"cutlass"`. XLA runs them all.

    Returns:
        The products, `[b, m, n]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn import quant
        >>> a = jnp.ones((1, 1, 16), jnp.float8_e4m3fn)
        >>> quant.bmm_fp8(a, a.mT, 0.5, 0.5).tolist()
        [[[4.0]]]
    """
    A, B = checks.tensor("A", A, "b, m, k", fp8.FORMATS), checks.tensor("B", B, "b, k, n", fp8.FORMATS)
    same_size("B", B, 0, "A", A, 0)
    same_size("B", B, 1, "A", A, 2)
    A_scale, B_scale = multiplier("A_scale", A_scale), multiplier("B_scale", B_scale)
    dtype = checks.dtype_among("dtype", dtype, FLOATS)
    route = routes.choose(one_of("backend", backend, _BACKENDS), B, xla_suffices=lambda gpu: True)
    return _multiply(A, B, A_scale, B_scale, None, dtype=dtype, route=route)


def scaled_fp8_mm(
    a: jax.Array,
    b: jax.Array,
    scale_a: checks.Floats,
    scale_b: checks.Floats,
    out_dtype: DTypeLike = jnp.bfloat16,
    bias: jax.Array | None = None,
) -> jax.Array:
    """`(a @ b) * scale_a * scale_b + bias`, for fp8 matrices.

    Args:
        a: The input, as e4m3 `[m, k]`.
        b: The transposed weight, as e4m3 `[k, n]`.
        scale_a: The scale of `a`: a number, or a float32 array of one element.
        scale_b: The scale of `b`, likewise.
        out_dtype: The result's dtype.
        bias: It has shape `[n]`, and is added after rounding to `out_dtype`.

    Returns:
        The product, `[m, n]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn import quant
        >>> a = jnp.ones((1, 16), jnp.float8_e4m3fn)
        >>> quant.scaled_fp8_mm(a, a.T, 0.5, 0.5, bias=jnp.ones(1)).tolist()
        [[5.0]]
    """
    a, b = checks.tensor("a", a, "m, k", [fp8.E4M3]), checks.tensor("b", b, "k, n", [fp8.E4M3])
    same_size("b", b, 0, "a", a, 1)
    scale_a, scale_b = multiplier("scale_a", scale_a), multiplier("scale_b", scale_b)
    dtype = checks.dtype_among("out_dtype", out_dtype, FLOATS)
    if bias is not None:
        bias = checks.tensor("bias", bias, "n", FLOATS)
        same_size("bias", bias, 0, "b", b, 1)
    route = routes.choose("auto", b, xla_suffices=lambda gpu: True)
    return _multiply(a, b, scale_a, scale_b, bias, dtype=dtype, route=route)


@compiled
@routes.portable
def _multiply(
    a: jax.Array,
    b: jax.Array,
    a_scale: jax.Array,
    b_scale: jax.Array,
    bias: jax.Array | None,
    *,
    dtype: np.dtype,
    route: routes.Route,
) -> jax.Array:
    if route.gpu and route.gpu.capability >= 89 and fp8.E4M3 in (a.dtype, b.dtype) and a.size and b.size:
        sums = _native(a, b.mT)
    else:
        sums = route.dot(a, b.mT)
    out = sums * (a_scale * b_scale)
    return (out if bias is None else rounded(out, dtype) + bias.astype(F32)).astype(dtype)


def _native(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b.mT`, on fp8 tensor cores."""
    batch = tuple(range(a.ndim - 2))
    # cuBLASLt wants multiples of 16. XLA would pad too, but fails to compile a product with one row or column.
    lhs, rhs = _padded(a, 16), _padded(b, 16)
    # Naming the algorithm keeps the product out of XLA's own kernels, which may widen the operands to float16, and
    # turns off cuBLASLt's short accumulator.
    dimensions = (((a.ndim - 1,), (b.ndim - 1,)), (batch, batch))
    sums = lax.dot_general(lhs, rhs, dimensions, lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32, F32)
    return sums[..., : a.shape[-2], : b.shape[-2]]


def _padded(x: jax.Array, multiple: int) -> jax.Array:
    *batch, rows, columns = x.shape
    return jnp.pad(x, [(0, 0)] * len(batch) + [(0, -rows % multiple), (0, -columns % multiple)])
