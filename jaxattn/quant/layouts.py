"""Where block scales and shuffled rows sit in memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn.core import checks, fp8
from jaxattn.quant.common import E8M0, FLOATS, U8, multiple, one_of

SCALE_LAYOUTS = ("128x4", "8x4", "linear")
_SCALE_DTYPES = (U8, fp8.E4M3, E8M0)
# A tile is 4 scales wide. Its rows are cut into (runs, rows of a run), and the runs are interleaved.
_TILE_ROWS = {"128x4": (4, 32), "8x4": (1, 8)}


def swizzle_scales(scales: jax.Array, scale_layout: str = "128x4") -> jax.Array:
    """Put linear scales in another layout, padded with zero bytes.

    Args:
        scales: The scales, as uint8, e4m3 or e8m0 `[m, blocks]` or `[b, m, blocks]`.
        scale_layout: The layout that is wanted: `"128x4"`, `"8x4"` or `"linear"`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn import quant
        >>> tiled = quant.swizzle_scales(jnp.ones((3, 2), jnp.uint8))
        >>> tiled.shape, quant.unswizzle_scales(tiled, 3, 2).shape
        ((128, 4), (3, 2))
    """
    scales = matrices("scales", scales, "m, blocks", _SCALE_DTYPES)
    swizzled = swizzle(lax.bitcast_convert_type(scales, U8), one_of("scale_layout", scale_layout, SCALE_LAYOUTS))
    return lax.bitcast_convert_type(swizzled, scales.dtype)


def unswizzle_scales(scales: jax.Array, rows: int, blocks: int, scale_layout: str = "128x4") -> jax.Array:
    """The inverse of `swizzle_scales`.

    Args:
        scales: The scales, `[padded rows, padded blocks]`, or a batch of those.
        rows: The number of rows without padding.
        blocks: The number of scales in a row without padding.
        scale_layout: The layout that `scales` is in.

    Returns:
        The linear scales, `[rows, blocks]`, or a batch of those.
    """
    scales = matrices("scales", scales, "padded rows, padded blocks", _SCALE_DTYPES)
    rows, blocks = checks.static_int("rows", rows, minimum=0), checks.static_int("blocks", blocks, minimum=0)
    layout = one_of("scale_layout", scale_layout, SCALE_LAYOUTS)
    _check_shape("scales", scales, (*scales.shape[:-2], *buffer_shape(rows, blocks, layout)), rows, blocks, layout)
    return unswizzle(scales, rows, blocks, layout)


def nvfp4_block_scale_interleave(scales: jax.Array) -> jax.Array:
    """`swizzle_scales(scales, "128x4")` as one flat buffer.

    Args:
        scales: Linear scales, `[m, blocks]` or `[b, m, blocks]`.
    """
    return swizzle_scales(scales).reshape(-1)


def shuffle_rows(x: jax.Array) -> jax.Array:
    """Within each 32 rows, move row `r` to `8 * (r % 4) + r // 4`, as the `"trtllm"` products want their weights.

    Args:
        x: Values, codes or linear scales, `[n, k]` or `[b, n, k]`, with `n` a multiple of 32.
    """
    return shuffle(_whole_runs(x), -2)


def unshuffle_rows(x: jax.Array) -> jax.Array:
    """The inverse of `shuffle_rows`.

    Args:
        x: The shuffled rows, `[n, k]` or `[b, n, k]`, with `n` a multiple of 32.
    """
    return shuffle(_whole_runs(x), -2, undo=True)


def _whole_runs(x: jax.Array) -> jax.Array:
    x = matrices("x", x, "n, k", (*_SCALE_DTYPES, *FLOATS))
    multiple("x", x.shape, -2, 32)
    return x


def matrices(name: str, value: Any, axes: str, dtypes: tuple) -> jax.Array:
    """A matrix, or a batch of them."""
    return checks.tensor(name, value, f"b, {axes}" if getattr(value, "ndim", 0) > 2 else axes, dtypes)


def buffer_shape(rows: int, blocks: int, layout: str) -> tuple[int, int]:
    if layout == "linear":
        return rows, blocks
    runs, run = _TILE_ROWS[layout]
    return rows + -rows % (runs * run), blocks + -blocks % 4


def scale_bytes(
    name: str, scales: Any, codes_shape: tuple[int, ...], block: int, layout: str, *, transposed: bool = False
) -> jax.Array:
    """The checked scales of codes `[..., rows, k / 2]`, as uint8 in the shape of their buffer. They may arrive flat."""
    *batch, rows, width = codes_shape
    blocks = 2 * width // block
    shape = (*batch, *buffer_shape(rows, blocks, layout))
    flat = getattr(scales, "ndim", None) == len(shape) - 1
    if flat:
        axes, wanted = "size", (*batch, shape[-2] * shape[-1])
    elif transposed:
        axes, wanted = "blocks, rows", shape[::-1]
    else:
        axes, wanted = "rows, blocks", shape
    if batch:
        axes = f"b, {axes}"
    scales = checks.tensor(name, scales, axes, (U8, fp8.E4M3 if block == 16 else E8M0))
    _check_shape(name, scales, wanted, rows, blocks, layout)
    return lax.bitcast_convert_type(scales.T if transposed else scales, U8).reshape(shape)


def _check_shape(name: str, scales: jax.Array, wanted: tuple[int, ...], rows: int, blocks: int, layout: str) -> None:
    if scales.shape != wanted:
        raise ValueError(
            f"{name} must have shape {wanted}, for {rows} rows of {blocks} scales in the {layout} layout; "
            f"got {scales.shape}"
        )


def swizzle(scales: jax.Array, layout: str) -> jax.Array:
    if layout == "linear":
        return scales
    *batch, rows, blocks = scales.shape
    height, width = buffer_shape(rows, blocks, layout)
    runs, run = _TILE_ROWS[layout]
    padded = jnp.pad(scales, [(0, 0)] * len(batch) + [(0, height - rows), (0, width - blocks)])
    tiles = padded.reshape(*batch, height // (runs * run), runs, run, width // 4, 4)
    return tiles.swapaxes(-4, -2).reshape(padded.shape)


def unswizzle(scales: jax.Array, rows: int, blocks: int, layout: str) -> jax.Array:
    if layout == "linear":
        return scales
    *batch, height, width = scales.shape
    runs, run = _TILE_ROWS[layout]
    tiles = scales.reshape(*batch, height // (runs * run), width // 4, run, runs, 4)
    return tiles.swapaxes(-4, -2).reshape(scales.shape)[..., :rows, :blocks]


def shuffle[A: (jax.Array, np.ndarray)](x: A, axis: int, *, run: int = 32, undo: bool = False) -> A:
    """Within each `run` of `8 * s` along the axis, move `r` to `8 * (r % s) + r // s`."""
    axis %= x.ndim
    split = (run // 8, 8) if undo else (8, run // 8)
    runs = x.reshape(*x.shape[:axis], x.shape[axis] // run, *split, *x.shape[axis + 1 :])
    return runs.swapaxes(axis + 1, axis + 2).reshape(x.shape)
