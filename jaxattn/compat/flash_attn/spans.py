"""Masks in which a run of queries sees one range of its request's keys.

Each such run, a span, is handed to the kernels as a request of its own, so they need to know nothing of left padding,
unused rows or chunks. Only metadata is rearranged: queries and keys stay where they are.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxattn.attention.calls import paged_attention, varlen_attention
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.compat.latent import attend_latent
from jaxattn.core.options import BY_NAME
from jaxattn.core.ragged import offsets, owners


class Spans(NamedTuple):
    """Each field is int32 `[N]`, with `N` above 0 and rows in order. A span's last row is at its last key's position.

    Keys are counted from the start of the request's pages, or from the start of `k` if it has none.
    """

    request: jax.Array
    first_row: jax.Array
    stop_row: jax.Array
    first_key: jax.Array
    stop_key: jax.Array

    def only(self, chosen: jax.Array) -> Self:
        """Requests that are not `chosen`, bool `[B]`, lose their keys."""
        return self._replace(stop_key=jnp.where(chosen[self.request], self.stop_key, self.first_key))


@functools.partial(jax.jit, static_argnums=(1, 2))
def in_chunks(spans: Spans, size: int, num_tokens: int) -> Spans:
    """Cut positions into chunks of `size`, and let a query see only the keys of its own."""
    query_lens, key_lens = spans.stop_row - spans.first_row, spans.stop_key - spans.first_key
    contexts = key_lens - query_lens
    first_chunk, stop_chunk = contexts // size, -(-key_lens // size)
    counts = jnp.where(query_lens > 0, stop_chunk - first_chunk, 0)
    firsts = offsets(counts)

    # Besides its whole chunks, a span has at most a part of one at each end. Spare pieces come out empty.
    piece = jnp.arange(num_tokens // size + 2 * len(counts), dtype=jnp.int32)
    parent = owners(firsts[1:], piece)
    chunk = jnp.where(piece < firsts[-1], first_chunk[parent] + piece - firsts[parent], stop_chunk[parent])
    bounds = jnp.stack([chunk, chunk + 1]) * size
    rows = spans.first_row[parent][None] + jnp.clip(bounds - contexts[parent][None], 0, query_lens[parent][None])
    keys = spans.first_key[parent][None] + jnp.clip(bounds, 0, key_lens[parent][None])
    return Spans(spans.request[parent], rows[0], rows[1], keys[0], keys[1])


def attend_unpaged(q: Any, k: Any, v: Any, spans: Spans, **options: Any) -> Any:
    """`varlen_attention` for spans. Each is followed by a request for the rows that it skips, and one for the keys."""
    next_row = jnp.append(spans.first_row[1:], spans.stop_row[-1])
    starts = _interleave(spans.first_row, spans.stop_row, next_row)
    key_starts = _interleave(spans.first_key, spans.stop_key, spans.stop_key)
    options = _for_requests(options, jnp.repeat(spans.request, 3))
    return varlen_attention(q, k, v, _closed(starts), _closed(key_starts), **options)


def attend_batch(q: Any, qv: jax.Array | None, cache: KVCache, batch: Batch, **options: Any) -> Any:
    """`paged_attention`. With `qv`, the values are latents and the keys their rotary parts."""
    if qv is None:
        return paged_attention(q, cache, batch, **options)
    rope, latents = cache.data
    return attend_latent((qv, q), (latents, rope), batch, kv_dtype=cache.dtype, **options)


def attend_paged(
    q: Any,
    qv: jax.Array | None,
    cache: KVCache,
    table: jax.Array,
    spans: Spans,
    *,
    unit: int,
    max_keys: int,
    **options: Any,
) -> Any:
    """`paged_attention` for spans of up to `max_keys` keys. Each is followed by a request for the rows that it skips.

    Every `first_key` is a multiple of `unit`, which divides the page size. Unless it is the page size, the cache must
    be an NHD pair, whose memory can be read as smaller pages.
    """
    arrays = {name: value for name, value in options.items() if BY_NAME[name].is_array}
    static = tuple((name, value) for name, value in options.items() if name not in arrays)
    return _attend_paged(q, qv, cache, table, spans, arrays, static, unit, -(-max_keys // unit))


# Outside `jax.jit`, reshaping the pool would copy it.
@functools.partial(jax.jit, static_argnums=(6, 7, 8))
def _attend_paged(
    q: jax.Array,
    qv: jax.Array | None,
    cache: KVCache,
    table: jax.Array,
    spans: Spans,
    arrays: dict[str, Any],
    static: tuple[tuple[str, Any], ...],
    unit: int,
    width: int,
) -> Any:
    request, parts = jnp.repeat(spans.request, 2), cache.page_size // unit
    first_unit = jnp.repeat(spans.first_key // unit, 2)
    column, part = jnp.divmod(first_unit[:, None] + jnp.arange(width, dtype=jnp.int32)[None], parts)
    page = table.at[request[:, None], column].get(mode="clip")
    table = jnp.where((page >= 0) & (page < cache.num_pages), page * parts + part, -1)
    if parts > 1:
        cache = dataclasses.replace(cache, data=jax.tree.map(lambda x: x.reshape(-1, unit, *x.shape[2:]), cache.data))
    key_lens = _interleave(spans.stop_key - spans.first_key, jnp.zeros_like(spans.request))
    batch = Batch(_closed(_interleave(spans.first_row, spans.stop_row)), key_lens, table)
    return attend_batch(q, qv, cache, batch, **_for_requests(arrays, request), **dict(static))


def _interleave(*columns: jax.Array) -> jax.Array:
    return jnp.column_stack(columns).ravel()


def _closed(starts: jax.Array) -> jax.Array:
    """Offsets whose last request is empty."""
    return jnp.append(starts, starts[-1])


def _for_requests(options: dict[str, Any], request: jax.Array) -> dict[str, Any]:
    """Options that have a row for each request get one for each entry of `request`."""
    per_request = [name for name in ("alibi_slopes", "q_scale") if getattr(options.get(name), "ndim", 0) == 2]
    return options | {name: options[name][request] for name in per_request}
