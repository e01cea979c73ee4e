"""Combine the partials of cut items, and fill the rows that belong to no request."""

import triton
import triton.language as tl

from jaxattn.backends.planning.schedule import Merge
from jaxattn.backends.triton.kernels.common import NO_MAXIMUM, in_head, load_row, store_result, wait_for_inputs

_FILL_ROWS = tl.constexpr(32)


@triton.jit
def merge_kernel(
    Merges: tl.tensor,  # Schedule.merges, of the first launch
    Partial: tl.tensor,  # [partials, tile_rows, D]
    PartialLse: tl.tensor,  # [partials, tile_rows]
    WideMerges: tl.tensor,  # the same of the second launch, or None
    WidePartial: tl.tensor,
    WidePartialLse: tl.tensor,
    Sinks: tl.tensor,  # [Hq], or None
    Owned: tl.tensor,  # Plan.owned
    Out: tl.tensor,  # [T, Hq, D]
    Lse: tl.tensor,  # [T, Hq], or None
    num_tokens: tl.tensor,
    first_wide: tl.tensor,  # the first program that merges for the second launch
    S: tl.constexpr,
    FIRST: tl.constexpr,  # each launch's PartialSpec
    WIDE: tl.constexpr,
) -> None:
    """A program takes one block of the rows of one merge."""
    wait_for_inputs(S)
    program = tl.program_id(0)
    if program < first_wide:
        _merge(Merges, Partial, PartialLse, Sinks, Out, Lse, program, S, FIRST)
    elif WideMerges is not None:
        _merge(WideMerges, WidePartial, WidePartialLse, Sinks, Out, Lse, program - first_wide, S, WIDE)
    heads = S.kv_heads * S.group
    _fill(Out, Lse, 0, tl.load(Owned) * heads, S)
    _fill(Out, Lse, tl.load(Owned + 1) * heads, num_tokens * heads, S)


@triton.jit
def _merge(
    Merges: tl.tensor,
    Partial: tl.tensor,
    PartialLse: tl.tensor,
    Sinks: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    program: tl.tensor,
    S: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """Partials are added in a fixed order."""
    VALUES: tl.constexpr = S.v
    blocks = P.tile_rows // P.block_rows
    merge = Merge(*load_row(Merges, program // blocks, len(Merge._fields)))
    first = program % blocks * P.block_rows
    if first < merge.num_rows:
        rows = first + tl.arange(0, P.block_rows)
        valid = rows < merge.num_rows
        places = rows + rows // P.subtile_rows * (P.subtile_size - P.subtile_rows)
        dims = tl.arange(0, S.v.block_width)[None, None, :]
        top = tl.full([P.block_rows], NO_MAXIMUM, tl.float32)
        total = tl.full([P.block_rows], 0, tl.float32)
        weighted = tl.full([P.block_rows, S.v.block_width], 0, tl.float32)
        for start in range(merge.first_partial, merge.end_partial, P.block_partials):
            partials = start + tl.arange(0, P.block_partials)
            index = partials.to(tl.int64)[None, :] * P.tile_rows + places[:, None]
            present = (partials < merge.end_partial)[None, :] & valid[:, None]
            lse = tl.load(PartialLse + index, mask=present, other=float("-inf"))
            mask = present[:, :, None] & (dims < S.v.width)
            values = tl.load(Partial + index[:, :, None] * S.v.width + dims, mask=mask, other=0.0)
            new_top = tl.maximum(top, tl.max(lse, 1))
            weights, decay = tl.exp2(lse - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * decay + tl.sum(weights, 1)
            weighted = weighted * decay[:, None] + tl.sum(weights[:, :, None] * values, 1)
        rows += merge.first_row
        store_result(Out, Lse, Sinks, weighted, top, total, 1.0, rows, merge.kv_head, valid, S, VALUES)


@triton.jit
def _fill(Out: tl.tensor, Lse: tl.tensor, begin: tl.tensor, end: tl.tensor, S: tl.constexpr) -> None:
    """All programs together set rows `begin` to `end` of `[T * Hq]` to the empty state."""
    VALUES: tl.constexpr = S.v
    for start in range(begin + tl.program_id(0) * _FILL_ROWS, end, tl.num_programs(0) * _FILL_ROWS):
        index = start + tl.arange(0, _FILL_ROWS)
        where = Out + index.to(tl.int64)[:, None] * VALUES.width + tl.arange(0, VALUES.block_width)[None, :]
        tl.store(
            where, tl.full([_FILL_ROWS, VALUES.block_width], 0, Out.dtype.element_ty), mask=in_head(index < end, VALUES)
        )
        if Lse is not None:
            tl.store(Lse + index, tl.full([_FILL_ROWS], float("-inf"), tl.float32), mask=index < end)
