"""Parity for experts: with plain Torch and FlashInfer's Torch references on a CPU, and with its kernels on a GPU."""

from unittest import mock

import jax
import pytest
import torch

from benchmarks.gpu_quant import PEER_TOLERANCE, TOLERANCE, difference
from jaxattn import bridge
from jaxattn.bridge import moe as ours
from jaxattn.bridge import quant
from jaxattn.compat import flashinfer as compat
from jaxattn.torch_backend import entry_points, probes, translate_moe
from jaxattn.torch_backend import moe as theirs
from tests import peers  # noqa: F401  (which keeps FlashInfer from downloading)
from tests.moe.torch_layers import E4M3, HIDDEN, gpt_oss_options, layer, normal, weights

BIAS = normal(16) / 4
DEEPSEEK = {"scoring": "sigmoid", "bias": BIAS, "groups": 4, "top_groups": 2, "scale": 2.5}


@pytest.fixture(scope="module")
def references():
    from flashinfer.trace.templates import moe

    return moe


@pytest.mark.parametrize(
    "rule",
    [{}, DEEPSEEK, {"scoring": "none", "normalize": False, "bias": BIAS, "bias_on": "logits"}],
    ids=["softmax", "deepseek", "logits"],
)
def test_routing_in_plain_torch(rule):
    logits = (2 * normal(40, 16)).round()  # with many ties
    logits[0, 5] = torch.nan
    for got, want in zip(ours.route(logits, 3, **rule), theirs.route(logits, 3, **rule), strict=True):
        torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        ("mxfp4", {}, gpt_oss_options()),
        ("nvfp4", {"scale_layout": "128x4", "shuffle": 32}, {"order": "up_gate_interleaved", "activation": "geglu"}),
        ("block", {"shuffle": 16, "inner": 48}, {"activation": "geglu_tanh", "first_expert": torch.tensor(1)}),
        ("fp8", {"halves": 1}, {"activation": "relu2", "weigh_input": True}),
    ],
)
def test_experts_in_plain_torch(kind, shape, options):
    x, *others = layer(kind, **shape)
    others[2][1, 0] = -1
    given = x.float(), *others
    assert difference(ours.experts(*given, **options), theirs.experts(*given, **options)) < 1e-5


def test_a_grouped_product_in_plain_torch():
    w = ours.QuantizedWeights.fp8(weights("fp8", 3, 8, HIDDEN).values, normal(3, 2))
    given = normal(9, HIDDEN), w, torch.tensor([3, 0, 4])
    got, want = (module.grouped_matmul(*given, transposed=True) for module in (ours, theirs))
    assert difference(got, want) < 1e-5 and not want[7:].any()


def assert_both_give(want, logits, rule, x, w_in, w_out, **options):
    for module in ours, theirs:
        picks = module.route(logits, 3, **rule)
        assert difference(module.experts(x, w_in, w_out, *picks, order="up_gate", **options), want) < TOLERANCE


@pytest.mark.floor
def test_plain_weights_on_flashinfers_reference(references):
    """It is sound for SwiGLU on one rank, without biases."""
    x, w_in, w_out, ids, shares = layer("float")
    want = references._cutlass_fused_moe_reference(x, ids, shares, w_in, w_out)
    for module in ours, theirs:
        assert difference(module.experts(x, w_in, w_out, ids, shares, order="up_gate"), want) < TOLERANCE


