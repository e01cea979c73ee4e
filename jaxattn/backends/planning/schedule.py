"""How attention work is shared among the workers of a persistent grid. One kernel computes it.

It depends only on the lengths, and on the rows' ranges of keys if the mask has any.

A *row* is one query head of one token, numbered `token * group + head_in_group`, so that a *tile* of consecutive rows
shares one KV head. An *item* is one tile, one KV head, and the keys that the tile sees. Items are listed request by
request with the head varying fastest, so that workers which run at the same time read the same pages.

Whole items are dealt out in rounds for as long as no worker passes its fair share. The rest are laid end to end and
cut wherever a worker becomes full. A worker's stretch of an item is a *piece*. Pieces of a cut item go to a scratch
buffer as *partials*, and a *merge* combines them. Each worker has at most two partials, whatever the batch.

With `batch_invariant`, an item is cut by its own length only, and the parts are handed out whole.
"""

import dataclasses
from typing import NamedTuple

import jax

from jaxattn.core.lengths import Lengths
from jaxattn.core.masks import Mask

PIECE_OVERHEAD = 1  # what loading the queries and storing the result cost, in key blocks
LEAST_SHARE = 4  # a worker takes at least this many key blocks, overhead included
INVARIANT_PART_KEYS = 512
INVARIANT_MAX_PARTS = 16


class Piece[T](NamedTuple):
    """The columns of `Schedule.pieces`."""

    request: T
    kv_head: T
    first_row: T
    num_rows: T
    position_offset: T  # a token's position in its request, less its index in q
    key_begin: T
    key_end: T
    partial: T  # where the result goes in the scratch buffer, or -1 if this is a whole item


class Merge[T](NamedTuple):
    """The columns of `Schedule.merges`."""

    kv_head: T
    first_row: T
    num_rows: T
    first_partial: T
    end_partial: T  # one past the last; a spare entry is all zeros


class Schedule(NamedTuple):
    worker_starts: jax.Array  # int32 [workers + 1]: worker w runs pieces[worker_starts[w]:worker_starts[w + 1]]
    pieces: jax.Array  # int32 [max_pieces, 8]; spare entries are not written
    merges: jax.Array  # int32 [max_merges, 5]


class Plan(NamedTuple):
    schedules: tuple[Schedule, ...]  # one per launch of an attention kernel
    owned: jax.Array  # int32 [2]: query rows outside this range are padding


@dataclasses.dataclass(frozen=True)
class Job:
    """What one kernel launch covers: the requests that have from `min_rows` to `max_rows` rows."""

    min_rows: int
    max_rows: int
    tile_rows: int
    block_keys: int
    workers: int
    group: int
    kv_heads: int
    mask: Mask  # without its arrays
    batch_invariant: bool

    def max_tiles(self, lengths: Lengths) -> int:
        rows = lengths.num_tokens * self.group
        requests = min(lengths.num_requests, rows // max(self.min_rows, self.group))
        return max(requests + (rows // self.tile_rows if self.max_rows > self.tile_rows else 0), 1)

    def max_parts(self, lengths: Lengths) -> int:
        """How many parts of fixed length an item may have. Requests of many tiles fill the GPU without any."""
        if not self.batch_invariant or self.max_rows > self.tile_rows:
            return 1
        return min(INVARIANT_MAX_PARTS, lengths.max_keys // INVARIANT_PART_KEYS + 1)

    def max_items(self, lengths: Lengths) -> int:
        """Each part counts as an item."""
        return self.max_tiles(lengths) * self.kv_heads * self.max_parts(lengths)

    def max_pieces(self, lengths: Lengths) -> int:
        return self.max_items(lengths) + self.workers

    def max_merges(self, lengths: Lengths) -> int:
        items = self.max_tiles(lengths) * self.kv_heads
        if self.batch_invariant:
            return items if self.max_parts(lengths) > 1 else 1
        return min(items, self.workers)

    def max_partials(self, lengths: Lengths) -> int:
        if self.batch_invariant:
            return self.max_merges(lengths) * self.max_parts(lengths)
        return self.workers + self.max_merges(lengths)
