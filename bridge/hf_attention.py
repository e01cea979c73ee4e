"""The attention function that is registered with `transformers`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from jaxattn.bridge import calls, hf_packing, streams
from jaxattn.bridge.hf_latent import UpProjection
from jaxattn.bridge.hf_mask import ModelMask, mask_of
from jaxattn.bridge.hf_pages import CHANGED, NO_MASK, owner_of
from jaxattn.bridge.hf_sight import RowOrder, rows_of
from jaxattn.core.rules import power_of_two

# Keywords that would change the result. Models pass on many others, such as `use_cache`, which do not.
_UNSUPPORTED = (
    "dropout",
    "output_attentions",
    "position_bias",
    "head_mask",
    "block_table",
    "indices",
    "block_indices",
    "sinks",  # one for each token; those for each head come as `s_aux`
)

type Attend = Callable[..., torch.Tensor]  # takes the queries, where each request's begin, and options


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[B, H, L, D]` and returns `[B, L, Hq, Dv]`. As in eager attention, the mask decides what is seen."""
    streams.refuse_capture(query)
    for name in _UNSUPPORTED:
        if isinstance(others.get(name), torch.Tensor) or others.get(name):
            raise NotImplementedError(f'jaxattn\'s attention has no {name}; use attn_implementation="eager"')
    says_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    mask = mask_of(attention_mask, query, key, says_causal=says_causal)
    if (len(mask.real), len(mask.columns)) != (len(query), query.shape[2]):
        raise NotImplementedError(
            f"this model's mask is for {len(mask.real)} x {len(mask.columns)} queries, and its layer has "
            f'{len(query)} x {query.shape[2]}; use attn_implementation="sdpa"'
        )
    if mask.pages is None:
        _check_unpaged(mask, query, key, value)
    elif others.get("return_shared_kv_states"):
        raise NotImplementedError("a PagedCache's keys stay in its pages, so it has no return_shared_kv_states")
    sight = hf_packing.packed(mask, others).sight
    attend = _unpaged(mask, key, value) if mask.pages is None else _paged(module, mask, key, value)

    q = rows_of(query.to(value.dtype))[sight.queries.order]  # under autocast, RoPE leaves queries and keys in float32
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    out = attend(q, sight.queries.starts, scale=scale, soft_cap=softcap, sinks=s_aux, **sight.options)
    return out[sight.queries.order.argsort()].unflatten(0, (len(query), -1)), None


def _check_unpaged(mask: ModelMask, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    if owner_of(key, value):
        raise NotImplementedError(NO_MASK)
    if mask.real.shape[1] == key.shape[2]:
        return
    if key.shape[2] == query.shape[2]:
        raise ValueError(
            f"attention_mask must cover the tokens, with shape {(len(key), key.shape[2])}; got {tuple(mask.real.shape)}"
        )
    raise NotImplementedError(
        f"this model's mask is for {mask.real.shape[1]} keys, and its layer has {key.shape[2]}; "
        'use attn_implementation="sdpa"'
    )


def _unpaged(mask: ModelMask, key: torch.Tensor, value: torch.Tensor) -> Attend:
    keys = RowOrder.of(mask.real)
    order = torch.nn.functional.pad(keys.order, (0, power_of_two(len(keys.order)) - len(keys.order)))
    k, v = rows_of(key.to(value.dtype))[order], rows_of(value)[order]
    return lambda q, starts, **options: calls.varlen_attention(q, k, v, starts, keys.starts, **options)


def _paged(module: torch.nn.Module, mask: ModelMask, key: torch.Tensor, value: torch.Tensor) -> Attend:
    """Write the layer's new tokens, unless it shares those of an earlier layer."""
    update, mask.pages.pending = mask.pages.pending, None
    if update and update.layer.shape.is_latent:
        # The model cached latents, and has expanded the new ones into `key` and `value`.
        layer, is_first = update.layer, update.layer.length == 0
        up = UpProjection.of(module, update.first, value)
        if is_first:
            up.check(update.first, update.second, key, value)
        layer.write(update, mask.real, value.dtype)
        # With nothing cached the expanded keys are all there are, and they cost less than absorbed ones.
        return _unpaged(mask, key, value) if is_first else functools.partial(layer.attend_absorbed, up)
    owner = owner_of(key, value)
    if owner is None:
        raise NotImplementedError(CHANGED)
    if update and update.layer is owner:
        owner.write(update, mask.real, value.dtype)
    if owner.length != mask.real.shape[1]:
        raise NotImplementedError(CHANGED)
    return owner.attend
