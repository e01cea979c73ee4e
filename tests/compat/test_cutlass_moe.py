"""`cutlass_fused_moe` and `grouped_gemm_nt_masked`, against worked examples, float64 and FlashInfer's reference."""

import ast
import inspect
from pathlib import Path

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
    swizzled,
    tensor,
    uniform,
    weights_of,
)

IDS, WEIGHTS = np.array([[0, 1], [2, 4], [5, 3], [1, 2], [4, 0]], np.int32), uniform(0.2, 1, TOKENS, 2)
S1, S2, A1, A2 = uniform(0.03, 0.1), uniform(0.03, 0.2), np.float32(0.7), uniform(2, 5)


def arguments(x, w1, w2, quant_scales=(), **options):
    return {
        "input": x.stored,
        "token_selected_experts": IDS,
        "token_final_scales": WEIGHTS,
        "fc1_expert_weights": w1.stored,
        "fc2_expert_weights": w2.stored,
        "output_dtype": "float32",
        "quant_scales": list(quant_scales),
    } | options


def test_the_worked_example_whole_and_by_rank():
    x, w1 = np.array([[1, 2]], BF16), np.array([[[1, 0], [0, 1]], [[0, 2], [1, 0]]], BF16)
    w2 = np.array([[[1], [2]], [[-1], [1]]], BF16)

    def run(held, **options):
        [out] = ours.cutlass_fused_moe(x, [[0, 1]], [[0.75, 0.25]], w1[held], w2[held], BF16, [], **options)
        assert out.dtype == BF16
        return np.asarray(out, F32)[0]

    np.testing.assert_allclose(run(slice(2)), [0.5898, 3.375], atol=1e-4)
    np.testing.assert_allclose(run(slice(1), ep_size=2), [1.3203, 2.6406], atol=1e-4)
    np.testing.assert_allclose(run(slice(1, 2), ep_size=2, ep_rank=1), [-0.7305, 0.7305], atol=1e-4)


def test_it_agrees_with_flashinfers_reference():
    given = arguments(operand("bf16", TOKENS, HIDDEN), *weights_of("bf16"), token_selected_experts=IDS % EXPERTS)
    want = references._cutlass_fused_moe_reference(*map(tensor, list(given.values())[:5]))
    assert_rows_close(jitted(ours.cutlass_fused_moe, **given)[0], want.float(), ROUNDED_ONCE)


@pytest.mark.parametrize(("number", "activation"), [(4, "geglu"), (8, "geglu_tanh"), (6, "relu2")])
def test_activations(number, activation):
    x, (w1, w2) = operand("f32", TOKENS, HIDDEN), weights_of("f32", activation != "relu2")
    given = arguments(x, w1, w2, input=x.stored / 16, token_final_scales=None, activation_type=number)
    want = mixture(lambda e, x: w2.exact[e] @ activate(w1.exact[e] @ x, activation), x.exact / 16, IDS, IDS * 0 + 1)
    assert_rows_close(jitted(ours.cutlass_fused_moe, **given)[0], want, 1e-5)


def test_fp8_with_biases_and_swiglus_settings_on_traced_ranks():
    x, (w1, w2) = operand("fp8", TOKENS, HIDDEN), weights_of("fp8")
    b1, b2 = uniform(-1, 1, EXPERTS, 2 * INNER), uniform(-1, 2, EXPERTS, HIDDEN)
    alpha, beta, limit = uniform(1, 2), uniform(0.5, 1), uniform(0.5, 1.5)
    given = arguments(x, w1, w2, [S1 * A1, 1 / A2, S2 * A2, A1], fc1_expert_biases=b1, fc2_expert_biases=b2)
    given |= {"swiglu_alpha": alpha, "swiglu_beta": beta, "swiglu_limit": limit, "ep_size": 2, "tp_size": 2}
    run = jax.jit(lambda ep_rank, tp_rank: ours.cutlass_fused_moe(**given, ep_rank=ep_rank, tp_rank=tp_rank)[0])
    for ep_rank, tp_rank in (1, 0), (0, 1):

        def expert(e, x, adds_bias=tp_rank == 0):
            inner = activate(S1[e] * A1 * w1.exact[e] @ x + b1[e], "swiglu", alpha[e], beta[e], limit[e])
            return S2[e] * w2.exact[e] @ inner + b2[e] * adds_bias

        assert_rows_close(run(ep_rank, tp_rank), mixture(expert, x.exact, IDS, WEIGHTS, ep_rank * EXPERTS), 1e-5)


