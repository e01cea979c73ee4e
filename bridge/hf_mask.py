"""Read the mask that a `transformers` model asks for as lengths and a window, or refuse it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Mask:
    """Causal attention among the tokens that are not padding."""

    keys: torch.Tensor  # bool [B, keys]
    queries: torch.Tensor  # bool [B, queries]
    sliding_window: int | None


def read_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor,
    kv_offset: int,
    mask_function: Callable[..., torch.Tensor],
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | None = None,
    **_: Any,
) -> Mask:
    """The mask function that is registered with `transformers`. Offsets count padding."""
    start, end = int(q_offset), int(q_offset) + q_length
    if use_vmap or not _is_causal(mask_function, batch_size, start, end, local_size, device):
        raise NotImplementedError(
            "jaxattn's attention has causal masks, with padding and a sliding window, and this model or input needs "
            'another (bidirectional, chunked or packed); use attn_implementation="sdpa"'
        )
    if attention_mask is None:
        attention_mask = torch.ones(batch_size, end, dtype=torch.bool, device=device)
    if attention_mask.shape != (batch_size, end):
        raise ValueError(
            f"attention_mask must cover the cached and the new tokens, with shape {(batch_size, end)}; "
            f"got {tuple(attention_mask.shape)}"
        )
    if local_size is not None and end > local_size:
        runs = torch.nn.functional.pad(attention_mask.int(), (1, 0)).diff().clamp(min=0).sum(1)
        if (runs > 1).any():
            raise NotImplementedError("a sliding window would count the padding between these tokens; pad on the left")
    keys = torch.nn.functional.pad(attention_mask, (0, max(0, kv_offset + kv_length - end)))
    return Mask(keys[:, kv_offset : kv_offset + kv_length], attention_mask[:, start:], local_size)


def _is_causal(
    visible: Callable[..., torch.Tensor], batch_size: int, start: int, end: int, window: int | None, device: Any
) -> bool:
    """Ask on both sides of each query's two edges, which unlike the whole mask is linear in the length."""
    query = torch.arange(start, end, device=device)[None, :, None]
    oldest = (query - (window or end) + 1).clamp(min=0)
    key = torch.cat([oldest - 1, oldest, query, query + 1], dim=2).clamp(0, end - 1)
    request = torch.arange(batch_size, device=device)[:, None, None]
    found = visible(request, torch.zeros_like(request[:1]), query, key)
    return bool((found == ((key >= oldest) & (key <= query))).all())
