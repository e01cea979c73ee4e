"""An attention layer that writes its keys and values, and attends."""

import dataclasses
import functools
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxattn.attention.calls import paged_attention, varlen_attention
from jaxattn.attention.descale import Descales, per_row
from jaxattn.backends.registry import BackendName
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.core import checks, fp8, rules
from jaxattn.core.checks import Floats, Indices
from jaxattn.core.lengths import ordered
from jaxattn.core.options import OPTIONS, pick
from jaxattn.core.pool import FLOAT_DTYPES, QUERY_DTYPES
from jaxattn.core.pytrees import static_field
from jaxattn.core.rules import Window
from jaxattn.core.serialisation import exportable
from jaxattn.serving.step import Step

Kind = Literal["decoder", "encoder", "encoder_only", "cross"]
_SETTINGS = [option for option in OPTIONS if not option.per_call]
_PER_CALL = [option for option in OPTIONS if option.per_call]


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Attention:
    """One layer's settings. It is a pytree, and holds no state: call it with the cache and the step.

    The attributes that are not listed here are options of `paged_attention`, and mean what they do there.

    Attributes:
        kind: "decoder" is causal, on the cache. "encoder" and "encoder_only" see their whole input, which is the
            step's encoder tokens or its own, and use no cache. "cross" attends from the step's tokens to the encoder's.
        causal: By default a decoder layer is causal, and no other is.
        q_scale: For an fp8 cache. It multiplies e4m3 queries, and other queries are first stored as e4m3 with this
            scale. Without it they keep their dtype.
        window_pool: Whether the layer's cache is the second pool, which `Step.windowed` describes.

    Examples:
        >>> step = Step.from_batch(Batch.from_lengths([3], [3], [[1]]), num_tokens=4, page_size=8)
        >>> q, kv = jnp.ones((4, 2, 16)), jnp.ones((4, 1, 16))
        >>> cache, out = Attention(sliding_window=2)(KVCache.zeros(2, 8, 1, 16), step, q, kv, kv)
        >>> out[:, 0, 0].tolist()
        [1.0, 1.0, 1.0, 0.0]
    """

    kind: Kind = static_field("decoder")
    _: dataclasses.KW_ONLY
    scale: Floats | None = None
    sliding_window: int | None = static_field(None)
    soft_cap: float | None = static_field(None)
    alibi_slopes: Floats | None = None
    sinks: Floats | None = None
    q_scale: Floats | None = None
    window_pool: bool = static_field(False)
    batch_invariant: bool = static_field(False)
    backend: BackendName = static_field("auto")
    causal: bool | None = static_field(None)
    window: Window | None = static_field(None)
    out_dtype: DTypeLike | None = static_field(None)

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise ValueError(f"kind must be one of {', '.join(get_args(Kind))}; got {self.kind!r}")
        if self.window is not None:  # a static field must be hashable
            object.__setattr__(self, "window", rules.window("window", self.window))
        if self.window_pool and (self.kind != "decoder" or self.sliding_window is None):
            raise ValueError("window_pool is for decoder layers with a sliding_window")

    @checks.numpy_rules
    def __call__(
        self,
        cache: KVCache | None,
        step: Step,
        q: ArrayLike,
        k: ArrayLike | None = None,
        v: ArrayLike | None = None,
        *,
        layer: ArrayLike | None = None,
        save_kv_cache: bool = True,
        tree_mask: ArrayLike | None = None,
        tree_positions: Indices | None = None,
        q_descale: Floats | None = None,
        k_descale: Floats | None = None,
        v_descale: Floats | None = None,
        return_lse: bool = False,
    ) -> tuple[Any, Any]:
        """Returns the cache and the output, which is shaped like `q`.

        Args:
            cache: None, or one with no pages, in a profile run: attention is then over `k` and `v` alone.
            step: The step.
            q: `[T, Hq, D]`, or `[T, Hq * D]` if there is a cache to give `D`.
            k: The new tokens' keys, shaped likewise. In cross-attention they are the encoder's. None if the cache has
                them already.
            v: Their values.
            layer: Which layer of a stacked cache.
            save_kv_cache: False if the cache has `k` and `v` already. Nothing is written.
            tree_mask: `[T, n]`, as in `paged_attention`, for a decoder layer on its cache.
            tree_positions: `[T]`, likewise.
            q_descale: `[B, Hkv]`, for an fp8 cache: a further scale, for each request and head. Queries are divided by
                it on the way in, and multiplied on the way out.
            k_descale: The same for keys.
            v_descale: The same for values.
            return_lse: Whether the output is a pair `(out, lse)`, with an LSE of shape `[T, Hq]`.
        """
        per_call = {name: x for name, x in pick(locals(), _PER_CALL).items() if x is not None}
        checks.instance("step", step, Step, see="Step.from_batch")
        if (k is None) != (v is None):
            raise ValueError("k and v must be given together")
        batch, writer, slots = self._locate(step)
        queries = _by_head("q", q, cache, QUERY_DTYPES, step.num_tokens if self.kind != "encoder" else len(slots))
        new = [_by_head(name, x, cache, FLOAT_DTYPES, len(slots)) for name, x in (("k", k), ("v", v)) if x is not None]
        paged = cache is not None and cache.num_pages > 0 and self.kind in ("decoder", "cross")
        if not paged and not new:
            raise ValueError(f"a layer of kind {self.kind!r} needs k and v here, since it reads no cache")
        if paged and batch.num_requests and not batch.max_pages:
            raise ValueError(f"the step has no pages for a layer of kind {self.kind!r}, but its cache is not empty")
        if paged and cache is not None and step.page_size not in (None, cache.page_size):
            raise ValueError(
                f"the step is for pages of {step.page_size} tokens, but the cache's have {cache.page_size}"
            )
        if not paged and (tree_mask is not None or tree_positions is not None):
            raise NotImplementedError("a tree needs a decoder layer with a cache; leave it out of a profile run")

        kv_heads = new[0].shape[1] if cache is None else cache.num_kv_heads
        descales = Descales.parse(batch.num_requests, kv_heads, q_descale, k_descale, v_descale)
        if (
            cache is not None
            and cache.dtype not in fp8.FORMATS
            and any(x is not None for x in (self.q_scale, *descales))
        ):
            raise ValueError("q_scale and the descales are for an fp8 cache")
        options = self._options(queries) | per_call
        queries = self._quantise_queries(queries, descales.q, batch)
        new = [_divide(x, descale, writer) for x, descale in zip(new, descales[1:], strict=False)]

        if paged:
            assert cache is not None
            if new and rules.flag("save_kv_cache", save_kv_cache):
                cache = cache.write(new[0], new[1], slots, layer=layer, backend=self.backend)
            attention = functools.partial(paged_attention, cache=cache, batch=batch, layer=layer)
        else:
            key_starts = ordered(writer.query_start_loc)  # they are rows too, and are read as rows are
            starts: dict[str, Any] = {"query_start_loc": batch.query_start_loc, "key_start_loc": key_starts}
            attention = functools.partial(varlen_attention, **_as_stored(cache, layer, *new), **starts)
        result = descales.attend(attention, queries, batch.query_start_loc, **options)
        if not return_lse:
            return cache, result.reshape(jnp.shape(q))
        out, lse = result
        return cache, (out.reshape(jnp.shape(q)), lse)

    def _options(self, queries: jax.Array) -> dict[str, Any]:
        """The settings, as `paged_attention` takes them."""
        options = {option.name: getattr(self, option.name) for option in _SETTINGS}
        if self.causal is None:
            options["causal"] = self.kind == "decoder"
        if self.out_dtype is None and queries.dtype != fp8.E4M3:
            options["out_dtype"] = queries.dtype  # even if they are quantised on the way
        return options | {"backend": self.backend}

    def _locate(self, step: Step) -> tuple[Batch, Batch, jax.Array]:
        """The batch to attend with; and the batch whose rows are the new keys, with their slots."""
        if self.window_pool:
            if step.windowed is None:
                raise ValueError("the layer has window_pool set, but the step describes no second pool")
            step = step.windowed
        if self.kind in ("decoder", "encoder_only"):
            return step.batch, step.batch, step.slots
        if step.encoder is None:
            raise ValueError(f"a layer of kind {self.kind!r} needs a step with encoder_lens")
        source = step.encoder.batch
        cross = Batch(step.batch.query_start_loc, source.seq_lens, source.block_table)
        return source if self.kind == "encoder" else cross, source, step.encoder.slots

    def _quantise_queries(self, q: jax.Array, descale: jax.Array | None, batch: Batch) -> jax.Array:
        if q.dtype == fp8.E4M3 or (self.q_scale is None and descale is None):
            return q
        scale = checks.floats("q_scale", 1.0 if self.q_scale is None else self.q_scale, [()], positive=True)
        return fp8.encode(_divide(q, descale, batch), scale, fp8.E4M3).view(fp8.E4M3)


