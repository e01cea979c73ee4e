"""The TRT-LLM calls for experts and their shuffles, against worked examples, float64 and FlashInfer's references."""

import jax
import numpy as np
import pytest

from jaxattn.compat import flashinfer as ours
from tests.cases import BF16, E4M3, F32
from tests.compat.moe_cases import (
    EXPERTS,
    HIDDEN,
    INNER,
    ROUNDED_ONCE,
    TOKENS,
    activate,
    assert_rows_close,
    flashinfer,
    jitted,
    mixture,
    operand,
    references,
    shuffled,
    swizzled,
    tensor,
    uniform,
    weights_of,
)

FIRST, LOGITS = 2, uniform(-2, 2, TOKENS, 8)
ROUTE = {
    "routing_logits": LOGITS,
    "routing_bias": None,
    "num_experts": 8,
    "top_k": 3,
    "n_group": None,
    "topk_group": None,
    "intermediate_size": INNER,
    "local_expert_offset": np.array(FIRST),
    "local_num_experts": EXPERTS,
    "routed_scaling_factor": None,
    "routing_method_type": 5,
}
IDS = np.argsort(-LOGITS)[:, :3]
WEIGHTS = np.take_along_axis(LOGITS, IDS, 1).astype(BF16).astype(np.float64)
CU, CG, C2 = uniform(0.5, 2), uniform(0.03, 0.1), uniform(0.1, 0.3)


def block_call(**options):
    x, (w1, w2) = operand("fp8", TOKENS, HIDDEN), weights_of("fp8 blocks")
    scales = np.exp2(np.arange(2 * TOKENS).reshape(2, TOKENS) % 3 - 1).astype(F32)
    given = {"hidden_states": x.stored, "hidden_states_scale": scales, "gemm1_weights": w1.stored}
    given |= {"gemm1_weights_scale": w1.scales, "gemm2_weights": w2.stored, "gemm2_weights_scale": w2.scales}
    return ROUTE | given | options, x.exact * scales.T.repeat(128, 1), w1.exact, w2.exact


def per_tensor_call(gated=True, **options):
    x, (w1, w2) = operand("fp8", TOKENS, HIDDEN), weights_of("fp8", gated)
    given = {"hidden_states": x.stored, "use_routing_scales_on_input": False}
    given |= {"gemm1_weights": shuffled(w1.stored, alternate=gated), "gemm2_weights": shuffled(w2.stored)}
    given |= {"output1_scales_scalar": CU, "output1_scales_gate_scalar": CG, "output2_scales_scalar": C2}
    return ROUTE | given | options, x.exact, w1.exact, w2.exact


def fp4_call(kind="nvfp4", tokens="bf16", gated=True, **options):
    x, (w1, w2) = operand(tokens, TOKENS, HIDDEN), weights_of(kind, gated)
    given = dict.fromkeys(["gemm1_bias", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "gemm2_bias"])
    given |= {"hidden_states": x.stored, "hidden_states_scale": None if x.scales is None else x.scales.view(E4M3)}
    for name, w, alternate in ("gemm1_weights", w1, gated), ("gemm2_weights", w2, False):
        given[name] = shuffled(w.stored, alternate=alternate)
        given[f"{name}_scale"] = swizzled(shuffled(w.scales, alternate=alternate)).view(E4M3)
    given |= {"output1_scale_scalar": CU, "output1_scale_gate_scalar": CG, "output2_scale_scalar": C2}
    return ROUTE | given | options, x.exact, w1.exact, w2.exact


def scaled_expert(w1, w2, activation="swiglu"):
    def expert(e, x):
        inner = w1[e] @ x
        if activation == "relu2":
            return C2[e] * w2[e] @ (CU[e] * activate(CG[e] * inner, activation))
        return C2[e] * w2[e] @ activate(inner * np.repeat([CU[e], CG[e]], INNER), activation)

    return expert


def in_torch(given):
    return {name: tensor(x) if np.ndim(x) else x for name, x in given.items()}


@pytest.mark.parametrize(
    "name", ["RoutingMethodType", "ActivationType", "WeightLayout", "Fp8QuantizationType", "SfLayout"]
)
def test_the_enums_are_flashinfers(name):
    mine, theirs = ({x.name: x.value for x in getattr(module, name)} for module in (ours, flashinfer.tllm_enums))
    assert mine == theirs


