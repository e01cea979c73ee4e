"""Compute the schedules that `planning/schedule.py` describes, in one launch.

One program makes one job's schedule, in five passes: requests, items, dealing, cutting, and pieces. A pass leaves its
results in a table in global memory, and a barrier shows them to the program's other threads. Programs share nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxattn.backends.planning import schedule
from jaxattn.backends.planning.schedule import Merge, Piece
from jaxattn.backends.triton.kernels.common import larger, load_row, store_row, wait_for_inputs
from jaxattn.backends.triton.kernels.masks import keys_in_ranges, keys_in_reach

_PIECE_OVERHEAD = tl.constexpr(schedule.PIECE_OVERHEAD)
_LEAST_SHARE = tl.constexpr(schedule.LEAST_SHARE)
_PART_KEYS = tl.constexpr(schedule.INVARIANT_PART_KEYS)
_MAX_PARTS = tl.constexpr(schedule.INVARIANT_MAX_PARTS)


class JobRow[T](NamedTuple):
    """A `Job` as numbers that are read at run time, so that one compiled kernel serves every shape and option."""

    min_rows: T
    max_rows: T
    tile_rows: T
    block_keys: T
    workers: T
    group: T
    kv_heads: T
    left: T  # INT32_MAX for no bound
    right: T
    max_shift: T
    step_keys: T  # the keys in a unit of cost: a block, or several where the total could overflow
    may_cut: T  # 0 with batch_invariant
    in_parts: T  # 1 if items are cut by their own length
    max_merges: T


class RequestRow[T](NamedTuple):
    items_end: T  # how many items this request and the earlier ones have
    num_items: T
    start: T  # its first token's index in q
    query_len: T
    key_len: T
    context: T  # its first token's position


class ItemRow[T](NamedTuple):
    line_end: T  # the cost of this item and of the earlier ones
    cost: T
    request: T
    kv_head: T
    first_row: T
    num_rows: T
    position_offset: T
    key_begin: T
    key_end: T
    opens: T  # 0 if it is a part, and not the first
    closes: T  # 0 if it is a part, and not the last


class WorkerRow[T](NamedTuple):
    """A worker takes its dealt items, and then the line from a step of one item up to a step of another."""

    dealt: T
    first_item: T
    first_step: T
    last_item: T
    end_step: T


@triton.jit
def schedule_kernel(
    Jobs: tl.tensor,  # a JobRow for each program
    QueryStarts: tl.tensor,  # these four are the arrays of Lengths
    SeqLens: tl.tensor,
    KeyStarts: tl.tensor,
    KeysBeyond: tl.tensor,
    Ranges: tl.tensor,  # Mask.ranges, or None
    WorkerStarts: tl.tensor,  # the first job's Schedule
    Pieces: tl.tensor,
    Merges: tl.tensor,
    WideWorkerStarts: tl.tensor,  # the second job's, or None
    WidePieces: tl.tensor,
    WideMerges: tl.tensor,
    Owned: tl.tensor,  # Plan.owned
    Requests: tl.tensor,  # scratch: [jobs, num_requests] RequestRows
    Items: tl.tensor,  # [jobs, max_items] ItemRows
    Workers: tl.tensor,  # [jobs, block] WorkerRows
    num_requests: tl.tensor,
    num_tokens: tl.tensor,
    max_keys: tl.tensor,
    max_items: tl.tensor,
    S: tl.constexpr,
) -> None:
    wait_for_inputs(S)
    program = tl.program_id(0).to(tl.int64)
    job = JobRow(*load_row(Jobs, program, len(JobRow._fields)))
    Requests += program * num_requests * len(RequestRow._fields)
    Items += program * max_items * len(ItemRow._fields)
    Workers += program * S.block * len(WorkerRow._fields)

    lengths = QueryStarts, SeqLens, KeyStarts, KeysBeyond, num_requests, num_tokens, max_keys
    num_items, first_token, end_token = _list_requests(job, Requests, Ranges, *lengths, S)
    tl.store(Owned, first_token, mask=program == 0)
    tl.store(Owned + 1, end_token, mask=program == 0)
    tl.debug_barrier()
    total_cost = _list_items(job, Items, Requests, Ranges, num_requests, num_items, S)
    tl.debug_barrier()
    if program == 0:
        _assign(job, WorkerStarts, Pieces, Merges, Workers, Items, num_items, total_cost, S)
    elif WidePieces is not None:
        _assign(job, WideWorkerStarts, WidePieces, WideMerges, Workers, Items, num_items, total_cost, S)


@triton.jit
def _assign(
    job: JobRow,
    WorkerStarts: tl.tensor,
    Pieces: tl.tensor,
    Merges: tl.tensor,
    Workers: tl.tensor,
    Items: tl.tensor,
    num_items: tl.tensor,
    total_cost: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Turn a job's items into its `Schedule`."""
    num_pieces = _share_out(job, Workers, WorkerStarts, Items, num_items, total_cost, S)
    tl.debug_barrier()
    _list_pieces(job, Pieces, Merges, Workers, WorkerStarts, Items, num_pieces, S)


