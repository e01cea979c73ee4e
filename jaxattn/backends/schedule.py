"""Share attention work among the workers of a persistent grid. It runs on the device, from the lengths alone.

A *row* is one query head of one token, numbered `token * group + head_in_group`, so that a *tile* of consecutive rows
shares one KV head. An *item* is one tile, one KV head, and the keys that the tile sees. Items are listed request by
request with the head varying fastest, so that workers which run at the same time read the same pages.

Whole items are dealt out in rounds for as long as no worker passes its fair share. The rest are laid end to end and
cut wherever a worker becomes full. A worker's stretch of an item is a *piece*. Pieces of a cut item go to a scratch
buffer as *partials*, and a *merge* combines them. Each worker has at most two partials, whatever the batch.

With `batch_invariant`, an item is cut by its own length only, and the parts are handed out whole.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxattn.backends.problem import Lengths, key_range, widen
from jaxattn.checks import numpy_rules
from jaxattn.options import Window
from jaxattn.ragged import count_up_to, offsets, owners

PIECE_OVERHEAD = 1  # what loading the queries and storing the result cost, in key blocks
_LEAST_SHARE = 4  # a worker takes at least this many key blocks, overhead included
_INVARIANT_PART_KEYS = 512
_INVARIANT_MAX_PARTS = 16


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
    num_partials: T  # 0 in a spare entry


class Schedule(NamedTuple):
    worker_starts: jax.Array  # int32 [workers + 1]: worker w runs pieces[worker_starts[w]:worker_starts[w + 1]]
    pieces: jax.Array  # int32 [max_pieces, 8]
    merges: jax.Array  # int32 [max_merges, 5]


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
    window: Window
    batch_invariant: bool
    slack: int = 0  # Problem.slack

    def max_tiles(self, lengths: Lengths) -> int:
        rows = lengths.num_tokens * self.group
        requests = min(lengths.num_requests, rows // max(self.min_rows, self.group))
        return max(requests + (rows // self.tile_rows if self.max_rows > self.tile_rows else 0), 1)

    def max_parts(self, lengths: Lengths) -> int:
        """How many parts of fixed length an item may have. Requests of many tiles fill the GPU without any."""
        if not self.batch_invariant or self.max_rows > self.tile_rows:
            return 1
        return min(_INVARIANT_MAX_PARTS, lengths.max_keys // _INVARIANT_PART_KEYS + 1)

    def max_merges(self, lengths: Lengths) -> int:
        items = self.max_tiles(lengths) * self.kv_heads
        if self.batch_invariant:
            return items if self.max_parts(lengths) > 1 else 1
        return min(items, self.workers)

    def max_partials(self, lengths: Lengths) -> int:
        if self.batch_invariant:
            return self.max_merges(lengths) * self.max_parts(lengths)
        return self.workers + self.max_merges(lengths)


class _Items(NamedTuple):
    pieces: Piece[jax.Array]  # each item as a piece; a part of an item has `partial` 0
    opens: jax.Array  # whether it is its item's first part
    total: jax.Array


@functools.partial(jax.jit, static_argnums=1)
@numpy_rules
def make_schedule(lengths: Lengths, job: Job) -> Schedule:
    items = _list_items(lengths, job)
    size = items.opens.size
    # Cost is counted in steps of one key block, or of several where the total could overflow.
    step = job.block_keys * (size * (lengths.max_keys // job.block_keys) // 2**30 + 1)
    base = _round_down(items.pieces.key_begin, job.block_keys)
    steps = _ceil_div(items.pieces.key_end - base, step)
    cost = jnp.where(_range(size) < items.total, steps + PIECE_OVERHEAD, 0)
    share = jnp.maximum(_ceil_div(cost.sum(dtype=jnp.int32), job.workers), _LEAST_SHARE)

    # Partials are numbered in worker order, so parts must stay in order too, and cannot be dealt.
    limit = share + share // 32 + PIECE_OVERHEAD if job.max_parts(lengths) == 1 else jnp.int32(-1)
    load, dealt = _deal(cost, job.workers, limit)

    # Worker w takes the line from step `cut_step[w]` of item `cut_item[w]` up to where worker w + 1 starts.
    line = offsets(cost)
    cuts = jnp.minimum(load.sum(dtype=jnp.int32) + offsets(jnp.maximum(share - load, 0)), line[-1])
    cut_item = jnp.minimum(count_up_to(line[1:], cuts), items.total)
    cut_step = jnp.maximum(cuts - line[cut_item] - PIECE_OVERHEAD, 0)
    if job.batch_invariant:
        cut_step = jnp.zeros_like(cut_step)
    idle = (jnp.diff(cut_item) == 0) & (jnp.diff(cut_step) == 0)
    lined = jnp.where(idle, 0, jnp.diff(cut_item) + (cut_step[1:] > 0))
    worker_starts = offsets(dealt + lined)

    index = _range(size + job.workers)
    worker = owners(worker_starts[1:], index)
    turn = index - worker_starts[worker]
    on_line = turn >= dealt[worker]
    seat = jnp.where(turn % 2 == 0, worker, job.workers - 1 - worker)
    item = jnp.minimum(jnp.where(on_line, cut_item[worker] + turn - dealt[worker], turn * job.workers + seat), size - 1)
    cut_before = on_line & (item == cut_item[worker]) & (cut_step[worker] > 0)
    cut_after = on_line & (item == cut_item[worker + 1])
    whole = Piece(*(column[item] for column in items.pieces))
    is_partial = (index < worker_starts[-1]) & (cut_before | cut_after | (whole.partial == 0))
    partials_before = offsets(is_partial)
    pieces = whole._replace(
        key_begin=jnp.where(cut_before, base[item] + cut_step[worker] * step, whole.key_begin),
        key_end=jnp.where(cut_after, base[item] + cut_step[worker + 1] * step, whole.key_end),
        partial=jnp.where(is_partial, partials_before[:-1], -1),
    )
    opens = is_partial & ~cut_before & items.opens[item]
    merges = _list_merges(pieces, opens, partials_before, job.max_merges(lengths))
    return Schedule(worker_starts, jnp.stack(pieces, axis=1), jnp.stack(merges, axis=1))


def _list_items(lengths: Lengths, job: Job) -> _Items:
    starts, query_lens, key_lens = lengths.spans()
    rows = query_lens * job.group
    chosen = (rows >= job.min_rows) & (rows <= job.max_rows)
    tile_ends = offsets(jnp.where(chosen, _ceil_div(rows, job.tile_rows), 0))[1:]

    tile = _range(job.max_tiles(lengths))
    request = owners(tile_ends, tile)
    row = (tile_ends[request] - 1 - tile) * job.tile_rows  # the last tile, which sees most keys, comes first
    first_row, num_rows = starts[request] * job.group + row, jnp.minimum(rows[request] - row, job.tile_rows)
    context = lengths.contexts()[request]
    offset = context - starts[request]
    first, last = first_row // job.group + offset, (first_row + num_rows - 1) // job.group + offset
    begin, end = key_range(job.window, *widen(first, last, job.slack, context), key_lens[request])

    max_parts = job.max_parts(lengths)
    item = _range(tile.size * job.kv_heads * max_parts)
    if max_parts == 1:
        of, head = jnp.divmod(item, job.kv_heads)
        pieces = Piece(request[of], head, first_row[of], num_rows[of], offset[of], begin[of], end[of], item * 0 - 1)
        return _Items(pieces, item >= 0, tile_ends[-1] * job.kv_heads)

    base = _round_down(begin, job.block_keys)
    part_keys = jnp.maximum(_ceil_div(end - base, _INVARIANT_MAX_PARTS), _INVARIANT_PART_KEYS)
    part_keys = _ceil_div(part_keys, job.block_keys) * job.block_keys
    parts = jnp.maximum(_ceil_div(end - base, part_keys), 1)
    item_starts = offsets(jnp.where(tile < tile_ends[-1], parts * job.kv_heads, 0))
    of = owners(item_starts[1:], item)
    head, part = jnp.divmod(item - item_starts[of], parts[of])
    start = base[of] + part * part_keys[of]
    keys = jnp.maximum(start, begin[of]), start + jnp.minimum(part_keys[of], end[of] - start)
    pieces = Piece(
        request[of], head, first_row[of], num_rows[of], offset[of], *keys, -(parts[of] == 1).astype(jnp.int32)
    )
    return _Items(pieces, part == 0, item_starts[-1])


def _deal(cost: jax.Array, workers: int, limit: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Deal as many rounds as keep every load within `limit`. Returns each worker's load and number of items."""
    table = jnp.pad(cost, (0, -cost.size % workers)).reshape(-1, workers)
    turn = _range(len(table))[:, None]
    table = jnp.where(turn % 2 == 0, table, table[:, ::-1])  # back and forth, which evens out falling costs
    rounds = (jnp.cumsum(table, axis=0).max(axis=1) <= limit).sum(dtype=jnp.int32)
    table = jnp.where(turn < rounds, table, 0)
    return table.sum(axis=0, dtype=jnp.int32), (table > 0).sum(axis=0, dtype=jnp.int32)


def _list_merges(pieces: Piece[jax.Array], opens: jax.Array, partials_before: jax.Array, size: int) -> Merge[jax.Array]:
    """One merge for each piece that `opens` a cut item. Its partials run up to those of the next."""
    opener = count_up_to(offsets(opens)[1:], _range(size + 1))
    first_partial = partials_before[opener]
    at = jnp.minimum(opener[:-1], opens.size - 1)
    return Merge(
        pieces.kv_head[at], pieces.first_row[at], pieces.num_rows[at], first_partial[:-1], jnp.diff(first_partial)
    )


def _range(size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)


def _ceil_div(a: jax.Array, b: jax.Array | int) -> jax.Array:
    return -(-a // b)


def _round_down(a: jax.Array, multiple: int) -> jax.Array:
    return a - a % multiple
