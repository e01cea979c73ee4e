"""FlashInfer's quantisers and products, with the arguments and the result shapes of `jaxattn.bridge.quant`.

They need a GPU: a Blackwell for fp4, an Ada or later for `bmm_fp8`, and a Hopper for the block-scale product.
"""

from typing import Any

import torch
from torch import Tensor

from jaxattn.quant.common import one_of
from jaxattn.quant.layouts import SCALE_LAYOUTS, buffer_shape
from jaxattn.torch_backend import entry_points, probes
from jaxattn.torch_backend.entry_points import EntryPoint
from jaxattn.torch_backend.launch import dense
from jaxattn.torch_common import values

__all__ = [
    "bmm_fp8",
    "fp8_blockscale_eligible",
    "fp8_blockscale_gemm",
    "mm_fp4",
    "mxfp4_quantize",
    "nvfp4_batched_quantize",
    "nvfp4_block_scale_interleave",
    "nvfp4_quantize",
    "scaled_fp4_grouped_quantize",
    "scaled_fp4_mm",
    "scaled_fp8_mm",
    "silu_and_mul_scaled_nvfp4_experts_quantize",
]

type Scale = Tensor | float
type Quantized = tuple[Tensor, Tensor]

_SfLayout = EntryPoint("flashinfer", "SfLayout")
_nvfp4_quantize = EntryPoint("flashinfer", "nvfp4_quantize")
_bmm_fp8 = EntryPoint("flashinfer", "bmm_fp8")
_mm_fp4 = EntryPoint("flashinfer", "mm_fp4")


def nvfp4_quantize(
    a: Tensor, global_scale: Scale, *, scale_layout: str = "128x4", do_shuffle: bool = False
) -> Quantized:
    """Quantise a matrix to NVFP4, with one e4m3 scale for each 16 values of a row.

    Args:
        a: The values, `[m, k]`, with `k` a multiple of 16.
        global_scale: A positive scalar that multiplies `a` on the way in.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.
        do_shuffle: Whether to reorder the rows for the `"trtllm"` products. It needs the `"128x4"` layout, `m` a
            multiple of 128 and `k` of 64.

    Returns:
        The codes, `[m, k / 2]`, and the scales, `[padded m, padded k / 16]`.
    """
    layout = getattr(_SfLayout.resolve(), f"layout_{one_of('scale_layout', scale_layout, SCALE_LAYOUTS)}")
    if do_shuffle and (scale_layout != "128x4" or a.shape[0] % 128 or a.shape[1] % 64):
        raise NotImplementedError(
            f"FlashInfer's do_shuffle needs the 128x4 layout, m % 128 == 0 and k % 64 == 0; got {scale_layout!r} and "
            f"shape {tuple(a.shape)}. Use jaxattn.bridge.quant."
        )
    found = _nvfp4_quantize(dense(a), _scale("global_scale", global_scale, a), sfLayout=layout, do_shuffle=do_shuffle)
    return _as_ours(found, 16, scale_layout)


def mxfp4_quantize(a: Tensor, *, scale_layout: str = "128x4") -> Quantized:
    """Quantise a matrix to MXFP4, with one power-of-two scale for each 32 values of a row.

    Args:
        a: The values, `[m, k]`, with `k` a multiple of 32.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.

    Returns:
        The codes, `[m, k / 2]`, and the scales, `[padded m, padded k / 32]`.
    """
    swizzled = one_of("scale_layout", scale_layout, SCALE_LAYOUTS) != "linear"
    found = entry_points.fp4_quantize(
        dense(a),
        sf_vec_size=32,
        sf_use_ue8m0=True,
        is_sf_swizzled_layout=swizzled,
        is_sf_8x4_layout=scale_layout == "8x4",
    )
    return _as_ours(found, 32, scale_layout)