def test_the_shuffles_are_flashinfers():
    x = np.random.default_rng(0).integers(0, 256, (128, 6), np.uint8)
    for name, *options in [
        ("reorder_rows_for_gated_act_gemm",),
        ("shuffle_matrix_a", 64),
        ("shuffle_matrix_a", 128),
        ("convert_to_block_layout", 2),
    ]:
        theirs = getattr(flashinfer, name, None) or getattr(flashinfer.fused_moe, name)
        np.testing.assert_array_equal(getattr(ours, name)(x, *options), theirs(tensor(x), *options))
    np.testing.assert_array_equal(ours.shuffle_matrix_sf_a(x, 128), swizzled(shuffled(x[None])).ravel())
    rows = ours.shuffle_matrix_a(ours.reorder_rows_for_gated_act_gemm(np.arange(64, dtype=np.uint8)[:, None]), 128)
    assert rows[:18, 0].tolist() == [*range(0, 16, 2), *range(32, 48, 2), 1, 3]
    with pytest.raises(ValueError, match="axis 0 of input_tensor must be a multiple of 32"):
        ours.shuffle_matrix_a(x[:16], 128)


@pytest.mark.parametrize(
    ("method", "options", "picks"),
    [
        (0, {}, {0: 0.4153, 6: 0.2519}),
        (1, {"norm_topk_prob": False}, {0: 0.6225, 6: 0.3775}),
        (2, {}, {3: 1.0352, 0: 1.4648}),
        (2, {"n_group": 2, "topk_group": 1, "top_k": 3}, {3: 0.6965, 0: 0.9855, 2: 0.8180}),
        (3, {"top_k": 1}, {0: 0.8808}),
        (4, {}, {0: 0.6225, 6: 0.3775}),
        (5, {}, {0: 2, 6: 1.5}),
        (6, {}, {0: 0.5186, 6: 0.4814}),
        (6, {"norm_topk_prob": False}, {0: 0.8808, 6: 0.8176}),
        (7, {"n_group": 2, "topk_group": 1, "top_k": 3}, {3: 0.6705, 0: 0.9488, 6: 0.8807}),
        (8, {}, {0: 0.8808, 6: 0.8176}),
        (9, {}, {0: 0.8808, 6: 0.8176}),
        (11, {}, {0: 2.5 * 0.5186, 6: 2.5 * 0.4814}),
        (12, {}, {0: 2.5 * 0.8808, 6: 2.5 * 0.8176}),
        (12, {"routing_bias": 4 * np.eye(8, dtype=F32)[3]}, {3: 2.5 * 0.6225, 0: 2.5 * 0.8808}),
    ],
)
def test_routing_methods(method, options, picks):
    """Expert `e` writes only to column `e`, and gives 32 * silu(32), which is 1024."""
    w2 = shuffled(np.eye(32)[:8, :, None] * np.eye(32)[0]).astype(E4M3)
    given = ROUTE | {"routing_logits": np.array([[2, -1, 1, 0.5, 0, -2, 1.5, -3]], F32), "routing_method_type": method}
    given |= {
        "routing_bias": 0.3 * np.eye(8, dtype=F32)[3],
        "routed_scaling_factor": 2.5,
        "n_group": 4,
        "topk_group": 2,
    }
    given |= {"top_k": 2, "intermediate_size": 32, "local_expert_offset": 0, "local_num_experts": 8}
    out = ours.trtllm_fp8_per_tensor_scale_moe(
        hidden_states=np.ones((1, 32), E4M3),
        gemm1_weights=np.ones((8, 64, 32), E4M3),
        gemm2_weights=w2,
        output1_scales_scalar=1.0,
        output1_scales_gate_scalar=1.0,
        output2_scales_scalar=1 / 1024,
        use_routing_scales_on_input=False,
        **given | options,
    )
    want = np.array([picks.get(e, 0) for e in range(32)]).astype(BF16)
    np.testing.assert_array_equal(np.asarray(out, F32)[0], want.astype(F32))


def test_the_block_calls_worked_example():
    x, w1, w2 = (np.ones(shape, E4M3) for shape in [(1, 128), (1, 256, 128), (1, 128, 128)])
    scale, w1_scale = np.full((1, 1), 1 / 128, F32), np.array([[[3], [1]]], F32)
    arrays = np.zeros((1, 1), F32), None, x, scale, w1, w1_scale, w2, scale[None]
    out = jax.jit(lambda *arrays: ours.trtllm_fp8_block_scale_moe(*arrays, 1, 1, None, None, 128, 0, 1, None))(*arrays)
    assert out.dtype == BF16 and out.tolist() == [[2.1875] * 128]