@triton.jit
def _list_requests(
    job: JobRow,
    Requests: tl.tensor,
    Ranges: tl.tensor,
    QueryStarts: tl.tensor,
    SeqLens: tl.tensor,
    KeyStarts: tl.tensor,
    KeysBeyond: tl.tensor,
    num_requests: tl.tensor,
    num_tokens: tl.tensor,
    max_keys: tl.tensor,
    S: tl.constexpr,
) -> tuple:
    """Read the lengths as `core/lengths.py` does. Returns the number of items, and the requests' tokens."""
    first_token = _clip(tl.load(QueryStarts), num_tokens)
    end_token, num_items = first_token, 0
    for first in range(0, num_requests, S.block):
        request = first + tl.arange(0, S.block)
        real = request < num_requests
        given_start = _clip(tl.load(QueryStarts + request, mask=real, other=0), num_tokens)
        given_end = tl.load(QueryStarts + request + 1, mask=real, other=0)
        start = tl.maximum(tl.associative_scan(given_start, 0, larger), end_token)
        whole_end = tl.maximum(start, given_end)
        end = tl.minimum(whole_end, num_tokens)
        if KeyStarts is None:
            key_len = tl.load(SeqLens + request, mask=real, other=0)
        else:
            key_start = tl.load(KeyStarts + request, mask=real, other=0)
            key_len = tl.load(KeyStarts + request + 1, mask=real, other=0) - key_start
        total_len = tl.maximum(key_len, 0)
        key_len, query_len = tl.minimum(total_len, max_keys), end - start
        if KeysBeyond is not None:
            total_len += tl.load(KeysBeyond + request, mask=real, other=0)
        context = start + tl.maximum(total_len - whole_end, -num_tokens)

        rows = query_len * job.group
        if Ranges is None:
            _, parts = _parts(job, *keys_in_reach(job, 0, rows, context, key_len))
        else:  # only a request of one tile has parts
            tile_rows = tl.minimum(rows, job.tile_rows) * job.in_parts
            _, parts = _parts(job, *keys_in_ranges(job, Ranges, start * job.group, tile_rows, key_len))
        count = _ceil_div(rows, job.tile_rows) * parts * job.kv_heads
        count = tl.where((rows >= job.min_rows) & (rows <= job.max_rows), count, 0)
        items_end = num_items + tl.cumsum(count, 0)
        store_row(Requests, request, RequestRow(items_end, count, start, query_len, key_len, context), real)
        end_token, num_items = tl.max(end, 0), tl.max(items_end, 0)
    return num_items, first_token, end_token


