"""`flashinfer.fused_moe`."""

from jaxattn.compat.flashinfer.cutlass_moe import cutlass_fused_moe
from jaxattn.compat.flashinfer.moe_enums import ActivationType, Fp8QuantizationType, RoutingMethodType, WeightLayout
from jaxattn.compat.flashinfer.moe_shuffles import convert_to_block_layout, reorder_rows_for_gated_act_gemm
from jaxattn.compat.flashinfer.trtllm_fp4_moe import trtllm_fp4_block_scale_moe
from jaxattn.compat.flashinfer.trtllm_fp8_moe import trtllm_fp8_block_scale_moe, trtllm_fp8_per_tensor_scale_moe

__all__ = [
    "ActivationType",
    "Fp8QuantizationType",
    "RoutingMethodType",
    "WeightLayout",
    "convert_to_block_layout",
    "cutlass_fused_moe",
    "reorder_rows_for_gated_act_gemm",
    "trtllm_fp4_block_scale_moe",
    "trtllm_fp8_block_scale_moe",
    "trtllm_fp8_per_tensor_scale_moe",
]
