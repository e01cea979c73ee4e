"""Triton kernels for `A @ B.T` with block scales. A program takes one tile of the result, and one split of `k`."""

import dataclasses

import triton
import triton.language as tl

from jaxattn.backends.triton.kernels import fp8
from jaxattn.backends.triton.kernels.common import wait_for_inputs

_E2M1 = tl.constexpr("e2m1")  # Triton 3.6's interpreter does not take a plain string
_BAND = tl.constexpr(8)  # tiles of A that run side by side, so that what they read of B is still in L2


@dataclasses.dataclass(frozen=True)
class ProductSpec:
    """All that a kernel knows when it is compiled."""

    capability: int
    a_rows: int
    b_rows: int
    k: int
    tile_a: int
    tile_b: int
    tile_k: int
    steps: int  # tiles of k in one split
    num_stages: int
    transposed: bool  # whether the result is stored as [b_rows, a_rows]
    block: int  # values of a row that share a scale
    a_group: int  # rows that share a scale
    b_group: int
    native: bool  # whether the tensor cores take the format as it is


@triton.jit
def blockscale_kernel(
    A: tl.tensor, B: tl.tensor, AScales: tl.tensor, BScales: tl.tensor, Out: tl.tensor, S: tl.constexpr
) -> None:
    """e4m3 operands. Each step is one run of 128, so the tensor cores' short accumulator never sums more than that."""
    wait_for_inputs(S)
    first_a, first_b = _locate(S)
    a_rows, b_rows = _rows(first_a, S.tile_a, S.a_rows), _rows(first_b, S.tile_b, S.b_rows)
    sums = tl.full((S.tile_a, S.tile_b), 0, tl.float32)
    for i in tl.range(S.steps, num_stages=S.num_stages):  # named here, the stages also hold the scales
        step = tl.program_id(1) * S.steps + i
        a = _e4m3(_bytes(A, a_rows, step, S.tile_k, S.k), S)
        b = _e4m3(_bytes(B, b_rows, step, S.tile_k, S.k), S)
        a_scale = _run_scale(AScales, first_a, a_rows[:, None], step, S.a_group, S)
        b_scale = _run_scale(BScales, first_b, b_rows[None, :], step, S.b_group, S)
        sums += tl.dot(a, tl.trans(b)) * (a_scale * b_scale)
    _store(Out, sums, first_a, first_b, S)


