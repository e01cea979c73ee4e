"""Routing and experts in plain float32 Torch, one expert at a time. `given` holds a call's checked, flat arguments."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jaxattn.moe.picking import LEAST_TOTAL
from jaxattn.quant.layouts import unswizzle
from jaxattn.torch_common import expert_weights
from jaxattn.torch_common.expert_weights import TorchWeights

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def route(
    logits: Tensor,
    top_k: int,
    scoring: str,
    normalize: bool,
    bias: Tensor | None,
    bias_on: str,
    groups: int | None,
    top_groups: int | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    scores = logits = logits.float()
    if scoring != "none":
        scores = logits.softmax(1) if scoring == "softmax" else logits.sigmoid()
    # Logits still differ where scores have rounded to 0 or 1.
    merit = logits if bias_on == "logits" or (bias is None and groups == top_groups) else scores
    merit = merit if bias is None else merit + bias
    ids = _best_first(merit)
    if groups is not None and groups != top_groups:
        runs = merit.unflatten(1, (groups, -1))
        best = _best_first(runs.topk(2).values.sum(2))[:, :top_groups]
        allowed = (ids[:, :, None] // runs.shape[2] == best[:, None]).any(2)
        ids = ids.gather(1, _best_first(allowed.int()))
    ids = ids[:, :top_k]
    weights = scores.gather(1, ids)
    if normalize:
        weights = weights / (weights.sum(1, keepdim=True) + LEAST_TOTAL)
    return ids.int(), weights * scale


def _best_first(x: Tensor) -> Tensor:
    return x.argsort(dim=1, descending=True, stable=True)


def experts(given: dict[str, Any]) -> Tensor:
    w_in, w_out = expert_weights.unflatten("w_in", given), expert_weights.unflatten("w_out", given)
    x, ids, count = given["x"].float(), local_ids(given), w_in.shape[0]
    out = torch.zeros_like(x)
    for expert in ids[(ids >= 0) & (ids < count)].unique().tolist():
        tokens, picks = (ids == expert).nonzero(as_tuple=True)
        weights = given["weights"][tokens, picks, None].float()
        inner = _project(x[tokens] * weights if given["weigh_input"] else x[tokens], w_in, given["bias_in"], expert)
        parts = _project(_activate(inner, given, expert, count), w_out, given["bias_out"], expert)
        out.index_add_(0, tokens, parts if given["weigh_input"] else parts * weights)
    return out.to(given["out_dtype"])


def grouped_matmul(given: dict[str, Any]) -> Tensor:
    x, w = given["x"].float(), expert_weights.unflatten("w", given)
    w = w if given["transposed"] else TorchWeights(w.values.mT)
    out, start = x.new_zeros(len(x), w.shape[1]), 0
    for group, size in enumerate(given["group_sizes"].tolist()):
        if size > 0:
            out[start : start + size] = _project(x[start : start + size], w, None, group)
            start += size
    return out.to(given["out_dtype"])


def local_ids(given: dict[str, Any]) -> Tensor:
    """Padding stays padding, even if a `first_expert` on a GPU, which is not checked, is negative."""
    return torch.where(given["ids"] < 0, -1, given["ids"].long() - given["first_expert"])


def gate_and_up(x: Tensor, order: str) -> tuple[Tensor, Tensor]:
    """Views of the two halves of axis 1."""
    first, second = (x[:, 0::2], x[:, 1::2]) if order.endswith("interleaved") else x.chunk(2, 1)
    return (first, second) if order.startswith("gate") else (second, first)


def _activate(inner: Tensor, given: dict[str, Any], expert: int, count: int) -> Tensor:
    def setting(name: str, default: float) -> Any:
        return default if given[name] is None else given[name].expand(count)[expert]

    if given["activation"] == "relu2":
        return inner.relu().square()
    gate, up = gate_and_up(inner, given["order"])
    if given["activation"] != "swiglu":
        return functional.gelu(gate, approximate="tanh" if given["activation"] == "geglu_tanh" else "none") * up
    limit = setting("limit", torch.inf)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * (setting("alpha", 1.0) * gate).sigmoid() * (up + setting("beta", 0.0))


def _project(x: Tensor, w: TorchWeights, bias: Tensor | None, expert: int) -> Tensor:
    out = functional.linear(x, _decode(w, expert), None if bias is None else bias[expert].float())
    return out if w.shuffle is None else out.unflatten(1, (-1, w.shuffle // 8, 8)).mT.flatten(1)


def _decode(w: TorchWeights, expert: int) -> Tensor:
    """One matrix in float32, with its rows as they are stored."""
    count, rows, columns = w.shape
    matrix, scales = w.values[expert], None if w.block_scales is None else w.block_scales[expert]
    if scales is not None and w.format != "fp8":
        codes = torch.stack([matrix & 15, matrix >> 4], 2).flatten(1).long()
        matrix = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=matrix.device)[codes]
        linear: Any = unswizzle(scales, rows, columns // w.block_columns, w.scale_layout)  # type: ignore[arg-type]
        scales = linear.view(torch.float8_e4m3fn if w.format == "nvfp4" else torch.float8_e8m0fnu).float()
    matrix = matrix.float()
    if scales is not None:
        scales = scales.repeat_interleave(w.block_rows, 0).repeat_interleave(w.block_columns, 1)
        matrix = matrix * scales[:rows, :columns]
    if w.scale is not None:
        runs = (w.scale if w.scale.ndim == 2 else w.scale.expand(count)[:, None])[expert]
        matrix = matrix * runs.repeat_interleave(rows // len(runs))[:, None]
    return matrix
