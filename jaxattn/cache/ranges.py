"""The range of keys that each query row sees under a window, chunks and spans."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.core import checks, placement
from jaxattn.core.checks import Indices
from jaxattn.core.lengths import Lengths
from jaxattn.core.metadata import check_spans
from jaxattn.core.rules import INT32_MAX


def key_ranges(lengths: Lengths, sliding_window: int | None, chunk: int | None, spans: Indices | None) -> jax.Array:
    """See `Batch.key_ranges`."""
    table = None if spans is None else _parse_spans(spans, lengths.num_requests)
    if table is not None and (checks.checking() or not checks.is_traced(table, lengths)):
        checks.on_host(check_spans, table, *lengths.spans()[1:])
    return _ranges(lengths, table, _size("sliding_window", sliding_window), _size("chunk", chunk))


def _size(name: str, value: int | None) -> int:
    """None becomes a size that no request reaches."""
    return INT32_MAX if value is None else min(checks.static_int(name, value, minimum=1), INT32_MAX)


def _parse_spans(spans: Indices, num_requests: int) -> jax.Array:
    is_listed = isinstance(spans, list | tuple) and all(isinstance(own, list | tuple) for own in spans)
    if is_listed:
        assert isinstance(spans, list | tuple)
        width = max(map(len, spans), default=0) + 1
        spans = [[*own, *[(0, 0)] * (width - len(own))] for own in spans] or np.zeros((0, 1, 2), np.int32)
    table = checks.indices("spans", spans, 3)
    if (len(table), table.shape[2]) != (num_requests, 2):
        raise ValueError(
            f"spans must have shape [{num_requests}, n, 2]: pairs (begin, end) for each request, padding requests "
            f"included; got {len(table)} requests with entries of {table.shape[2]}"
        )
    return table


@functools.partial(jax.jit, static_argnums=(2, 3))
@checks.numpy_rules
def _ranges(lengths: Lengths, spans: jax.Array | None, window: int, chunk: int) -> jax.Array:
    lengths, spans = placement.replicated((lengths, spans))
    if not lengths.num_requests:
        return jnp.zeros((lengths.num_tokens, 2), jnp.int32)
    (request, owned), position = lengths.positions()
    owned &= position >= 0
    position = jnp.maximum(position, 0)
    end = position + 1
    if spans is not None:
        own = spans[request]
        begun = own[..., 0] <= position[:, None]  # a span that has ended already does not raise `end`
        end = jnp.maximum(end, jnp.where(begun, own[..., 1], 0).max(axis=1, initial=0))
    chunk_begin = position - position % chunk
    begin = jnp.maximum(position - (window - 1), chunk_begin)
    end = chunk_begin + jnp.minimum(jnp.minimum(end, lengths.total_lens()[request]) - chunk_begin, chunk)
    return jnp.where(owned[:, None], jnp.column_stack([begin, end]), 0)