def _by_head(name: str, x: Any, cache: KVCache | None, dtypes: Any, rows: int) -> jax.Array:
    if cache is not None and len(getattr(x, "shape", ())) == 2 and x.shape[1] % cache.head_dim == 0:
        x = x.reshape(len(x), x.shape[1] // cache.head_dim, cache.head_dim)
    array = checks.tensor(name, x, "tokens, heads, D", dtypes)
    if len(array) != rows:
        raise ValueError(f"{name} must have the step's {rows} rows, got shape {array.shape}")
    return array


def _divide(x: jax.Array, descale: jax.Array | None, batch: Batch) -> jax.Array:
    return x if descale is None else x.astype(jnp.float32) / per_row(descale, batch.query_start_loc, x.shape)


def _as_stored(cache: KVCache | None, layer: ArrayLike | None, k: jax.Array, v: jax.Array) -> dict[str, Any]:
    """Fresh keys and values as an fp8 cache would hold them, so that a profile run computes what a real one does."""
    if cache is None or cache.dtype not in fp8.FORMATS:
        return {"k": k, "v": v}
    k_scale, v_scale = cache._layer(layer).scales()
    k, v = (fp8.encode(x, scale, cache.dtype).view(cache.dtype) for x, scale in ((k, k_scale), (v, v_scale)))
    return {"k": k, "v": v, "k_scale": k_scale, "v_scale": v_scale}