@triton.jit
def _list_items(
    job: JobRow,
    Items: tl.tensor,
    Requests: tl.tensor,
    Ranges: tl.tensor,
    num_requests: tl.tensor,
    num_items: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Returns the cost of them all."""
    total_cost = 0
    for first in range(0, num_items, S.block):
        index = first + tl.arange(0, S.block)
        real, item = index < num_items, tl.minimum(index, num_items - 1)
        request = _count_up_to(Requests, len(RequestRow._fields), num_requests, item)
        owner = RequestRow(*load_row(Requests, request, len(RequestRow._fields)))
        place, rows = item - (owner.items_end - owner.num_items), owner.query_len * job.group

        # A request has several tiles or several parts, never both. Its last tile, which sees most keys, comes first.
        row = tl.where(job.in_parts != 0, 0, (owner.num_items - 1 - place) // job.kv_heads * job.tile_rows)
        num_rows = tl.minimum(rows - row, job.tile_rows)
        if Ranges is None:
            begin, end = keys_in_reach(job, row, num_rows, owner.context, owner.key_len)
        else:
            begin, end = keys_in_ranges(job, Ranges, owner.start * job.group + row, num_rows, owner.key_len)
        part_keys, parts = _parts(job, begin, end)
        part = place % parts
        part_begin = _block_start(job, begin) + part * part_keys
        key_end = tl.where(part == parts - 1, end, part_begin + part_keys)

        cost = tl.where(real, _ceil_div(key_end - part_begin, job.step_keys) + _PIECE_OVERHEAD, 0)
        line_end = total_cost + tl.cumsum(cost, 0)
        listed = ItemRow(
            line_end=line_end,
            cost=cost,
            request=request,
            kv_head=place // parts % job.kv_heads,
            first_row=owner.start * job.group + row,
            num_rows=num_rows,
            position_offset=owner.context - owner.start,
            key_begin=tl.maximum(part_begin, begin),
            key_end=key_end,
            opens=(part == 0).to(tl.int32),
            closes=(part == parts - 1).to(tl.int32),
        )
        store_row(Items, index, listed, real)
        total_cost = tl.max(line_end, 0)
    return total_cost


@triton.jit
def _share_out(
    job: JobRow,
    Workers: tl.tensor,
    WorkerStarts: tl.tensor,
    Items: tl.tensor,
    num_items: tl.tensor,
    total_cost: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Deal whole items, and cut the line of the rest. Returns the number of pieces."""
    worker = tl.arange(0, S.block)
    real = worker < job.workers
    share = tl.maximum(_ceil_div(total_cost, job.workers), _LEAST_SHARE)
    load, dealt, turn = tl.full([S.block], 0, tl.int32), tl.full([S.block], 0, tl.int32), 0
    # Partials are numbered in worker order, so parts must stay in order too, and cannot be dealt.
    dealing = (job.in_parts == 0) & (num_items > 0)
    while dealing:
        item = _dealt_item(job, worker, turn)
        cost = ItemRow(*load_row(Items, tl.minimum(item, num_items - 1), len(ItemRow._fields))).cost
        cost = tl.where(real & (item < num_items), cost, 0)
        fits = tl.max(load + cost, 0) <= share + share // 32 + _PIECE_OVERHEAD
        cost = tl.where(fits, cost, 0)
        load, dealt, turn = load + cost, dealt + (cost > 0).to(tl.int32), turn + 1
        dealing = fits & (turn * job.workers < num_items)

    room = tl.where(real, tl.maximum(share - load, 0), 0)
    line_end = tl.sum(load, 0) + tl.cumsum(room, 0)
    first_item, first_step = _cut(job, Items, num_items, tl.minimum(line_end - room, total_cost))
    last_item, end_step = _cut(job, Items, num_items, tl.minimum(line_end, total_cost))
    idle = (first_item == last_item) & (first_step == end_step)
    count = dealt + tl.where(idle, 0, last_item - first_item + (end_step > 0).to(tl.int32))
    pieces_end = tl.cumsum(count, 0)
    store_row(Workers, worker, WorkerRow(dealt, first_item, first_step, last_item, end_step), real)
    tl.store(WorkerStarts, 0)
    tl.store(WorkerStarts + 1 + worker, pieces_end, mask=real)
    return tl.max(pieces_end, 0)


@triton.jit
def _list_pieces(
    job: JobRow,
    Pieces: tl.tensor,
    Merges: tl.tensor,
    Workers: tl.tensor,
    WorkerStarts: tl.tensor,
    Items: tl.tensor,
    num_pieces: tl.tensor,
    S: tl.constexpr,
) -> None:
    """The partials of a cut item are neighbours. The first writes their merge, and the last says where they end."""
    num_partials, num_merges = 0, 0
    for first in range(0, num_pieces, S.block):
        index = first + tl.arange(0, S.block)
        real, piece = index < num_pieces, tl.minimum(index, num_pieces - 1)
        worker = _count_up_to(WorkerStarts + 1, 1, job.workers, piece)
        share = WorkerRow(*load_row(Workers, worker, len(WorkerRow._fields)))
        turn = piece - tl.load(WorkerStarts + worker)
        on_line = turn >= share.dealt
        item = tl.where(on_line, share.first_item + turn - share.dealt, _dealt_item(job, worker, turn))
        whole = ItemRow(*load_row(Items, item, len(ItemRow._fields)))

        cut_before = on_line & (item == share.first_item) & (share.first_step > 0)
        cut_after = on_line & (item == share.last_item)
        opens, closes = (whole.opens != 0) & ~cut_before, (whole.closes != 0) & ~cut_after
        is_partial = real & ~(opens & closes)
        partials_end = num_partials + tl.cumsum(is_partial.to(tl.int32), 0)
        merges_end = num_merges + tl.cumsum((is_partial & opens).to(tl.int32), 0)
        base = _block_start(job, whole.key_begin)
        listed = Piece(
            request=whole.request,
            kv_head=whole.kv_head,
            first_row=whole.first_row,
            num_rows=whole.num_rows,
            position_offset=whole.position_offset,
            key_begin=tl.where(cut_before, base + share.first_step * job.step_keys, whole.key_begin),
            key_end=tl.where(cut_after, base + share.end_step * job.step_keys, whole.key_end),
            partial=tl.where(is_partial, partials_end - 1, -1),
        )
        store_row(Pieces, index, listed, real)
        merge = Merge(whole.kv_head, whole.first_row, whole.num_rows, partials_end - 1, partials_end)
        writes = Merge(opens, opens, opens, opens, closes)
        for column in tl.static_range(len(Merge._fields)):
            where = Merges + (merges_end - 1).to(tl.int64) * len(Merge._fields) + column
            tl.store(where, merge[column], mask=is_partial & writes[column])
        num_partials, num_merges = tl.max(partials_end, 0), tl.max(merges_end, 0)

    for first in range(num_merges, job.max_merges, S.block):
        spare = first + tl.arange(0, S.block)
        zero = tl.full([S.block], 0, tl.int32)
        store_row(Merges, spare, Merge(zero, zero, zero, zero, zero), spare < job.max_merges)


@triton.jit
def _parts(job: JobRow, begin: tl.tensor, end: tl.tensor) -> tuple:
    """How many keys a part of this item has, and how many parts there are."""
    keys = end - _block_start(job, begin)
    part_keys = _ceil_div(tl.maximum(_ceil_div(keys, _MAX_PARTS), _PART_KEYS), job.block_keys) * job.block_keys
    return part_keys, tl.where(job.in_parts != 0, tl.maximum(_ceil_div(keys, part_keys), 1), 1)


@triton.jit
def _dealt_item(job: JobRow, worker: tl.tensor, turn: tl.tensor) -> tl.tensor:
    """Rounds go back and forth, which evens out falling costs."""
    return turn * job.workers + tl.where(turn % 2 == 0, worker, tl.maximum(job.workers - 1 - worker, 0))


@triton.jit
def _cut(job: JobRow, Items: tl.tensor, num_items: tl.tensor, place: tl.tensor) -> tuple:
    """The item at a place on the line, and how many of its steps lie before that."""
    item = _count_up_to(Items, len(ItemRow._fields), num_items, place)
    before = tl.load(Items + (item - 1).to(tl.int64) * len(ItemRow._fields), mask=item > 0, other=0)
    return item, tl.maximum(place - before - _PIECE_OVERHEAD, 0) * job.may_cut


@triton.jit
def _count_up_to(Table: tl.tensor, WIDTH: tl.constexpr, size: tl.tensor, places: tl.tensor) -> tl.tensor:
    """How many of a table's `size` rows have at most each of `places` in their first column, which is sorted."""
    count = places * 0
    while size > 0:
        probe = count + (size + 1) // 2
        count = tl.where(tl.load(Table + (probe - 1).to(tl.int64) * WIDTH) <= places, probe, count)
        size //= 2
    return count


@triton.jit
def _block_start(job: JobRow, key: tl.tensor) -> tl.tensor:
    return key - key % job.block_keys


@triton.jit
def _ceil_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`tl.cdiv` overflows at the longest contexts."""
    return a // b + (a % b != 0).to(tl.int32)


@triton.jit
def _clip(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), most)