def nvfp4_batched_quantize(a: Tensor, global_scale: Scale) -> Quantized:
    """`nvfp4_quantize` of each matrix of a batch, in the 128x4 layout.

    Args:
        a: The values, `[b, m, k]`, with `k` a multiple of 16.
        global_scale: A positive scalar that multiplies `a` on the way in. FlashInfer has one for all matrices.

    Returns:
        The codes, `[b, m, k / 2]`, and the scales, `[b, padded m, padded k / 16]`.
    """
    found = entry_points.nvfp4_batched_quantize(dense(a), _scale("global_scale", global_scale, a))
    return _as_ours(found, 16, "128x4")


def scaled_fp4_grouped_quantize(a: Tensor, mask: Tensor, global_scale: Scale) -> Quantized:
    """`nvfp4_batched_quantize` of the first rows of each group. The other rows become zero bytes.

    Args:
        a: The values, `[b, m, k]`, with `k` a multiple of 16.
        mask: The number of real rows in each group, integers `[b]`.
        global_scale: A positive scalar, or `[b]`, that multiplies `a` on the way in.

    Returns:
        The codes, `[b, m, k / 2]`, and the scales, `[b, padded m, padded k / 16]`.
    """
    return _grouped(entry_points.scaled_fp4_grouped_quantize, a, mask, global_scale)


def silu_and_mul_scaled_nvfp4_experts_quantize(a: Tensor, mask: Tensor, global_scale: Scale) -> Quantized:
    """`scaled_fp4_grouped_quantize` of `silu(a[..., :k]) * a[..., k:]`.

    Args:
        a: The gates and then the values, `[b, m, 2k]`, with `k` a multiple of 16.
        mask: The number of real rows in each group, integers `[b]`.
        global_scale: A positive scalar, or `[b]`, that multiplies the product on the way in.

    Returns:
        The codes, `[b, m, k / 2]`, and the scales, `[b, padded m, padded k / 16]`.
    """
    return _grouped(entry_points.silu_and_mul_scaled_nvfp4_experts_quantize, a, mask, global_scale)


def nvfp4_block_scale_interleave(scales: Tensor) -> Tensor:
    """Put linear scales into the 128x4 layout, as one flat buffer.

    Args:
        scales: Linear scales, `[m, blocks]` or `[b, m, blocks]`.

    Returns:
        `[b * padded m * padded blocks]`.
    """
    return entry_points.nvfp4_block_scale_interleave(dense(scales.view(torch.uint8))).view(scales.dtype)


def bmm_fp8(
    A: Tensor, B: Tensor, A_scale: Scale, B_scale: Scale, dtype: torch.dtype = torch.bfloat16, backend: str = "auto"
) -> Tensor:
    """`(A @ B) * A_scale * B_scale`, for batches of fp8 matrices.

    Args:
        A: e4m3 or e5m2 `[b, m, k]`.
        B: e4m3 or e5m2 `[b, k, n]`, best column-major.
        A_scale: A scalar.
        B_scale: A scalar.
        dtype: The result's dtype.
        backend: The name of FlashInfer's kernel, or `"auto"`.

    Returns:
        The products, `[b, m, n]`.
    """
    scales = _scale("A_scale", A_scale, A), _scale("B_scale", B_scale, A)
    return _bmm_fp8(dense(A), _column_major(B), *scales, dtype, backend=backend)


