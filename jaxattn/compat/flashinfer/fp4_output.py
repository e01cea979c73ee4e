"""The NVFP4 output of the TRT-LLM calls, which vLLM feeds to a quantised projection."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.core import checks, fp8
from jaxattn.core.pytrees import static_field
from jaxattn.core.serialisation import exportable
from jaxattn.quant import e2m1, layouts

_LAYOUT = "128x4"


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FP4Tensor:
    """An output in NVFP4, as in `flashinfer.utils`. It is a pytree.

    Attributes:
        data: The codes, two in a byte, as uint8 `[T, Hq, D / 2]`.
        scale: The e4m3 scales in the 128x4 layout, `[rows, Hq * D / 16]`, padded to multiples of 128 and 4.
        scale_start_index: The row of `scale` that belongs to the first token. A call leaves the rows of other tokens as
            they are, so that prefill and decode can fill one buffer in turn.
        original_shape: `[T, Hq, D]`, or None.
    """

    data: Any
    scale: Any
    scale_start_index: int = static_field(0)
    original_shape: tuple[int, ...] | None = static_field(None)


def wants_fp4(out: Any, out_dtype: Any, o_sf_scale: Any, o_sf_vec_size: Any) -> bool:
    """Whether these arguments ask for an NVFP4 output. It raises if they disagree."""
    is_named = isinstance(out_dtype, str) and out_dtype == "nvfp4"
    if not is_named and not isinstance(out, FP4Tensor):
        if o_sf_scale is not None or o_sf_vec_size is not None:
            raise ValueError("o_sf_scale and o_sf_vec_size need out_dtype='nvfp4', or an FP4Tensor as out")
        return False
    if not (is_named or out_dtype is None) or not (isinstance(out, FP4Tensor) or out is None):
        raise ValueError("for an NVFP4 output, out_dtype must be 'nvfp4' or None, and out an FP4Tensor or None")
    if o_sf_scale is None or o_sf_vec_size not in (None, e2m1.NV_BLOCK):
        raise ValueError(
            f"an NVFP4 output needs an o_sf_scale, and an o_sf_vec_size of 16; got {o_sf_scale} and {o_sf_vec_size}"
        )
    return True


def to_fp4(result: Any, out: FP4Tensor | None, o_sf_scale: Any) -> Any:
    """Quantise the float32 output of `result`, which is that or `(output, lse)`."""
    if isinstance(result, tuple):
        return to_fp4(result[0], out, o_sf_scale), result[1]
    tokens, heads, dim = result.shape
    if dim % e2m1.NV_BLOCK:
        raise ValueError(f"an NVFP4 output needs a head size that is a multiple of 16, got {dim}")
    global_scale = checks.floats("o_sf_scale", o_sf_scale, [()], positive=True)
    codes, scales = e2m1.encode_nv(result.reshape(tokens, heads * dim), global_scale)
    codes = codes.reshape(tokens, heads, dim // 2)
    if out is None:
        return FP4Tensor(codes, layouts.swizzle(scales, _LAYOUT).view(fp8.E4M3), 0, result.shape)
    if out.data.shape != codes.shape:
        raise ValueError(f"out.data must have shape {codes.shape}, got {out.data.shape}")
    return FP4Tensor(codes, _with_rows(out, scales), out.scale_start_index, result.shape)


def _with_rows(out: FP4Tensor, scales: jax.Array) -> jax.Array:
    """`out`'s buffer of scales, with the tokens' rows replaced."""
    buffer = checks.tensor("out.scale", out.scale, "rows, Hq * D / 16", [np.dtype(np.uint8), fp8.E4M3])
    first = checks.static_int("out.scale_start_index", out.scale_start_index, minimum=0)
    tokens, blocks = scales.shape
    wanted = layouts.buffer_shape(max(len(buffer), first + tokens), blocks, _LAYOUT)
    if buffer.shape != wanted:
        raise ValueError(f"out.scale must have shape {wanted}, for {tokens} rows from row {first}; got {buffer.shape}")
    rows = layouts.unswizzle(buffer.view(jnp.uint8), *buffer.shape, _LAYOUT)
    return layouts.swizzle(rows.at[first : first + tokens, :blocks].set(scales), _LAYOUT).view(buffer.dtype)