@pytest.mark.parametrize(
    ("weights", "tokens", "options"),
    [
        ("fp8 blocks", "bf16", {"use_deepseek_fp8_block_scale": True}),
        ("nvfp4", "nvfp4", {}),
        ("nvfp4", "nvfp4", {"swizzled_input_sf": False}),
        ("mxfp4", "fp8", {}),
        ("mxfp4", "mxfp8", {"use_mxfp8_act_scaling": True}),
    ],
)
def test_block_scaled_forms(weights, tokens, options):
    x, (w1, w2) = operand(tokens, TOKENS, HIDDEN), weights_of(weights)
    s1, s2, a1 = S1, S2, 1 if tokens == "bf16" else A1
    if weights == "fp8 blocks":
        scales, s1, s2 = [w1.scales, w2.scales], np.ones(EXPERTS), np.ones(EXPERTS)
    else:
        b1, b2 = (swizzled(w.scales).view(np.int32) for w in (w1, w2))
        scales = [1 / A1, b1, S1 * A1, 1 / A2, b2, S2 * A2][weights == "mxfp4" :]
        if tokens == "mxfp8":
            scales, s1, s2, a1 = [b1, S1, b2, S2], np.ones(EXPERTS), np.ones(EXPERTS), 1
    if x.scales is not None:
        options = options | {"input_sf": swizzled(x.scales) if options.get("swizzled_input_sf", True) else x.scales}
    want = mixture(lambda e, x: s2[e] * w2.exact[e] @ activate(s1[e] * w1.exact[e] @ x), a1 * x.exact, IDS, WEIGHTS)
    assert_rows_close(jitted(ours.cutlass_fused_moe, **arguments(x, w1, w2, scales, **options))[0], want, 1e-5)


def test_int64_codes_are_read_from_numpy_and_refused_once_jax_has_cut_them():
    x, (w1, w2) = operand("bf16", TOKENS, HIDDEN), weights_of("nvfp4")
    given = arguments(x, w1, w2, [1 / A1, swizzled(w1.scales), S1 * A1, 1 / A2, swizzled(w2.scales), S2 * A2])
    given |= {name: given[name].view(np.int64) for name in ("fc1_expert_weights", "fc2_expert_weights")}
    want = mixture(lambda e, x: S2[e] * w2.exact[e] @ activate(S1[e] * w1.exact[e] @ x), x.exact, IDS, WEIGHTS)
    assert_rows_close(ours.cutlass_fused_moe(**given)[0], want, 1e-5)
    with pytest.raises(TypeError, match=r"fc1_expert_weights is int32.*view it as uint8"):
        jitted(ours.cutlass_fused_moe, **given)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"quant_scales": [S1]}, ValueError, "quant_scales must have 4 entries for fp8 weights"),
        ({"quant_scales": [S1[:2], 1.0, S2, 1.0]}, ValueError, r"quant_scales\[0\] must have shape"),
        ({"input": np.zeros((TOKENS, HIDDEN), BF16)}, TypeError, "input.dtype must be one of float8_e4m3fn"),
        ({"input": np.zeros((TOKENS, 64), E4M3)}, ValueError, "fc1_expert_weights must be .* the H of input, 64"),
        ({"input_sf": np.zeros(4, np.uint8)}, ValueError, "input_sf is for an NVFP4 input"),
        ({"use_mxfp8_act_scaling": True}, ValueError, "needs its block scales in input_sf"),
        ({"activation_type": 6}, ValueError, r"fc2_expert_weights must have shape \[E, H, I\]"),
        ({"activation_type": 7}, NotImplementedError, r"activation_type=7 \(SwigluStep\)"),
        ({"activation_type": 99}, ValueError, r"activation_type must be one of 3 \(Swiglu\)"),
        ({"activation_type": 4, "swiglu_beta": S1}, NotImplementedError, "swiglu_beta only for SwiGLU"),
        ({"ep_rank": 1}, ValueError, "ep_rank must be below ep_size"),
        ({"token_final_scales": WEIGHTS[:2]}, ValueError, "token_final_scales must have shape"),
        ({"output": np.zeros((TOKENS, HIDDEN), BF16)}, ValueError, "output must be float32"),
        ({"use_w4_group_scaling": True}, NotImplementedError, "use_w4_group_scaling"),
    ],
)
def test_errors(change, error, message):
    given = arguments(operand("fp8", TOKENS, HIDDEN), *weights_of("fp8"), [S1, 1.0, S2, 1.0])
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: ours.cutlass_fused_moe(**given | change))


