"""Which query tokens belong to which request, and where each request keeps its keys."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.cache import ranges, tables
from jaxattn.core import checks, placement, rules
from jaxattn.core.checks import Indices
from jaxattn.core.lengths import Lengths
from jaxattn.core.metadata import check_batch
from jaxattn.core.serialisation import exportable

if TYPE_CHECKING:
    from jaxattn.cache.paged import PooledCache

_FIELDS = ("query_start_loc", "seq_lens", "block_table")


@exportable
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Batch:
    """The metadata of one step. All of it is array data, so changing it compiles nothing.

    Attributes:
        query_start_loc: int32 `[B + 1]`. Request `b` owns query rows `query_start_loc[b]` up to
            `query_start_loc[b + 1]`. Rows that no request owns are padding. An offset counts as the largest so
            far, so spare ones may be 0 or -1.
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
            block_table: `[B, max_pages]`, or a list of page lists of different lengths. The table is padded with
                -1, so a token for which a list has no page gets no slot.
            max_requests: Pads the batch to this many requests, so that one compilation serves every step.
            max_pages: Pads the table to this many columns.

        Examples:
            >>> Batch.from_lengths([3, 1], [6, 3], [[7, 2], [5]]).query_start_loc.tolist()
            [0, 3, 4]
        """
        query_lens = checks.narrowable("query_lens", query_lens, 1)
        seq_lens = checks.narrowable("seq_lens", seq_lens, 1)
        table = tables.from_lists(block_table, max_requests, max_pages)
        listed = len(block_table)  # type: ignore[arg-type]
        if not len(query_lens) == len(seq_lens) == listed:
            raise ValueError(
                "query_lens, seq_lens and block_table must have one entry per request; "
                f"got {len(query_lens)}, {len(seq_lens)} and {listed}"
            )
        if isinstance(query_lens, np.ndarray) and (query_lens < 0).any():
            raise ValueError(
                f"request {query_lens.argmin()}: query_lens is {query_lens.min()}, but must not be negative"
            )
        spare = len(table) - listed
        xp = jnp if checks.is_traced(query_lens, seq_lens) else np  # NumPy compiles nothing per shape
        return cls(xp.cumsum(xp.pad(query_lens, (1, spare))), xp.pad(seq_lens, (0, spare)), table)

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
        return cls(query_start_loc, *tables.from_csr(indptr, indices, last_page_len, page_size, max_pages))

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
        starts, lengths, ids = (xp.stack([getattr(batch, name) for batch in batches]) for name in _FIELDS)
        if xp is np and ((starts[:, 0] != 0).any() or starts.max() > tokens or ids.max(initial=0) >= pages):
            raise ValueError(f"each batch must have rows from 0 to at most {tokens}, and pages below {pages}")
        device = np.arange(len(batches))[:, None]
        ids = xp.where((ids < 0) | (ids >= pages), tables.NO_PAGE, ids + device[..., None] * pages)
        ids = xp.pad(ids, ((0, 0), (0, 1), (0, 0)), constant_values=tables.NO_PAGE)
        # A bad offset must not reach into another device's rows.
        starts = xp.append(xp.clip(starts, 0, tokens) + device * tokens, len(batches) * tokens)
        return cls(starts, xp.pad(lengths, ((0, 0), (0, 1))).ravel(), ids.reshape(len(starts) - 1, ids.shape[2]))

    def to_csr(self, page_size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """FlashInfer's `(indptr, indices, last_page_len)`. `indices` has `B * max_pages` entries and ends in zeros."""
        page_size = checks.static_int("page_size", page_size, minimum=1)
        _, _, key_lens = self._lengths(max_keys=self.max_pages * page_size).spans()
        return tables.to_csr(key_lens, self.block_table, page_size)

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

    def key_ranges(
        self,
        num_tokens: int,
        *,
        sliding_window: int | None = None,
        chunk: int | None = None,
        spans: Indices | None = None,
    ) -> jax.Array:
        """int32 `[num_tokens, 2]`, for the option `key_ranges`: the keys `[begin, end)` that each query row sees.

        A row sees the keys up to its own, and the rest of the span that it is in. A window and a chunk limit both.

        Args:
            num_tokens: `T`, the number of query rows. Padding rows get `[0, 0]`.
            sliding_window: A row sees no key that is this far before its own, or further.
            chunk: A row sees only its own chunk, where chunks of this many positions start at position 0.
            spans: `[B, n, 2]`, or a list of pairs for each request: runs of positions `[begin, end)` whose tokens all
                see each other, such as an image's. Pad with `[0, 0]`. A step must not end inside a span.

        Examples:
            >>> batch = Batch.from_lengths([4], [6], [[0]])
            >>> batch.key_ranges(4, chunk=3).tolist()
            [[0, 3], [3, 4], [3, 5], [3, 6]]
            >>> batch.key_ranges(4, spans=[[(2, 5)]]).tolist()
            [[0, 5], [0, 5], [0, 5], [0, 6]]
        """
        lengths = self._lengths(checks.static_int("num_tokens", num_tokens, minimum=0))
        return ranges.key_ranges(lengths, sliding_window, chunk, spans)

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

    def _lengths(self, num_tokens: int = rules.INT32_MAX, max_keys: int = rules.INT32_MAX) -> Lengths:
        return Lengths(self.query_start_loc, self.seq_lens, None, num_tokens, min(max_keys, rules.INT32_MAX))

    def validate(
        self, cache: "PooledCache", *, num_tokens: int | None = None, sliding_window: int | None = None
    ) -> None:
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

    def _check_shards(self, cache: "PooledCache", num_tokens: int | None) -> None:
        if cache.sharding and cache.sharding.pages:
            check = functools.partial(cache.sharding.check_batch, cache._pool, num_tokens)
            checks.on_host(check, self.query_start_loc, self.seq_lens, self.block_table)

    def _check(
        self, cache: "PooledCache", num_tokens: int | None, left: int | None, key_ranges: jax.Array | None = None
    ) -> None:
        sizes: dict[str, Any] = {"num_pages": cache.num_pages, "page_size": cache.page_size, "num_tokens": num_tokens}

        def check(starts: np.ndarray, lens: np.ndarray, table: np.ndarray, ranges: np.ndarray | None = None) -> None:
            check_batch(starts, lens, table, **sizes, left=left, key_ranges=ranges)

        optional = () if key_ranges is None else (key_ranges,)
        checks.on_host(check, self.query_start_loc, self.seq_lens, self.block_table, *optional)


@functools.partial(jax.jit, static_argnums=1)
def _positions(batch: Batch, num_tokens: int) -> jax.Array:
    _, position = placement.replicated(batch)._lengths(num_tokens).positions()
    return position


@functools.partial(jax.jit, static_argnums=(1, 2))
def _slots(batch: Batch, num_tokens: int, page_size: int) -> jax.Array:
    whole = placement.replicated(batch)
    rows, position = whole._lengths(num_tokens).positions()
    return whole._slots_at(rows.request, position, rows.owned, page_size)
