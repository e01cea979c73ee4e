"""Attention for the pieces of a schedule. Decode and prefill are this one kernel, with different tiles."""

import triton
import triton.language as tl

from jaxattn.backends.planning.schedule import Piece
from jaxattn.backends.triton.kernels import fp8, masks
from jaxattn.backends.triton.kernels.common import (
    LOG2_E,
    NO_MAXIMUM,
    column_addresses,
    head_columns,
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
    V: tl.tensor,  # the same array, unless the pool is a pair; None if it is latent
    QTail: tl.tensor,  # the arrays that hold S.k_tail, or None
    KTail: tl.tensor,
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
    Ranges: tl.tensor,  # Mask.ranges, or None
    Bits: tl.tensor,  # Mask.bits, or None
    Out: tl.tensor,  # [T, Hq, Dv]
    Lse: tl.tensor,  # [T, Hq], or None
    Partial: tl.tensor,  # [partials, tile_rows, Dv]
    PartialLse: tl.tensor,  # [partials, tile_rows]
    table_width: tl.tensor,
    num_tokens: tl.tensor,
    num_layers: tl.tensor,
    num_pages: tl.tensor,
    layer_rows: tl.tensor,  # rows of the pool from one layer to the next
    v_rows: tl.tensor,  # and from the first key to the first value
    mask_words: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Each program is one worker. Keys are found through `Table`, or else lie in a row from `KeyStarts`."""
    KEYS: tl.constexpr = S.k  # Triton 3.6 passes a field of a constant on only if it is named so
    VALUES: tl.constexpr = S.v
    K_TAIL: tl.constexpr = S.k_tail
    V_TAIL: tl.constexpr = S.v_tail
    wait_for_inputs(S)
    layer = locate_layer(Layer, num_layers, num_pages, layer_rows)[0]
    score_scale = tl.load(Scale) * tl.load(KScale + layer * KEYS.scale_stride)
    # Masking with -inf, and taking the maximum before scaling, both need a positive scale. Any other sends each block
    # down the masked path, which applies the sign. Caps and slopes scale the scores first, and take it as it is.
    sign = 1.0
    if S.soft_cap is None and Slopes is None:
        sign = tl.where(score_scale > 0, 1.0, tl.where(score_scale < 0, -1.0, 0.0))
        score_scale = tl.where(score_scale == 0, 1.0, tl.abs(score_scale))
    value_scale = tl.load(VScale + layer * VALUES.scale_stride)
    tile = tl.arange(0, S.tile_rows)

    mine = WorkerStarts + tl.program_id(0)
    # Addresses hoisted out of this loop would hold registers throughout the inner one.
    for index in tl.range(tl.load(mine), tl.load(mine + 1), disable_licm=True):
        piece_row = Pieces + index * len(Piece._fields)
        piece = Piece(*load_columns(piece_row, len(Piece._fields)))
        request, kv_head, begin, end = piece.request, piece.kv_head, piece.key_begin, piece.key_end

        head, q_index = query_heads(piece.first_row + tile, kv_head, S)
        q, q_tail = _load_queries(Q, q_index, tile < piece.num_rows, S, KEYS), None
        if K_TAIL is not None:
            q_tail = _load_queries(QTail, q_index, tile < piece.num_rows, S, K_TAIL)
        piece_scale = score_scale
        if QScale is not None:
            piece_scale *= tl.load(QScale + (request * S.kv_heads + kv_head) * S.q_scale_stride)
        row_scale = tl.full([S.tile_rows], LOG2_E, tl.float32) * piece_scale  # it makes scores base-2 logits
        if S.normalise_q:
            factor, row_scale = _normalisation(q, q_tail, row_scale)
            q *= factor
            if K_TAIL is not None:
                q_tail *= factor
        q = q.to(S.dot_dtype)
        if q_tail is not None:
            q_tail = q_tail.to(S.dot_dtype)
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
        if Ranges is not None:
            firsts, stops = masks.load_ranges(Ranges, tokens, tile < piece.num_rows, begin, end)
            shared_begin = tl.max(firsts, 0)
            if Bits is None:
                shared_end = tl.min(tl.where(tile < piece.num_rows, stops, end), 0)
            else:
                shared_end = 0
        shared_end = tl.where(sign > 0, shared_end, 0)

        if Table is not None:
            pages_of = Table + request.to(tl.uint32).to(tl.int64) * table_width  # unsigned is shorter
        else:
            pages_of = tl.load(KeyStarts + request)
        # Found again for each piece, or the layer's offset would hold registers throughout, and spill.
        _, first_row, usable_pages = locate_layer(Layer, num_layers, num_pages, layer_rows)
        k_head = _locate_head(K, first_row, kv_head, KEYS)
        if K_TAIL is not None:
            k_tail_head = _locate_head(KTail, first_row, kv_head, K_TAIL)
        if not S.latent:
            v_head = _locate_head(V, first_row + v_rows, kv_head, VALUES)
        if V_TAIL is not None:
            v_tail_head = _locate_head(V, first_row + v_rows, kv_head, V_TAIL)
            weighted_tail = tl.full([S.tile_rows, V_TAIL.block_width], 0, tl.float32)

        top = tl.full([S.tile_rows], NO_MAXIMUM, tl.float32)
        total = tl.full([S.tile_rows], 0, tl.float32)
        weighted = tl.full([S.tile_rows, VALUES.block_width], 0, tl.float32)
        # One loop serves edge and inner blocks alike, so that the pipeline of loads fills once per piece.
        for block in range(begin // S.block_keys, tl.cdiv(end, S.block_keys)):
            start = block * S.block_keys
            page, token, wanted = _locate_keys(pages_of, block, begin, end, Table is not None, S)
            present = wanted & (page < usable_pages.to(tl.uint32))  # the others read as zeros, never as NaN
            k = _load_block(k_head, page, token, present, S, KEYS)
            v = k if S.latent else _load_block(v_head, page, token, present, S, VALUES)

            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if K_TAIL is not None:
                k_tail = _load_block(k_tail_head, page, token, present, S, K_TAIL)
                scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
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
                elif Ranges is not None:
                    visible = masks.visible_in_ranges(firsts, stops, start, S)
                    if Bits is not None:
                        visible &= masks.visible_in_bits(Bits + tokens.to(tl.int64) * mask_words, stops, start, S)
                else:
                    visible = masks.visible(positions, start, begin, end, S)
                scores = tl.where(visible, scores * sign, float("-inf"))

            new_top = tl.maximum(top, tl.max(scores, 1) * scale)
            weights, decay = tl.exp2(scores * scale[:, None] - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * decay + tl.sum(weights, 1)
            weights = weights.to(S.dot_dtype)
            weighted = tl.dot(weights, v, weighted * decay[:, None], input_precision="ieee")
            if V_TAIL is not None:
                v_tail = _load_block(v_tail_head, page, token, present, S, V_TAIL)
                weighted_tail = tl.dot(weights, v_tail, weighted_tail * decay[:, None], input_precision="ieee")

        # Loaded again, in a way that the compiler cannot merge with the first, or it would keep each row's address in
        # registers throughout the loop.
        piece_at = Piece(*column_addresses(piece_row, len(Piece._fields)))
        rows = tl.load(piece_at.first_row, cache_modifier=".ca") + tile
        valid = tile < tl.load(piece_at.num_rows, cache_modifier=".ca")
        if piece.partial < 0:
            store_result(Out, Lse, Sinks, weighted, top, total, value_scale, rows, kv_head, valid, S, VALUES)
            if V_TAIL is not None:
                store_result(Out, None, Sinks, weighted_tail, top, total, value_scale, rows, kv_head, valid, S, V_TAIL)
        else:
            scratch = piece.partial.to(tl.int64) * S.tile_rows + tile
            norm = (value_scale / tl.where(total == 0, 1.0, total))[:, None]
            tl.store(head_columns(Partial, scratch, VALUES), weighted * norm, mask=in_head(valid, VALUES))
            if V_TAIL is not None:
                tl.store(head_columns(Partial, scratch, V_TAIL), weighted_tail * norm, mask=in_head(valid, V_TAIL))
            tl.store(PartialLse + scratch, top + tl.log2(total), mask=valid)


@triton.jit
def _load_queries(Q: tl.tensor, index: tl.tensor, valid: tl.tensor, S: tl.constexpr, PART: tl.constexpr) -> tl.tensor:
    q = tl.load(head_columns(Q, index, PART), mask=in_head(valid, PART), other=0)
    if q.dtype == tl.uint8:
        q = fp8.decode(q, False, S.capability)
    if S.normalise_q:
        q = q.to(tl.float32)
    return q


@triton.jit
def _normalisation(q: tl.tensor, q_tail: tl.tensor, row_scale: tl.tensor) -> tuple:
    """A factor for each row of the queries, and the scale that makes up for it.

    fp8 becomes float16 in a quarter of the instructions that bfloat16 takes. So that q fits in float16 too, a power of
    two brings each row's largest value to between 2**14 and 2**15.
    """
    largest = tl.max(tl.abs(q), 1)
    if q_tail is not None:
        largest = tl.maximum(largest, tl.max(tl.abs(q_tail), 1))
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 15) - 14
    row_scale *= (exponent << 23).to(tl.float32, bitcast=True)
    row_scale = tl.where(tl.abs(row_scale) < 2e-38, 2e-38, row_scale)  # a row of zeros must not make it 0
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None], row_scale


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
    if S.bounded_left:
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
def _locate_head(Pool: tl.tensor, first_row: tl.tensor, kv_head: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    """The addresses of its columns for the layer's first slot."""
    row = first_row + kv_head.to(tl.int64) * (PART.head_stride // PART.row_width)
    return Pool + (row * PART.row_width + PART.column) + tl.arange(0, PART.block_width)[None, :]


@triton.jit
def _load_block(
    Head: tl.tensor, page: tl.tensor, token: tl.tensor, present: tl.tensor, S: tl.constexpr, PART: tl.constexpr
) -> tl.tensor:
    """In the dtype of the products. Where K and V have the same strides, the compiler computes the offsets once."""
    where = page.to(tl.int64) * PART.page_stride + token.to(tl.int64) * PART.token_stride
    x = tl.load(Head + where[:, None], mask=in_head(present, PART), other=0)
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
