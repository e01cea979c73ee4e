"""Hugging Face `transformers` decoders on jaxattn. Importing this registers `attn_implementation="jaxattn"`."""

import functools
import weakref
from typing import Any

import jax
import numpy as np
import torch

from jaxattn.bridge import calls, dlpack, streams
from jaxattn.bridge.hf_mask import CausalMask, PagedOffset, read_mask
from jaxattn.bridge.interrupts import SignalHold
from jaxattn.bridge.shared import SharedKVCache
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.core import checks
from jaxattn.torch_common import dtypes, pages

try:
    import transformers
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ModuleNotFoundError(
        'jaxattn.bridge.hf needs transformers: install the extra with pip install "jaxattn[transformers]"'
    ) from None

__all__ = ["PagedCache"]

_NAME = "jaxattn"
_OWNER = "_jaxattn_layer"  # a model hands its attention only what the cache returned, so the keys carry their layer
_FIXED_SIZE = "a PagedCache has a fixed batch_size; make one of the size that you need"
_UNSUPPORTED = ("dropout", "output_attentions", "position_bias", "head_mask", "cu_seq_lens_q", "block_table", "indices")


class PagedCache(transformers.Cache):
    """A `transformers` cache whose pages JAX can use too. Pass it to `generate` as `cache`.

    Padding is not stored, so a request's `n`-th real token is at position `n` of its pages.

    Args:
        model: Gives the shape, dtype and device. Its attention implementation must be `"jaxattn"`.
        batch_size: The number of requests, times the number of beams.
        max_length: The most real tokens that a request may reach.
        page_size: The tokens in a page.
        dtype: The number format of the stored values, which may be fp8. The default is the model's.
        k_scale: A scalar, or `[num_layers]`. A stored key times it is the real key.
        v_scale: The same for the values.

    Attributes:
        shared: The `SharedKVCache`, which holds one `KVCache` with a layer axis.
        block_table: The pages of each request, int32 `[batch_size, max_pages]`.

    Examples:
        >>> import torch, transformers
        >>> from jaxattn.bridge.hf import PagedCache
        >>> config = transformers.LlamaConfig(
        ...     vocab_size=8, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
        ... )
        >>> model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="jaxattn")
        >>> cache = PagedCache(model, batch_size=1, max_length=8)
        >>> tokens = model.generate(torch.tensor([[3, 4, 5]]), cache=cache, max_new_tokens=1)
        >>> cache.extend(1).seq_lens.tolist()  # the batch with which JAX decodes the new token
        [4]
    """

    def __init__(
        self,
        model: Any,
        batch_size: int,
        max_length: int,
        *,
        page_size: int = 16,
        dtype: Any = None,
        k_scale: Any = 1.0,
        v_scale: Any = 1.0,
    ) -> None:
        streams.refuse_capture(model.device)
        self._config = config = model.config.get_text_config(decoder=True)
        self._check_implementation()
        self._max_length = checks.static_int("max_length", max_length, minimum=1)
        max_pages = -(-max_length // checks.static_int("page_size", page_size, minimum=1))
        num_pages = checks.static_int("batch_size", batch_size, minimum=1) * max_pages
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        stored = dtypes.torch_dtype("dtype", model.dtype if dtype is None else dtype, dtypes.FLOATS + dtypes.FP8)
        with jax.default_device(dlpack.jax_device(model.device)):
            shape = num_pages, page_size, heads, head_dim
            scales = {"k_scale": k_scale, "v_scale": v_scale}
            layers = config.num_hidden_layers
            self.shared = SharedKVCache(
                KVCache.zeros(*shape, dtype=dtypes.numpy_dtype(stored), num_layers=layers, **scales)
            )
        self.block_table = torch.arange(num_pages, dtype=torch.int32, device=model.device).view(batch_size, max_pages)
        self._page_size = page_size
        self._real = torch.ones(batch_size, 0, dtype=torch.bool, device=model.device)  # the attention mask so far
        # What the layers of one forward pass have in common.
        self._slots = self._seq_lens = self.block_table.new_empty(0)
        self._keywords: dict[str, Any] = {}
        super().__init__(layers=[_Layer(self, index) for index in range(layers)])

    def extend(self, count: int = 1) -> Batch:
        """Give each request more tokens, for JAX to write.

        Args:
            count: The number of new tokens in each request.

        Returns:
            The batch with which a `shared.step` must write them. It has `batch_size * count` query tokens.
        """
        streams.refuse_capture(self.block_table)
        size, count = len(self._real), checks.static_int("count", count, minimum=1)
        real = torch.cat([self._real[:, : self.get_seq_length()], self._real.new_ones(size, count)], dim=1)
        lens = self._lengths(real)
        self._keep(real)
        return Batch(np.arange(size + 1) * count, lens.cpu().numpy(), self.block_table.cpu().numpy())

    def reset(self) -> None:
        """Forget every token, and keep the memory."""
        self._keep(self._real[:, :0])

    def crop(self, tokens_to_remove: int) -> None:
        """Forget the last tokens of every request.

        Args:
            tokens_to_remove: As in `transformers`, `-n` drops `n` tokens, counting padding.
        """
        if tokens_to_remove > 0:
            raise ValueError(f"as in transformers, crop(-n) drops n tokens; got {tokens_to_remove}")
        self._keep(self._real[:, : tokens_to_remove or None])

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """Copy pages among the requests, as beam search asks.

        Args:
            beam_idx: Integers `[batch_size]`. Request `i` takes the tokens of request `beam_idx[i]`.
        """
        streams.refuse_capture(self.block_table)
        beam_idx = beam_idx.to(self.block_table.device)
        used = self.block_table[:, : -(-self._real.shape[1] // self._page_size)].long()
        with self.shared.torch() as kv, SignalHold():
            for layer in pages.as_bits(kv):
                layer[used] = layer[used[beam_idx]]
            self._keep(self._real[beam_idx])

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Raises `NotImplementedError`, because the batch size is fixed."""
        raise NotImplementedError(_FIXED_SIZE)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """Raises `NotImplementedError`, because the batch size is fixed."""
        raise NotImplementedError(_FIXED_SIZE)

    def _keep(self, real: torch.Tensor) -> None:
        with SignalHold():
            self._real = real
            for layer in self.layers:
                layer.length = real.shape[1]

    def _check_implementation(self) -> None:
        if self._config._attn_implementation != _NAME:
            raise ValueError(
                f"a PagedCache needs attn_implementation={_NAME!r}, but the model has "
                f"{self._config._attn_implementation!r}; call model.set_attn_implementation({_NAME!r})"
            )

    def _lengths(self, real: torch.Tensor) -> torch.Tensor:
        lens = real.sum(1, dtype=torch.int32)
        if (longest := int(lens.max())) > self._max_length:
            raise ValueError(
                f"a request has reached {longest} tokens, but the PagedCache's max_length is {self._max_length}"
            )
        return lens

    def _begin(self, mask: CausalMask, cached: int) -> None:
        if len(mask.keys) != len(self._real):
            raise ValueError(
                f"the PagedCache has batch_size={len(self._real)}, but got {len(mask.keys)} requests or beams"
            )
        if not torch.equal(mask.keys[:, :cached], self._real[:, :cached]):
            raise ValueError(
                "attention_mask must begin with the mask of the cached tokens; to start again, call reset()"
            )
        lens = self._lengths(mask.keys)
        position = (mask.keys.cumsum(1)[:, cached:] - 1).clamp(min=0)
        slots = self.block_table.gather(1, position // self._page_size) * self._page_size + position % self._page_size
        self._slots, self._seq_lens = torch.where(mask.queries, slots, -1).flatten().int(), lens
        self._real, self._keywords = mask.keys, self.shared.keywords()

    def _write(self, layer: "_Layer", mask: CausalMask, k: torch.Tensor, v: torch.Tensor) -> None:
        if layer.index == 0:
            self._begin(mask, layer.length)
        with self.shared.torch() as kv:
            calls.write_kv(kv, _rows(k), _rows(v), self._slots, layer=layer.index, **self._keywords)
        layer.length = mask.keys.shape[1]

    def _attend(self, q: torch.Tensor, query_start_loc: torch.Tensor, **options: Any) -> torch.Tensor:
        options |= self._keywords
        with self.shared.torch() as kv:
            return calls.paged_attention(q, kv, query_start_loc, self._seq_lens, self.block_table, **options)


class _Layer(transformers.CacheLayerMixin):
    """The write waits for the attention call, because only that is told which tokens are padding."""

    is_sliding, is_croppable, supports_early_init = False, True, False

    def __init__(self, cache: PagedCache, index: int) -> None:
        super().__init__()
        self.cache, self.index, self.length = weakref.proxy(cache), index, 0

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The pool exists from the start."""

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.cache._check_implementation()
        keys = key_states.view_as(key_states)
        setattr(keys, _OWNER, (self, value_states))
        return keys, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, PagedOffset(0)

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1  # the limit counts only real tokens


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[B, H, L, D]` and returns `[B, L, Hq, D]`. As in eager attention, the mask decides the window."""
    streams.refuse_capture(query)
    for name in _UNSUPPORTED:
        if isinstance(others.get(name), torch.Tensor) or others.get(name):
            raise NotImplementedError(f'jaxattn\'s attention has no {name}; use attn_implementation="eager"')
    mask = attention_mask
    layer, cached_value = getattr(key, _OWNER, (None, value))
    if not isinstance(mask, CausalMask):
        raise NotImplementedError(
            "jaxattn's attention needs a decoder that builds its own causal mask from a 2-D attention_mask, "
            f'and got {type(mask).__name__}; use attn_implementation="sdpa"'
        )
    if mask.refusal:
        raise NotImplementedError(mask.refusal)
    changed = cached_value is not value or (mask.paged and not layer)
    if changed or mask.keys.shape[1] != key.shape[2] + (layer.length if layer else 0):
        raise NotImplementedError("this model changes its keys or values after caching them; use its default cache")

    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, RoPE leaves these two in float32
    options: dict[str, Any] = dict(scale=scaling, sliding_window=mask.sliding_window, soft_cap=softcap, sinks=s_aux)
    if layer:
        layer.cache._write(layer, mask, key, value)
        attention = functools.partial(layer.cache._attend, layer=layer.index)
    else:
        key_order, key_starts = _pack(mask.keys)
        spare = (1 << (len(key_order) - 1).bit_length()) - len(key_order)  # so that few lengths are compiled
        key_order = torch.nn.functional.pad(key_order, (0, spare))
        k, v = _rows(key)[key_order], _rows(value)[key_order]
        attention = functools.partial(calls.varlen_attention, k=k, v=v, key_start_loc=key_starts)

    def attend(rows: torch.Tensor, **changes: Any) -> torch.Tensor:
        """Other rows are zeros."""
        order, starts = _pack(rows)
        out = attention(_rows(query)[order], query_start_loc=starts, **options | changes)
        return out[order.argsort()].unflatten(0, rows.shape)

    out = attend(mask.queries)
    if mask.trailing is not None:
        out = out + attend(mask.trailing, causal=False, sliding_window=None)
    return out, None


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def _pack(real: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The order of rows that puts all padding last, and where each request then starts."""
    starts = torch.nn.functional.pad(real.sum(1), (1, 0)).cumsum(0, dtype=torch.int32)
    return (~real).flatten().byte().argsort(stable=True), starts


transformers.AttentionInterface.register(_NAME, _attention)
transformers.AttentionMaskInterface.register(_NAME, read_mask)
