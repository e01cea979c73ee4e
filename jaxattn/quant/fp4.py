"""Quantise to NVFP4 and MXFP4, and back. Codes are packed two to a byte, the first in the low half."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxattn.core import checks, rules
from jaxattn.quant import e2m1, layouts
from jaxattn.quant.common import FLOATS, U8, absmax, compiled, finite, multiple, one_of, rounded
from jaxattn.quant.e2m1 import MX_BLOCK, NV_BLOCK

type Quantized = tuple[jax.Array, jax.Array]


def nvfp4_global_scale(a: jax.Array) -> jax.Array:
    """The usual global scale, `448 * 6 / max(abs(a))`, or 1 where `a` is all 0.

    Args:
        a: A matrix `[m, k]`, or a batch `[b, m, k]`.

    Returns:
        A float32 scalar, or `[b]` for a batch.
    """
    return _global_scale(layouts.matrices("a", a, "m, k", FLOATS))


def nvfp4_quantize(
    a: jax.Array, global_scale: checks.Floats, *, scale_layout: str = "128x4", do_shuffle: bool = False
) -> Quantized:
    """Quantise a matrix to NVFP4, with one e4m3 scale for each 16 values of a row.

    Args:
        a: The values, `[m, k]`, with `k` a multiple of 16.
        global_scale: A positive scalar that multiplies `a` on the way in.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.
        do_shuffle: Whether to reorder the rows, as the `"trtllm"` products want their weights. It needs the `"128x4"`
            layout, and `m` a multiple of 32.

    Returns:
        The codes, `[m, k / 2]`, and the scales, `[padded m, padded k / 16]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn import quant
        >>> a = jnp.full((2, 32), 3.0)
        >>> scale = quant.nvfp4_global_scale(a)
        >>> codes, scales = quant.nvfp4_quantize(a, scale)
        >>> codes.shape, scales.shape
        ((2, 16), (128, 4))
        >>> bool(jnp.allclose(quant.nvfp4_dequantize(codes, scales, scale), a))
        True
    """
    a, layout = _values(a, "m, k", NV_BLOCK), _layout(scale_layout)
    shuffle = _shuffle("do_shuffle", do_shuffle, layout, "a", a)
    return _quantize(a, _global(global_scale, a), None, layout=layout, shuffle=shuffle)


def nvfp4_dequantize(
    codes: jax.Array,
    scales: jax.Array,
    global_scale: checks.Floats,
    *,
    scale_layout: str = "128x4",
    shuffled: bool = False,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """Decode NVFP4, as `code * scale / global_scale`.

    Args:
        codes: The codes, `[m, k / 2]` or `[b, m, k / 2]`.
        scales: Their scales, as the quantiser returned them or with each matrix's flat.
        global_scale: What the quantiser was given: a scalar, or `[b]` for a batch.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.
        shuffled: Whether the quantiser had `do_shuffle`, which is then undone.
        dtype: The result's dtype.

    Returns:
        The values, `[m, k]` or `[b, m, k]`.
    """
    codes, layout = _codes(codes, NV_BLOCK), _layout(scale_layout)
    shuffle = _shuffle("shuffled", shuffled, layout, "codes", codes)
    scales = layouts.scale_bytes("scales", scales, codes.shape, NV_BLOCK, layout)
    dtype = checks.dtype_among("dtype", dtype, FLOATS)
    return _dequantize(codes, scales, _global(global_scale, codes), layout=layout, shuffle=shuffle, dtype=dtype)


def nvfp4_batched_quantize(a: jax.Array, global_scale: checks.Floats, *, scale_layout: str = "128x4") -> Quantized:
    """`nvfp4_quantize` of each matrix of a batch.

    Args:
        a: The values, `[b, m, k]`, with `k` a multiple of 16.
        global_scale: A positive scalar, or `[b]`, that multiplies `a` on the way in.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.

    Returns:
        The codes, `[b, m, k / 2]`, and the scales, `[b, padded m, padded k / 16]`.
    """
    a = _values(a, "b, m, k", NV_BLOCK)
    return _quantize(a, _global(global_scale, a), None, layout=_layout(scale_layout))


def scaled_fp4_grouped_quantize(
    a: jax.Array, mask: checks.Indices, global_scale: checks.Floats, *, scale_layout: str = "128x4"
) -> Quantized:
    """`nvfp4_batched_quantize` of the first `mask[i]` rows of each group `a[i]`. The other rows become zero bytes.

    Args:
        a: The values, `[groups, m, k]`, with `k` a multiple of 16.
        mask: How many rows of each group are real, `[groups]`, each from 0 to `m`.
        global_scale: A positive scalar, or `[groups]`, that multiplies the values on the way in.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.

    Returns:
        The codes, `[groups, m, k / 2]`, and the scales, `[groups, padded m, padded k / 16]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn import quant
        >>> codes, scales = quant.scaled_fp4_grouped_quantize(jnp.ones((2, 3, 16)), [3, 1], 6.0)
        >>> codes.any(axis=2).tolist()
        [[True, True, True], [True, False, False]]
    """
    a = _values(a, "groups, m, k", NV_BLOCK)
    return _quantize(a, _global(global_scale, a), _mask(mask, a), layout=_layout(scale_layout))


def silu_and_mul_scaled_nvfp4_experts_quantize(
    a: jax.Array, mask: checks.Indices, global_scale: checks.Floats, *, scale_layout: str = "128x4"
) -> Quantized:
    """`scaled_fp4_grouped_quantize` of `silu(a[..., :k]) * a[..., k:]`, rounded to the dtype of `a`.

    Args:
        a: The gates and then the values, `[groups, m, 2k]`, with `k` a multiple of 16.
        mask: How many rows of each group are real, `[groups]`, each from 0 to `m`.
        global_scale: A positive scalar, or `[groups]`, that multiplies the values on the way in.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.

    Returns:
        The codes, `[groups, m, k / 2]`, and the scales, `[groups, padded m, padded k / 16]`.
    """
    a = _values(a, "groups, m, 2k", 2 * NV_BLOCK)
    return _quantize(a, _global(global_scale, a), _mask(mask, a), layout=_layout(scale_layout), gated=True)


def mxfp4_quantize(a: jax.Array, *, scale_layout: str = "128x4") -> Quantized:
    """Quantise a matrix to MXFP4, with one power-of-two scale for each 32 values of a row.

    Args:
        a: The values, `[m, k]`, with `k` a multiple of 32.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.

    Returns:
        The codes, `[m, k / 2]`, and the scales, `[padded m, padded k / 32]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn import quant
        >>> codes, scales = quant.mxfp4_quantize(jnp.full((2, 32), 3.0))
        >>> float(quant.mxfp4_dequantize(codes, scales)[0, 0])
        3.0
    """
    return _quantize(_values(a, "m, k", MX_BLOCK), None, None, layout=_layout(scale_layout))


def mxfp4_dequantize(
    codes: jax.Array, scales: jax.Array, *, scale_layout: str = "128x4", dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """Decode MXFP4, as `code * scale`.

    Args:
        codes: The codes, `[m, k / 2]` or `[b, m, k / 2]`.
        scales: Their scales, as the quantiser returned them or with each matrix's flat.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.
        dtype: The result's dtype.

    Returns:
        The values, `[m, k]` or `[b, m, k]`.
    """
    codes, layout = _codes(codes, MX_BLOCK), _layout(scale_layout)
    scales = layouts.scale_bytes("scales", scales, codes.shape, MX_BLOCK, layout)
    return _dequantize(codes, scales, None, layout=layout, dtype=checks.dtype_among("dtype", dtype, FLOATS))


def _values(a: jax.Array, axes: str, block: int) -> jax.Array:
    a = checks.tensor("a", a, axes, FLOATS)
    multiple("a", a.shape, -1, block)
    return a


def _codes(codes: jax.Array, block: int) -> jax.Array:
    codes = layouts.matrices("codes", codes, "m, k / 2", (U8,))
    multiple("codes", codes.shape, -1, block // 2)
    return codes


def _layout(scale_layout: str) -> str:
    return one_of("scale_layout", scale_layout, layouts.SCALE_LAYOUTS)


def _shuffle(option: str, value: bool, layout: str, name: str, x: jax.Array) -> bool:
    if not rules.flag(option, value):
        return False
    if layout != "128x4":
        raise ValueError(f'{option} needs scale_layout="128x4", got {layout!r}')
    multiple(f"{name}, with {option},", x.shape, -2, 32)
    return True


def _global(global_scale: checks.Floats, x: jax.Array) -> jax.Array:
    return checks.floats("global_scale", global_scale, dict.fromkeys([(), x.shape[:-2]]), positive=True)


def _mask(mask: checks.Indices, a: jax.Array) -> jax.Array:
    groups, rows, _ = a.shape
    counts = checks.indices("mask", mask, 1)
    if counts.shape != (groups,):
        raise ValueError(f"mask must have shape ({groups},), a number of rows for each group of a; got {counts.shape}")
    if not checks.is_traced(counts) or checks.checking():
        checks.on_host(functools.partial(check_row_counts, rows), counts)
    return counts


def check_row_counts(rows: int, mask: np.ndarray) -> None:
    if ((mask < 0) | (mask > rows)).any():
        raise ValueError(f"mask must hold numbers of rows from 0 to {rows}, got {mask.tolist()}")


@compiled
def _global_scale(a: jax.Array) -> jax.Array:
    amax = absmax(finite(rounded(a, a.dtype)), (-2, -1))
    return jnp.where(amax == 0, 1, finite(e2m1.NV_LARGEST / amax))


@compiled
def _quantize(
    a: jax.Array,
    global_scale: jax.Array | None,
    mask: jax.Array | None,
    *,
    layout: str,
    shuffle: bool = False,
    gated: bool = False,
) -> Quantized:
    """MXFP4 if there is no global scale."""
    x = rounded(a, a.dtype)
    if gated:
        gate, up = jnp.split(finite(x), 2, -1)
        x = rounded(jax.nn.silu(gate) * up, a.dtype)
    if mask is not None:
        x = jnp.where(jnp.arange(x.shape[1])[:, None] < mask[:, None, None], x, 0)
    codes, scales = e2m1.encode_mx(x) if global_scale is None else e2m1.encode_nv(x, global_scale)
    if shuffle:
        codes, scales = layouts.shuffle(codes, -2), layouts.shuffle(scales, -2)
    return codes, layouts.swizzle(scales, layout)


@compiled
def _dequantize(
    codes: jax.Array,
    scales: jax.Array,
    global_scale: jax.Array | None,
    *,
    layout: str,
    dtype: np.dtype,
    shuffle: bool = False,
) -> jax.Array:
    block = MX_BLOCK if global_scale is None else NV_BLOCK
    x = e2m1.decode(codes, layouts.unswizzle(scales, codes.shape[-2], 2 * codes.shape[-1] // block, layout), block)
    if global_scale is not None:
        x /= global_scale[..., None, None]
    return (layouts.shuffle(x, -2, undo=True) if shuffle else x).astype(dtype)
