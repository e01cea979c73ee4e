"""Combine the partials of cut items, and fill the rows that belong to no request."""

import triton
import triton.language as tl

from jaxattn.backends.triton.kernels.common import NO_MAXIMUM, in_head, store_result, wait_for_inputs

_FILL_ROWS = tl.constexpr(32)


@triton.jit
def merge_kernel(
    Merges: tl.tensor,  # Schedule.merges
    Partial: tl.tensor,  # [partials, tile_rows, D]
    PartialLse: tl.tensor,  # [partials, tile_rows]
    Sinks: tl.tensor,  # [Hq], or None
    Owned: tl.tensor,  # [2]: the rows outside this range are padding; None if they are filled already
    Out: tl.tensor,  # [T, Hq, D]
    Lse: tl.tensor,  # [T, Hq], or None
    num_tokens: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Program `(m, r)` takes block `r` of the rows of merge `m`. Partials are added in a fixed order."""
    wait_for_inputs(S)
    merge = Merges + tl.program_id(0) * 5  # the columns of schedule.Merge
    kv_head, first_row, num_rows = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
    first_partial, num_partials = tl.load(merge + 3), tl.load(merge + 4)

    if (num_partials > 0) & (tl.program_id(1) * S.block_rows < num_rows):
        rows = tl.program_id(1) * S.block_rows + tl.arange(0, S.block_rows)
        places = rows + rows // S.slab_rows * (S.slab_size - S.slab_rows)
        dims = tl.arange(0, S.block_dim)[None, None, :]
        top = tl.full([S.block_rows], NO_MAXIMUM, tl.float32)
        total = tl.full([S.block_rows], 0, tl.float32)
        weighted = tl.full([S.block_rows, S.block_dim], 0, tl.float32)
        for start in range(0, num_partials, S.block_partials):
            partials = start + tl.arange(0, S.block_partials)
            index = (first_partial + partials).to(tl.int64)[None, :] * S.tile_rows + places[:, None]
            present = (partials < num_partials)[None, :] & (rows < num_rows)[:, None]
            lse = tl.load(PartialLse + index, mask=present, other=float("-inf"))
            mask = present[:, :, None] & (dims < S.head_dim)
            values = tl.load(Partial + index[:, :, None] * S.head_dim + dims, mask=mask, other=0.0)
            new_top = tl.maximum(top, tl.max(lse, 1))
            weights, decay = tl.exp2(lse - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * decay + tl.sum(weights, 1)
            weighted = weighted * decay[:, None] + tl.sum(weights[:, :, None] * values, 1)
        store_result(Out, Lse, Sinks, weighted, top, total, 1.0, first_row + rows, kv_head, rows < num_rows, S)

    if Owned is not None:
        heads = S.kv_heads * S.group
        _fill(Out, Lse, 0, tl.load(Owned) * heads, S)
        _fill(Out, Lse, tl.load(Owned + 1) * heads, num_tokens * heads, S)


@triton.jit
def _fill(Out: tl.tensor, Lse: tl.tensor, begin: tl.tensor, end: tl.tensor, S: tl.constexpr) -> None:
    """All programs together set rows `begin` to `end` of `[T * Hq]` to the empty state."""
    program = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)
    for start in range(begin + program * _FILL_ROWS, end, tl.num_programs(0) * tl.num_programs(1) * _FILL_ROWS):
        index = start + tl.arange(0, _FILL_ROWS)
        where = Out + index.to(tl.int64)[:, None] * S.head_dim + tl.arange(0, S.block_dim)[None, :]
        tl.store(where, tl.full([_FILL_ROWS, S.block_dim], 0, Out.dtype.element_ty), mask=in_head(index < end, S))
        if Lse is not None:
            tl.store(Lse + index, tl.full([_FILL_ROWS], float("-inf"), tl.float32), mask=index < end)