@triton.jit
def fp4_kernel(
    A: tl.tensor,
    B: tl.tensor,
    AScales: tl.tensor,
    BScales: tl.tensor,
    Alpha: tl.tensor,
    Out: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Packed e2m1 operands, with scale bytes in the 128x4 layout."""
    wait_for_inputs(S)
    first_a, first_b = _locate(S)
    a_rows, b_rows = _rows(first_a, S.tile_a, S.a_rows), _rows(first_b, S.tile_b, S.b_rows)
    sums = tl.full((S.tile_a, S.tile_b), 0, tl.float32)
    for i in range(S.steps):
        step = tl.program_id(1) * S.steps + i
        a, b = _bytes(A, a_rows, step, S.tile_k // 2, S.k // 2), _bytes(B, b_rows, step, S.tile_k // 2, S.k // 2)
        a_scales, b_scales = swizzled_scales(AScales, a_rows, step, S), swizzled_scales(BScales, b_rows, step, S)
        if S.native:
            if S.block == 16:
                a_scales = a_scales.to(tl.float8e4nv, bitcast=True)
                b_scales = b_scales.to(tl.float8e4nv, bitcast=True)
            sums = tl.dot_scaled(a, a_scales, _E2M1, tl.trans(b), b_scales, _E2M1, sums)
        else:
            a_values, b_values = decode_e2m1(a, a_scales, S.block == 16, S), decode_e2m1(b, b_scales, S.block == 16, S)
            sums = tl.dot(a_values, tl.trans(b_values), sums)
    _store(Out, sums * tl.load(Alpha), first_a, first_b, S)


@triton.jit
def _locate(S: tl.constexpr) -> tuple:
    """The first rows of A and of B in this program's tile."""
    A_TILES: tl.constexpr = (S.a_rows + S.tile_a - 1) // S.tile_a
    PER_BAND: tl.constexpr = _BAND * ((S.b_rows + S.tile_b - 1) // S.tile_b)
    top, within = tl.program_id(0) // PER_BAND * _BAND, tl.program_id(0) % PER_BAND
    height = tl.minimum(A_TILES - top, _BAND)
    return (top + within % height) * S.tile_a, within // height * S.tile_b


@triton.jit
def _rows(first: tl.tensor, TILE: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Rows past the end repeat the last, so that loads need no mask. Their results are not stored."""
    rows = first + tl.arange(0, TILE)
    if COUNT % TILE != 0:
        rows = tl.minimum(rows, COUNT - 1)
    return rows.to(tl.int64)


@triton.jit
def _bytes(X: tl.tensor, rows: tl.tensor, step: tl.tensor, TILE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    columns = step * TILE + tl.arange(0, TILE)[None, :]
    return load_columns_within(X + rows[:, None] * WIDTH + columns, columns, TILE, WIDTH)


@triton.jit
def swizzled_scales(Scales: tl.tensor, rows: tl.tensor, step: tl.tensor, S: tl.constexpr) -> tl.tensor:
    TILE: tl.constexpr = S.tile_k // S.block
    WIDTH: tl.constexpr = S.k // S.block
    columns = step * TILE + tl.arange(0, TILE)[None, :]
    starts = rows // 128 * ((WIDTH + 3) // 4 * 512) + rows % 32 * 16 + rows % 128 // 32 * 4
    RUN: tl.constexpr = min(TILE, 4)  # scales of a row that are next to each other
    offsets = tl.max_contiguous(tl.multiple_of(columns // 4 * 512 + columns % 4, (1, RUN)), (1, RUN))
    return load_columns_within(Scales + starts[:, None] + offsets, columns, TILE, WIDTH)


@triton.jit
def load_columns_within(pointers: tl.tensor, columns: tl.tensor, TILE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    if WIDTH % TILE == 0:  # noqa: SIM108
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask=columns < WIDTH, other=0)
    return values


@triton.jit
def _run_scale(
    Scales: tl.tensor, first: tl.tensor, rows: tl.tensor, step: tl.tensor, GROUP: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """A scale for each row, or one for the whole tile, which never straddles two groups."""
    if GROUP == 1:
        scale = tl.load(Scales + rows * (S.k // S.block) + step)
    else:
        scale = tl.load(Scales + first // GROUP * (S.k // S.block) + step)
    return scale


@triton.jit
def _e4m3(data: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.native:  # noqa: SIM108
        values = data.to(tl.float8e4nv, bitcast=True)
    else:
        values = fp8.decode(data, False, S.capability)
    return values


@triton.jit
def decode_e4m3(data: tl.tensor, FLOAT16: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Bytes to float16 or bfloat16, exactly."""
    values = fp8.decode(data, False, S.capability)
    if not FLOAT16:  # the upper half of a float32; a GPU converts from float16 to bfloat16 at a fraction of this rate
        values = (values.to(tl.float32).to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values


@triton.jit
def decode_e2m1(data: tl.tensor, scales: tl.tensor, FLOAT16: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """`code * scale`, which is exact in bfloat16, and for NVFP4 in float16 too."""
    if S.block == 16:
        factors = decode_e4m3(scales, FLOAT16, S)
    else:
        bits = tl.where(scales == 0xFF, 0x7FC0, scales.to(tl.int32) << 7)
        factors = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    # A byte's two codes go to the two halves of a register, which are then multiplied together. Aligned with the
    # float's fields, a code reads too small by a power of two, the subnormal 0.5 included.
    SHIFT: tl.constexpr = 9 if FLOAT16 else 6
    wide = data.to(tl.uint32)
    pair = (wide * (0x1001 << SHIFT)) & (0x70007 << SHIFT) | (wide * 0x1001000) & 0x80008000
    codes = tl.interleave(pair.to(tl.uint16), (pair >> 16).to(tl.uint16)).to(factors.dtype, bitcast=True)
    codes *= tl.full((1, 1), 2.0**14 if FLOAT16 else 2.0**126, factors.dtype)
    factors = tl.broadcast_to(factors[:, :, None], (data.shape[0], S.tile_k // S.block, S.block))
    return codes * tl.reshape(factors, codes.shape)


@triton.jit
def _store(Out: tl.tensor, sums: tl.tensor, first_a: tl.tensor, first_b: tl.tensor, S: tl.constexpr) -> None:
    i = (first_a + tl.arange(0, S.tile_a))[:, None]
    j = (first_b + tl.arange(0, S.tile_b))[None, :]
    split = tl.program_id(1).to(tl.int64)
    if S.transposed:  # noqa: SIM108
        offsets = (split * S.b_rows + j) * S.a_rows + i
    else:
        offsets = (split * S.a_rows + i) * S.b_rows + j
    tl.store(Out + offsets, sums.to(Out.dtype.element_ty), mask=(i < S.a_rows) & (j < S.b_rows))
