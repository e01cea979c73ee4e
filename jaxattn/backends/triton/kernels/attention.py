"""Attention for the pieces of a schedule. Decode and prefill are this one kernel, with different tiles."""

import triton
import triton.language as tl

from jaxattn.backends.planning.schedule import Piece
from jaxattn.backends.triton.kernels import fp8, masks
from jaxattn.backends.triton.kernels.common import (
    LOG2_E,
    NO_MAXIMUM,
    column_addresses,
    in_head,
    load_columns,
    locate_layer,
    query_heads,
    store_result,
    wait_for_inputs,
)


@triton.jit
def attention_kernel(
    WorkerStarts: tl.tensor,  # Schedule.worker_starts
    Pieces: tl.tensor,  # Schedule.pieces
    Q: tl.tensor,  # [T, Hq, D]
    K: tl.tensor,  # the whole pool
    V: tl.tensor,  # the same array, unless the pool is a pair
    Table: tl.tensor,  # [B, table_width], or None
    KeyStarts: tl.tensor,  # [B + 1], or None
    Layer: tl.tensor,  # [], or None
    Scale: tl.tensor,
    QScale: tl.tensor,  # [], [B, Hkv] or None
    KScale: tl.tensor,
    VScale: tl.tensor,
    Slopes: tl.tensor,  # [Hq], [B, Hq] or None
    Sinks: tl.tensor,  # [Hq], or None
    Tree: tl.tensor,  # Mask.tree, or None
    Out: tl.tensor,  # [T, Hq, D]
    Lse: tl.tensor,  # [T, Hq], or None
    Partial: tl.tensor,  # [partials, tile_rows, D]
    PartialLse: tl.tensor,  # [partials, tile_rows]
    table_width: tl.tensor,
    num_tokens: tl.tensor,
    num_layers: tl.tensor,
    num_pages: tl.tensor,
    layer_pages: tl.tensor,  # pages of K and V from one layer to the next
    v_pages: tl.tensor,  # pages from the start of K to the start of V
    S: tl.constexpr,
) -> None:
    """Each program is one worker. Keys are found through `Table`, or else lie in a row from `KeyStarts`."""
    KEYS: tl.constexpr = S.k  # Triton 3.6 passes a field of a constant on only if it is named so
    VALUES: tl.constexpr = S.v
    wait_for_inputs(S)
    layer = locate_layer(Layer, num_layers, num_pages, layer_pages)[0]
    score_scale = tl.load(Scale) * tl.load(KScale + layer * KEYS.scale_stride)
    # Masking with -inf, and taking the maximum before scaling, both need a positive scale. Any other sends each block
    # down the masked path, which applies the sign. Caps and slopes scale the scores first, and take it as it is.
    sign = 1.0
    if S.soft_cap is None and Slopes is None:
        sign = tl.where(score_scale > 0, 1.0, tl.where(score_scale < 0, -1.0, 0.0))
        score_scale = tl.where(score_scale == 0, 1.0, tl.abs(score_scale))
    value_scale = tl.load(VScale + layer * VALUES.scale_stride)
    k_dims, v_dims = tl.arange(0, KEYS.block_width)[None, :], tl.arange(0, VALUES.block_width)[None, :]
    tile = tl.arange(0, S.tile_rows)

    mine = WorkerStarts + tl.program_id(0)
    # Addresses hoisted out of this loop would hold registers throughout the inner one.
    for index in tl.range(tl.load(mine), tl.load(mine + 1), disable_licm=True):
        piece_row = Pieces + index * len(Piece._fields)
        piece = Piece(*load_columns(piece_row, len(Piece._fields)))
        request, kv_head, begin, end = piece.request, piece.kv_head, piece.key_begin, piece.key_end

        head, q_index = query_heads(piece.first_row + tile, kv_head, S)
        q_mask = in_head(tile < piece.num_rows, KEYS)
        q = tl.load(Q + q_index.to(tl.int64)[:, None] * KEYS.width + k_dims, mask=q_mask, other=0)
        piece_scale = score_scale
        if QScale is not None:
            piece_scale *= tl.load(QScale + (request * S.kv_heads + kv_head) * S.q_scale_stride)
        q, row_scale = _prepare_queries(q, piece_scale, S)
        tokens = (piece.first_row + tile) // S.group
        positions, first_base = tokens + piece.position_offset, None
        if Tree is not None:
            tree_rows = masks.tree_row(Tree, tl.minimum(tokens, num_tokens - 1))
            positions = tl.load(masks.tree_columns(tree_rows).position)
            first_base = tl.load(masks.tree_columns(masks.tree_row(Tree, piece.first_row // S.group)).base)
        if Slopes is not None:
            slopes = tl.load(Slopes + request * S.slope_stride + head) * LOG2_E

        # Every row sees the keys from shared_begin to shared_end, so blocks between them need no mask.
        shared_begin, shared_end = masks.keys_seen_by_all(piece, first_base, S)
        shared_end = tl.where(sign > 0, shared_end, 0)

        if Table is not None:
            pages_of = Table + request.to(tl.int64) * table_width
        else:
            pages_of = tl.load(KeyStarts + request)
        # Found again for each piece, or the layer's offset would hold registers throughout, and spill.
        _, first_page, usable_pages = locate_layer(Layer, num_layers, num_pages, layer_pages)
        k_head = K + _head_offset(first_page, kv_head, KEYS) + k_dims
        v_head = V + (_head_offset(first_page, kv_head, VALUES) + v_pages * VALUES.page_elements) + v_dims

        top = tl.full([S.tile_rows], NO_MAXIMUM, tl.float32)
        total = tl.full([S.tile_rows], 0, tl.float32)
        weighted = tl.full([S.tile_rows, VALUES.block_width], 0, tl.float32)
        # One loop serves edge and inner blocks alike, so that the pipeline of loads fills once per piece.
        for block in range(begin // S.block_keys, tl.cdiv(end, S.block_keys)):
            start = block * S.block_keys
            page, token, wanted = _locate_keys(pages_of, block, begin, end, Table is not None, S)
            k_where, v_where = _key_offsets(page, token, KEYS), _key_offsets(page, token, VALUES)
            present = wanted & (page < usable_pages.to(tl.uint32))  # the others read as zeros, never as NaN
            k = _widen(tl.load(k_head + k_where, mask=in_head(present, KEYS), other=0), S)
            v = _widen(tl.load(v_head + v_where, mask=in_head(present, VALUES), other=0), S)

            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            # The scale stays apart from the scores where it can, to share an FMA with the subtraction of the maximum.
            scale = row_scale
            if S.soft_cap is not None:
                scores = _tanh(scores * (scale / (S.soft_cap * LOG2_E))[:, None], S)
                scale = tl.full([S.tile_rows], S.soft_cap * LOG2_E, tl.float32)
            if Slopes is not None:
                places = tl.arange(0, S.block_keys)
                if Tree is not None:  # a new token has a position of its own
                    keys = start + places
                    is_new = (keys >= first_base) & (keys < end)
                    new_tokens = tl.minimum(tl.maximum(keys - piece.position_offset, 0), num_tokens - 1)
                    new_rows = masks.tree_columns(masks.tree_row(Tree, new_tokens))
                    places = tl.load(new_rows.position, mask=is_new, other=keys) - start
                distance = tl.abs((positions - start).to(tl.float32)[:, None] - places[None, :])
                scores = scores * scale[:, None] - slopes[:, None] * distance
                scale = tl.full([S.tile_rows], 1.0, tl.float32)
            if (start < shared_begin) | (start + S.block_keys > shared_end):
                if Tree is not None:
                    visible = masks.visible_in_tree(tree_rows, positions, start, begin, end, S)
                else:
                    visible = masks.visible(positions, start, begin, end, S)
                scores = tl.where(visible, scores * sign, float("-inf"))

            new_top = tl.maximum(top, tl.max(scores, 1) * scale)
            weights, decay = tl.exp2(scores * scale[:, None] - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * decay + tl.sum(weights, 1)
            weighted = tl.dot(weights.to(S.dot_dtype), v, weighted * decay[:, None], input_precision="ieee")

        # Loaded again, in a way that the compiler cannot merge with the first, or it would keep each row's address in
        # registers throughout the loop.
        piece_at = Piece(*column_addresses(piece_row, len(Piece._fields)))
        rows = tl.load(piece_at.first_row, cache_modifier=".ca") + tile
        valid = tile < tl.load(piece_at.num_rows, cache_modifier=".ca")
        if piece.partial < 0:
            store_result(Out, Lse, Sinks, weighted, top, total, value_scale, rows, kv_head, valid, S)
        else:
            scratch = piece.partial.to(tl.int64) * S.tile_rows + tile
            out = weighted * (value_scale / tl.where(total == 0, 1.0, total))[:, None]
            tl.store(Partial + scratch[:, None] * VALUES.width + v_dims, out, mask=in_head(valid, VALUES))
            tl.store(PartialLse + scratch, top + tl.log2(total), mask=valid)


@triton.jit
def _prepare_queries(q: tl.tensor, scale: tl.tensor, S: tl.constexpr) -> tuple:
    """Queries in the dtype of the products, and for each row the factor that makes its scores base-2 logits."""
    if q.dtype == tl.uint8:
        q = fp8.decode(q, False, S.capability)
    row_scale = tl.full([S.tile_rows], LOG2_E, tl.float32) * scale
    if S.normalise_q:
        # fp8 becomes float16 in a quarter of the instructions that bfloat16 takes. So that q fits in float16 too, a
        # power of two brings each row's largest value to between 2**14 and 2**15.
        q = q.to(tl.float32)
        exponent = tl.maximum(tl.max(tl.abs(q), 1).to(tl.int32, bitcast=True) >> 23, 15) - 14
        q *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
        row_scale *= (exponent << 23).to(tl.float32, bitcast=True)
        row_scale = tl.where(tl.abs(row_scale) < 2e-38, 2e-38, row_scale)  # a row of zeros must not make it 0
    return q.to(S.dot_dtype), row_scale


@triton.jit
def _locate_keys(
    pages_of: tl.tensor,
    block: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    PAGED: tl.constexpr,
    S: tl.constexpr,
) -> tuple:
    """The page of each of a block's keys, its place in that page, and whether the piece has it."""
    start, keys = block * S.block_keys, tl.arange(0, S.block_keys)
    wanted = keys < end - start
    if S.left is not None:
        wanted &= keys >= begin - start
    if S.block_keys % S.page_size == 0:  # then a key's place in its page is the same in every block
        first_column = block * (S.block_keys // S.page_size)
    else:
        first_column, keys = start // S.page_size, keys + start % S.page_size
    if PAGED:
        page = tl.load(pages_of + first_column + keys // S.page_size, mask=wanted, other=0)
    else:
        page = pages_of + first_column + keys
    return page.to(tl.uint32), keys % S.page_size, wanted  # a negative page is now too large


@triton.jit
def _head_offset(first_page: tl.tensor, kv_head: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return first_page * HALF.page_elements + kv_head.to(tl.int64) * HALF.head_stride


@triton.jit
def _key_offsets(page: tl.tensor, token: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """From the start of a head. Where K and V have the same strides, the compiler computes these once."""
    where = page.to(tl.int64) * (HALF.page_step * HALF.page_elements) + token.to(tl.int64) * HALF.token_stride
    return where[:, None]


@triton.jit
def _widen(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.uint8:
        x = fp8.decode(x, S.e5m2, S.capability)
    return x.to(S.dot_dtype)


@triton.jit
def _tanh(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The hardware's tanh is good to 11 bits only, and the cap multiplies its error."""
    y = 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0)
    if S.dot_dtype == tl.float32 or S.soft_cap > 256:
        # Near zero that form cancels, and the series is better.
        square = x * x
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        y = tl.where(square < 0.09, series, y)
    return y
