"""The functions of `jaxattn.quant` on Torch tensors. They run under `torch.compile`.

Codes are uint8 or `float4_e2m1fn_x2`. A scalar scale may be a number or a tensor, and may stay on the host.
"""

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
    """The usual global scale, `448 * 6 / max(abs(a))`, or 1 where `a` is all 0.

    Args:
        a: The values, `[m, k]` or `[b, m, k]`.

    Returns:
        A float32 scalar, or `[b]` for a batch.
    """
    return _ops.nvfp4_global_scale(a)


def nvfp4_quantize(
    a: Tensor, global_scale: Scale, *, scale_layout: str = "128x4", do_shuffle: bool = False
) -> Quantized:
    """Quantise a matrix to NVFP4, with one e4m3 scale for each 16 values of a row.

    Args:
        a: The values, `[m, k]`, with `k` a multiple of 16.
        global_scale: A positive scalar that multiplies `a` on the way in.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.
        do_shuffle: Whether to reorder the rows for the `"trtllm"` products. It needs the `"128x4"` layout, and `m` a
            multiple of 32.

    Returns:
        The codes, `[m, k / 2]`, and the scales, `[padded m, padded k / 16]`.

    Examples:
        >>> import torch
        >>> from jaxattn.bridge import quant
        >>> codes, scales = quant.nvfp4_quantize(torch.full((2, 32), 3.0), 1.0)
        >>> quant.nvfp4_dequantize(codes, scales, 1.0).unique().tolist()
        [3.0]
    """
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
    """Decode NVFP4, as `code * scale / global_scale`.

    Args:
        codes: The codes, `[m, k / 2]` or `[b, m, k / 2]`.
        scales: Their scales, as the quantiser returned them.
        global_scale: What the quantiser was given: a scalar, or `[b]` for a batch.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.
        shuffled: Whether the quantiser had `do_shuffle`, which is then undone.
        dtype: The result's dtype.

    Returns:
        The values, `[m, k]` or `[b, m, k]`.
    """
    return _ops.nvfp4_dequantize(
        _packed(codes), scales, _scale("global_scale", global_scale), scale_layout, shuffled, dtype
    )


def nvfp4_batched_quantize(a: Tensor, global_scale: Scale, *, scale_layout: str = "128x4") -> Quantized:
    """`nvfp4_quantize` of each matrix of a batch.

    Args:
        a: The values, `[b, m, k]`, with `k` a multiple of 16.
        global_scale: A positive scalar, or `[b]`, that multiplies `a` on the way in.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.

    Returns:
        The codes, `[b, m, k / 2]`, and the scales, `[b, padded m, padded k / 16]`.
    """
    return _ops.nvfp4_batched_quantize(a, _scale("global_scale", global_scale), scale_layout)


def scaled_fp4_grouped_quantize(
    a: Tensor, mask: Tensor, global_scale: Scale, *, scale_layout: str = "128x4"
) -> Quantized:
    """`nvfp4_batched_quantize` of the first rows of each group. The other rows become zero bytes.

    Args:
        a: The values, `[b, m, k]`, with `k` a multiple of 16.
        mask: The number of real rows in each group, integers `[b]`.
        global_scale: A positive scalar, or `[b]`, that multiplies `a` on the way in.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.

    Returns:
        The codes, `[b, m, k / 2]`, and the scales, `[b, padded m, padded k / 16]`.
    """
    return _ops.scaled_fp4_grouped_quantize(
        a, torch.as_tensor(mask), _scale("global_scale", global_scale), scale_layout
    )


def silu_and_mul_scaled_nvfp4_experts_quantize(
    a: Tensor, mask: Tensor, global_scale: Scale, *, scale_layout: str = "128x4"
) -> Quantized:
    """`scaled_fp4_grouped_quantize` of `silu(a[..., :k]) * a[..., k:]`.

    Args:
        a: The gates and then the values, `[b, m, 2k]`, with `k` a multiple of 16.
        mask: The number of real rows in each group, integers `[b]`.
        global_scale: A positive scalar, or `[b]`, that multiplies the product on the way in.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.

    Returns:
        The codes, `[b, m, k / 2]`, and the scales, `[b, padded m, padded k / 16]`.
    """
    return _ops.silu_and_mul_scaled_nvfp4_experts_quantize(
        a, torch.as_tensor(mask), _scale("global_scale", global_scale), scale_layout
    )


def mxfp4_quantize(a: Tensor, *, scale_layout: str = "128x4") -> Quantized:
    """Quantise a matrix to MXFP4, with one power-of-two scale for each 32 values of a row.

    Args:
        a: The values, `[m, k]`, with `k` a multiple of 32.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.

    Returns:
        The codes, `[m, k / 2]`, and the scales, `[padded m, padded k / 32]`.
    """
    return _ops.mxfp4_quantize(a, scale_layout)


def mxfp4_dequantize(
    codes: Tensor, scales: Tensor, *, scale_layout: str = "128x4", dtype: torch.dtype = torch.float32
) -> Tensor:
    """Decode MXFP4, as `code * scale`.

    Args:
        codes: The codes, `[m, k / 2]` or `[b, m, k / 2]`.
        scales: Their scales, as the quantiser returned them.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.
        dtype: The result's dtype.

    Returns:
        The values, `[m, k]` or `[b, m, k]`.
    """
    return _ops.mxfp4_dequantize(_packed(codes), scales, scale_layout, dtype)