def test_deepseeks_layer_on_flashinfers_reference(references):
    """This rank has experts 4 to 11 of 16."""
    (x, w_in, w_out, *_), logits = layer("block", count=8), normal(7, 16)
    operands = (
        x.to(E4M3),
        torch.ones(HIDDEN // 128, 7),
        w_in.values,
        w_in.block_scales,
        w_out.values,
        w_out.block_scales,
    )
    want = references._trtllm_fp8_block_scale_moe_ds_routing_reference(logits, BIAS, *operands, 3, 4, 2, 4, 2.5)
    assert_both_give(want, logits, DEEPSEEK, x.to(E4M3).bfloat16(), w_in, w_out, first_expert=4)


def test_mxfp4_with_biases_on_flashinfers_reference(references):
    """It wants unshuffled rows and linear scales. It would apply a routing bias and a factor, unlike the kernels."""
    (x, w_in, w_out, *_), logits = layer("mxfp4"), normal(7, 4)
    biases = {name: gpt_oss_options()[name] for name in ("bias_in", "bias_out")}
    first, second = ((w.values, w.block_scales, bias) for w, bias in zip((w_in, w_out), biases.values(), strict=True))
    reference = references._trtllm_fp4_block_scale_moe_renormalize_routing_reference
    assert_both_give(
        reference(logits, None, x, None, *first, *second, 3, 0, None), logits, {}, x, w_in, w_out, **biases
    )


TRTLLM_GPUS = (10, 0), (10, 3)  # the data-centre Blackwells


def need_peer(least, greatest):
    if not least <= torch.cuda.get_device_capability() <= greatest:
        pytest.skip(f"FlashInfer has this kernel for compute capabilities {least} to {greatest}")
    if not probes.has_flashinfer_moe():
        pytest.skip("FlashInfer is not installed, or has neither cubins nor nvcc")


# FlashInfer rounds the inputs of both products to the weights' format, and we do not. These bounds are about one and a
# half times what that rounding gives in Torch on these layers. Swapping the gate and the up projection gives over 0.7.
ROUNDED = {"float": PEER_TOLERANCE, "fp8": 0.07, "block": 0.07, "nvfp4": 0.24}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "case"),
    [
        *[("float", case) for case in ("swiglu", "gpt-oss", "geglu", "geglu_tanh", "relu2", "some experts")],
        *[(kind, "swiglu") for kind in ("fp8", "block", "nvfp4")],  # the last two need a Hopper, and a Blackwell
    ],
)
def test_the_operator_on_flashinfers_kernels(gpu, kind, case):
    need_peer(*translate_moe.GPUS["block-scaled fp8" if kind == "block" else kind])
    options = {"gpt-oss": gpt_oss_options("cuda"), "some experts": {"first_expert": 1}}.get(case, {"activation": case})
    for tokens in 7, 300:
        given = layer(kind, "cuda", tokens=tokens, halves=1 if case == "relu2" else 2)
        want = theirs.experts(*given, **options, backend="flashinfer")
        assert difference(ours.experts(*given, **options), want) < ROUNDED[kind]


def in_jax(name, *args, **keywords):
    """The call of `jaxattn.compat.flashinfer` on the arguments of FlashInfer's own."""

    def convert(x):
        if torch.is_tensor(x):
            return bridge.to_jax((x.view(torch.uint8) if x.dtype == torch.int64 else x).contiguous(), may_copy=True)
        return str(x).removeprefix("torch.") if isinstance(x, torch.dtype) else x

    args, keywords = jax.tree.map(convert, (args, keywords))
    return bridge.to_torch(jax.tree.leaves(getattr(compat, name)(*args, **keywords))[0]).clone()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["float", "fp8", "block", "nvfp4"])  # the last two need a Hopper, and a Blackwell
def test_cutlass_fused_moe_in_jax_on_flashinfers_kernels(gpu, kind):
    need_peer(*translate_moe.GPUS["block-scaled fp8" if kind == "block" else kind])
    given, options = layer(kind, "cuda", tokens=300), gpt_oss_options("cuda") if kind == "float" else {}
    with mock.patch.object(entry_points, "cutlass_fused_moe", wraps=entry_points.cutlass_fused_moe) as kernel:
        want = theirs.experts(*given, **options, first_expert=1, backend="flashinfer")
    assert difference(in_jax("cutlass_fused_moe", **kernel.call_args.kwargs), want) < ROUNDED[kind]


def shuffled(rows, *, gated=False):
    """By FlashInfer's own functions."""
    from flashinfer import reorder_rows_for_gated_act_gemm, shuffle_matrix_a

    matrices = [reorder_rows_for_gated_act_gemm(each) if gated else each for each in rows.view(torch.uint8)]
    return torch.stack([shuffle_matrix_a(each, 128) for each in matrices]).view(rows.dtype)


