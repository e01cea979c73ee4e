"""Attention from its definition, in plain float32 Torch. It runs on any device, and is not meant to be fast."""

import torch

from jaxattn.torch_backend.problem import TorchProblem
from jaxattn.torch_common.pages import as_bits

_MOST_SCORES = 2**24  # held at once


def attend(problem: TorchProblem) -> tuple[torch.Tensor, torch.Tensor]:
    out, lse = problem.blank(torch.float32)
    with torch.autocast(problem.q.device.type, enabled=False):
        for request, key_len in enumerate(problem.seq_lens.tolist()):
            start, end = problem.starts[request : request + 2].tolist()
            if start == end or not key_len:
                continue
            k, v = (_gather(problem, pages, request) for pages in (problem.pages.k, problem.pages.v))
            if problem.pages.rope is not None:
                k = torch.cat([k, _gather(problem, problem.pages.rope, request)], dim=-1)
            block = max(1, _MOST_SCORES // (key_len * problem.q.shape[1]))
            for first in range(start, end, block):
                rows = slice(first, min(first + block, end))
                distance, visible = _mask(problem, request, range(rows.start - start, rows.stop - start))
                out[rows], lse[rows] = _rows(problem, request, problem.q[rows].float(), k, v, distance, visible)
    out, lse = problem.with_sinks(out, lse)
    return out.to(problem.options.out_dtype), lse


def _gather(problem: TorchProblem, pages: torch.Tensor, request: int) -> torch.Tensor:
    key_len, page_size = int(problem.seq_lens[request]), pages.shape[1]
    used = problem.table[request, : -(-key_len // page_size)]
    ids = torch.tensor(used, device=pages.device).clamp(min=0)  # a page behind the window may be -1
    return as_bits(pages)[ids].flatten(0, 1)[:key_len].view(pages.dtype).float()


def _mask(problem: TorchProblem, request: int, tokens: range) -> tuple[torch.Tensor, torch.Tensor]:
    """For some of a request's new tokens and each of its keys: its distance from the token, and if it is seen."""
    start, end = problem.starts[request : request + 2].tolist()
    count, key_len, device = end - start, int(problem.seq_lens[request]), problem.q.device
    context = key_len - count
    keys, rows = torch.arange(key_len, device=device), torch.arange(tokens.start, tokens.stop, device=device)
    if problem.is_ranged:
        distance = keys - (context + rows)[:, None]
        visible = problem.visible(slice(start + tokens.start, start + tokens.stop), key_len)
    elif problem.tree_mask is None or count > problem.tree_mask.shape[1]:
        distance = keys - (context + rows)[:, None]
        visible = torch.ones_like(distance, dtype=torch.bool) if problem.right is None else distance <= problem.right
    else:
        tree = problem.tree_mask[start:end, :count].to(device)
        if problem.tree_positions is None:
            positions = context + (tree.sum(1) - 1).clamp(min=0)
        else:
            positions = problem.tree_positions[start:end].to(device)
        is_new, new_index = keys >= context, (keys - context).clamp(min=0)
        distance = torch.where(is_new, positions[new_index], keys) - positions[rows, None]
        visible = ~is_new | tree[rows][:, new_index]
    if problem.left is not None:
        visible &= distance >= -problem.left
    return distance, visible


def _rows(
    problem: TorchProblem,
    request: int,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    distance: torch.Tensor,
    visible: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the LSE of some rows of one request."""
    options, device = problem.options, q.device
    scores = torch.einsum("thgd,khd->hgtk", q.unflatten(1, (k.shape[1], -1)), k) * problem.scale
    if (q_scale := options.q_scale) is not None:
        scores = scores * (q_scale[request] if q_scale.ndim else q_scale).to(device).view(-1, 1, 1, 1)
    if options.soft_cap:
        scores = options.soft_cap * torch.tanh(scores / options.soft_cap)
    if (slopes := options.alibi_slopes) is not None:
        slopes = (slopes[request] if slopes.ndim == 2 else slopes).to(device)
        scores = scores - slopes.reshape(k.shape[1], -1, 1, 1) * distance.abs()
    scores = scores.masked_fill(~visible, -torch.inf)
    weights = scores.softmax(-1).masked_fill(~visible, 0.0)
    v = torch.where(visible.any(0)[:, None, None], v, 0.0)  # pages behind a window may have been given away
    out = torch.einsum("hgtk,khd->thgd", weights, v).flatten(1, 2) * float(problem.pages.v_scale)
    return out, scores.logsumexp(-1).flatten(0, 1).T


def merge(
    out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """At least one of the LSEs in each row is finite."""
    lse = torch.logaddexp(lse_a, lse_b)
    out = (lse_a - lse).exp()[..., None] * out_a + (lse_b - lse).exp()[..., None] * out_b
    return out.to(torch.promote_types(out_a.dtype, out_b.dtype)), lse
