"""fp8 and fp4 formats and matrix products, on the same bytes as FlashInfer's.

The quantisers take bfloat16, float16 or float32, and the products give one of those. fp4 codes are uint8, two to a byte
with the first in the low half. Their block scales are uint8 too, in one of three layouts: `"linear"` is
`[rows, blocks]`, and `"128x4"` and `"8x4"` are tiled, with the rows padded to a multiple of 128 or 8 and the blocks to
one of 4.
"""

from jaxattn.quant.blockscale import fp8_blockscale_eligible, fp8_blockscale_gemm, fp8_blockscale_quantize
from jaxattn.quant.fp4 import (
    mxfp4_dequantize,
    mxfp4_quantize,
    nvfp4_batched_quantize,
    nvfp4_dequantize,
    nvfp4_global_scale,
    nvfp4_quantize,
    scaled_fp4_grouped_quantize,
    silu_and_mul_scaled_nvfp4_experts_quantize,
)
from jaxattn.quant.fp4_products import mm_fp4, scaled_fp4_mm
from jaxattn.quant.fp8_products import bmm_fp8, scaled_fp8_mm
from jaxattn.quant.layouts import (
    nvfp4_block_scale_interleave,
    shuffle_rows,
    swizzle_scales,
    unshuffle_rows,
    unswizzle_scales,
)

__all__ = [
    "bmm_fp8",
    "fp8_blockscale_eligible",
    "fp8_blockscale_gemm",
    "fp8_blockscale_quantize",
    "mm_fp4",
    "mxfp4_dequantize",
    "mxfp4_quantize",
    "nvfp4_batched_quantize",
    "nvfp4_block_scale_interleave",
    "nvfp4_dequantize",
    "nvfp4_global_scale",
    "nvfp4_quantize",
    "scaled_fp4_grouped_quantize",
    "scaled_fp4_mm",
    "scaled_fp8_mm",
    "shuffle_rows",
    "silu_and_mul_scaled_nvfp4_experts_quantize",
    "swizzle_scales",
    "unshuffle_rows",
    "unswizzle_scales",
]
