"""The mask that a `transformers` model asks for, kept as a rule until a layer needs it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NoReturn

import torch
from transformers import masking_utils

from jaxattn.bridge import hf_sight, streams
from jaxattn.bridge.hf_sight import Rule, Sight

_HIDDEN = -1e4  # the mildest value that models add to a score in order to hide a key


class PagedOffset(int):
    """A `kv_offset` which says that the model was given a `PagedCache`, and brings its pages."""

    pages: Any


class _NotATensorError(NotImplementedError, AttributeError):
    """An `AttributeError` too, so that `hasattr` works on a `ModelMask`."""


def _refuse_use_as_tensor(*_: Any, **__: Any) -> NoReturn:
    raise _NotATensorError(
        "this model works on the attention mask itself, and jaxattn builds none; "
        'use attn_implementation="eager" for the model, or for that part of it'
    )


@dataclasses.dataclass(frozen=True, eq=False)
class ModelMask:
    """What the layers are handed in place of a tensor. Columns count every token of a row, padding included.

    Nothing is evaluated until a layer asks for `sight`, since some models build a mask that no layer uses.
    """

    rule: Rule  # from the queries' columns to bool [B, queries, keys], before padding
    real: torch.Tensor  # bool [B, keys]: the keys that are not padding
    columns: range  # of the queries
    first_key: int = 0  # the column of the first key, which is not 0 once a cache has dropped keys
    known: Literal["causal", "all"] | None = None  # the rule is one of these, and need not be evaluated
    local_size: int | None = None  # a window or a chunk
    model_config: Any = None
    pages: Any = None  # of the `PagedCache`, if there is one
    derived: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False)  # shared by the layers of one pass

    ndim = 4  # for a static cache, `generate` builds the mask itself, and the model then asks only this

    @functools.cached_property
    def sight(self) -> Sight:
        if self.known == "causal":
            ends = self.real.cumsum(1)[:, self.columns.start - self.first_key : self.columns.stop - self.first_key]
        elif self.known == "all":
            ends = self.real.sum(1, keepdim=True).expand(-1, len(self.columns))
        else:
            return hf_sight.of_rule(self.rule, self.columns, self.real, self.local_size)
        return hf_sight.of_ranges(torch.zeros_like(ends), ends, self.real, None)

    def __getitem__(self, index: Any) -> "ModelMask":
        """Layers that share keys may keep only their last queries, with `mask[:, :, -n:, :]`."""
        if isinstance(index, tuple) and len(index) == 4 and all(isinstance(part, slice) for part in index):
            requests, heads, queries, keys = index
            if requests == heads == keys == slice(None) and queries.step is None:
                return dataclasses.replace(self, columns=self.columns[queries.start : queries.stop])
        _refuse_use_as_tensor()

    __getattr__ = __add__ = __radd__ = __mul__ = __rmul__ = __sub__ = __rsub__ = _refuse_use_as_tensor
    __and__ = __rand__ = __or__ = __ror__ = __invert__ = _refuse_use_as_tensor
    __torch_function__: ClassVar[Any] = classmethod(_refuse_use_as_tensor)


def read_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., torch.Tensor] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | ModelMask | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | None = None,
    config: Any = None,
    **_: Any,
) -> ModelMask:
    """The mask function that is registered with `transformers`. Offsets count padding."""
    if isinstance(attention_mask, ModelMask):
        return attention_mask
    streams.refuse_capture(device, attention_mask)
    columns = range(int(q_offset), int(q_offset) + q_length)
    keys = range(int(kv_offset), int(kv_offset) + kv_length)
    if attention_mask is None:
        attention_mask = torch.ones(batch_size, keys.stop, dtype=torch.bool, device=device)
    if attention_mask.shape not in ((batch_size, columns.stop), (batch_size, keys.stop)):
        raise ValueError(
            f"attention_mask must cover the cached and the new tokens, with shape {(batch_size, columns.stop)}; "
            f"got {tuple(attention_mask.shape)}"
        )
    real = torch.nn.functional.pad(attention_mask, (0, keys.stop - attention_mask.shape[1]))[:, keys.start :]

    def rule(queries: range) -> torch.Tensor:
        visible: Any = masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=len(queries),
            kv_length=len(keys),
            q_offset=queries.start,
            kv_offset=keys.start,
            mask_function=mask_function,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=real.device,
        )
        return visible[:, 0].bool()

    known: Literal["causal", "all"] | None = None
    if mask_function is masking_utils.causal_mask_function and columns.stop <= keys.stop:
        known = "causal"
    elif mask_function is masking_utils.bidirectional_mask_function:
        known = "all"
    pages = kv_offset.pages if isinstance(kv_offset, PagedOffset) else None
    return ModelMask(rule, real, columns, keys.start, known, local_size, config, pages)


def mask_of(given: Any, query: torch.Tensor, key: torch.Tensor, *, says_causal: bool) -> ModelMask:
    """Whatever a layer passes as its mask: one from `read_mask`, a tensor, or none."""
    if isinstance(given, ModelMask):
        return given
    size, num_queries, num_keys = len(query), query.shape[2], key.shape[2]
    if given is not None:
        visible = _visible(given, size, num_queries, num_keys)
    elif says_causal:  # eager attention would then see every key, and SDPA only the earlier ones
        raise NotImplementedError(
            'this model\'s causal layers are given no mask, and jaxattn needs one; use attn_implementation="sdpa"'
        )
    else:
        visible = query.new_ones((), dtype=torch.bool).expand(size, num_queries, num_keys)
    real = query.new_ones(size, num_keys, dtype=torch.bool)
    known: Literal["all"] | None = "all" if given is None else None
    return ModelMask(lambda rows: visible[:, rows.start : rows.stop], real, range(num_queries), known=known)


def _visible(mask: Any, size: int, num_queries: int, num_keys: int) -> torch.Tensor:
    """A tensor that was built by the caller or by the model, as bool `[B, queries, keys]`."""
    shape = tuple(mask.shape) if isinstance(mask, torch.Tensor) else ()
    if len(shape) != 4 or shape[0] not in (1, size) or shape[2] not in (1, num_queries) or shape[3] != num_keys:
        raise NotImplementedError(
            f"jaxattn's attention needs a mask of shape {(size, 1, num_queries, num_keys)}, and this layer got "
            f'{shape or type(mask).__name__}; use attn_implementation="sdpa"'
        )
    if shape[1] != 1:
        raise NotImplementedError(
            f'jaxattn\'s attention has one mask for all heads, and got {shape[1]}; use attn_implementation="sdpa"'
        )
    if mask.dtype != torch.bool:
        hidden = mask <= _HIDDEN
        mask = mask == 0
        if not (mask | hidden).all():
            raise NotImplementedError(
                "jaxattn's attention adds no bias to the scores, so a 4-D attention_mask must be bool, or hold only "
                f'0 and values of at most {_HIDDEN:g}; use attn_implementation="sdpa"'
            )
    return mask[:, 0].expand(size, num_queries, num_keys)
