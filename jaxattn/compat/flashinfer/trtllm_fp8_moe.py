"""FlashInfer's TRT-LLM calls for a layer of fp8 experts."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.compat.common import only_defaults
from jaxattn.compat.flashinfer import moe_operands as operands
from jaxattn.compat.flashinfer.moe_enums import ActivationType, Fp8QuantizationType, WeightLayout, meaning
from jaxattn.compat.flashinfer.moe_operands import FP8_BLOCK
from jaxattn.compat.flashinfer.trtllm_experts import TrtllmLayer, pick, refuse_shared_experts
from jaxattn.core import checks, fp8, rules
from jaxattn.moe import QuantizedWeights
from jaxattn.quant.common import BF16, F16, F32, U8


@only_defaults("routing_replay_out valid_hidden_size valid_intermediate_size")
def trtllm_fp8_block_scale_moe(
    routing_logits: Any,
    routing_bias: Any,
    hidden_states: Any,
    hidden_states_scale: Any,
    gemm1_weights: Any,
    gemm1_weights_scale: Any,
    gemm2_weights: Any,
    gemm2_weights_scale: Any,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = Fp8QuantizationType.DeepSeekFp8,
    num_fused_shared_experts: int | None = None,
    activation_type: int = ActivationType.Swiglu.value,
    norm_topk_prob: bool = True,
    routing_replay_out: Any = None,
    gemm1_alpha: Any = None,
    gemm1_beta: Any = None,
    gemm1_clamp_limit: Any = None,
    output: Any = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    *,
    gemm1_bias: Any = None,
    gemm2_bias: Any = None,
    workspace_buffer: Any = None,
) -> Any:
    """Route the tokens, and run this rank's experts, whose fp8 weights have a scale for each block of 128 by 128.

    `enable_pdl`, `tune_max_num_tokens` and `workspace_buffer` are accepted and not needed. Any other argument that is
    not listed below is refused unless it is at its default.

    Args:
        routing_logits: The router's logits, `[T, num_experts]`.
        routing_bias: What is added for the choice alone, `[num_experts]`, or None. As in FlashInfer's kernels, only the
            methods 2, 7, 11 and 12 read it. The last two need it.
        hidden_states: The tokens, `[T, H]`, in e4m3, bfloat16 or float16. Once scaled, they are rounded to bfloat16.
        hidden_states_scale: Their scales, **transposed**, as float32 `[H / 128, T]`.
        gemm1_weights: The up projections and then the gates, as e4m3 `[E, 2I, H]`, or `[E, I, H]` for `Relu2`.
        gemm1_weights_scale: Their scales, as float32 `[E, 2I / 128, H / 128]`.
        gemm2_weights: The down projections, as e4m3 `[E, H, I]`.
        gemm2_weights_scale: Their scales, as float32 `[E, H / 128, I / 128]`.
        num_experts: The number of experts on all ranks.
        top_k: The number of experts that a token picks.
        n_group: The number of equal runs that the experts form, or None. Only method 2 reads it.
        topk_group: The number of best runs within which a token picks.
        intermediate_size: `I`.
        local_expert_offset: The id of this rank's first expert. It may be traced. Other ranks' picks add nothing.
        local_num_experts: `E`.
        routed_scaling_factor: A factor of the picks' weights, or None. Only the methods 2, 7, 11 and 12 read it.
        routing_method_type: A `RoutingMethodType`. The weights are rounded to bfloat16, and weigh the experts' results.
        use_shuffled_weight: Whether each matrix went through `shuffle_matrix_a(w, 64)`. Its scales stay as they were.
        weight_layout: `MajorK`, or `BlockMajorK` for `[E, columns / 128, rows, 128]`, which is **copied in each call**.
        do_finalize: Whether to add up each token's picks.
        activation_type: `Swiglu`, `Geglu`, which is approximated by a tanh, or `Relu2`.
        norm_topk_prob: Whether method 6 divides the weights by their sum. No other method reads it.
        gemm1_alpha: `alpha` in `g * sigmoid(alpha * g) * (u + beta)`, `[E]`.
        gemm1_beta: `beta` there, `[E]`.
        gemm1_clamp_limit: What `g` is first clamped to from above, and `u` from both sides, `[E]`.
        output: An array like the result, which is checked and not written to.
        gemm1_bias: What is added to the first product, `[E, 2I]`, in the order in which the rows are stored.
        gemm2_bias: What is added to the second, `[E, H]`, likewise.

    Returns:
        The result, as bfloat16 `[T, H]`. Without `do_finalize` it is a list of each pick's result, as bfloat16
        `[T * top_k, H]`; the picks' weights, as bfloat16 `[T, top_k]`; and each pick's row in the first, `[T * top_k]`,
        which is -1 for another rank's pick.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> x, w1, w2 = (jnp.ones(shape, jnp.float8_e4m3fn) for shape in [(1, 128), (1, 256, 128), (1, 128, 128)])
        >>> scale, w1_scale = jnp.full((1, 1), 1 / 128), jnp.array([[[3.0], [1.0]]])
        >>> out = flashinfer.trtllm_fp8_block_scale_moe(
        ...     jnp.zeros((1, 1)), None, x, scale, w1, w1_scale, w2, scale[None], 1, 1, None, None, 128, 0, 1, None
        ... )
        >>> float(out[0, 0])  # 3 * silu(1)
        2.1875
    """
    meaning("fp8_quantization_type", fp8_quantization_type, {Fp8QuantizationType.DeepSeekFp8: None})
    refuse_shared_experts(num_fused_shared_experts)
    x = checks.tensor("hidden_states", hidden_states, "T, H", (fp8.E4M3, BF16, F16))
    layer = TrtllmLayer.checked(local_num_experts, x.shape[1], intermediate_size, activation_type)
    layer.require_multiples(FP8_BLOCK)
    shape = layer.hidden // FP8_BLOCK, len(x)
    scales = operands.shaped("hidden_states_scale", hidden_states_scale, "H / 128, T", shape, [F32])
    if meaning("weight_layout", weight_layout, {WeightLayout.MajorK: False, WeightLayout.BlockMajorK: True}):
        gemm1_weights, gemm2_weights = _by_row("gemm1_weights", gemm1_weights), _by_row("gemm2_weights", gemm2_weights)
    w1, w2 = layer.matrices(gemm1_weights, gemm2_weights, fp8.E4M3)
    shuffle = 16 if rules.flag("use_shuffled_weight", use_shuffled_weight) else None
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
    results = layer.run(
        (x.astype(F32) * jnp.repeat(scales.T, FP8_BLOCK, axis=1)).astype(BF16),
        operands.fp8_block_weights("gemm1_weights_scale", w1, gemm1_weights_scale, shuffle),
        operands.fp8_block_weights("gemm2_weights_scale", w2, gemm2_weights_scale, shuffle),
        picks,
        order="up_gate",
        do_finalize=do_finalize,
        output=output,
        **layer.settings(gemm1_bias, gemm2_bias, gemm1_alpha, gemm1_beta, gemm1_clamp_limit),
    )
    return results[0] if do_finalize else results


def _by_row(name: str, w: Any) -> jax.Array:
    """Undo `convert_to_block_layout`, on bytes, which XLA does not widen to move them."""
    axes = "E, columns / 128, rows, 128"
    w = checks.tensor(name, w, axes, [fp8.E4M3])
    count, blocks, rows, block = w.shape
    if block != FP8_BLOCK:
        raise ValueError(f"{name} must have shape [{axes}] in the BlockMajorK layout, got {w.shape}")
    return w.view(U8).swapaxes(1, 2).reshape(count, rows, blocks * block).view(fp8.E4M3)


@only_defaults("routing_replay_out gemm1_clamp_limit")
def trtllm_fp8_per_tensor_scale_moe(
    routing_logits: Any,
    routing_bias: Any,
    hidden_states: Any,
    gemm1_weights: Any,
    output1_scales_scalar: Any,
    output1_scales_gate_scalar: Any,
    gemm2_weights: Any,
    output2_scales_scalar: Any,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    use_routing_scales_on_input: bool,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    activation_type: int = ActivationType.Swiglu.value,
    norm_topk_prob: bool = True,
    routing_replay_out: Any = None,
    output: Any = None,
    gemm1_clamp_limit: Any = None,
    workspace_buffer: Any = None,
) -> Any:
    """Route the tokens, and run this rank's experts, whose shuffled fp8 weights have one scale each.

    With `u` and `g` the products of the stored values, an expert gives `c2 * w2 @ (cu * u * act(cg * g))`, or for
    `Relu2`, `c2 * w2 @ (cu * act(cg * u))`. What `w2` multiplies is not rounded to fp8.

    `routing_replay_out` and `gemm1_clamp_limit` are refused. The arguments that are not listed below, and the result,
    are those of `trtllm_fp8_block_scale_moe`.

    Args:
        hidden_states: The tokens, `[T, H]`, in e4m3, bfloat16 or float16.
        gemm1_weights: The up projections and then the gates, as e4m3 `[E, 2I, H]`, each expert's after
            `reorder_rows_for_gated_act_gemm` and `shuffle_matrix_a(w, 128)`. For `Relu2` they are only shuffled.
        output1_scales_scalar: `cu`, `[E]`.
        output1_scales_gate_scalar: `cg`, `[E]`, which is positive.
        gemm2_weights: The down projections, as e4m3 `[E, H, I]`, each after `shuffle_matrix_a(w, 128)`.
        output2_scales_scalar: `c2`, `[E]`.
        use_routing_scales_on_input: Whether a pick's weight multiplies the expert's input instead of its result, as in
            Llama 4. Without `do_finalize`, the picks' results have then been weighed already.
    """
    x = checks.tensor("hidden_states", hidden_states, "T, H", (fp8.E4M3, BF16, F16))
    layer = TrtllmLayer.checked(local_num_experts, x.shape[1], intermediate_size, activation_type)
    layer.require_multiples(32)
    w1, w2 = layer.matrices(gemm1_weights, gemm2_weights, fp8.E4M3)
    scale_in, scale_out = layer.weight_scales(
        operands.per_expert("output1_scales_scalar", output1_scales_scalar, layer.count),
        operands.per_expert("output1_scales_gate_scalar", output1_scales_gate_scalar, layer.count, positive=True),
        operands.per_expert("output2_scales_scalar", output2_scales_scalar, layer.count),
    )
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
    results = layer.run(
        x.astype(BF16) if x.dtype == fp8.E4M3 else x,
        QuantizedWeights.fp8(w1, scale_in, shuffle=32),
        QuantizedWeights.fp8(w2, scale_out, shuffle=32),
        picks,
        order="up_gate_interleaved",
        do_finalize=do_finalize,
        output=output,
        weigh_input=rules.flag("use_routing_scales_on_input", use_routing_scales_on_input),
    )
    return results[0] if do_finalize else results
