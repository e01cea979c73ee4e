"""The Torch operators in `torch.ops.jaxattn`. `calls.py` turns the public arguments into theirs."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import Tensor

from jaxattn import attention
from jaxattn.bridge import dlpack, streams, views
from jaxattn.bridge.interrupts import SignalHold
from jaxattn.bridge.schema import OptionSchema
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.core.options import BY_NAME, OPTIONS, VARLEN_OPTIONS, Given
from jaxattn.torch_common import dtypes, pages, values
from jaxattn.torch_common.arguments import Storage

PAGED_SCHEMA, VARLEN_SCHEMA = OptionSchema(OPTIONS), OptionSchema(VARLEN_OPTIONS)
_STORAGE = (
    "Tensor{} first, Tensor{}? second, ScalarType dtype, str layout, int? kv_axis, Tensor k_scale, Tensor v_scale, "
    "Tensor? layer"
)
_BATCH = "Tensor query_start_loc, Tensor seq_lens, Tensor block_table"
_LIBRARY = torch.library.Library("jaxattn", "FRAGMENT")


def _attention_operator(arguments: str, schema: OptionSchema, width: Callable[..., int]) -> Callable[[Any], Any]:
    """Like `torch.library.custom_op`, without its layers of Python, which a decode call would notice."""
    first_option = len(arguments.split(","))

    def outputs(*given: Any) -> tuple[Tensor, Tensor]:
        q, options = given[0], schema.unpack(given[first_option:])
        lse_shape = q.shape[:2] if options["return_lse"] else (0,)
        out_shape = (*q.shape[:2], width(*given))
        return q.new_empty(out_shape, dtype=options["out_dtype"]), q.new_empty(lse_shape, dtype=torch.float32)

    def register(fn: Callable[..., Any]) -> Any:
        # JAX launches on its own stream, which a CUDA graph's capture would miss.
        tags = torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag
        name = _LIBRARY.define(f"{fn.__name__}({arguments}, {schema.declaration()}) -> (Tensor, Tensor)", tags=tags)
        _LIBRARY.impl(name, fn, "CompositeExplicitAutograd")
        torch.library.register_fake(f"jaxattn::{name}", outputs, lib=_LIBRARY)
        return getattr(torch.ops.jaxattn, name).default

    return register


def _paged_width(q: Tensor, starts: Tensor, lens: Tensor, table: Tensor, backend: str, *rest: Any) -> int:
    storage = Storage(*rest[: len(Storage._fields)])
    return (storage.first if storage.second is None else storage.second).shape[-1]


@_attention_operator(f"Tensor q, {_BATCH}, str backend, {_STORAGE.format('', '')}", PAGED_SCHEMA, _paged_width)
def paged_attention(q: Tensor, starts: Tensor, lens: Tensor, table: Tensor, backend: str, *rest: Any) -> Any:
    streams.refuse_capture(q, starts, lens, table, *rest)
    first_option = len(Storage._fields)
    storage, given = Storage(*rest[:first_option]), PAGED_SCHEMA.unpack(rest[first_option:])
    data, pool = views.as_stored(storage)
    pages.check_device(storage.first.device, q=q)
    pages.check_layer(storage.layer, pool)
    batch = values.int32("query_start_loc", starts), values.int32("seq_lens", lens), values.int32("block_table", table)
    arrays = [dlpack.borrow("the cache", tensor) for tensor in data]
    cache = KVCache(
        tuple(arrays) if pool.kv_axis is None else arrays[0],  # type: ignore[arg-type]
        *pages.scales_of(storage, pool),  # type: ignore[arg-type]
        pool.layout,
        pool.kv_axis,
        pool.dtype,
    )
    options = values.checked_options(given, q, num_requests=len(lens), kv_heads=pool.num_kv_heads)
    return _attend(_paged, backend, options, q, cache, batch, storage.layer)


@_attention_operator(
    "Tensor q, Tensor k, Tensor v, Tensor query_start_loc, Tensor key_start_loc, Tensor k_scale, Tensor v_scale, "
    "str backend",
    VARLEN_SCHEMA,
    lambda q, k, v, *rest: v.shape[-1],
)
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    key_starts: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    backend: str,
    *rest: Any,
) -> Any:
    streams.refuse_capture(q, k, v, starts, key_starts, k_scale, v_scale, *rest)
    given = VARLEN_SCHEMA.unpack(rest)
    options = values.checked_options(given, q, num_requests=len(starts) - 1, kv_heads=k.shape[1])
    pages.check_device(k.device, q=q, v=v)
    offsets = values.int32("query_start_loc", starts), values.int32("key_start_loc", key_starts)
    scales = [values.floats(name, x, [()], positive=True) for name, x in (("k_scale", k_scale), ("v_scale", v_scale))]
    return _attend(_varlen, backend, options, q, k, v, offsets, scales)


@torch.library.custom_op(
    "jaxattn::write_kv",
    mutates_args=("first", "second"),
    tags=(torch.Tag.cudagraph_unsafe,),  # it reads `layer` on the host, which a replay would not do again
    schema=f"(Tensor k, Tensor v, Tensor slots, {_STORAGE.format('(a!)', '(b!)')}) -> ()",
)
def write_kv(k: Tensor, v: Tensor, slots: Tensor, *storage: Any) -> None:
    """In Torch, because JAX updates only by donation, which on a CPU copies memory that it imported."""
    streams.refuse_capture(k, v, slots, *storage)
    with SignalHold():  # or a key could be stored without its value
        pages.TorchPages.of(Storage(*storage)).write(k, v, slots)


def _paged(q: jax.Array, cache: KVCache, batch: tuple[jax.Array, ...], layer: jax.Array | None, **options: Any) -> Any:
    return attention.paged_attention(q, cache, Batch(*batch), layer=layer, **options)


def _varlen(q: jax.Array, k: jax.Array, v: jax.Array, offsets: Any, scales: Any, **options: Any) -> Any:
    return attention.varlen_attention(q, k, v, *offsets, k_scale=scales[0], v_scale=scales[1], **options)


def _attend(fn: Callable[..., Any], backend: str, options: Given, q: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    traced: dict[str, Tensor] = {}
    static: dict[str, Any] = {}
    for name, value in options.items():
        option = BY_NAME[name]
        if value is None:
            continue
        if option.is_array:
            traced[name] = value
        elif option.kind == "dtype":
            static[name] = dtypes.numpy_dtype(value)
        else:
            static[name] = value
    environment = os.environ.get("JAXATTN_BACKEND"), os.environ.get("JAXATTN_CHECK")
    jitted = _jitted(fn, environment, backend=backend, **static)
    no_lse = q.new_empty(0, dtype=torch.float32)
    result = dlpack.call_jax(jitted, q.device, traced, q, *args)
    return result if options["return_lse"] else (result, no_lse)


@functools.lru_cache(maxsize=256)
def _jitted(fn: Callable[..., Any], environment: tuple[str | None, ...], **static: Any) -> Callable[..., Any]:
    """`environment` holds the variables that are read while tracing, so that a change in them takes effect."""
    return jax.jit(lambda traced, *args: fn(*args, **traced, **static))
