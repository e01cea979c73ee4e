"""The operands of FlashInfer's expert calls, checked under FlashInfer's names and put as `jaxattn.moe` takes them."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn.core import checks, fp8
from jaxattn.moe import QuantizedWeights
from jaxattn.quant import e2m1, layouts
from jaxattn.quant.common import BF16, E8M0, F32, FLOATS, U8, compiled, multiple

FP8_BLOCK = 128
_I32, _I64 = np.dtype(np.int32), np.dtype(np.int64)


def shaped(name: str, value: Any, axes: str, shape: tuple[int, ...], dtypes: Collection[np.dtype]) -> jax.Array:
    array = checks.tensor(name, value, axes, dtypes)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape [{axes}] = {shape}, got {array.shape}")
    return array


def per_expert(name: str, value: Any, count: int, *, positive: bool = False) -> jax.Array:
    """float32 `[E]`, from that or from one number."""
    return jnp.broadcast_to(checks.floats(name, value, [(), (count,)], positive=positive), (count,))


def swiglu_settings(names: str, values: tuple[Any, Any, Any], activation: str, count: int) -> dict[str, Any]:
    """Those of `alpha`, `beta` and `limit` that were given, as keywords of `moe.experts`."""
    settings = {}
    for keyword, name, value in zip(("alpha", "beta", "limit"), names.split(), values, strict=True):
        if value is None:
            continue
        if activation != "swiglu":
            raise NotImplementedError(f"jaxattn implements {name} only for SwiGLU; with {activation} leave it at None")
        settings[keyword] = per_expert(name, value, count, positive=keyword == "limit")
    return settings


def bias(name: str, value: Any, count: int, rows: int) -> jax.Array | None:
    return None if value is None else shaped(name, value, "E, rows", (count, rows), FLOATS)


def check_output(output: Any, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """FlashInfer fills this buffer. Here the result is returned."""
    if output is not None and (output.shape != shape or output.dtype != dtype):
        raise ValueError(f"output must be {dtype}{shape}, got {output.dtype}{output.shape}")


def as_bytes(name: str, value: Any, dtypes: Collection[np.dtype]) -> jax.Array:
    """An array of any shape as uint8. A wider element becomes several in the last axis."""
    if not isinstance(value, jax.Array | np.ndarray) or not value.ndim:
        raise TypeError(f"{name} must be a JAX or NumPy array with at least one axis, got {value!r}")
    checks.dtype_among(f"{name}.dtype", value.dtype, dtypes)
    if isinstance(value, np.ndarray):  # JAX would cut int64 down to int32
        return jnp.asarray(np.ascontiguousarray(value).view(U8))
    return value if value.dtype == U8 else value.view(U8)


def packed_codes(name: str, value: Any) -> jax.Array:
    """CUTLASS' fp4 weights, as uint8."""
    if getattr(value, "dtype", None) == _I32:
        raise TypeError(f"{name} is int32, as int64 becomes when JAX cuts off half of its bits; view it as uint8")
    return as_bytes(name, value, (U8, _I64))


def fp8_block_weights(name: str, values: jax.Array, scales: Any, shuffle: int | None = None) -> QuantizedWeights:
    """`values` is e4m3 `[E, N, K]`, and `name` is that of the scales."""
    count, rows, columns = values.shape
    shape = count, -(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK)
    scales = shaped(name, scales, "E, rows / 128, columns / 128", shape, [F32])
    return QuantizedWeights.fp8(values, block_scales=scales, shuffle=shuffle)


def fp4_weights(
    name: str, codes: jax.Array, scales: Any, block: int, scale: jax.Array | float, shuffle: int | None = None
) -> QuantizedWeights:
    """`codes` is uint8 `[E, N, K / 2]`. `name` is that of the scales, which are a 128x4 buffer for each expert."""
    count, rows, width = codes.shape
    scales = _scale_buffer(name, scales, (count,), rows, 2 * width, block, "128x4")
    wrap = QuantizedWeights.nvfp4 if block == e2m1.NV_BLOCK else QuantizedWeights.mxfp4
    return wrap(codes, scales, scale, scale_layout="128x4", shuffle=shuffle)


def block_scaled_input(name: str, x: jax.Array, scales_name: str, scales: Any, layout: str) -> jax.Array:
    """NVFP4 codes `[T, H / 2]` or MXFP8 values `[T, H]`, times their block scales, which bfloat16 holds exactly."""
    packed = x.dtype == U8
    block, hidden = (e2m1.NV_BLOCK, 2 * x.shape[1]) if packed else (e2m1.MX_BLOCK, x.shape[1])
    if scales is None:
        raise ValueError(f"{name} is {'NVFP4' if packed else 'MXFP8'}, and needs its block scales in {scales_name}")
    scales = _scale_buffer(scales_name, scales, (), len(x), hidden, block, layout)
    return decode_blocks(x, scales, block=block, layout=layout)


@compiled
def decode_blocks(x: jax.Array, scales: jax.Array, *, block: int, layout: str) -> jax.Array:
    """fp4 codes or e4m3 values `[..., rows, _]`, and the bytes of their scales, as bfloat16."""
    if x.dtype == U8:
        scales = layouts.unswizzle(scales, x.shape[-2], 2 * x.shape[-1] // block, layout)
        return e2m1.decode(x, scales, block).astype(BF16)
    scales = layouts.unswizzle(scales, x.shape[-2], x.shape[-1] // block, layout)
    return (x.astype(F32) * jnp.repeat(powers_of_two(scales), block, axis=-1)).astype(BF16)


def powers_of_two(scale_bytes: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(scale_bytes, E8M0).astype(F32)


def _scale_buffer(
    name: str, scales: Any, batch: tuple[int, ...], rows: int, columns: int, block: int, layout: str
) -> jax.Array:
    """FlashInfer reads only the bytes, so its callers pass these in several shapes and dtypes."""
    scales = as_bytes(name, scales, (U8, fp8.E4M3, E8M0, _I32))
    multiple(f"the values that {name} scales", (*batch, rows, columns), -1, block)
    shape = (*batch, *layouts.buffer_shape(rows, columns // block, layout))
    if scales.size != math.prod(shape) or scales.shape[: len(batch)] != batch:
        raise ValueError(
            f"{name} must hold bytes of shape {shape}, for {rows} rows with a scale for each {block} of {columns} "
            f"values in the {layout} layout; got {scales.shape}"
        )
    return scales.reshape(shape)
