"""The grouped product. A program multiplies some rows of one expert's matrix by some of the inputs that picked it.

The weights are the left operand. Hopper's tensor cores take that one from registers, where it has been dequantised, and
they want 64 rows of it but only 8 of the other, which suits an expert with few tokens. Sums are `[outputs, inputs]`.
"""

import dataclasses

import triton
import triton.language as tl

from jaxattn.backends.triton.kernels.common import wait_for_inputs
from jaxattn.quant.kernels import decode_e2m1, decode_e4m3, load_columns_within, swizzled_scales


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedSpec:
    """All that the kernel knows when it is compiled."""

    capability: int
    groups: int
    block_groups: int  # the same, padded to a power of two
    rows: int  # of a matrix
    k: int
    outputs: int  # the columns of the result: as many as the rows, or with a gate half as many
    tile_inputs: int
    tile_outputs: int
    tile_k: int
    num_stages: int
    format: str
    by_column: bool
    block_rows: int  # the rows that share a block scale
    block: int  # the columns that do
    scale_rows: int  # the shape of one matrix's block scales
    scale_columns: int
    swizzled: bool
    scale_runs: int  # the equal runs of rows that have a scale each
    activation: str | None
    gather: int | None  # if the input is the tokens, how many picks each has. The result is then in sorted order.


