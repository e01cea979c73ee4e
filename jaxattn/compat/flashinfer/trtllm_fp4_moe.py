"""FlashInfer's TRT-LLM call for a layer of NVFP4 or MXFP4 experts."""

from typing import Any

import jax

from jaxattn.compat.common import only_defaults
from jaxattn.compat.flashinfer import moe_operands as operands
from jaxattn.compat.flashinfer.moe_enums import ActivationType, SfLayout, meaning
from jaxattn.compat.flashinfer.trtllm_experts import TrtllmLayer, in_model_units, pick, refuse_shared_experts
from jaxattn.core import checks, fp8
from jaxattn.quant import e2m1
from jaxattn.quant.common import BF16, E8M0, U8


@only_defaults(
    "per_token_scale routing_replay_out valid_hidden_size valid_intermediate_size nvfp4_4over6 localized_weights "
    "localized_streams localized_sm_count fc2_input_out"
)
def trtllm_fp4_block_scale_moe(
    routing_logits: Any,
    routing_bias: Any,
    hidden_states: Any,
    hidden_states_scale: Any,
    gemm1_weights: Any,
    gemm1_weights_scale: Any,
    gemm1_bias: Any,
    gemm1_alpha: Any,
    gemm1_beta: Any,
    gemm1_clamp_limit: Any,
    gemm2_weights: Any,
    gemm2_weights_scale: Any,
    gemm2_bias: Any,
    output1_scale_scalar: Any,
    output1_scale_gate_scalar: Any,
    output2_scale_scalar: Any,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    activation_type: int = ActivationType.Swiglu.value,
    per_token_scale: Any = None,
    output: Any = None,
    tune_max_num_tokens: int = 8192,
    norm_topk_prob: bool = True,
    routing_replay_out: Any = None,
    num_fused_shared_experts: int | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    hidden_states_scale_layout: int | None = None,
    workspace_buffer: Any = None,
    nvfp4_4over6: Any = None,
    localized_weights: Any = None,
    localized_streams: Any = None,
    localized_sm_count: int | None = None,
    fc2_input_out: Any = None,
) -> list[jax.Array]:
    """Route the tokens, and run this rank's experts, whose shuffled weights are NVFP4 or MXFP4.

    Let `u` and `g` be the products with their block scales, plus their biases, and then clamped. An expert gives
    `c2 * (w2 @ h + gemm2_bias)`, with `h = cu * (u + beta) * cg * g * sigmoid(alpha * cg * g)`. So the biases, `beta`
    and the limit are in **raw units**: divide the model's by `cg`, and its second bias by `c2`. For `Relu2`, `h` is
    `cu * act(cg * u)`. `h` is not rounded to fp4 or fp8.

    The arguments that are not listed below are those of `trtllm_fp8_block_scale_moe`. Any that it lacks is
    refused unless it is at its default.

    Args:
        hidden_states: The tokens: bfloat16 `[T, H]`, MXFP8 as e4m3 `[T, H]`, or NVFP4 as uint8 `[T, H / 2]`.
        hidden_states_scale: Their **linear** block scales, `[T, H / 32]` or `[T, H / 16]`, or flat. None for bfloat16.
        gemm1_weights: The codes of the up projections and then the gates, as uint8 `[E, 2I, H / 2]`, each after
            `reorder_rows_for_gated_act_gemm` and `shuffle_matrix_a(w, 128)`. For `Relu2` they are only shuffled.
        gemm1_weights_scale: Their block scales, as uint8 or fp8 `[E, ...]`, reordered likewise and after
            `shuffle_matrix_sf_a(scales, 128)`. One for each 16 values means NVFP4, and one for each 32 MXFP4.
        gemm1_bias: `[E, 2I]`, in the order in which the rows are stored, or None.
        gemm1_alpha: `alpha`, `[E]`, or None.
        gemm1_beta: `beta`, `[E]`, or None.
        gemm1_clamp_limit: What `g` is clamped to from above, and `u` from both sides, `[E]`, or None.
        gemm2_weights: The codes of the down projections, as uint8 `[E, H, I / 2]`, after `shuffle_matrix_a(w, 128)`.
        gemm2_weights_scale: Their block scales, after `shuffle_matrix_sf_a(scales, 128)`.
        gemm2_bias: `[E, H]`, in the order in which the rows are stored, or None.
        output1_scale_scalar: `cu`, `[E]`. None stands for 1, as it does for the next two.
        output1_scale_gate_scalar: `cg`, `[E]`, which is positive.
        output2_scale_scalar: `c2`, `[E]`.
        hidden_states_scale_layout: None or `SfLayout.layout_linear`.

    Returns:
        A list of the result, as bfloat16 `[T, H]`. Without `do_finalize` it has the same three arrays as
        `trtllm_fp8_block_scale_moe` returns.
    """
    refuse_shared_experts(num_fused_shared_experts)
    if hidden_states_scale_layout is not None:
        meaning("hidden_states_scale_layout", hidden_states_scale_layout, {SfLayout.layout_linear: None})
    x = checks.tensor("hidden_states", hidden_states, "T, H", (BF16, fp8.E4M3, U8))
    if x.dtype != BF16:
        x = operands.block_scaled_input("hidden_states", x, "hidden_states_scale", hidden_states_scale, "linear")
    elif hidden_states_scale is not None:
        raise ValueError("hidden_states_scale must be None, since hidden_states is bfloat16")
    layer = TrtllmLayer.checked(local_num_experts, x.shape[1], intermediate_size, activation_type)
    layer.require_multiples(128)
    w1, w2 = layer.matrices(gemm1_weights, gemm2_weights, U8, per_element=2)
    # FlashInfer's callers view MXFP4's scales as e4m3 too, so only their number tells the formats apart.
    w1_scales = operands.as_bytes("gemm1_weights_scale", gemm1_weights_scale, (U8, fp8.E4M3, E8M0))
    block = e2m1.MX_BLOCK if w1_scales.size * e2m1.MX_BLOCK == 2 * w1.size else e2m1.NV_BLOCK

    def scalar(name: str, value: Any, *, positive: bool = False) -> jax.Array:
        return operands.per_expert(name, 1.0 if value is None else value, layer.count, positive=positive)

    cg = scalar("output1_scale_gate_scalar", output1_scale_gate_scalar, positive=True)
    c2 = scalar("output2_scale_scalar", output2_scale_scalar)
    scale_in, scale_out = layer.weight_scales(scalar("output1_scale_scalar", output1_scale_scalar), cg, c2)
    picks = pick(
        routing_logits,
        routing_bias,
        num_tokens=len(x),
        num_experts=num_experts,
        top_k=top_k,
        n_group=n_group,
        topk_group=topk_group,
        local_expert_offset=local_expert_offset,
        routed_scaling_factor=routed_scaling_factor,
        routing_method_type=routing_method_type,
        norm_topk_prob=norm_topk_prob,
    )
    return layer.run(
        x,
        operands.fp4_weights("gemm1_weights_scale", w1, w1_scales, block, scale_in, shuffle=32),
        operands.fp4_weights("gemm2_weights_scale", w2, gemm2_weights_scale, block, scale_out, shuffle=32),
        picks,
        order="up_gate_interleaved",
        do_finalize=do_finalize,
        output=output,
        **in_model_units(layer.settings(gemm1_bias, gemm2_bias, gemm1_alpha, gemm1_beta, gemm1_clamp_limit), cg, c2),
    )