def swizzle_scales(scales: Tensor, scale_layout: str = "128x4") -> Tensor:
    """Put linear scales into a layout, padded with zero bytes.

    Args:
        scales: Linear scales, `[m, blocks]` or `[b, m, blocks]`.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.

    Returns:
        `[padded m, padded blocks]`, after any batch axis.
    """
    return _ops.swizzle_scales(scales, scale_layout)


def unswizzle_scales(scales: Tensor, rows: int, blocks: int, scale_layout: str = "128x4") -> Tensor:
    """The inverse of `swizzle_scales`.

    Args:
        scales: `[padded rows, padded blocks]`, after any batch axis.
        rows: The number of rows without padding.
        blocks: The number of scales in a row, without padding.
        scale_layout: The layout of the scales: `"128x4"`, `"8x4"` or `"linear"`.

    Returns:
        Linear scales, `[rows, blocks]` or `[b, rows, blocks]`.
    """
    return _ops.unswizzle_scales(scales, rows, blocks, scale_layout)


def nvfp4_block_scale_interleave(scales: Tensor) -> Tensor:
    """Put linear scales into the 128x4 layout, as one flat buffer.

    Args:
        scales: Linear scales, `[m, blocks]` or `[b, m, blocks]`.

    Returns:
        `[b * padded m * padded blocks]`.
    """
    return swizzle_scales(scales).reshape(-1)


def shuffle_rows(x: Tensor) -> Tensor:
    """Within each 32 rows, move row `r` to `8 * (r % 4) + r // 4`.

    Args:
        x: Codes, linear scales or values, `[n, k]` or `[b, n, k]`, with `n` a multiple of 32.

    Returns:
        A tensor of the same shape.
    """
    return _ops.shuffle_rows(_packed(x))


def unshuffle_rows(x: Tensor) -> Tensor:
    """The inverse of `shuffle_rows`.

    Args:
        x: Codes, linear scales or values, `[n, k]` or `[b, n, k]`, with `n` a multiple of 32.

    Returns:
        A tensor of the same shape.
    """
    return _ops.unshuffle_rows(_packed(x))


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
        backend: As in `jaxattn.quant.bmm_fp8`.

    Returns:
        The products, `[b, m, n]`.
    """
    return _ops.bmm_fp8(A, B, _scale("A_scale", A_scale), _scale("B_scale", B_scale), dtype, backend)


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
        backend: As in `jaxattn.quant.mm_fp4`.

    Returns:
        The product, `[m, n]`.
    """
    factor = None if alpha is None else _scale("alpha", alpha)
    return _ops.mm_fp4(
        _packed(a), _packed(b), a_descale, b_descale, factor, out_dtype, block_size, use_8x4_sf_layout, backend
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
        backend: As in `jaxattn.quant.scaled_fp4_mm`.

    Returns:
        The product, `[m, n]`.

    Examples:
        >>> import torch
        >>> from jaxattn.bridge import quant
        >>> codes, scales = quant.nvfp4_quantize(torch.full((2, 32), 3.0), 1.0)
        >>> quant.scaled_fp4_mm(codes, codes, scales, scales, 1.0).tolist()
        [[288.0, 288.0], [288.0, 288.0]]
    """
    return _ops.scaled_fp4_mm(
        _packed(a), _packed(b), block_scale_a, block_scale_b, _scale("alpha", alpha), out_dtype, backend
    )


def fp8_blockscale_quantize(input: Tensor) -> Quantized:
    """Quantise to e4m3, with one float32 scale for each 128 values of a row.

    Args:
        input: The values, `[m, k]`, with `k` a multiple of 128.

    Returns:
        e4m3 `[m, k]`, and the scales, `[m, k / 128]`.
    """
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
    """`input @ weight.T`, with the product of each run of 128 multiplied by its two scales.

    Args:
        input: e4m3 `[m, k]`, or bfloat16, which is quantised first.
        weight: e4m3 `[n, k]`, with `n` a multiple of 64 and `k` of 128.
        input_scale: float32 `[m, k / 128]`, for an e4m3 input only.
        weight_scale: float32 `[ceil(n / 128), k / 128]` or `[n, k / 128]`. It is required.
        out_dtype: The result's dtype.
        backend: As in `jaxattn.quant.fp8_blockscale_gemm`.

    Returns:
        The product, `[m, n]`.
    """
    return _ops.fp8_blockscale_gemm(input, weight, input_scale, weight_scale, out_dtype, backend)


def fp8_blockscale_eligible(input: Tensor, weight: Tensor, out_dtype: torch.dtype = torch.bfloat16) -> bool:
    """Whether vLLM's rule for `fp8_blockscale_gemm` holds.

    Args:
        input: `[m, k]`, which must be bfloat16.
        weight: `[n, k]`, which must be e4m3, with `n` a multiple of 64 and `k` of 128.
        out_dtype: The result's dtype, which must be bfloat16.
    """
    dtypes_fit = (input.dtype, weight.dtype, out_dtype) == (torch.bfloat16, torch.float8_e4m3fn, torch.bfloat16)
    return dtypes_fit and weight.ndim == 2 and weight.shape[0] % 64 == 0 and weight.shape[1] % 128 == 0


def _scale(name: str, value: Scale) -> Tensor:
    return value if isinstance(value, Tensor) else arguments.floats(name, value)


def _packed(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8) if getattr(codes, "dtype", None) == torch.float4_e2m1fn_x2 else codes
