"""The metadata of one step of a model, which all of its attention layers share."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.cache.batch import Batch
from jaxattn.core import checks
from jaxattn.core.checks import Indices
from jaxattn.core.ragged import offsets
from jaxattn.core.serialisation import exportable
from jaxattn.serving.buckets import Bucket, Buckets

type Placeholders = Mapping[str, Sequence[Sequence[tuple[int, int]]]]


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Encoder:
    """The encoder's side of a step.

    Attributes:
        batch: Its rows are the encoder tokens that are new in this step: all of a request's, or none. Its lengths and
            table are those of the cross-attention cache.
        slots: int32 `[encoder tokens]`: where the new tokens' keys and values go in that cache.
    """

    batch: Batch
    slots: jax.Array


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """Make one with `from_lengths` on the host, or with `from_batch` or `sglang.make_step` inside `jax.jit`.

    Attributes:
        batch: The decoder's requests.
        slots: int32 `[T]`: where each token's key and value go, and -1 for padding.
        positions: int32 `[T]`.
        windowed: The same step in the slots and pages of a second pool, for layers with a sliding window.
        encoder: For encoder and cross-attention layers.
        placeholders: For each modality, int32 `[T]`: the row of its embeddings that a token stands for, or -1.
        page_size: What the slots were computed for. A layer refuses a cache with another.
    """

    batch: Batch
    slots: jax.Array
    positions: jax.Array
    windowed: "Step | None" = None
    encoder: Encoder | None = None
    placeholders: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    page_size: int | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def from_batch(cls, batch: Batch, num_tokens: int, page_size: int) -> Self:
        slots, positions = _slots_and_positions(batch, num_tokens, page_size)
        return cls(batch, slots, positions, page_size=page_size)

    @classmethod
    def from_lengths(
        cls,
        query_lens: Indices,
        seq_lens: Indices,
        pages: Indices | None,
        page_size: int,
        *,
        buckets: Buckets | Bucket | None = None,
        window_pages: Indices | None = None,
        encoder_lens: Indices | None = None,
        encoder_pages: Indices | None = None,
        encoded: Sequence[bool] | None = None,
        placeholders: Placeholders | None = None,
    ) -> Self:
        """Describe a step on the host, request by request.

        Args:
            query_lens: Each request's new tokens.
            seq_lens: Its length, with those. A prefix hit or a later chunk is longer than its new tokens.
            pages: Its pages, as a list of lists. None if there is no cache, as in a profile run.
            page_size: The cache's.
            buckets: Pads every array, to the smallest bucket that fits.
            window_pages: Its pages in the second pool. Those behind the window may be -1.
            encoder_lens: The length of its encoder input.
            encoder_pages: Its pages in the cross-attention cache.
            encoded: Whether an earlier step stored its encoder output. The default is: if it has cached tokens.
            placeholders: For each modality and request, the `(position, length)` of each item in its prompt. The
                items' embeddings are numbered in that order, whether or not this step reaches them.
        """
        queries = _host("query_lens", query_lens)
        lengths = _host("seq_lens", seq_lens, len(queries))
        for request in np.flatnonzero(queries > lengths)[:1]:
            raise ValueError(f"request {request}: query_lens is {queries[request]}, more than seq_lens")
        widths = _width("pages", lengths, pages, page_size), _width("window_pages", lengths, window_pages, page_size)
        needed, fresh = Bucket(int(queries.sum()), len(queries), max(widths)), None
        if encoder_lens is not None:
            sources = _host("encoder_lens", encoder_lens, len(queries))
            done = lengths > queries if encoded is None else _host("encoded", np.array(encoded, int), len(queries))
            fresh, width = np.where(done, 0, sources), _width("encoder_pages", sources, encoder_pages, page_size)
            needed = needed._replace(encoder_tokens=int(fresh.sum()), encoder_pages=width)
        elif encoder_pages is not None or encoded is not None:
            raise ValueError("encoder_pages and encoded need encoder_lens")
        bucket = _fit(buckets, needed)

        def padded(table: Indices | None) -> Any:
            batch = _batch(queries, lengths, table, bucket.requests, bucket.pages)
            return cls.from_batch(batch, bucket.tokens, page_size)

        encoder = None
        if fresh is not None:
            cross = _batch(fresh, sources, encoder_pages, bucket.requests, bucket.encoder_pages)
            encoder = Encoder(cross, _slots_and_positions(cross, bucket.encoder_tokens, page_size)[0])
        return dataclasses.replace(
            padded(pages),
            windowed=None if window_pages is None else padded(window_pages),
            encoder=encoder,
            placeholders={
                name: _placeholder_rows(name, items, queries, lengths, bucket.tokens)
                for name, items in (placeholders or {}).items()
            },
        )

    @property
    def num_tokens(self) -> int:
        """`T`, padding included."""
        return self.slots.shape[0]

    @property
    def query_lens(self) -> jax.Array:
        return jnp.diff(self.batch.query_start_loc)

    @property
    def seq_start_loc(self) -> jax.Array:
        """int32 `[B + 1]`: the offsets of the requests' lengths."""
        return offsets(self.batch.seq_lens)

    @property
    def max_query_len(self) -> jax.Array:
        """At least 1."""
        return self.query_lens.max(initial=1)

    @property
    def max_seq_len(self) -> jax.Array:
        return self.batch.seq_lens.max(initial=0)

    def embed(self, tokens: jax.Array, **media: jax.Array) -> jax.Array:
        """The token embeddings `[T, hidden]`, with each modality's rows of `[n, hidden]` in place of placeholders."""
        if media.keys() != self.placeholders.keys():
            raise ValueError(f"the step has placeholders for {list(self.placeholders)}, but got {list(media)}")
        for name, rows in self.placeholders.items():
            if not checks.is_traced(rows) and (last := int(np.asarray(rows).max(initial=-1))) >= len(media[name]):
                raise ValueError(f"{name} has {len(media[name])} rows, but a placeholder stands for row {last}")
            if len(media[name]):
                taken = jnp.asarray(media[name], tokens.dtype).at[rows].get(mode="fill", fill_value=jnp.nan)
                tokens = jnp.where(rows[:, None] >= 0, taken, tokens)
        return tokens

    def parts(self, num_prefills: int, num_prefill_tokens: int | None = None) -> "Parts":
        """Split a step whose first `num_prefills` requests are prefills. The kernels need no such split.

        Under `jax.jit` their number of tokens must be given too.
        """
        requests, starts = self.batch.num_requests, self.batch.query_start_loc
        if checks.static_int("num_prefills", num_prefills, minimum=0) > requests:
            raise ValueError(f"num_prefills is {num_prefills}, but the step has {requests} requests")
        actual = starts[num_prefills]
        tokens = actual if num_prefill_tokens is None else num_prefill_tokens
        tokens = checks.static_int("num_prefill_tokens", tokens, minimum=0)
        if not checks.is_traced(actual) and tokens != actual:
            raise ValueError(f"num_prefill_tokens is {tokens}, but the first {num_prefills} requests have {actual}")
        return Parts(
            self._part(0, num_prefills, 0, tokens, True) if num_prefills else None,
            self._part(num_prefills, requests, tokens, self.num_tokens, False) if num_prefills < requests else None,
        )

    def _part(self, first: int, stop: int, first_token: int, stop_token: int, prefill: bool) -> "Step":
        """New encoder tokens and placeholders go with the prefills."""

        def cut(batch: Batch, starts: jax.Array) -> Batch:
            return Batch(starts[first : stop + 1], batch.seq_lens[first:stop], batch.block_table[first:stop])

        tokens, encoder = slice(first_token, stop_token), self.encoder
        if encoder:
            new = cut(encoder.batch, encoder.batch.query_start_loc * prefill)
            encoder = Encoder(new, encoder.slots if prefill else encoder.slots[:0])
        return Step(
            cut(self.batch, self.batch.query_start_loc - first_token),
            self.slots[tokens],
            self.positions[tokens],
            self.windowed and self.windowed._part(first, stop, first_token, stop_token, prefill),
            encoder,
            {name: rows[tokens] for name, rows in self.placeholders.items()} if prefill else {},
            self.page_size,
        )


