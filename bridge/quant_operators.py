"""Register the functions of `jaxattn.quant` in `torch.ops.jaxattn`, each with a fake that gives its results' shapes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import Tensor

from jaxattn import quant
from jaxattn.bridge import dlpack, streams
from jaxattn.core import checks
from jaxattn.quant.common import one_of
from jaxattn.quant.fp4 import check_row_counts
from jaxattn.quant.layouts import SCALE_LAYOUTS, buffer_shape
from jaxattn.torch_common import dtypes, values

_MULTIPLIERS = ("alpha", "A_scale", "B_scale", "scale_a", "scale_b")
_SMALL = (*_MULTIPLIERS, "global_scale", "mask")  # these may stay on the host
_PAIR = "(Tensor, Tensor)"


def _register(fn: Callable[..., Any], types: str, fake: Callable[..., Any], results: str = "Tensor") -> None:
    names = list(inspect.signature(fn).parameters)
    parameters = ", ".join(f"{kind} {name}" for kind, name in zip(types.split(), names, strict=True))

    def run(*args: Any) -> Any:
        return _run(fn, dict(zip(names, args, strict=True)))

    torch.library.custom_op(
        f"jaxattn::{fn.__name__}",
        run,
        mutates_args=(),
        schema=f"({parameters}) -> {results}",
        tags=(torch.Tag.cudagraph_unsafe,),  # JAX launches on its own stream, which a capture would miss
    ).register_fake(fake)


def _run(fn: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    streams.refuse_capture(*arguments.values())
    tensors = {name: x.detach() for name, x in arguments.items() if isinstance(x, Tensor)}
    static = {
        name: dtypes.numpy_dtype(x) if isinstance(x, torch.dtype) else x
        for name, x in arguments.items()
        if name not in tensors
    }
    first_name, first = next(iter(tensors.items()))
    for name, x in tensors.items():
        if name not in _SMALL and x.device != first.device:
            raise ValueError(f"{name} is on {x.device}, and must be on {first.device} with {first_name}")
        if x.dtype == torch.float64 or (x.dtype == torch.int64 and name != "mask"):
            raise TypeError(f"{name} must not be {x.dtype}, which JAX would narrow")
        # Under jax.jit these values are unknown. Reading them from a GPU would wait for it.
        if x.is_cpu and name == "mask" and first.ndim == 3 and x.dtype in dtypes.INTEGERS:
            check_row_counts(first.shape[1], x.numpy())
        elif x.is_cpu and name in _SMALL and name != "mask":
            values.floats(name, x.float(), [tuple(x.shape)], positive=name == "global_scale")
    # A column-major weight crosses as the row-major matrix that it is in memory, and so is not copied.
    flipped = tuple(
        name for name, x in tensors.items() if x.ndim > 1 and not x.is_contiguous() and x.mT.is_contiguous()
    )
    tensors |= {name: tensors[name].mT for name in flipped}
    return dlpack.call_jax(_jitted(fn, flipped, checks.checking(), **static), first.device, tensors)


@functools.lru_cache(maxsize=256)
def _jitted(fn: Callable[..., Any], flipped: tuple[str, ...], checking: bool, **static: Any) -> Callable[..., Any]:
    """`checking` is read while tracing, and is here so that a change in it takes effect."""
    return jax.jit(lambda arrays: fn(**{name: x.mT if name in flipped else x for name, x in arrays.items()}, **static))


def _buffer(x: Tensor, blocks: int, layout: str, dtype: torch.dtype) -> Tensor:
    shape = buffer_shape(x.shape[-2], blocks, one_of("scale_layout", layout, SCALE_LAYOUTS))
    return x.new_empty((*x.shape[:-2], *shape), dtype=dtype)


def _quantized(a: Tensor, layout: str, block: int = 16, halves: int = 1) -> tuple[Tensor, Tensor]:
    k = a.shape[-1] // halves
    return a.new_empty((*a.shape[:-1], k // 2), dtype=torch.uint8), _buffer(a, k // block, layout, torch.uint8)


def _rows_of(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], width), dtype=dtype)


_register(quant.nvfp4_global_scale, "Tensor", lambda a: a.new_empty(a.shape[:-2], dtype=torch.float32))
_register(quant.nvfp4_quantize, "Tensor Tensor str bool", lambda a, g, layout, _: _quantized(a, layout), _PAIR)
_register(quant.nvfp4_batched_quantize, "Tensor Tensor str", lambda a, g, layout: _quantized(a, layout), _PAIR)
_register(
    quant.scaled_fp4_grouped_quantize,
    "Tensor Tensor Tensor str",
    lambda a, mask, g, layout: _quantized(a, layout),
    _PAIR,
)
_register(
    quant.silu_and_mul_scaled_nvfp4_experts_quantize,
    "Tensor Tensor Tensor str",
    lambda a, mask, g, layout: _quantized(a, layout, halves=2),
    _PAIR,
)
_register(quant.mxfp4_quantize, "Tensor str", lambda a, layout: _quantized(a, layout, 32), _PAIR)
_register(
    quant.nvfp4_dequantize,
    "Tensor Tensor Tensor str bool ScalarType",
    lambda codes, *rest: _rows_of(codes, 2 * codes.shape[-1], rest[-1]),
)
_register(
    quant.mxfp4_dequantize,
    "Tensor Tensor str ScalarType",
    lambda codes, *rest: _rows_of(codes, 2 * codes.shape[-1], rest[-1]),
)
_register(quant.swizzle_scales, "Tensor str", lambda x, layout: _buffer(x, x.shape[-1], layout, x.dtype))
_register(
    quant.unswizzle_scales,
    "Tensor SymInt SymInt str",
    lambda x, rows, blocks, _: x.new_empty((*x.shape[:-2], rows, blocks)),
)
_register(quant.shuffle_rows, "Tensor", lambda x: x.new_empty(x.shape))
_register(quant.unshuffle_rows, "Tensor", lambda x: x.new_empty(x.shape))
_register(
    quant.bmm_fp8,
    "Tensor Tensor Tensor Tensor ScalarType str",
    lambda a, b, sa, sb, dtype, _: _rows_of(a, b.shape[-1], dtype),
)
_register(
    quant.scaled_fp8_mm,
    "Tensor Tensor Tensor Tensor ScalarType Tensor?",
    lambda a, b, sa, sb, dtype, _: _rows_of(a, b.shape[-1], dtype),
)
_register(
    quant.mm_fp4,
    "Tensor Tensor Tensor Tensor Tensor? ScalarType int bool str",
    lambda a, b, sa, sb, alpha, dtype, *_: _rows_of(a, b.shape[-1], dtype),
)
_register(
    quant.scaled_fp4_mm,
    "Tensor Tensor Tensor Tensor Tensor ScalarType str",
    lambda a, b, sa, sb, alpha, dtype, _: _rows_of(a, b.shape[0], dtype),
)
_register(
    quant.fp8_blockscale_quantize,
    "Tensor",
    lambda x: (_rows_of(x, x.shape[-1], torch.float8_e4m3fn), _rows_of(x, x.shape[-1] // 128, torch.float32)),
    _PAIR,
)
_register(
    quant.fp8_blockscale_gemm,
    "Tensor Tensor Tensor? Tensor? ScalarType str",
    lambda x, weight, sx, sw, dtype, _: _rows_of(x, weight.shape[0], dtype),
)
