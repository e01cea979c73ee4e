"""Make block tables from lists of pages and from FlashInfer's compressed rows, and turn them back."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.core import checks
from jaxattn.core.checks import Indices
from jaxattn.core.metadata import check_offsets, first_true
from jaxattn.core.ragged import offsets

# What tables are padded with. Any real page, even page 0, may be another request's.
NO_PAGE = -1


def from_lists(pages: Any, max_requests: int | None, max_pages: int | None) -> jax.Array | np.ndarray:
    """A table, or a list of page lists, padded to `[max_requests, max_pages]`."""
    if isinstance(pages, list | tuple) and all(hasattr(row, "__len__") for row in pages):
        counts = np.array([len(row) for row in pages], int)
        listed = checks.narrowable("each list of block_table", list(itertools.chain.from_iterable(pages)), 1)
        shape = _size("max_requests", max_requests, len(counts)), _size("max_pages", max_pages, counts.max(initial=0))
        rows = np.repeat(np.arange(len(counts)), counts)
        places = rows, np.arange(len(listed)) - (counts.cumsum() - counts)[rows]
        if checks.is_traced(listed):
            return jnp.full(shape, NO_PAGE, jnp.int32).at[places].set(listed)
        table = np.full(shape, NO_PAGE, np.int32)
        table[places] = listed
        return table
    given = checks.narrowable("block_table", pages, 2)
    requests, width = given.shape
    spare = _size("max_requests", max_requests, requests) - requests, _size("max_pages", max_pages, width) - width
    xp = jnp if checks.is_traced(given) else np  # NumPy compiles nothing per shape
    return xp.pad(xp.asarray(given, np.int32), [(0, count) for count in spare], constant_values=NO_PAGE)


def from_csr(
    indptr: Indices, indices: Indices, last_page_len: Indices, page_size: int, max_pages: int | None
) -> tuple[jax.Array, jax.Array]:
    """The lengths and the table."""
    starts = checks.indices("indptr", indptr, 1)
    listed = checks.indices("indices", indices, 1)
    in_last = checks.indices("last_page_len", last_page_len, 1)
    page_size = checks.static_int("page_size", page_size, minimum=1)
    if len(starts) != len(in_last) + 1:
        raise ValueError(
            f"indptr and last_page_len must have shapes [B + 1] and [B]; got {starts.shape}, {in_last.shape}"
        )
    if checks.is_traced(starts, in_last):
        width = len(listed) if max_pages is None else checks.static_int("max_pages", max_pages, minimum=0)
    else:
        longest = _check_csr(np.asarray(starts), len(listed), np.asarray(in_last), page_size)
        width = _size("max_pages", max_pages, longest)
    return _expand(starts, listed, in_last, page_size, width)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _expand(
    starts: jax.Array, listed: jax.Array, in_last: jax.Array, page_size: int, width: int
) -> tuple[jax.Array, jax.Array]:
    # A list that runs past the end of the next one may end in a later request's pages, where it would then write. It
    # counts as empty. Offsets that are padded with 0 or -1 are no such case.
    next_ends = jnp.append(starts, 0)[2:]
    overruns = (starts[1:] > next_ends) & (next_ends > 0)
    starts = jnp.clip(starts, 0, len(listed))
    counts = jnp.where(overruns, 0, jnp.diff(starts))
    column = jnp.arange(width, dtype=jnp.int32)[None]
    pages = jnp.append(listed, NO_PAGE).at[starts[:-1, None] + column].get(mode="clip")
    seq_lens = jnp.where(counts > 0, (counts - 1) * page_size + in_last, 0)
    return seq_lens, jnp.where(column < counts[:, None], pages, NO_PAGE)


def to_csr(key_lens: jax.Array, table: jax.Array, page_size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`key_lens` must be within the table."""
    counts = -(-key_lens // page_size)
    indptr, column = offsets(counts), jnp.arange(table.shape[1], dtype=jnp.int32)[None]
    places = jnp.where(column < counts[:, None], indptr[:-1, None] + column, table.size)
    indices = jnp.zeros(table.size, jnp.int32).at[places].set(table, mode="drop")
    return indptr, indices, jnp.where(key_lens > 0, (key_lens - 1) % page_size + 1, 0)


def _check_csr(indptr: np.ndarray, num_indices: int, last_page_len: np.ndarray, page_size: int) -> int:
    """Returns the length of the longest page list."""
    check_offsets("indptr", indptr, num_indices)
    counts = np.diff(indptr)
    if (request := first_true((counts > 0) & ((last_page_len < 1) | (last_page_len > page_size)))) is not None:
        raise ValueError(
            f"request {request}: last_page_len is {last_page_len[request]}, but must be from 1 to {page_size}"
        )
    return int(counts.max(initial=0))


def _size(name: str, size: int | None, needed: int) -> int:
    return int(needed) if size is None else checks.static_int(name, size, minimum=needed)
