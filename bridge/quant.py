"""The functions of `jaxattn.quant`, which documents them, on Torch tensors. They run under `torch.compile`."""

import torch
from torch import Tensor

from jaxattn import quant
from jaxattn.bridge import quant_operators  # noqa: F401  (registers the operators)
from jaxattn.torch_common import arguments

__all__ = list(quant.__all__)

type Scale = Tensor | float
type Quantized = tuple[Tensor, Tensor]

_ops = torch.ops.jaxattn


def nvfp4_global_scale(a: Tensor) -> Tensor:
    return _ops.nvfp4_global_scale(a)


def nvfp4_quantize(
    a: Tensor, global_scale: Scale, *, scale_layout: str = "128x4", do_shuffle: bool = False
) -> Quantized:
    return _ops.nvfp4_quantize(a, _scale("global_scale", global_scale), scale_layout, do_shuffle)


def nvfp4_dequantize(
    codes: Tensor,
    scales: Tensor,
    global_scale: Scale,
    *,
    scale_layout: str = "128x4",
    shuffled: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    return _ops.nvfp4_dequantize(
        _packed(codes), scales, _scale("global_scale", global_scale), scale_layout, shuffled, dtype
    )


def nvfp4_batched_quantize(a: Tensor, global_scale: Scale, *, scale_layout: str = "128x4") -> Quantized:
    return _ops.nvfp4_batched_quantize(a, _scale("global_scale", global_scale), scale_layout)


def scaled_fp4_grouped_quantize(
    a: Tensor, mask: Tensor, global_scale: Scale, *, scale_layout: str = "128x4"
) -> Quantized:
    return _ops.scaled_fp4_grouped_quantize(
        a, torch.as_tensor(mask), _scale("global_scale", global_scale), scale_layout
    )


def silu_and_mul_scaled_nvfp4_experts_quantize(
    a: Tensor, mask: Tensor, global_scale: Scale, *, scale_layout: str = "128x4"
) -> Quantized:
    return _ops.silu_and_mul_scaled_nvfp4_experts_quantize(
        a, torch.as_tensor(mask), _scale("global_scale", global_scale), scale_layout
    )


def mxfp4_quantize(a: Tensor, *, scale_layout: str = "128x4") -> Quantized:
    return _ops.mxfp4_quantize(a, scale_layout)


def mxfp4_dequantize(
    codes: Tensor, scales: Tensor, *, scale_layout: str = "128x4", dtype: torch.dtype = torch.float32
) -> Tensor:
    return _ops.mxfp4_dequantize(_packed(codes), scales, scale_layout, dtype)


def swizzle_scales(scales: Tensor, scale_layout: str = "128x4") -> Tensor:
    return _ops.swizzle_scales(scales, scale_layout)


def unswizzle_scales(scales: Tensor, rows: int, blocks: int, scale_layout: str = "128x4") -> Tensor:
    return _ops.unswizzle_scales(scales, rows, blocks, scale_layout)


def nvfp4_block_scale_interleave(scales: Tensor) -> Tensor:
    return swizzle_scales(scales).reshape(-1)


def shuffle_rows(x: Tensor) -> Tensor:
    return _ops.shuffle_rows(_packed(x))


def unshuffle_rows(x: Tensor) -> Tensor:
    return _ops.unshuffle_rows(_packed(x))


def bmm_fp8(
    A: Tensor, B: Tensor, A_scale: Scale, B_scale: Scale, dtype: torch.dtype = torch.bfloat16, backend: str = "auto"
) -> Tensor:
    return _ops.bmm_fp8(A, B, _scale("A_scale", A_scale), _scale("B_scale", B_scale), dtype, backend)


def scaled_fp8_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Scale,
    scale_b: Scale,
    out_dtype: torch.dtype = torch.bfloat16,
    bias: Tensor | None = None,
) -> Tensor:
    return _ops.scaled_fp8_mm(a, b, _scale("scale_a", scale_a), _scale("scale_b", scale_b), out_dtype, bias)


def mm_fp4(
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    alpha: Scale | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    block_size: int = 16,
    use_8x4_sf_layout: bool = False,
    backend: str = "auto",
) -> Tensor:
    options = out_dtype, block_size, use_8x4_sf_layout, backend
    return _ops.mm_fp4(
        _packed(a), _packed(b), a_descale, b_descale, None if alpha is None else _scale("alpha", alpha), *options
    )


def scaled_fp4_mm(
    a: Tensor,
    b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    alpha: Scale,
    out_dtype: torch.dtype = torch.bfloat16,
    backend: str = "auto",
) -> Tensor:
    return _ops.scaled_fp4_mm(
        _packed(a), _packed(b), block_scale_a, block_scale_b, _scale("alpha", alpha), out_dtype, backend
    )


def fp8_blockscale_quantize(input: Tensor) -> Quantized:
    return _ops.fp8_blockscale_quantize(input)


def fp8_blockscale_gemm(
    input: Tensor,
    weight: Tensor,
    input_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    backend: str = "auto",
) -> Tensor:
    return _ops.fp8_blockscale_gemm(input, weight, input_scale, weight_scale, out_dtype, backend)


def fp8_blockscale_eligible(input: Tensor, weight: Tensor, out_dtype: torch.dtype = torch.bfloat16) -> bool:
    dtypes_fit = (input.dtype, weight.dtype, out_dtype) == (torch.bfloat16, torch.float8_e4m3fn, torch.bfloat16)
    return dtypes_fit and weight.ndim == 2 and weight.shape[0] % 64 == 0 and weight.shape[1] % 128 == 0


def _scale(name: str, value: Scale) -> Tensor:
    return value if isinstance(value, Tensor) else arguments.floats(name, value)


def _packed(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8) if getattr(codes, "dtype", None) == torch.float4_e2m1fn_x2 else codes