@exportable
class Parts(NamedTuple):
    """A mixed step in two. An empty part is None, and the decode part's offsets start at 0."""

    prefill: Step | None
    decode: Step | None

    @property
    def max_prefill_seq_len(self) -> jax.Array | int:
        return self.prefill.max_seq_len if self.prefill else 0

    @property
    def max_decode_seq_len(self) -> jax.Array | int:
        return self.decode.max_seq_len if self.decode else 0

    @property
    def max_decode_query_len(self) -> jax.Array | int:
        return self.decode.max_query_len if self.decode else 1


@jax.jit(static_argnums=(1, 2))
def _slots_and_positions(batch: Batch, num_tokens: int, page_size: int) -> tuple[jax.Array, jax.Array]:
    return batch.slots(num_tokens, page_size), batch.positions(num_tokens)


def _host(name: str, values: Indices, count: int | None = None) -> np.ndarray:
    if checks.is_traced(values):
        raise TypeError(f"{name} is traced; under jax.jit, use Step.from_batch")
    array = np.asarray(checks.narrowable(name, values, 1))
    if count not in (None, len(array)) or (array < 0).any():
        raise ValueError(f"{name} must have one entry per request, none negative; got {array.tolist()}")
    return array


def _width(name: str, lengths: np.ndarray, pages: Any, page_size: int) -> int:
    """The longest list of pages. Each must hold its request."""
    if pages is None:
        return 0
    if len(pages) != len(lengths):
        raise ValueError(f"{name} must have a list for each of {len(lengths)} requests, got {len(pages)}")
    for request, (length, own) in enumerate(zip(lengths, pages, strict=True)):
        if len(own) * checks.static_int("page_size", page_size, minimum=1) < length:
            raise ValueError(f"request {request}: {name} lists {len(own)} pages of {page_size}, for {length} tokens")
    return max(map(len, pages), default=0)


def _batch(queries: np.ndarray, lengths: np.ndarray, pages: Indices | None, requests: int, width: int) -> Batch:
    if pages is None:
        pages, width = np.zeros((len(queries), 0), np.int32), 0
    return Batch.from_lengths(queries, lengths, pages, max_requests=requests, max_pages=width)


def _fit(buckets: Buckets | Bucket | None, needed: Bucket) -> Bucket:
    if isinstance(buckets, Buckets):
        return buckets.fit(needed)
    if buckets and any(need > size for need, size in zip(needed, buckets, strict=True)):
        raise ValueError(f"the step needs {needed}, but was given {buckets}")
    return buckets or needed


def _placeholder_rows(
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
