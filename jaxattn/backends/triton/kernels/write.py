"""Quantise new keys and values and store them in their slots, in one pass."""

import triton
import triton.language as tl

from jaxattn.backends.triton.kernels import fp8
from jaxattn.backends.triton.kernels.common import in_head, locate_layer, wait_for_inputs


@triton.jit
def write_kernel(
    NewK: tl.tensor,
    NewV: tl.tensor,
    Slots: tl.tensor,
    Layer: tl.tensor,  # [], or None
    KScale: tl.tensor,
    VScale: tl.tensor,
    K: tl.tensor,  # the whole pool
    V: tl.tensor,  # None, unless the pool is a pair
    num_tokens: tl.tensor,
    num_layers: tl.tensor,
    num_pages: tl.tensor,
    layer_rows: tl.tensor,  # rows of the pool from one layer to the next
    v_rows: tl.tensor,  # and from the first key to the first value
    S: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """A program takes `BLOCK_ROWS` rows of `NewK` and `NewV`, the pool's two halves, seen as `[T * Hkv, D]`."""
    KEYS: tl.constexpr = S.k  # Triton 3.6 passes a field of a constant on only if it is named so
    VALUES: tl.constexpr = S.v
    wait_for_inputs(S)
    layer, first_row, num_pages = locate_layer(Layer, num_layers, num_pages, layer_rows)
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    token, head = rows // S.kv_heads, rows % S.kv_heads
    slot = tl.load(Slots + token, mask=token < num_tokens, other=-1)
    in_pool = (slot >= 0) & (slot // S.page_size < num_pages)

    k_mask, v_mask = in_head(in_pool, KEYS), in_head(in_pool, VALUES)
    k_source, k_target = _offsets(rows, slot, head, first_row, S.page_size, KEYS)
    v_source, v_target = _offsets(rows, slot, head, first_row, S.page_size, VALUES)
    k, v = tl.load(NewK + k_source, mask=k_mask), tl.load(NewV + v_source, mask=v_mask)
    _store(K + k_target, k, KScale + layer * KEYS.scale_stride, k_mask, S)
    if V is None:
        _store(K + v_rows * VALUES.row_width + v_target, v, VScale + layer * VALUES.scale_stride, v_mask, S)
    else:
        _store(V + v_target, v, VScale + layer * VALUES.scale_stride, v_mask, S)


@triton.jit
def _offsets(
    rows: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    first_row: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    HALF: tl.constexpr,
) -> tuple:
    """Where the rows are in the new K or V, and where they go in the pool."""
    dims = tl.arange(0, HALF.block_width)[None, :]
    row = first_row + (slot // PAGE_SIZE).to(tl.int64) * (HALF.page_stride // HALF.row_width)
    within = (slot % PAGE_SIZE).to(tl.int64) * HALF.token_stride + head * HALF.head_stride
    return rows[:, None] * HALF.width + dims, (row * HALF.row_width + HALF.column + within)[:, None] + dims


@triton.jit
def _store(Target: tl.tensor, x: tl.tensor, Scale: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> None:
    if Target.dtype.element_ty == tl.uint8:
        # The plain operator is an approximate division, which would move ties.
        x = fp8.encode(tl.math.div_rn(x.to(tl.float32), tl.load(Scale)), S.e5m2)
    elif x.dtype != Target.dtype.element_ty:
        x = x.to(tl.float32).to(Target.dtype.element_ty)
    tl.store(Target, x, mask=mask)