FORMATS = {
    "nvfp4": {"ab_dtype": "float4_e2m1fn", "sf_dtype": "float8_e4m3fn", "sf_vec_size": 16},
    "mxfp4": {"ab_dtype": "float4_e2m1fn", "sf_dtype": "float8_e8m0fnu", "sf_vec_size": 32},
    "mxfp8": {"ab_dtype": "float8_e4m3fn", "sf_dtype": "float8_e8m0fnu", "sf_vec_size": 32},
}


def groups_last(values, scales):
    buffer = swizzled(scales)
    count, height, width = buffer.shape
    tiles = buffer.reshape(count, height // 128, width // 4, 32, 4, 4)
    return [values.transpose(1, 2, 0), tiles.transpose(3, 4, 1, 5, 2, 0)]


def test_the_masked_products_signature_is_that_in_flashinfers_source():
    source = Path(flashinfer.__file__).parent / "gemm/kernels/grouped_gemm_masked_wrapper.py"
    [node] = [x for x in ast.parse(source.read_text()).body if getattr(x, "name", "") == "grouped_gemm_nt_masked"]
    node.decorator_list, names = [], vars(flashinfer.tllm_enums) | {"_UNSET": None}
    exec(f"from __future__ import annotations\n{ast.unparse(node)}", names)
    mine, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(call).parameters.values()]
        for call in (ours.gemm.grouped_gemm_nt_masked, names[node.name])
    )
    assert mine == theirs


def test_the_masked_products_worked_example():
    def pair(rows):
        values = np.pad(rows, [(0, 0), (0, 0), (0, 30)]).astype(E4M3)
        return groups_last(values, np.full((*values.shape[:2], 1), 127, np.uint8))

    given = {"lhs": pair([[[1, 2], [3, 4]], [[1, 1], [9, 9]]]), "rhs": pair([[[1, 1]], [[2, -1]]])}
    given |= {"out": np.ones((2, 1, 2), BF16), "masked_m": np.array([2, 1]), "c_dtype": "bfloat16"}
    out = jitted(ours.grouped_gemm_nt_masked, **given, **FORMATS["mxfp8"])
    assert out.dtype == BF16 and out[:, 0].T.tolist() == [[3, 7], [1, 0]]


@pytest.mark.parametrize("kind", FORMATS)
def test_masked_products(kind):
    a, b = operand(kind, EXPERTS, 130, 160), operand(kind, EXPERTS, 136, 160)
    masked_m = np.array([7, 0, 200])  # traced, so the last is clamped
    a.scales[0, 7:] = a.scales[1] = b.scales[1] = 0xFF  # NaN
    given = {"lhs": groups_last(*a[:2]), "rhs": groups_last(*b[:2]), "out": None, "masked_m": masked_m}
    given["alpha"] = A2.reshape(1, 1, -1) if kind == "nvfp4" else A2
    out = jitted(ours.grouped_gemm_nt_masked, **given, **FORMATS[kind], c_dtype="float32", alpha_dtype="float32")
    want = np.einsum("lmk,lnk,l,ml->mln", a.exact, b.exact, A2, np.arange(130)[:, None] < masked_m, optimize=True)
    assert_rows_close(np.asarray(out).swapaxes(1, 2).reshape(-1, 136), want.reshape(-1, 136), 1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"masked_m": [1, 5]}, ValueError, "masked_m must be from 0 to the 4 rows"),
        ({"masked_m": [1]}, ValueError, "masked_m must have a number for each of the 2 groups"),
        ({"out": np.zeros((2, 4, 4), F32)}, ValueError, r"out must have shape \[m, n, l\]"),
        ({"sf_vec_size": 32}, NotImplementedError, "sf_vec_size"),
        ({"c_dtype": "float4_e2m1fn"}, NotImplementedError, "c_dtype"),
        ({"activation_type": 3}, NotImplementedError, "activation_type"),
        ({"alhpa": 1.0}, TypeError, "alhpa"),
    ],
)
def test_the_masked_products_errors(change, error, message):
    pair = groups_last(*operand("nvfp4", 2, 4, 32)[:2])
    given = {"lhs": pair, "rhs": pair, "out": None, "masked_m": [1, 2], "c_dtype": "float32"} | FORMATS["nvfp4"]
    with pytest.raises(error, match=message):
        ours.grouped_gemm_nt_masked(**given | change)