def trtllm_operands(kind, x, w_in, w_out):
    """The function, its arguments between the routing bias and `num_experts`, and the tokens that those stand for."""
    x8 = x.to(E4M3)
    if kind == "block":
        x8, scales = quant.fp8_blockscale_quantize(x)
        operands = x8, scales.T.contiguous(), w_in.values, w_in.block_scales, w_out.values, w_out.block_scales
        return "trtllm_fp8_block_scale_moe", operands, x8.float() * scales.repeat_interleave(128, 1)
    w1, w2 = shuffled(w_in.values, gated=True), shuffled(w_out.values)
    if kind == "fp8":  # the values between the products have the scale 1 / 4
        operands = x8, w1, 4 * w_in.scale, w_in.scale, w2, w_out.scale / 4
        return "trtllm_fp8_per_tensor_scale_moe", operands, x8.float()
    b1, b2 = (quant.swizzle_scales(shuffled(w.block_scales, gated=w is w_in)).view(E4M3) for w in (w_in, w_out))
    matrices = w1, b1, None, None, None, None, w2, b2, None
    if kind == "mxfp4":
        return "trtllm_fp4_block_scale_moe", (x, None, *matrices, None, None, None), x.float()
    codes, scales = quant.nvfp4_quantize(x, 1.0, scale_layout="linear")
    operands = codes, scales.view(E4M3), *matrices, 4 * w_in.scale, w_in.scale, w_out.scale / 4
    return "trtllm_fp4_block_scale_moe", operands, quant.nvfp4_dequantize(codes, scales, 1.0, scale_layout="linear")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "method"), [("block", 2), ("block", 1), ("fp8", 2), ("nvfp4", 2), ("nvfp4", 1), ("mxfp4", 1)]
)
def test_trtllm_calls_in_jax_on_a_blackwell(gpu, kind, method):
    """This rank has experts 4 to 11 of 16. Method 1 renormalises a softmax, and 2 is DeepSeek's."""
    need_peer(*TRTLLM_GPUS)
    (x, w_in, w_out, *_), logits = layer(kind, "cuda", tokens=64, count=8, hidden=512, inner=512), normal(64, 16)
    name, operands, tokens = trtllm_operands(kind, x, w_in, w_out)
    if method == 2:
        logits, bias, groups, factor = logits.to(x.device), BIAS.to(x), (4, 2), 2.5
        picks = theirs.route(logits, 3, **DEEPSEEK | {"bias": bias})
    else:  # these logits are distinct in bfloat16, so that no tie is broken in two ways
        logits, bias, groups, factor = logits.argsort(1).to(x) / 4, None, (None, None), None
        picks = theirs.route(logits, 3)
    args = logits, bias, *operands, 16, 3, *groups, 512, 4, 8, factor
    keywords = {"routing_method_type": method} | ({"use_routing_scales_on_input": False} if kind == "fp8" else {})
    got = in_jax(name, *args, **keywords)
    assert (
        difference(got, theirs.experts(tokens, w_in, w_out, *picks, order="up_gate", first_expert=4)) < PEER_TOLERANCE
    )
    want = jax.tree.leaves(getattr(entry_points, name)(*args, **keywords))[0]
    assert difference(got, want) < ROUNDED["float" if kind == "mxfp4" else kind]


@pytest.mark.gpu
def test_the_masked_product_in_jax_on_a_blackwell(gpu):
    need_peer(*TRTLLM_GPUS)
    if not probes.has_flashinfer_cutedsl_grouped_gemm_nt_masked():
        pytest.skip("FlashInfer's masked product needs nvidia-cutlass-dsl")
    x, w = normal(3, 128, 256).to("cuda"), normal(3, 256, 256).to("cuda")
    rows, alpha = x.new_tensor([128, 0, 37], dtype=torch.int32), x.new_tensor([0.5, 1.0, 2.0])

    def operand(values):
        codes, scales = quant.nvfp4_batched_quantize(values, 1.0)
        return codes.permute(1, 2, 0), scales.view(E4M3).view(3, -1, 4, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)

    out = x.new_zeros((3, 128, 256), dtype=torch.bfloat16).permute(1, 2, 0)
    args = operand(x), operand(w), out, rows
    formats = {"ab_dtype": "float4_e2m1fn", "sf_dtype": "float8_e4m3fn", "c_dtype": "bfloat16", "sf_vec_size": 16}
    got = in_jax("grouped_gemm_nt_masked", *args, **formats, alpha=alpha, alpha_dtype="float32")
    entry_points.grouped_gemm_nt_masked(*args, **formats, alpha=alpha, alpha_dtype="float32")
    real = torch.arange(128, device=x.device)[:, None] < rows  # FlashInfer may write the other rows too
    assert difference(got.mT[real], out.mT[real]) < PEER_TOLERANCE
