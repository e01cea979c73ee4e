"""Translate `experts` to FlashInfer's `cutlass_fused_moe`. `given` holds the call's checked, flat arguments."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from jaxattn.torch_backend import entry_points, moe_reference, probes, quant
from jaxattn.torch_backend.entry_points import EntryPoint
from jaxattn.torch_backend.launch import dense
from jaxattn.torch_common import expert_weights
from jaxattn.torch_common.expert_weights import TorchWeights

_ActivationType = EntryPoint("flashinfer.fused_moe.core", "ActivationType")
_ACTIVATIONS = {"swiglu": "Swiglu", "geglu": "Geglu", "geglu_tanh": "GegluTanh", "relu2": "Relu2"}
# The least and the greatest compute capability for each kind of weights.
GPUS = {
    "float": ((8, 9), (12, 1)),
    "fp8": ((8, 9), (12, 1)),
    "block-scaled fp8": ((9, 0), (9, 0)),
    "nvfp4": ((10, 0), (12, 1)),
}
_E4M3_MAX, _E2M1_MAX = 448.0, 6.0


def _weights(given: dict[str, Any]) -> tuple[TorchWeights, TorchWeights]:
    return expert_weights.unflatten("w_in", given), expert_weights.unflatten("w_out", given)


def _kind(w: TorchWeights) -> str:
    return "block-scaled fp8" if w.format == "fp8" and w.block_scales is not None else w.format


def decline(given: dict[str, Any]) -> str | None:
    """Why the call cannot be translated, if it cannot."""
    x, (w_in, w_out) = given["x"], _weights(given)
    kind, (_, hidden, inner) = _kind(w_in), w_out.shape
    if x.dtype == torch.float32 or given["out_dtype"] != x.dtype:
        return f"x and out_dtype must be one 16-bit format, got {x.dtype} and {given['out_dtype']}"
    if given["weigh_input"]:
        return "it has no weigh_input"
    if kind not in GPUS or kind != _kind(w_out):
        return f"w_in and w_out must both be one of {', '.join(GPUS)}; got {kind} and {_kind(w_out)}"
    if hidden % (unit := 8 if kind == "float" else 128) or inner % unit:
        return f"H and I must be multiples of {unit} for {kind} weights, got {hidden} and {inner}"
    if not (x.numel() and given["ids"].numel() and w_in.shape[0]):
        return "it needs at least one token, one pick and one expert"
    if kind != "float" and (given["bias_in"] is not None or given["bias_out"] is not None):
        return "bias_in and bias_out are translated for plain weights only"
    for name, w in ("w_in", w_in), ("w_out", w_out):
        if w.shuffle:
            return f"{name} must not have shuffle"
        if w.scale is not None and w.scale.ndim == 2 and w.scale.shape[1] > 1:
            return f"{name} must have one scale for each expert, got shape {tuple(w.scale.shape)}"
        if kind == "block-scaled fp8" and (w.block_rows, w.block_columns) != (128, 128):
            return f"{name} must have blocks of (128, 128), got {(w.block_rows, w.block_columns)}"
    if kind == "block-scaled fp8" and (x.dtype != torch.bfloat16 or given["activation"] != "swiglu"):
        return f"block-scaled fp8 needs bfloat16 and 'swiglu', got {x.dtype} and {given['activation']!r}"
    if w_in.block_scales is not None and given["order"].endswith("interleaved"):
        return f"order must be 'gate_up' or 'up_gate' for weights with block scales, got {given['order']!r}"
    return None


def decline_device(given: dict[str, Any]) -> str | None:
    """Why a call that can be translated cannot run here, if it cannot."""
    device, kind = given["x"].device, _kind(_weights(given)[0])
    if device.type != "cuda":
        return f"it needs an NVIDIA GPU, and the tensors are on {device}"
    least, greatest = GPUS[kind]
    if not least <= (capability := torch.cuda.get_device_capability(device)) <= greatest:
        return f"it has no experts with {kind} weights for compute capability {capability}"
    return None if probes.has_flashinfer_cutlass_fused_moe() else entry_points.INSTALL


def run(given: dict[str, Any]) -> Tensor:
    x, (w_in, w_out), bias_in, bias_out = given["x"], _weights(given), given["bias_in"], given["bias_out"]
    count = w_in.shape[0]
    if given["activation"] != "relu2" and given["order"] != "up_gate":
        values, scales, bias_in = (
            _up_first(each, given["order"]) for each in (w_in.values, w_in.block_scales, bias_in)
        )
        w_in = dataclasses.replace(w_in, values=values, block_scales=scales)
    keywords = _operands(x, w_in, w_out)
    if bias_in is not None or bias_out is not None:  # it takes both or neither
        for name, bias, w in ("fc1_expert_biases", bias_in, w_in), ("fc2_expert_biases", bias_out, w_out):
            keywords[name] = x.new_zeros(w.shape[:2]) if bias is None else dense(bias.to(x.dtype))
    for name in "alpha", "beta", "limit":
        if given[name] is not None:
            keywords[f"swiglu_{name}"] = given[name].expand(count).contiguous()
    # On one rank it takes every id for an expert's. So the picks that add nothing go to a second, absent rank.
    ids = moe_reference.local_ids(given)
    results = entry_points.cutlass_fused_moe(
        token_selected_experts=dense(ids.where((ids >= 0) & (ids < count), count).int()),
        token_final_scales=dense(given["weights"].float()),
        output_dtype=x.dtype,
        ep_size=2,
        ep_rank=0,
        activation_type=_ActivationType.resolve()[_ACTIVATIONS[given["activation"]]],
        **keywords,
    )
    return results[0]


def _up_first(rows: Any, order: str) -> Any:
    """This serves block scales too, since each half is a whole number of their blocks or tiles."""
    if rows is None:
        return None
    gate, up = moe_reference.gate_and_up(rows, order)
    return torch.cat([up, gate], 1)


def _operands(x: Tensor, w_in: TorchWeights, w_out: TorchWeights) -> dict[str, Any]:
    """The input, the weights and their scales. Nothing has calibrated the second product's input, so its scale is 1."""
    kind, one = _kind(w_in), x.new_ones((), dtype=torch.float32)
    first, second = dense(w_in.values), dense(w_out.values)
    s1, s2 = ((one if w.scale is None else w.scale.reshape(-1)).expand(w.shape[0]).contiguous() for w in (w_in, w_out))
    blocks: list[Any] = [w_in.block_scales, w_out.block_scales]
    scales = []
    if kind == "block-scaled fp8":
        scales = [dense(block * scale[:, None, None]) for block, scale in zip(blocks, (s1, s2), strict=True)]
    elif kind == "fp8":
        a1 = _input_scale(x, _E4M3_MAX)
        x, scales = (x.float() / a1).clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn), [s1 * a1, one, s2, a1]
    elif kind == "nvfp4":
        a1 = _input_scale(x, _E4M3_MAX * _E2M1_MAX)
        scales = [1 / a1, _tiled(blocks[0], w_in), s1 * a1, one, _tiled(blocks[1], w_out), s2]
        first, second = first.view(torch.int64), second.view(torch.int64)
    return {
        "input": dense(x),
        "fc1_expert_weights": first,
        "fc2_expert_weights": second,
        "quant_scales": scales,
        "use_deepseek_fp8_block_scale": kind == "block-scaled fp8",
    }


def _input_scale(x: Tensor, largest: float) -> Tensor:
    """One token's NaN or infinity must not spoil the others."""
    most = x.nan_to_num(0.0, 0.0, 0.0).abs().amax().float()
    return torch.where(most > 0, most / largest, 1.0)


def _tiled(scales: Tensor, w: TorchWeights) -> Tensor:
    if w.scale_layout == "linear":
        scales = quant.nvfp4_block_scale_interleave(scales).view(scales.shape)
    return dense(scales).view(torch.int32)
