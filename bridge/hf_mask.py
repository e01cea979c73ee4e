"""Read the mask that a `transformers` model asks for as lengths and a window, or refuse it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from jaxattn.bridge import streams


class PagedOffset(int):
    """A `kv_offset` which says that the model was given a `PagedCache`."""


class _NotATensorError(NotImplementedError, AttributeError):
    """An `AttributeError` too, so that `hasattr` works on a `CausalMask`."""


@dataclasses.dataclass(frozen=True)
class CausalMask:
    """Causal attention among the tokens that are not padding."""

    keys: torch.Tensor  # bool [B, keys]
    queries: torch.Tensor  # bool [B, queries]
    sliding_window: int | None
    paged: bool
    refusal: str | None  # raised only by a layer that uses the mask, since some models build one that none does
    trailing: torch.Tensor | None  # bool [B, queries]: right padding that sees all of its request's keys

    def __getattr__(self, *_: Any, **__: Any) -> NoReturn:
        raise _NotATensorError(
            "this model, or a static cache, works on the attention mask itself, and jaxattn builds none; "
            'use attn_implementation="sdpa"'
        )

    __getitem__ = __add__ = __radd__ = __torch_function__ = __getattr__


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
) -> CausalMask:
    """The mask function that is registered with `transformers`. Offsets count padding."""
    streams.refuse_capture(device, attention_mask)
    start, end = int(q_offset), int(q_offset) + q_length
    refusal = None
    if use_vmap or not _is_causal(mask_function, batch_size, start, end, local_size, device):
        refusal = (
            "jaxattn's attention has causal masks, with padding and a sliding window, and this model or input needs "
            'another (bidirectional, chunked or packed); use attn_implementation="sdpa"'
        )
    if attention_mask is None:
        attention_mask = torch.ones(batch_size, end, dtype=torch.bool, device=device)
    if attention_mask.shape != (batch_size, end) and not refusal:
        raise ValueError(
            f"attention_mask must cover the cached and the new tokens, with shape {(batch_size, end)}; "
            f"got {tuple(attention_mask.shape)}"
        )
    queries, trailing = attention_mask[:, start:], None
    if local_size is not None and end > local_size:
        runs = torch.nn.functional.pad(attention_mask.int(), (1, 0)).diff().clamp(min=0).sum(1)
        if (runs > 1).any():
            refusal = refusal or (
                "a sliding window would count the padding between these tokens; "
                'pad on the left of the whole sequence, or use attn_implementation="sdpa"'
            )
    elif not queries[:, -1:].all():  # `generate` samples from the last row, even if it is padding
        trailing = queries.flip(1).cumsum(1).flip(1) == 0
    keys = torch.nn.functional.pad(attention_mask, (0, max(0, kv_offset + kv_length - end)))
    keys = keys[:, kv_offset : kv_offset + kv_length]
    return CausalMask(keys, queries, local_size, isinstance(kv_offset, PagedOffset), refusal, trailing)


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
