"""The fp8 product with a float32 scale for each run of 128 values, as in DeepSeek's checkpoints."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxattn.core import checks, fp8
from jaxattn.quant import routes
from jaxattn.quant.common import (
    BF16,
    F32,
    FLOATS,
    absmax,
    compiled,
    divide,
    finite,
    multiple,
    one_of,
    rounded,
    same_size,
)

RUN = 128
_BACKENDS = ("auto", "xla", *routes.KERNEL_BACKENDS)


def fp8_blockscale_eligible(input: Any, weight: Any, out_dtype: DTypeLike = jnp.bfloat16) -> bool:
    """Whether vLLM would use `fp8_blockscale_gemm` for these operands. Each may be a `jax.ShapeDtypeStruct`.

    Args:
        input: The input, which qualifies if it is bfloat16.
        weight: The weight, which qualifies if it is e4m3 `[n, k]`, with `n` a multiple of 64 and `k` of 128.
        out_dtype: The result's dtype, which qualifies if it is bfloat16.
    """
    for name, x in ("input", input), ("weight", weight):
        if not isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
            raise TypeError(f"{name} must be an array or a jax.ShapeDtypeStruct, got {type(x).__name__}")
    dtypes_fit = (input.dtype, weight.dtype, jnp.dtype(out_dtype)) == (BF16, fp8.E4M3, BF16)
    return dtypes_fit and weight.ndim == 2 and weight.shape[0] % 64 == 0 and weight.shape[1] % RUN == 0


def fp8_blockscale_quantize(input: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Quantise a matrix to e4m3, with a scale for each run of 128 values of a row.

    Args:
        input: The values, `[m, k]`, with `k` a multiple of 128.

    Returns:
        The e4m3 values, `[m, k]`, and float32 scales, `[m, k / 128]`. A scale is `max(abs(run)) / 448`, or 1 for a run
            of zeros.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn import quant
        >>> values, scales = quant.fp8_blockscale_quantize(jnp.full((1, 128), 896.0))
        >>> float(values[0, 0]), scales.tolist()
        (448.0, [[2.0]])
    """
    input = checks.tensor("input", input, "m, k", FLOATS)
    multiple("input", input.shape, 1, RUN)
    return _quantize(input)


def fp8_blockscale_gemm(
    input: jax.Array,
    weight: jax.Array,
    input_scale: jax.Array | None = None,
    weight_scale: jax.Array | None = None,
    out_dtype: DTypeLike = jnp.bfloat16,
    *,
    backend: str = "auto",
) -> jax.Array:
    """`input @ weight.T`, with the product of each run of 128 multiplied by its two scales.

    Args:
        input: The input, `[m, k]`, as e4m3 or as bfloat16, which first goes through `fp8_blockscale_quantize`.
        weight: The weight, as e4m3 `[n, k]`, with `n` a multiple of 64 and `k` of 128.
        input_scale: The scales of an e4m3 input, as float32 `[m, k / 128]`. A bfloat16 input takes none.
        weight_scale: The weight's scales, as float32 `[ceil(n / 128), k / 128]` or `[n, k / 128]`. They are required.
        out_dtype: The result's dtype.
        backend: `"auto"`, `"xla"`, `"triton"` or `"triton-interpret"`.

    Returns:
        The product, `[m, n]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn import quant
        >>> x, weight = jnp.ones((1, 128), jnp.bfloat16), jnp.ones((64, 128), jnp.float8_e4m3fn)
        >>> float(quant.fp8_blockscale_gemm(x, weight, weight_scale=jnp.ones((1, 1)))[0, 0])
        128.0
    """
    input = checks.tensor("input", input, "m, k", [BF16, fp8.E4M3])
    weight = checks.tensor("weight", weight, "n, k", [fp8.E4M3])
    same_size("weight", weight, 1, "input", input, 1)
    multiple("weight", weight.shape, 0, 64)
    multiple("weight", weight.shape, 1, RUN)
    (m, k), n = input.shape, len(weight)
    if input.dtype == fp8.E4M3:
        input_scale = _scales("input_scale", input_scale, [m], k)
    elif input_scale is not None:
        raise ValueError("input_scale must be None for a bfloat16 input, which is given its own scales")
    weight_scale = _scales("weight_scale", weight_scale, [-(-n // RUN), n], k)
    dtype = checks.dtype_among("out_dtype", out_dtype, FLOATS)
    route = routes.choose(one_of("backend", backend, _BACKENDS), weight)
    return _multiply(input, weight, input_scale, weight_scale, dtype=dtype, route=route)


def _scales(name: str, scales: jax.Array | None, heights: list[int], k: int) -> jax.Array:
    shapes = [(height, k // RUN) for height in heights]
    wanted = " or ".join(map(str, shapes))
    if scales is None:
        raise ValueError(f"{name} is required for an e4m3 operand: a float32 array of shape {wanted}")
    scales = checks.tensor(name, scales, "rows, k / 128", [F32])
    if scales.shape not in shapes:
        raise ValueError(f"{name} must have shape {wanted}, got {scales.shape}")
    return scales


@compiled
def _quantize(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    m, k = x.shape
    runs = finite(rounded(x, x.dtype)).reshape(m, k // RUN, RUN)
    scales = divide(absmax(runs), jnp.float32(448))
    scales = jnp.where(scales < jnp.finfo(F32).tiny, 1, scales)
    return jnp.clip(divide(runs, scales[..., None]), -448, 448).astype(fp8.E4M3).reshape(m, k), scales


@compiled
@routes.portable
def _multiply(
    x: jax.Array,
    weight: jax.Array,
    x_scales: jax.Array | None,
    weight_scales: jax.Array,
    *,
    dtype: np.dtype,
    route: routes.Route,
) -> jax.Array:
    (m, k), n = x.shape, len(weight)
    if not x.size or not weight.size:
        return jnp.zeros((m, n), dtype)
    x, scales = _quantize(x) if x_scales is None else (x, x_scales)
    if route.kernel:
        from jaxattn.quant import launches  # Triton is optional

        return launches.blockscale(x, weight, scales, weight_scales, dtype, route.gpu)
    x = jax.lax.optimization_barrier(x)  # on a GPU, XLA would skip a rounding to fp8 that is widened again
    if len(weight_scales) != n:
        weight_scales = jnp.repeat(weight_scales, RUN, 0)[:n]

    def decoded(values: jax.Array, factors: jax.Array) -> jax.Array:
        return (values.astype(F32).reshape(-1, k // RUN, RUN) * factors[..., None]).reshape(-1, k)

    return jnp.matmul(decoded(x, scales), decoded(weight, weight_scales).T, precision="highest").astype(dtype)
