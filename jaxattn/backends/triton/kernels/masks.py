"""`core/masks.py` in Triton: which keys a tile can see, which it sees whole, and which each of its rows sees."""

import triton
import triton.language as tl

from jaxattn.backends.triton.kernels.common import column_addresses
from jaxattn.core.masks import TreeRow

_TOKENS_AT_ONCE = tl.constexpr(8)


@triton.jit
def first_key(position: tl.tensor, left: tl.tensor) -> tl.tensor:
    """The first key of the window at a position."""
    return tl.maximum(position, left) - left


@triton.jit
def stop_key(position: tl.tensor, right: tl.tensor, end: tl.tensor) -> tl.tensor:
    """One past the window's last key, and at most `end`. In this order nothing overflows."""
    return position + 1 + tl.minimum(right, end - 1 - position)


@triton.jit
def tree_row(Tree: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The address of a token's row in `Mask.tree`, or of several tokens' rows."""
    return Tree + token.to(tl.int64) * len(TreeRow._fields)


@triton.jit
def tree_columns(Rows: tl.tensor) -> TreeRow:
    """The address of each of their columns."""
    return TreeRow(*column_addresses(Rows, len(TreeRow._fields)))


@triton.jit
def load_ranges(Ranges: tl.tensor, tokens: tl.tensor, real: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tuple:
    """The tokens' `Mask.ranges`, within the keys from `begin` to `end`. A token that is not `real` sees none."""
    first = tl.load(Ranges + 2 * tokens, mask=real, other=0)
    stop = tl.load(Ranges + 2 * tokens + 1, mask=real, other=0)
    return tl.maximum(first, begin), tl.minimum(stop, end)


@triton.jit
def keys_in_ranges(
    job: tl.tuple, Ranges: tl.tensor, first_row: tl.tensor, num_rows: tl.tensor, key_len: tl.tensor
) -> tuple:
    """For each of several tiles, the keys `[begin, end)` that some of its rows see. Rows are counted in all of q."""
    first_token = first_row // job.group
    count = tl.where(num_rows > 0, (first_row + num_rows - 1) // job.group - first_token + 1, 0)
    begin, end = key_len, key_len * 0
    for done in range(0, tl.max(count, 0), _TOKENS_AT_ONCE):
        token = done + tl.arange(0, _TOKENS_AT_ONCE)[None, :]
        first, stop = load_ranges(Ranges, first_token[:, None] + token, token < count[:, None], 0, key_len[:, None])
        begin = tl.minimum(begin, tl.min(tl.where(first < stop, first, key_len[:, None]), 1))
        end = tl.maximum(end, tl.max(tl.where(first < stop, stop, 0), 1))
    return tl.minimum(begin, end), end


@triton.jit
def keys_in_reach(job: tl.tuple, row: tl.tensor, num_rows: tl.tensor, context: tl.tensor, key_len: tl.tensor) -> tuple:
    """The keys `[begin, end)` that some of these rows of a request may see. `job` has the mask, as run-time numbers."""
    first = context + tl.maximum(row // job.group - job.max_shift, 0)
    last = context + (row + num_rows - 1) // job.group + job.max_shift
    end = tl.maximum(stop_key(last, job.right, key_len), 0)
    return tl.minimum(first_key(first, job.left), end), end


@triton.jit
def keys_seen_by_all(piece: tl.tuple, first_base: tl.tensor, S: tl.constexpr) -> tuple:
    """The keys `[begin, end)` of a piece that every row sees. `first_base` is its first token's, in a tree, or None."""
    begin, end = piece.key_begin, piece.key_end
    if S.left is not None:
        last = (piece.first_row + piece.num_rows - 1) // S.group + piece.position_offset + S.max_shift
        begin = tl.maximum(piece.key_begin, first_key(last, S.left))
    if S.right is not None:
        end = stop_key(piece.first_row // S.group + piece.position_offset, S.right, piece.key_end)
    if first_base is not None:
        end = tl.minimum(first_base, piece.key_end)
    return begin, end


@triton.jit
def visible(positions: tl.tensor, start: tl.tensor, begin: tl.tensor, end: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Which keys of the block at `start` each row sees, in one comparison per bound and score."""
    keys = start + tl.arange(0, S.block_keys)[None, :]
    stop = tl.full([S.tile_rows], 0, tl.int32) + end
    if S.right is not None:
        stop = stop_key(positions, S.right, end)
    seen = keys < stop[:, None]
    if S.left is not None:
        seen &= keys >= tl.maximum(begin, first_key(positions, S.left))[:, None]
    return seen


@triton.jit
def visible_in_ranges(firsts: tl.tensor, stops: tl.tensor, start: tl.tensor, S: tl.constexpr) -> tl.tensor:
    keys = start + tl.arange(0, S.block_keys)[None, :]
    return (keys >= firsts[:, None]) & (keys < stops[:, None])


@triton.jit
def visible_in_bits(Words: tl.tensor, stops: tl.tensor, start: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`Words` is each row's start in `Mask.bits`, which holds at least the keys before its stop."""
    bit = start % 32 + tl.arange(0, S.block_keys)[None, :]
    word = tl.full([S.tile_rows, S.block_keys], 0, tl.int32)
    for i in tl.static_range((S.block_keys + 31) // 32):
        loaded = tl.load(Words + start // 32 + i, mask=start + 32 * i < stops, other=0)
        word = tl.where(bit // 32 == i, loaded[:, None], word)
    return (word >> (bit & 31)) & 1 == 1


@triton.jit
def visible_in_tree(
    Rows: tl.tensor, positions: tl.tensor, start: tl.tensor, begin: tl.tensor, end: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    keys = start + tl.arange(0, S.block_keys)[None, :]
    rows = tree_columns(Rows)
    bit = keys - tl.load(rows.base)[:, None]
    word = tl.where(bit < 32, tl.load(rows.low_bits)[:, None], tl.load(rows.high_bits)[:, None])
    earlier = bit < 0
    if S.left is not None:
        earlier &= keys >= first_key(positions, S.left)[:, None]
    return (keys >= begin) & (keys < end) & (earlier | (bit >= 0) & (bit < 64) & ((word >> (bit & 31)) & 1 == 1))
