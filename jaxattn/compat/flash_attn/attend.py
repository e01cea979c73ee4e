"""The attention between a FlashAttention call's queries and keys."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.attention.calls import varlen_attention
from jaxattn.cache.batch import Batch
from jaxattn.compat.flash_attn.inputs import KeysEndToEnd, KeysInPages, TokenRows, widened
from jaxattn.compat.flash_attn.settings import FlashSettings
from jaxattn.compat.flash_attn.spans import Spans, attend_batch, attend_paged, attend_unpaged, in_chunks
from jaxattn.core import fp8


def attend(
    queries: TokenRows,
    qv: jax.Array | None,
    keys: KeysInPages | KeysEndToEnd,
    settings: FlashSettings,
    value_size: int,
    out: Any,
) -> tuple[Any, ...]:
    """`(out,)` or `(out, lse)`, in FlashAttention's shapes. `value_size` is the values' head size as it was given."""
    shape = (*queries.axes, queries.rows.shape[1], value_size)
    if out is not None and out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {out.shape}")
    q = widened(queries.rows, keys.head_size)
    attention = functools.partial(_attention, queries=queries, qv=qv, keys=keys, settings=settings)
    result = settings.descales.attend(attention, q, queries.starts, **settings.options)
    output, lse = result if settings.options["return_lse"] else (result, None)

    output = output[..., :value_size].reshape(shape)
    if settings.output_scale is not None:
        output = fp8.encode(output, settings.output_scale, fp8.E4M3).view(fp8.E4M3)
    if lse is None:
        return (output,)
    lse = jnp.where(lse == -jnp.inf, settings.empty_lse, lse)
    return output, lse.reshape(shape[:-1]).swapaxes(-1, -2)


def _attention(
    q: jax.Array,
    *,
    queries: TokenRows,
    qv: jax.Array | None,
    keys: KeysInPages | KeysEndToEnd,
    settings: FlashSettings,
    **options: Any,
) -> Any:
    options["window"] = settings.window
    if _needs_no_spans(queries, keys, settings):
        options["causal"] = settings.causal
        if isinstance(keys, KeysInPages):
            return attend_batch(q, qv, keys.cache, Batch(queries.starts, keys.lengths, keys.table), **options)
        return varlen_attention(q, keys.k, keys.v, queries.starts, keys.starts, **options)

    spans = Spans(jnp.arange(queries.num_requests, dtype=jnp.int32), *queries.bounds(), *keys.bounds())
    max_keys = keys.capacity
    if settings.chunk is not None:
        max_keys = min(max_keys, settings.chunk)
        spans = in_chunks(spans, max_keys, len(q))
    if isinstance(keys, KeysInPages):
        unit = math.gcd(keys.cache.page_size, max_keys) if keys.leftpad is None else 1
        run = functools.partial(attend_paged, q, qv, keys.cache, keys.table, unit=unit, max_keys=max_keys)
    else:
        run = functools.partial(attend_unpaged, q, keys.k, keys.v)

    if settings.dynamic_causal is None:
        return run(spans, causal=settings.causal, **options)
    causal = run(spans.only(settings.dynamic_causal), causal=True, **options)
    others = run(spans.only(~settings.dynamic_causal), causal=False, **options)
    is_causal = settings.dynamic_causal[queries.requests()]
    return jax.tree.map(lambda a, b: jnp.where(jnp.expand_dims(is_causal, range(1, a.ndim)), a, b), causal, others)


def _needs_no_spans(queries: TokenRows, keys: KeysInPages | KeysEndToEnd, settings: FlashSettings) -> bool:
    if not (queries.num_requests and len(queries.rows) and keys.capacity):
        return True  # no row sees a key, whatever the mask
    trimmed_keys = keys.leftpad if isinstance(keys, KeysInPages) else keys.used
    return all(value is None for value in (queries.used, trimmed_keys, settings.chunk, settings.dynamic_causal))