def scaled_fp8_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Scale,
    scale_b: Scale,
    out_dtype: torch.dtype = torch.bfloat16,
    bias: Tensor | None = None,
) -> Tensor:
    """`(a @ b) * scale_a * scale_b + bias`, for two e4m3 matrices.

    Args:
        a: e4m3 `[m, k]`.
        b: e4m3 `[k, n]`, best column-major.
        scale_a: A scalar.
        scale_b: A scalar.
        out_dtype: The result's dtype.
        bias: `[n]`, added after rounding to `out_dtype`.

    Returns:
        The product, `[m, n]`.
    """
    for name, x in ("a", a), ("b", b):
        if x.dtype != torch.float8_e4m3fn:
            raise TypeError(f"{name}.dtype must be torch.float8_e4m3fn, got {x.dtype}")
    scales = _scale("scale_a", scale_a, a), _scale("scale_b", scale_b, a)
    (out,) = bmm_fp8(a[None], b[None], *scales, out_dtype, "cublas")
    return out if bias is None else (out + bias).to(out_dtype)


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
    """`alpha * (a @ b)`, on the decoded NVFP4 or MXFP4 operands.

    Args:
        a: Codes `[m, k / 2]`.
        b: Codes `[k / 2, n]`: the transpose of a quantised weight.
        a_descale: The scales of `a`, `[padded m, padded blocks]`.
        b_descale: The transpose of the weight's 128x4 scales, `[padded blocks, padded n]`.
        alpha: A scalar. For NVFP4, the reciprocal of the product of the two global scales.
        out_dtype: The result's dtype.
        block_size: 16 for NVFP4, or 32 for MXFP4.
        use_8x4_sf_layout: Whether `a_descale` is in the 8x4 layout, and not 128x4.
        backend: The name of FlashInfer's kernel, or `"auto"`. With `"trtllm"` the weight must be shuffled.

    Returns:
        The product, `[m, n]`.
    """
    blocks, layout = 2 * a.shape[1] // block_size, "8x4" if use_8x4_sf_layout else "128x4"
    a_scales = _buffer("a_descale", a_descale, buffer_shape(a.shape[0], blocks, layout))
    b_scales = _buffer("b_descale", b_descale.t(), buffer_shape(b.shape[1], blocks, "128x4"))
    return _mm_fp4(
        dense(a.view(torch.uint8)),
        _column_major(b.view(torch.uint8)),
        a_scales,
        b_scales.T,
        _scale("alpha", 1.0 if alpha is None else alpha, a),
        out_dtype,
        block_size=block_size,
        use_8x4_sf_layout=use_8x4_sf_layout,
        backend=backend,
        use_nvfp4=block_size == 16,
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
    """`alpha * (a @ b.T)`, for NVFP4 operands just as `nvfp4_quantize` returns them.

    Args:
        a: Codes `[m, k / 2]`.
        b: The weight's codes, `[n, k / 2]`.
        block_scale_a: The scales of `a`, `[padded m, padded k / 16]`.
        block_scale_b: The scales of `b`, `[padded n, padded k / 16]`.
        alpha: A scalar: the reciprocal of the product of the two global scales.
        out_dtype: The result's dtype.
        backend: The name of FlashInfer's kernel, or `"auto"`. With `"trtllm"` the weight must be shuffled, and if `m <=
            32` the scales of `a` are in the 8x4 layout.

    Returns:
        The product, `[m, n]`.
    """
    is_8x4 = backend == "trtllm" and len(a) <= 32
    return mm_fp4(a, b.T, block_scale_a, block_scale_b.t(), alpha, out_dtype, use_8x4_sf_layout=is_8x4, backend=backend)


def fp8_blockscale_eligible(input: Tensor, weight: Tensor, out_dtype: torch.dtype = torch.bfloat16) -> bool:
    """vLLM's whole rule for `fp8_blockscale_gemm`: the operands fit, and FlashInfer's kernel is there and turned on.

    Args:
        input: `[m, k]`, which must be bfloat16.
        weight: `[n, k]`, which must be e4m3, with `n` a multiple of 64 and `k` of 128.
        out_dtype: The result's dtype, which must be bfloat16.
    """
    dtypes_fit = (input.dtype, weight.dtype, out_dtype) == (torch.bfloat16, torch.float8_e4m3fn, torch.bfloat16)
    shape_fits = weight.ndim == 2 and weight.shape[0] % 64 == 0 and weight.shape[1] % 128 == 0
    return dtypes_fit and shape_fits and probes.is_flashinfer_fp8_blockscale_gemm_supported()


def fp8_blockscale_gemm(
    input: Tensor,
    weight: Tensor,
    input_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`input @ weight.T`, with the product of each run of 128 multiplied by its two scales.

    Args:
        input: e4m3 `[m, k]`, or bfloat16, which is quantised first.
        weight: e4m3 `[n, k]`, with `n` a multiple of 64 and `k` of 128.
        input_scale: float32 `[m, k / 128]`, for an e4m3 input only.
        weight_scale: float32 `[ceil(n / 128), k / 128]`. FlashInfer cannot honour a scale for each row.
        out_dtype: The result's dtype, which must be bfloat16.

    Returns:
        The product, `[m, n]`.
    """
    (m, k), n = input.shape, len(weight)
    # FlashInfer accepts both of these, but its kernel stores bfloat16 and reads one scale for each 128 rows.
    if out_dtype != torch.bfloat16:
        raise NotImplementedError(f"FlashInfer's out_dtype is bfloat16, got {out_dtype}; use jaxattn.bridge.quant")
    if weight_scale is not None and len(weight_scale) == n:
        raise NotImplementedError("FlashInfer cannot honour a weight_scale for each row; use jaxattn.bridge.quant")
    if input_scale is not None:
        if input_scale.shape != (m, k // 128):
            raise ValueError(f"input_scale must have shape {(m, k // 128)}, got {tuple(input_scale.shape)}")
        # Whatever the strides say, the kernel reads these column-major, with each column padded to 16 bytes.
        input_scale = torch.nn.functional.pad(input_scale.T, (0, -m % 4)).contiguous().T[:m]
    weight_scale = None if weight_scale is None else dense(weight_scale)
    return entry_points.fp8_blockscale_gemm_sm90(
        dense(input), dense(weight), input_scale, weight_scale, out_dtype=out_dtype
    )


def _scale(name: str, value: Scale, beside: Tensor, count: int = 1) -> Tensor:
    if not isinstance(value, Tensor):  # filled on the device: a copy from the host would wait, and break a CUDA graph
        return torch.full((count,), value, dtype=torch.float32, device=beside.device)
    scale = values.beside(value, beside.device).float().reshape(-1)
    if len(scale) not in (1, count):
        raise ValueError(f"{name} must have {' or '.join(map(str, {1, count}))} elements, got {len(scale)}")
    return scale.expand(count).contiguous()


def _column_major(x: Tensor) -> Tensor:
    """FlashInfer's kernels take the address, and do not look at the strides."""
    return dense(x.mT).mT


def _buffer(name: str, scales: Tensor, shape: tuple[int, int]) -> Tensor:
    if scales.shape not in (shape, (shape[0] * shape[1],)):
        raise ValueError(
            f"{name} must hold a buffer of {shape[0]} rows of {shape[1]} scales, got {tuple(scales.shape)}"
        )
    return dense(scales.view(torch.uint8)).view(shape)


def _as_ours(found: Quantized, block: int, layout: str) -> Quantized:
    codes, scales = found
    *batch, rows, width = codes.shape
    shape = (*batch, *buffer_shape(rows, 2 * width // block, layout))
    return codes.view(torch.uint8), scales.view(torch.uint8).view(shape)


def _grouped(quantize: Any, a: Tensor, mask: Tensor, global_scale: Scale) -> Quantized:
    mask = values.beside(torch.as_tensor(mask), a.device).int().contiguous()
    codes, scales = quantize(dense(a), mask, _scale("global_scale", global_scale, a, len(a)))
    # FlashInfer returns permuted views, and leaves masked rows and padding unwritten.
    codes, scales = codes.permute(2, 0, 1), scales.view(torch.uint8).permute(5, 2, 4, 0, 1, 3)
    _, m, width = codes.shape
    _, row_tiles, column_tiles, *_ = scales.shape
    live = torch.arange(row_tiles * 128, device=a.device) < mask.clamp(max=m)[:, None]
    real = torch.arange(column_tiles * 4, device=a.device) < width // 8
    written = live.view(len(a), row_tiles, 1, 4, 32, 1).transpose(3, 4) & real.view(column_tiles, 1, 1, 4)
    return _as_ours(((codes * live[:, :m, None]).contiguous(), (scales * written).contiguous()), 16, "128x4")