def test_the_block_call_agrees_with_flashinfers_reference():
    given, *_ = block_call(routing_method_type=2, routing_bias=uniform(0, 0.3, 8), n_group=4, topk_group=2)
    given |= {"routed_scaling_factor": 2.5, "gemm1_alpha": CU, "gemm1_beta": C2, "gemm1_clamp_limit": uniform(0.5, 1)}
    want = references._trtllm_fp8_block_scale_moe_ds_routing_reference(**in_torch(given))
    # Both results are rounded, and so are our picks' weights.
    assert_rows_close(jitted(ours.trtllm_fp8_block_scale_moe, **given), want.float(), 2 * ROUNDED_ONCE)


@pytest.mark.parametrize("layout", [0, 2])
def test_shuffled_block_weights_with_biases(layout):
    given, x, w1, w2 = block_call(use_shuffled_weight=True, weight_layout=layout)
    b1, b2 = uniform(-1, 1, EXPERTS, 2 * INNER), uniform(-1, 2, EXPERTS, HIDDEN)
    given |= {"gemm1_bias": shuffled(b1, tile=64), "gemm2_bias": shuffled(b2, tile=64)}
    for name in "gemm1_weights", "gemm2_weights":
        given[name] = shuffled(given[name], tile=64)
        if layout:
            blocks = [flashinfer.fused_moe.convert_to_block_layout(tensor(w.view(np.uint8)), 128) for w in given[name]]
            given[name] = np.stack(blocks).view(E4M3)
    want = mixture(lambda e, x: w2[e] @ activate(w1[e] @ x + b1[e]) + b2[e], x, IDS, WEIGHTS, FIRST)
    assert_rows_close(jitted(ours.trtllm_fp8_block_scale_moe, **given), want, ROUNDED_ONCE)


@pytest.mark.parametrize(("number", "activation"), [(3, "swiglu"), (6, "relu2")])
def test_the_per_tensor_call(number, activation):
    given, x, w1, w2 = per_tensor_call(activation != "relu2", activation_type=number)
    want = mixture(scaled_expert(w1, w2, activation), x, IDS, WEIGHTS, FIRST)
    assert_rows_close(jitted(ours.trtllm_fp8_per_tensor_scale_moe, **given), want, ROUNDED_ONCE)


def test_geglu_is_approximated_by_a_tanh():
    """At a gate of -4 the exact one is 80% larger, which bfloat16 can show."""
    x, w1, w2 = np.ones((1, 32), E4M3), np.full((1, 64, 32), -1 / 8, E4M3), np.ones((1, 32, 32), E4M3)
    route = 1, 1, None, None, 32, 0, 1, None

    def run(logits):
        return ours.trtllm_fp8_per_tensor_scale_moe(logits, None, x, w1, 1, 1, w2, 1, *route, False, activation_type=4)

    want = 32 * activate(np.full(2, -4.0), "geglu_tanh")
    assert_rows_close(jax.jit(run)(np.zeros((1, 1), F32)), np.full((1, 32), want), 2 * ROUNDED_ONCE)


@pytest.mark.parametrize("do_finalize", [True, False])
def test_llama_4_weighs_the_input(do_finalize):
    given, x, w1, w2 = per_tensor_call(use_routing_scales_on_input=True, routing_method_type=3, top_k=1)
    weights = (1 / (1 + np.exp(-LOGITS.max(1, keepdims=True)))).astype(BF16).astype(np.float64)
    want = mixture(scaled_expert(w1, w2), weights * x, IDS[:, :1], np.ones((TOKENS, 1)), FIRST)
    out = jitted(ours.trtllm_fp8_per_tensor_scale_moe, **given, do_finalize=do_finalize)
    assert_rows_close(out if do_finalize else out[0], want, ROUNDED_ONCE)


@pytest.mark.parametrize(("kind", "tokens"), [("nvfp4", "nvfp4"), ("mxfp4", "mxfp8")])
def test_the_fp4_calls_biases_and_settings_are_in_raw_units(kind, tokens):
    b1, b2 = uniform(-9, 9, EXPERTS, 2 * INNER), uniform(-9, 20, EXPERTS, HIDDEN)
    alpha, beta, limit = uniform(1, 2), uniform(3, 9), uniform(5, 15)
    given, x, w1, w2 = fp4_call(kind, tokens, gemm1_alpha=alpha, gemm1_beta=beta, gemm1_clamp_limit=limit)
    given |= {"gemm1_bias": shuffled(b1, alternate=True), "gemm2_bias": shuffled(b2)}

    def expert(e, x):
        inner = CU[e] * CG[e] * activate(w1[e] @ x + b1[e], "swiglu", alpha[e] * CG[e], beta[e], limit[e])
        return C2[e] * (w2[e] @ inner + b2[e])

    [out] = jitted(ours.trtllm_fp4_block_scale_moe, **given, hidden_states_scale_layout=ours.SfLayout.layout_linear)
    assert_rows_close(out, mixture(expert, x, IDS, WEIGHTS, FIRST), ROUNDED_ONCE)


