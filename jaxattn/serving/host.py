"""Check and pad the lists from which `Step.from_lengths` makes a step, on the host."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.cache.batch import Batch
from jaxattn.core import checks
from jaxattn.core.checks import Indices
from jaxattn.serving.buckets import Bucket, Buckets


def per_request(name: str, values: Indices, count: int | None = None) -> np.ndarray:
    if checks.is_traced(values):
        raise TypeError(f"{name} is traced; under jax.jit, use Step.from_batch")
    array = np.asarray(checks.narrowable(name, values, 1))
    if count not in (None, len(array)) or (array < 0).any():
        raise ValueError(f"{name} must have one entry per request, none negative; got {array.tolist()}")
    return array


def table_width(name: str, lengths: np.ndarray, pages: Any, page_size: int) -> int:
    """The longest list of pages. Each must hold its request."""
    if pages is None:
        return 0
    if len(pages) != len(lengths):
        raise ValueError(f"{name} must have a list for each of {len(lengths)} requests, got {len(pages)}")
    for request, (length, own) in enumerate(zip(lengths, pages, strict=True)):
        if len(own) * checks.static_int("page_size", page_size, minimum=1) < length:
            raise ValueError(f"request {request}: {name} lists {len(own)} pages of {page_size}, for {length} tokens")
    return max(map(len, pages), default=0)


def padded_batch(queries: np.ndarray, lengths: np.ndarray, pages: Indices | None, requests: int, width: int) -> Batch:
    if pages is None:
        pages, width = np.zeros((len(queries), 0), np.int32), 0
    return Batch.from_lengths(queries, lengths, pages, max_requests=requests, max_pages=width)


def choose_bucket(buckets: Buckets | Bucket | None, needed: Bucket) -> Bucket:
    if isinstance(buckets, Buckets):
        return buckets.fit(needed)
    if buckets and any(need > size for need, size in zip(needed, buckets, strict=True)):
        raise ValueError(f"the step needs {needed}, but was given {buckets}")
    return buckets or needed


def placeholder_rows(
    name: str, items: Sequence[Sequence[tuple[int, int]]], queries: np.ndarray, lengths: np.ndarray, size: int
) -> jax.Array:
    if len(items) != len(queries):
        raise ValueError(f"placeholders[{name!r}] must have a list for each of {len(queries)} requests, got {items}")
    rows, first_row = np.full(size, -1, np.int32), 0
    for request, (end, count, length) in enumerate(zip(np.cumsum(queries), queries, lengths, strict=True)):
        mine, positions, free_from = rows[end - count : end], np.arange(length - count, length), 0
        for position, span in items[request]:
            if position < free_from or span < 0:
                raise ValueError(f"request {request}: placeholders[{name!r}] must be in order and not overlap")
            inside = (positions >= position) & (positions < position + span)
            mine[inside] = first_row + positions[inside] - position
            first_row, free_from = first_row + span, position + span
    return jnp.asarray(rows)