@triton.jit
def grouped_kernel(
    X: tl.tensor,
    W: tl.tensor,
    BlockScales: tl.tensor,
    Scale: tl.tensor,
    Bias: tl.tensor,
    StoredRows: tl.tensor,
    Starts: tl.tensor,
    Picks: tl.tensor,
    InputWeights: tl.tensor,
    Alpha: tl.tensor,
    Beta: tl.tensor,
    Limit: tl.tensor,
    Out: tl.tensor,
    S: tl.constexpr,
) -> None:
    """With `Picks`, either the input is gathered by them, or the result is scattered to them."""
    wait_for_inputs(S)
    OUTPUT_TILES: tl.constexpr = (S.outputs + S.tile_outputs - 1) // S.tile_outputs
    GATED: tl.constexpr = S.outputs < S.rows
    group, first, end = _find_tile(Starts, tl.program_id(0) // OUTPUT_TILES, S)
    if first >= end:  # the grid has room for the worst routing
        return
    group = group.to(tl.int64)

    positions = first + tl.arange(0, S.tile_inputs)
    present = positions < end
    sources, targets = positions, positions
    if Picks is not None:
        picks = tl.load(Picks + positions, mask=present, other=0)
        if S.gather is not None:
            sources = picks // S.gather
        else:
            targets = picks
    outputs = tl.program_id(0) % OUTPUT_TILES * S.tile_outputs + tl.arange(0, S.tile_outputs)
    rows = _stored(StoredRows, outputs, 0, S)
    sums = tl.full((S.tile_outputs, S.tile_inputs), 0, tl.float32)
    if GATED:
        up_rows = _stored(StoredRows, outputs, S.outputs, S)
        up = tl.full((S.tile_outputs, S.tile_inputs), 0, tl.float32)

    X += sources.to(tl.int64)[None, :] * S.k
    # Named here, the stages also hold the block scales, wherever each thread has 4 aligned bytes of them to copy.
    for step in tl.range((S.k + S.tile_k - 1) // S.tile_k, num_stages=S.num_stages):
        columns = step * S.tile_k + tl.arange(0, S.tile_k)[:, None]
        wanted = present[None, :]
        if S.k % S.tile_k != 0:
            wanted = wanted & (columns < S.k)
        x = tl.load(X + columns, mask=wanted, other=0)
        sums = _accumulate(sums, x, W, BlockScales, group, rows, step, S)
        if GATED:
            up = _accumulate(up, x, W, BlockScales, group, up_rows, step, S)

    weights = None
    if InputWeights is not None:
        weights = tl.load(InputWeights + picks).to(tl.float32)[None, :]
    sums = _finish(sums, weights, Scale, Bias, group, rows, S)
    if GATED:
        sums = _gate(sums, _finish(up, weights, Scale, Bias, group, up_rows, S), Alpha, Beta, Limit, group, S)
    elif S.activation == "relu2":
        sums = tl.where(sums < 0, 0, sums * sums)
    Out += targets.to(tl.int64)[None, :] * S.outputs + outputs[:, None]
    tl.store(Out, sums.to(Out.dtype.element_ty), mask=present[None, :] & (outputs < S.outputs)[:, None])


@triton.jit
def _find_tile(Starts: tl.tensor, tile: tl.tensor, S: tl.constexpr) -> tuple:
    """Each group's inputs are cut into tiles. This gives a tile's group, its first input, and the group's end."""
    groups = tl.arange(0, S.block_groups)
    starts = tl.load(Starts + tl.minimum(groups, S.groups))
    ends = tl.load(Starts + tl.minimum(groups + 1, S.groups))
    tiles = (ends - starts + (S.tile_inputs - 1)) // S.tile_inputs
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    found = (within >= 0) & (within < tiles)
    first = tl.sum(tl.where(found, starts + within * S.tile_inputs, 0))
    return tl.sum(tl.where(found, groups, 0)), first, tl.sum(tl.where(found, ends, 0))


@triton.jit
def _stored(StoredRows: tl.tensor, outputs: tl.tensor, FIRST: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The matrix's rows for some outputs. Those past the end repeat the first, so that loads need no mask."""
    if S.outputs % S.tile_outputs != 0:
        outputs = outputs % S.outputs
    rows = FIRST + outputs
    if StoredRows is not None:
        rows = tl.load(StoredRows + rows)
    return rows


@triton.jit
def _accumulate(
    sums: tl.tensor,
    x: tl.tensor,
    W: tl.tensor,
    BlockScales: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Add one step's product."""
    FP4: tl.constexpr = S.format == "nvfp4" or S.format == "mxfp4"
    WIDTH: tl.constexpr = S.k // 2 if FP4 else S.k
    TILE: tl.constexpr = S.tile_k // 2 if FP4 else S.tile_k
    columns = step * TILE + tl.arange(0, TILE)[None, :]
    offsets = columns * S.rows + rows[:, None] if S.by_column else rows[:, None] * WIDTH + columns
    w = load_columns_within(W + group * (S.rows * WIDTH) + offsets, columns, TILE, WIDTH)
    if BlockScales is not None:
        BlockScales += group * (S.scale_rows * S.scale_columns)
    if FP4:
        w = decode_e2m1(w, _fp4_scales(BlockScales, rows, step, S), x.dtype == tl.float16, S)
    elif S.format == "fp8":
        w = decode_e4m3(w, x.dtype == tl.float16, S)

    if S.format == "fp8" and BlockScales is not None:
        # A step lies within one block. Scaling its product is exact, where a scaled weight would have to be rounded.
        scales = tl.load(BlockScales + rows // S.block_rows * S.scale_columns + step * S.tile_k // S.block)
        sums += tl.dot(w.to(x.dtype), x, input_precision="ieee") * scales[:, None]
    else:
        sums = tl.dot(w.to(x.dtype), x, sums, input_precision="ieee")
        if S.format != "float" and S.capability == 90:
            # Using the sums makes this step wait for its product. Triton 3.6 would otherwise decode the next step's
            # weights into the registers that the tensor cores are still reading.
            sums = tl.where(step >= 0, sums, 0)
    return sums


@triton.jit
def _fp4_scales(BlockScales: tl.tensor, rows: tl.tensor, step: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.swizzled:
        scales = swizzled_scales(BlockScales, rows, step, S)
    else:
        TILE: tl.constexpr = S.tile_k // S.block
        columns = step * TILE + tl.arange(0, TILE)[None, :]
        scales = load_columns_within(
            BlockScales + rows[:, None] * S.scale_columns + columns, columns, TILE, S.scale_columns
        )
    return scales


@triton.jit
def _finish(
    sums: tl.tensor,
    weights: tl.tensor,
    Scale: tl.tensor,
    Bias: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    if weights is not None:
        sums *= weights
    if Scale is not None:
        sums *= tl.load(Scale + group * S.scale_runs + rows // (S.rows // S.scale_runs))[:, None]
    if Bias is not None:
        sums += tl.load(Bias + group * S.rows + rows).to(tl.float32)[:, None]
    return sums


@triton.jit
def _gate(
    gate: tl.tensor,
    up: tl.tensor,
    Alpha: tl.tensor,
    Beta: tl.tensor,
    Limit: tl.tensor,
    group: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    if Limit is not None:
        limit = tl.load(Limit + group)
        gate = tl.where(gate > limit, limit, gate)  # a comparison, unlike `tl.minimum`, keeps a NaN
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if Beta is not None:
        up += tl.load(Beta + group)
    if S.activation == "geglu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    elif S.activation == "geglu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        share = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif Alpha is not None:
        share = tl.sigmoid(tl.load(Alpha + group) * gate)
    else:
        share = tl.sigmoid(gate)
    return gate * share * up