def test_the_fp4_call_agrees_with_flashinfers_reference():
    given, *_ = fp4_call("mxfp4", routing_method_type=1)
    given |= dict.fromkeys(["output1_scale_scalar", "output1_scale_gate_scalar", "output2_scale_scalar"])
    plain = dict(given)
    for name, w in zip(("gemm1_weights", "gemm2_weights"), weights_of("mxfp4"), strict=True):
        plain |= {name: w.stored, f"{name}_scale": w.scales}
    want = references._trtllm_fp4_block_scale_moe_renormalize_routing_reference(**in_torch(plain))
    assert_rows_close(jitted(ours.trtllm_fp4_block_scale_moe, **given)[0], want.float(), 2 * ROUNDED_ONCE)


def test_each_picks_result_without_do_finalize():
    given, x, w1, w2 = fp4_call(gated=False, activation_type=6, do_finalize=False)
    parts, weights, rows = map(np.asarray, jitted(ours.trtllm_fp4_block_scale_moe, **given))
    assert (parts.dtype, weights.dtype, rows.dtype) == (BF16, BF16, np.int32)
    np.testing.assert_array_equal(weights.astype(np.float64), WEIGHTS)
    np.testing.assert_array_equal(rows == -1, ~np.isin(IDS.ravel() - FIRST, range(EXPERTS)))
    want = mixture(scaled_expert(w1, w2, "relu2"), x.repeat(3, 0), IDS.reshape(-1, 1), np.ones((IDS.size, 1)), FIRST)
    assert_rows_close(parts[rows[rows >= 0]], want[rows >= 0], ROUNDED_ONCE)


BLOCK = ours.trtllm_fp8_block_scale_moe, block_call
TENSOR = ours.trtllm_fp8_per_tensor_scale_moe, per_tensor_call
FP4 = ours.trtllm_fp4_block_scale_moe, fp4_call


@pytest.mark.parametrize(
    ("call", "make", "change", "error", "message"),
    [
        (*BLOCK, {"routing_method_type": 10}, NotImplementedError, r"routing_method_type=10 \(Unspecified\)"),
        (*BLOCK, {"routing_method_type": 11}, ValueError, "LogitBiasSigmoidRenorm routing needs routing_bias"),
        (*BLOCK, {"routing_method_type": 3}, ValueError, "top_k must be 1 with Llama4"),
        (*BLOCK, {"routing_method_type": 2, "n_group": 3, "topk_group": 1}, ValueError, "n_group must divide the 8"),
        (*BLOCK, {"num_experts": 4}, ValueError, r"routing_logits must have shape \[T, num_experts\]"),
        (*BLOCK, {"local_num_experts": 2}, ValueError, r"gemm1_weights must have shape \[local_num_experts"),
        (*BLOCK, {"local_expert_offset": -1}, ValueError, "local_expert_offset must be at least 0"),
        (*BLOCK, {"hidden_states_scale": np.ones((TOKENS, 2), F32)}, ValueError, r"scale must have shape \[H / 128, T"),
        (*BLOCK, {"weight_layout": 1}, NotImplementedError, r"weight_layout=1 \(MajorMn\)"),
        (*BLOCK, {"weight_layout": 2}, ValueError, r"gemm1_weights must have shape \[E, columns / 128"),
        (*BLOCK, {"fp8_quantization_type": 2}, NotImplementedError, r"fp8_quantization_type=2 \(MxFp8\)"),
        (*BLOCK, {"num_fused_shared_experts": 1}, NotImplementedError, "num_fused_shared_experts"),
        (*TENSOR, {"output1_scales_gate_scalar": 0 * CG}, ValueError, "output1_scales_gate_scalar must be positive"),
        (*TENSOR, {"gemm1_clamp_limit": CU}, NotImplementedError, "gemm1_clamp_limit"),
        (*FP4, {"hidden_states_scale": CU}, ValueError, "hidden_states_scale must be None"),
        (*FP4, {"hidden_states_scale_layout": 0}, NotImplementedError, "hidden_states_scale_layout=0"),
        (*FP4, {"gemm2_weights_scale": np.zeros((EXPERTS, 8), E4M3)}, ValueError, "gemm2_weights_scale must hold"),
        (*FP4, {"per_token_scale": CU}, NotImplementedError, "per_token_scale"),
    ],
)
def test_errors(call, make, change, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: call(**make()[0] | change))
