"""Register the functions of `jaxattn.quant` in `torch.ops.jaxattn`, each with a fake that gives its results' shapes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jaxattn import quant
from jaxattn.bridge import jax_operators
from jaxattn.quant.common import one_of
from jaxattn.quant.fp4 import check_row_counts
from jaxattn.quant.layouts import SCALE_LAYOUTS, buffer_shape
from jaxattn.torch_common import dtypes, values

_MULTIPLIERS = ("alpha", "A_scale", "B_scale", "scale_a", "scale_b")
_SMALL = (*_MULTIPLIERS, "global_scale", "mask")  # these may stay on the host


def _operator(fake: Callable[..., Any]) -> None:
    """Register the function of `jaxattn.quant` that has the name of `fake`."""
    jax_operators.register(fake, functools.partial(_run, getattr(quant, fake.__name__)))


def _run(fn: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    tensors, static = values.tensors_and_static(arguments)
    values.check_devices(tensors, _SMALL)
    first = next(iter(tensors.values()))
    for name, x in tensors.items():
        if x.dtype == torch.float64 or (x.dtype == torch.int64 and name != "mask"):
            raise TypeError(f"{name} must not be {x.dtype}, which JAX would narrow")
        # Under jax.jit these values are unknown. Reading them from a GPU would wait for it.
        if x.is_cpu and name == "mask" and first.ndim == 3 and x.dtype in dtypes.INTEGERS:
            check_row_counts(first.shape[1], x.numpy())
        elif x.is_cpu and name in _SMALL and name != "mask":
            values.floats(name, x.float(), [tuple(x.shape)], positive=name == "global_scale")
    return jax_operators.call(fn, tensors, static)


def _buffer(x: Tensor, blocks: int, layout: str, dtype: torch.dtype) -> Tensor:
    shape = buffer_shape(x.shape[-2], blocks, one_of("scale_layout", layout, SCALE_LAYOUTS))
    return x.new_empty((*x.shape[:-2], *shape), dtype=dtype)


def _quantized(a: Tensor, layout: str, block: int = 16, halves: int = 1) -> tuple[Tensor, Tensor]:
    k = a.shape[-1] // halves
    return a.new_empty((*a.shape[:-1], k // 2), dtype=torch.uint8), _buffer(a, k // block, layout, torch.uint8)


def _rows_of(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], width), dtype=dtype)


@_operator
def nvfp4_global_scale(a: Tensor) -> Tensor:
    return a.new_empty(a.shape[:-2], dtype=torch.float32)


@_operator
def nvfp4_quantize(a: Tensor, global_scale: Tensor, scale_layout: str, do_shuffle: bool) -> tuple[Tensor, Tensor]:
    return _quantized(a, scale_layout)


@_operator
def nvfp4_batched_quantize(a: Tensor, global_scale: Tensor, scale_layout: str) -> tuple[Tensor, Tensor]:
    return _quantized(a, scale_layout)


@_operator
def scaled_fp4_grouped_quantize(
    a: Tensor, mask: Tensor, global_scale: Tensor, scale_layout: str
) -> tuple[Tensor, Tensor]:
    return _quantized(a, scale_layout)


@_operator
def silu_and_mul_scaled_nvfp4_experts_quantize(
    a: Tensor, mask: Tensor, global_scale: Tensor, scale_layout: str
) -> tuple[Tensor, Tensor]:
    return _quantized(a, scale_layout, halves=2)


@_operator
def mxfp4_quantize(a: Tensor, scale_layout: str) -> tuple[Tensor, Tensor]:
    return _quantized(a, scale_layout, block=32)


@_operator
def nvfp4_dequantize(
    codes: Tensor, scales: Tensor, global_scale: Tensor, scale_layout: str, shuffled: bool, dtype: torch.dtype
) -> Tensor:
    return _rows_of(codes, 2 * codes.shape[-1], dtype)


@_operator
def mxfp4_dequantize(codes: Tensor, scales: Tensor, scale_layout: str, dtype: torch.dtype) -> Tensor:
    return _rows_of(codes, 2 * codes.shape[-1], dtype)


@_operator
def swizzle_scales(scales: Tensor, scale_layout: str) -> Tensor:
    return _buffer(scales, scales.shape[-1], scale_layout, scales.dtype)


@_operator
def unswizzle_scales(scales: Tensor, rows: int, blocks: int, scale_layout: str) -> Tensor:
    return scales.new_empty((*scales.shape[:-2], rows, blocks))


@_operator
def shuffle_rows(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@_operator
def unshuffle_rows(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@_operator
def bmm_fp8(A: Tensor, B: Tensor, A_scale: Tensor, B_scale: Tensor, dtype: torch.dtype, backend: str) -> Tensor:
    return _rows_of(A, B.shape[-1], dtype)


@_operator
def scaled_fp8_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None
) -> Tensor:
    return _rows_of(a, b.shape[-1], out_dtype)


@_operator
def mm_fp4(
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    alpha: Tensor | None,
    out_dtype: torch.dtype,
    block_size: int,
    use_8x4_sf_layout: bool,
    backend: str,
) -> Tensor:
    return _rows_of(a, b.shape[-1], out_dtype)


@_operator
def scaled_fp4_mm(
    a: Tensor,
    b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    alpha: Tensor,
    out_dtype: torch.dtype,
    backend: str,
) -> Tensor:
    return _rows_of(a, b.shape[0], out_dtype)


@_operator
def fp8_blockscale_quantize(input: Tensor) -> tuple[Tensor, Tensor]:
    return _rows_of(input, input.shape[-1], torch.float8_e4m3fn), _rows_of(input, input.shape[-1] // 128, torch.float32)


@_operator
def fp8_blockscale_gemm(
    input: Tensor,
    weight: Tensor,
    input_scale: Tensor | None,
    weight_scale: Tensor | None,
    out_dtype: torch.dtype,
    backend: str,
) -> Tensor:
    return _rows_of(input, weight.shape[0], out_dtype)
