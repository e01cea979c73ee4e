"""Which query tokens belong to which request, and where each request keeps its keys."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.core import checks, placement, rules
from jaxattn.core.checks import Indices
from jaxattn.core.metadata import check_batch, check_offsets, first_true
from jaxattn.core.ragged import first_above, offsets
from jaxattn.core.serialisation import exportable

if TYPE_CHECKING:
    from jaxattn.cache.kv_cache import KVCache

_FIELDS = ("query_start_loc", "seq_lens", "block_table")


@exportable
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Batch:
    """The metadata of one step. All of it is array data, so changing it compiles nothing.

    Attributes:
        query_start_loc: int32 `[B + 1]`. Request `b` owns query rows `query_start_loc[b]` up to
            `query_start_loc[b + 1]`. Rows that no request owns are padding.
        seq_lens: int32 `[B]`. Each request's number of keys, this step's tokens included.
        block_table: int32 `[B, max_pages]`. Each request's pages in position order. Spare entries are ignored.
    """

    query_start_loc: jax.Array
    seq_lens: jax.Array
    block_table: jax.Array

    def __init__(self, query_start_loc: Indices, seq_lens: Indices, block_table: Indices) -> None:
        starts = checks.indices("query_start_loc", query_start_loc, 1)
        lens = checks.indices("seq_lens", seq_lens, 1)
        table = checks.indices("block_table", block_table, 2)
        rules.check_batch_shapes(starts.shape, lens.shape, table.shape)
        vars(self).update(zip(_FIELDS, (starts, lens, table), strict=True))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _FIELDS], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Sequence[Any]) -> Self:
        batch = object.__new__(cls)  # JAX also rebuilds pytrees from leaves that are not arrays
        vars(batch).update(zip(_FIELDS, leaves, strict=True))
        return batch

    @classmethod
    def from_lengths(
        cls,
        query_lens: Indices,
        seq_lens: Indices,
        block_table: Indices,
        *,
        max_requests: int | None = None,
        max_pages: int | None = None,
    ) -> Self:
        """Build a batch from each request's number of new tokens, total length and pages.

        Args:
            query_lens: `[B]`: each request's number of new tokens.
            seq_lens: `[B]`: its number of keys, the new tokens included.
            block_table: `[B, max_pages]`, or a list of page lists of different lengths.
            max_requests: Pads the batch to this many requests, so that one compilation serves every step.
            max_pages: Pads the table to this many columns.

        Examples:
            >>> Batch.from_lengths([3, 1], [6, 3], [[7, 2], [5]]).query_start_loc.tolist()
            [0, 3, 4]
        """
        query_lens = checks.narrowable("query_lens", query_lens, 1)
        seq_lens = checks.narrowable("seq_lens", seq_lens, 1)
        table = checks.narrowable("block_table", _rectangular(block_table), 2)
        if not len(query_lens) == len(seq_lens) == len(table):
            raise ValueError(
                "query_lens, seq_lens and block_table must have one entry per request; "
                f"got {len(query_lens)}, {len(seq_lens)} and {len(table)}"
            )
        if isinstance(query_lens, np.ndarray) and (query_lens < 0).any():
            raise ValueError(
                f"request {query_lens.argmin()}: query_lens is {query_lens.min()}, but must not be negative"
            )
        rows = _spare("max_requests", max_requests, table.shape[0])
        columns = _spare("max_pages", max_pages, table.shape[1])
        xp = jnp if checks.is_traced(query_lens, seq_lens, table) else np  # NumPy compiles nothing per shape
        starts = xp.cumsum(xp.pad(query_lens, (1, rows)))
        return cls(starts, xp.pad(seq_lens, (0, rows)), xp.pad(table, ((0, rows), (0, columns))))

    @classmethod
    def from_csr(
        cls,
        query_start_loc: Indices,
        indptr: Indices,
        indices: Indices,
        last_page_len: Indices,
        page_size: int,
        *,
        max_pages: int | None = None,
    ) -> Self:
        """Build a batch from FlashInfer's page lists.

        Args:
            query_start_loc: `[B + 1]`, as in a `Batch`.
            indptr: `[B + 1]`. Request `b` has the pages `indices[indptr[b]:indptr[b + 1]]`.
            indices: `[n]`: every request's pages, end to end.
            last_page_len: `[B]`: how many keys each request's last page holds, from 1 to `page_size`.
            page_size: The tokens in a page.
            max_pages: The table's width. It defaults to the longest list, or under `jax.jit` to `len(indices)`.

        Examples:
            >>> Batch.from_csr([0, 3, 4], [0, 2, 3], [7, 2, 5], [2, 3], page_size=4).seq_lens.tolist()
            [6, 3]
        """
        indptr = checks.indices("indptr", indptr, 1)
        indices = checks.indices("indices", indices, 1)
        last_page_len = checks.indices("last_page_len", last_page_len, 1)
        page_size = checks.static_int("page_size", page_size, minimum=1)
        if len(indptr) != len(last_page_len) + 1:
            raise ValueError(
                f"indptr and last_page_len must have shapes [B + 1] and [B]; got {indptr.shape}, {last_page_len.shape}"
            )
        if checks.is_traced(indptr, last_page_len):
            width = len(indices) if max_pages is None else checks.static_int("max_pages", max_pages, minimum=0)
        else:
            longest = _check_csr(np.asarray(indptr), len(indices), np.asarray(last_page_len), page_size)
            width = longest + _spare("max_pages", max_pages, longest)
        counts, column = jnp.diff(indptr), jnp.arange(width, dtype=jnp.int32)[None]
        pages = jnp.append(indices, 0).at[indptr[:-1, None] + column].get(mode="clip")
        seq_lens = jnp.where(counts > 0, (counts - 1) * page_size + last_page_len, 0)
        return cls(query_start_loc, seq_lens, jnp.where(column < counts[:, None], pages, 0))

    @classmethod
    def stack(cls, batches: Sequence["Batch"], tokens_each: int, pages_each: int) -> Self:
        """One batch for a cache that is sharded by requests, from a batch for each device's own pool.

        After each device's requests comes one more, without keys, which holds its spare rows.

        Args:
            batches: One for each device, all of one shape.
            tokens_each: The query rows of a device. Device `d` gets those from `d * tokens_each`.
            pages_each: The pages of a device. Those of device `d` are renumbered from `d * pages_each`.
        """
        shapes = {batch.block_table.shape for batch in batches}
        if len(shapes) != 1:
            raise ValueError(f"batches must be one or more batches of one shape, got tables of {sorted(shapes)}")
        tokens = checks.static_int("tokens_each", tokens_each, minimum=1)
        pages = checks.static_int("pages_each", pages_each, minimum=1)
        xp = jnp if checks.is_traced(batches) else np
        starts, lengths, tables = (xp.stack([getattr(batch, name) for batch in batches]) for name in _FIELDS)
        if xp is np and ((starts[:, 0] != 0).any() or starts.max() > tokens or tables.max(initial=0) >= pages):
            raise ValueError(f"each batch must have rows from 0 to at most {tokens}, and pages below {pages}")
        device = np.arange(len(batches))[:, None]
        tables = xp.where((tables < 0) | (tables >= pages), -1, tables + device[..., None] * pages)
        tables = xp.pad(tables, ((0, 0), (0, 1), (0, 0)))
        starts = xp.append(starts + device * tokens, len(batches) * tokens)
        return cls(starts, xp.pad(lengths, ((0, 0), (0, 1))).ravel(), tables.reshape(len(starts) - 1, tables.shape[2]))

    def to_csr(self, page_size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """FlashInfer's `(indptr, indices, last_page_len)`. `indices` has `B * max_pages` entries and ends in zeros."""
        page_size = checks.static_int("page_size", page_size, minimum=1)
        counts = -(-self.seq_lens // page_size)
        indptr, column = offsets(counts), jnp.arange(self.max_pages, dtype=jnp.int32)[None]
        size = self.block_table.size
        places = jnp.where(column < counts[:, None], indptr[:-1, None] + column, size)
        indices = jnp.zeros(size, jnp.int32).at[places].set(self.block_table, mode="drop")
        return indptr, indices, jnp.where(self.seq_lens > 0, (self.seq_lens - 1) % page_size + 1, 0)

    @property
    def num_requests(self) -> int:
        """`B`, padding requests included."""
        return self.seq_lens.shape[0]

    @property
    def max_pages(self) -> int:
        """The width of the table."""
        return self.block_table.shape[1]

    def positions(self, num_tokens: int) -> jax.Array:
        """int32 `[num_tokens]`: each query row's position in its request, and 0 for padding and without keys."""
        return _positions(self, checks.static_int("num_tokens", num_tokens, minimum=0))

    def slots(self, num_tokens: int, page_size: int) -> jax.Array:
        """int32 `[num_tokens]`: the slot to which each query row's key and value go, and -1 for padding.

        Args:
            num_tokens: `T`, the number of query rows, padding included.
            page_size: The tokens in one of the cache's pages.

        Examples:
            >>> Batch.from_lengths([3, 1], [6, 3], [[7, 2], [5]]).slots(5, page_size=4).tolist()
            [31, 8, 9, 22, -1]
        """
        page_size = checks.static_int("page_size", page_size, minimum=1)
        return _slots(self, checks.static_int("num_tokens", num_tokens, minimum=0), page_size)

    def _slots_at(self, request: jax.Array, position: jax.Array, real: jax.Array, page_size: int) -> jax.Array:
        if not self.block_table.size:
            return jnp.full_like(position, -1)
        column, token = jnp.divmod(position, page_size)
        # A gather that fills in a value would be a launch of its own on a GPU.
        page = self.block_table.at[request, column].get(mode="clip", wrap_negative_indices=False)
        real &= (column >= 0) & (column < self.max_pages)
        # A wild page id must not overflow into a real slot.
        real &= (page >= 0) & (page < rules.INT32_MAX // page_size)
        return jnp.where(real, page * page_size + token, -1)

    def _locate(self, num_tokens: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each row's request and position, and whether it has any."""
        token = jnp.arange(num_tokens, dtype=jnp.int32)
        starts, ends = self.query_start_loc[:-1], self.query_start_loc[1:]
        if not self.num_requests:
            return token, jnp.zeros_like(token), token < 0
        first = first_above(ends, token)
        request = jnp.minimum(first, self.num_requests - 1)
        real = (token >= starts[0]) & (first < self.num_requests) & (self.seq_lens[request] > 0)
        return request, jnp.where(real, token + (self.seq_lens - ends)[request], 0), real

    def validate(self, cache: "KVCache", *, num_tokens: int | None = None, sliding_window: int | None = None) -> None:
        """Raise a `ValueError` that names the first request whose rows or pages do not exist.

        It reads the values on the host. Inside `jax.jit`, set `JAXATTN_CHECK=1` instead.

        Args:
            cache: The cache that the pages belong to.
            num_tokens: The number of query rows, if the offsets are to be checked against it.
            sliding_window: If it is given, the pages behind this window may be -1.
        """
        if checks.is_traced(self):
            raise TypeError("batch.validate needs values, but the batch is traced; under jax.jit set JAXATTN_CHECK=1")
        left = None if sliding_window is None else checks.static_int("sliding_window", sliding_window, minimum=1) - 1
        self._check(cache, num_tokens, left)
        self._check_shards(cache, num_tokens)

    def _check_shards(self, cache: "KVCache", num_tokens: int | None) -> None:
        if cache.sharding and cache.sharding.pages:
            check = functools.partial(cache.sharding.check_batch, cache._pool, num_tokens)
            checks.on_host(check, self.query_start_loc, self.seq_lens, self.block_table)

    def _check(self, cache: "KVCache", num_tokens: int | None, left: int | None) -> None:
        check = functools.partial(
            check_batch, num_pages=cache.num_pages, page_size=cache.page_size, num_tokens=num_tokens, left=left
        )
        checks.on_host(check, self.query_start_loc, self.seq_lens, self.block_table)


@functools.partial(jax.jit, static_argnums=1)
def _positions(batch: Batch, num_tokens: int) -> jax.Array:
    return placement.replicated(batch)._locate(num_tokens)[1]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _slots(batch: Batch, num_tokens: int, page_size: int) -> jax.Array:
    whole = placement.replicated(batch)
    return whole._slots_at(*whole._locate(num_tokens), page_size)


def _check_csr(indptr: np.ndarray, num_indices: int, last_page_len: np.ndarray, page_size: int) -> int:
    """Returns the length of the longest page list."""
    check_offsets("indptr", indptr, num_indices)
    counts = np.diff(indptr)
    if (request := first_true((counts > 0) & ((last_page_len < 1) | (last_page_len > page_size)))) is not None:
        raise ValueError(
            f"request {request}: last_page_len is {last_page_len[request]}, but must be from 1 to {page_size}"
        )
    return int(counts.max(initial=0))


def _spare(name: str, size: int | None, needed: int) -> int:
    return 0 if size is None else checks.static_int(name, size, minimum=needed) - needed


def _rectangular(table: Indices) -> Indices:
    """Pad a list of page lists with zeros."""
    if not isinstance(table, list | tuple) or not all(hasattr(row, "__len__") for row in table):
        return table
    if not table:
        return np.zeros((0, 0), np.int32)
    width = max(map(len, table))
    return [list(row) + [0] * (width - len(row)) for row in table]
