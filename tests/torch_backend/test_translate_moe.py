"""`experts` on FlashInfer, with its installed signature and its Torch references in place of its kernels."""

import dataclasses
import inspect

import pytest
import torch

from benchmarks.gpu_quant import TOLERANCE, difference
from jaxattn import bridge
from jaxattn.torch_backend import entry_points, moe, moe_reference, translate_moe
from tests import peers  # noqa: F401  (which keeps FlashInfer from downloading)
from tests.moe.torch_layers import E4M3, EXPERTS, HIDDEN, gpt_oss_options, layer, normal

pytestmark = pytest.mark.floor


def decoded(given):
    """The input and the weights, by the conventions of FlashInfer's scale lists. Nothing is rounded in between."""
    from flashinfer.trace.templates import gemm
    from flashinfer.trace.templates import moe as references

    x, weights = given["input"].float(), (given["fc1_expert_weights"], given["fc2_expert_weights"])
    scales = given["quant_scales"]
    assert all(scale.is_contiguous() for scale in scales)
    if given["use_deepseek_fp8_block_scale"]:
        return x, *(w.float() * torch.kron(s, torch.ones(1, 128, 128)) for w, s in zip(weights, scales, strict=True))
    if weights[0].dtype == E4M3:
        first, between, second, of_input = scales
        assert given["input"].dtype == E4M3 and of_input.ndim == 0
        return x, weights[0].float() * first[:, None, None], weights[1].float() * (between * second)[:, None, None]
    if weights[0].dtype != torch.int64:
        assert scales == []
        return x, *weights

    def matrix(codes, of_input, tiles, of_output):
        assert tiles.dtype == torch.int32 and tiles.shape == (*codes.shape[:2], codes.shape[2] // 4)
        linear = torch.stack([gemm._unswizzle_sf_128x4(t.view(torch.uint8).flatten(), *codes.shape[1:]) for t in tiles])
        values = references._dequantize_fp4_tensor(codes.view(torch.uint8), linear.view(E4M3), False)
        return values * (of_input * of_output)[:, None, None]

    return x, matrix(weights[0], *scales[:3]), matrix(weights[1], *scales[3:])


@pytest.fixture
def calls(monkeypatch):
    """What reached FlashInfer. The stand-in has only SwiGLU without biases, so for the rest tests look here."""
    from flashinfer.trace.templates import moe as references

    signature, seen = inspect.signature(entry_points.cutlass_fused_moe.resolve()), []

    def stand_in(**keywords):
        seen.append(given := signature.bind(**keywords).arguments)
        assert all(x.is_contiguous() for x in given.values() if torch.is_tensor(x))
        ids, shares = given["token_selected_experts"], given["token_final_scales"]
        assert (ids.dtype, shares.dtype) == (torch.int32, torch.float32)
        assert given["ep_rank"] == 0 <= ids.min() and ids.max() < given["ep_size"] * len(given["fc1_expert_weights"])
        settings = [given.get(f"swiglu_{name}") for name in ("alpha", "beta", "limit")]
        if given["activation_type"].name != "Swiglu":
            return [None]
        return [references._moe_bf16_run_experts(*decoded(given), shares, ids, 0, EXPERTS, *settings)]

    monkeypatch.setattr(entry_points, "cutlass_fused_moe", stand_in)
    monkeypatch.setattr(entry_points, "nvfp4_block_scale_interleave", bridge.quant.nvfp4_block_scale_interleave)
    monkeypatch.setattr(translate_moe, "decline_device", lambda given: None)
    return seen


@pytest.mark.parametrize(
    ("kind", "layout", "options"),
    [
        ("float", {}, {"order": "up_gate", "first_expert": 1}),
        ("float", {}, {"order": "gate_up_interleaved", "alpha": 1.702, "beta": 1.0, "limit": [0.5, 1.0, 2.0, 7.0]}),
        ("fp8", {}, {"order": "up_gate_interleaved"}),
        ("block", {}, {}),
        ("nvfp4", {}, {}),
        ("nvfp4", {"scale_layout": "128x4"}, {}),
    ],
)
def test_on_flashinfers_references(calls, kind, layout, options):
    x, w_in, w_out, ids, shares = layer(kind, **layout)
    x = x.to(E4M3).bfloat16()
    x[0, 0], ids[1, 0], ids[2, 1] = 7.0, -1, 2**40  # with this maximum, quantising x to fp8 loses nothing
    if kind == "block":
        w_out = dataclasses.replace(w_out, scale=torch.arange(1.0, EXPERTS + 1))
    given = x, w_in, w_out, ids, shares
    got = moe.experts(*given, **options, backend="flashinfer")
    assert len(calls) == 1 and difference(got, moe.experts(*given, **options)) < TOLERANCE


def test_biases_follow_their_rows_and_come_in_pairs(calls):
    given, options = layer("float"), gpt_oss_options() | {"bias_out": None}
    moe.experts(*given, **options, backend="flashinfer")
    bias = options["bias_in"]
    assert torch.equal(calls[0]["fc1_expert_biases"], torch.cat([bias[:, 1::2], bias[:, 0::2]], 1))
    assert torch.equal(calls[0]["fc2_expert_biases"], torch.zeros(EXPERTS, HIDDEN, dtype=torch.bfloat16))


@pytest.mark.parametrize(("activation", "number"), [("geglu", 4), ("geglu_tanh", 8), ("relu2", 6)])
def test_activations_and_weights_in_flashinfers_own_order(calls, activation, number):
    given = layer("float", halves=1 if activation == "relu2" else 2)
    order = {} if activation == "relu2" else {"order": "up_gate"}
    moe.experts(*given, activation=activation, **order, backend="flashinfer")
    assert calls[0]["activation_type"] == number
    assert calls[0]["fc1_expert_weights"].data_ptr() == given[1].data_ptr()


def test_what_flashinfer_cannot_run_is_refused_by_name():
    plain = layer("float")
    for message, given, options in [
        ("needs an NVIDIA GPU", plain, {}),
        ("one 16-bit format", plain, {"out_dtype": torch.float32}),
        ("weigh_input", plain, {"weigh_input": True}),
        ("got mxfp4", layer("mxfp4"), {}),
        ("multiples of 128", layer("fp8", inner=64), {}),
        ("shuffle", layer("fp8", shuffle=32), {}),
        ("plain weights only", layer("fp8"), gpt_oss_options()),
        ("order must be", layer("block"), {"order": "gate_up_interleaved"}),
    ]:
        with pytest.raises(NotImplementedError, match=message):
            moe.experts(*given, **options, backend="flashinfer")
    with pytest.raises(NotImplementedError, match="not route"):
        moe.route(normal(2, 4), 2, backend="flashinfer")
    with pytest.raises(NotImplementedError, match="not grouped_matmul"):
        moe.grouped_matmul(plain[0], plain[2], [1, 1, 1, 1], backend="flashinfer")


def test_padding_stays_padding_whatever_an_unchecked_first_expert_is():
    given = {"ids": torch.tensor([[-1, 2]]), "first_expert": torch.tensor(-1)}
    assert moe_reference.local_ids(given).tolist() == [[-1, 3]]
