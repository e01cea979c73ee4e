"""Attention from its definition, in plain float32 Torch. It runs on any device, and is not meant to be fast."""

import torch

from jaxattn.torch_backend.problem import Problem
from jaxattn.torch_common.pages import as_bits

_MOST_SCORES = 2**24  # held at once


def attend(problem: Problem) -> tuple[torch.Tensor, torch.Tensor]:
    out, lse = problem.blank(torch.float32)
    with torch.autocast(problem.q.device.type, enabled=False):
        for request, key_len in enumerate(problem.seq_lens.tolist()):
            start, end = problem.starts[request : request + 2].tolist()
            if start == end or not key_len:
                continue
            k, v = (_gather(problem, pages, request) for pages in (problem.pages.k, problem.pages.v))
            block = max(1, _MOST_SCORES // (key_len * problem.q.shape[1]))
            for first in range(start, end, block):
                rows = slice(first, min(first + block, end))
                out[rows], lse[rows] = _rows(problem, request, problem.q[rows].float(), k, v, first - end + key_len)
    out, lse = problem.with_sinks(out, lse)
    return out.to(problem.options.out_dtype), lse


def _gather(problem: Problem, pages: torch.Tensor, request: int) -> torch.Tensor:
    key_len, page_size = int(problem.seq_lens[request]), pages.shape[1]
    ids = torch.tensor(problem.table[request, : -(-key_len // page_size)], device=pages.device)
    return as_bits(pages)[ids].flatten(0, 1)[:key_len].view(pages.dtype).float()


def _rows(
    problem: Problem, request: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, position: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of one request, of which the first is at `position`."""
    options, device = problem.options, q.device
    distance = torch.arange(len(k), device=device) - torch.arange(position, position + len(q), device=device)[:, None]
    visible = torch.ones_like(distance, dtype=torch.bool)
    if options.left is not None:
        visible &= distance >= -options.left
    if options.right is not None:
        visible &= distance <= options.right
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
