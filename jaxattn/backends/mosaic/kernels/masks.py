"""`core/masks.py` in Mosaic: which keys a subtile sees whole, and which each of its rows sees.

The schedule has already left out the keys that no row sees. Keys are compared by their index within the block at
`start`, so that the per-score side of each comparison is the same in every block.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels.fragments import FragmentLayout
from jaxattn.backends.mosaic.kernels.indexed import gather
from jaxattn.backends.mosaic.kernels.spec import MosaicSpec, Ref, quotient, remainder
from jaxattn.backends.mosaic.tiles import PANEL, WGMMA_ROWS
from jaxattn.backends.planning.schedule import Piece
from jaxattn.core.masks import TreeRow
from jaxattn.core.rules import MAX_TREE_TOKENS

_TREE_WIDTH = len(TreeRow._fields)
_TREE_COLUMN = TreeRow(*range(_TREE_WIDTH))
_RANGES_AT_ONCE = 8  # their loads are in flight together


@dataclasses.dataclass(frozen=True)
class SubtileMask:
    spec: MosaicSpec
    subtile: Piece
    tree_ref: Ref  # Mask.tree, flattened, or None
    ranges_ref: Ref  # Mask.ranges, likewise

    def keys_seen_by_all(self) -> tuple[jax.Array, jax.Array]:
        """The keys `[begin, end)` that every row sees. A block among them needs no mask."""
        spec, subtile, mask = self.spec, self.subtile, self.spec.mask
        if mask.ranged:
            return self._common_range()
        begin, end = subtile.key_begin, subtile.key_end
        if mask.left is not None:
            last_place = quotient(subtile.first_row + spec.subtile_rows - 1, spec.group) + subtile.position_offset
            begin = _first_key(last_place + mask.max_shift, mask.left, begin)
        if self.tree_ref is not None:
            end = jnp.minimum(end, self._first_base())
        elif mask.right is not None:
            first_place = quotient(subtile.first_row, spec.group) + subtile.position_offset
            end = _stop_key(first_place, mask.right, end)
        return begin, end

    def visible(self, start: jax.Array) -> jax.Array:
        """Whether each row sees each key of the block at `start`."""
        layout, subtile, mask, block_keys = self._layout, self.subtile, self.spec.mask, self.spec.tile.keys
        # `coarse < bound - fine` stands for `key < bound`, and never forms the sum.
        coarse, fine = layout.split_key_indices()
        if mask.ranged:
            first, stop = (layout.broadcast_rows(bound - start, block_keys) for bound in self._row_ranges())
            return (coarse >= first - fine) & (coarse < stop - fine)

        positions = self._row_positions()
        if mask.right is None or self.tree_ref is not None:
            before_end = coarse < subtile.key_end - start - fine
        else:
            stop = _stop_key(positions, mask.right, subtile.key_end) - start
            before_end = coarse < layout.broadcast_rows(stop, block_keys) - fine

        in_window = None
        if mask.left is not None:
            first = _first_key(positions, mask.left, subtile.key_begin) - start
            in_window = coarse >= layout.broadcast_rows(first, block_keys) - fine

        if self.tree_ref is None:
            return before_end if in_window is None else before_end & in_window

        base = layout.broadcast_rows(self._tree_column(_TREE_COLUMN.base), block_keys)
        low_bits = layout.broadcast_rows(self._tree_column(_TREE_COLUMN.low_bits), block_keys)
        high_bits = layout.broadcast_rows(self._tree_column(_TREE_COLUMN.high_bits), block_keys)
        bit = coarse + (fine + start - base)
        has_bit = (bit >= 0) & (bit < MAX_TREE_TOKENS)
        word = jnp.where(bit < 32, low_bits, high_bits)
        seen_in_tree = has_bit & (((word >> (bit & 31)) & 1) == 1)
        seen_before_tree = bit < 0
        if in_window is not None:  # the tree's bits have the window in them already
            seen_before_tree &= in_window
        return before_end & (seen_in_tree | seen_before_tree)

    def distances(self, start: jax.Array) -> jax.Array:
        """For ALiBi: how far each row's position is from that of each key of the block at `start`, as float32."""
        layout = self._layout
        coarse, fine = layout.split_key_indices()
        rows = layout.broadcast_rows(self._row_positions() - start, self.spec.tile.keys) - fine
        keys = coarse
        if self.tree_ref is not None:  # a key's position is not its index, so it does not split
            rows += fine
            keys = layout.broadcast_keys(self._key_positions_in_tree(start))
        return jnp.abs(rows.astype(jnp.float32) - keys.astype(jnp.float32))

    @property
    def _layout(self) -> FragmentLayout:
        return FragmentLayout(self.spec.tile)

    def _common_range(self) -> tuple[jax.Array, jax.Array]:
        """Every thread reads every token's range, which spares the warps a reduction through shared memory."""
        spec, subtile = self.spec, self.subtile
        first_token = quotient(subtile.first_row, spec.group)
        last_token = jnp.minimum(quotient(subtile.first_row + subtile.num_rows - 1, spec.group), self._last_ranged)
        at_once = min(max(spec.subtile_rows // spec.group, 1), _RANGES_AT_ONCE)

        def narrow(step: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            begin, end = bounds
            for i in range(at_once):
                token = jnp.minimum(first_token + step * at_once + i, last_token)
                begin = jnp.maximum(begin, self.ranges_ref[2 * token])
                end = jnp.minimum(end, self.ranges_ref[2 * token + 1])
            return begin, end

        steps = quotient(jnp.maximum(last_token - first_token, 0), at_once) + 1
        begin, end = lax.fori_loop(jnp.int32(0), steps, narrow, (subtile.key_begin, subtile.key_end))
        return begin, jnp.maximum(end, 0)

    def _row_ranges(self) -> list[jax.Array]:
        """Each row's first key and its stop, within the piece's keys."""
        tokens = jnp.minimum(self._row_tokens(), self._last_ranged)
        bounds = [gather(self.ranges_ref, 2 * tokens + column, self._layout.per_row) for column in (0, 1)]
        return [jnp.minimum(jnp.maximum(bound, self.subtile.key_begin), self.subtile.key_end) for bound in bounds]

    @property
    def _last_ranged(self) -> int:
        """The last token that has a range. A subtile's spare rows may lie past it."""
        return self.ranges_ref.size // 2 - 1

    def _row_positions(self) -> jax.Array:
        if self.tree_ref is None:
            return self._row_tokens() + self.subtile.position_offset
        return self._tree_column(_TREE_COLUMN.position)

    def _row_tokens(self) -> jax.Array:
        """Each row's index in q."""
        return quotient(self.subtile.first_row + self._layout.row_indices(), self.spec.group)

    def _key_positions_in_tree(self, start: jax.Array) -> jax.Array:
        """Less `start`. The keys from the base on are new tokens, which have positions of their own."""
        keys = self._layout.key_indices()
        base = self._first_base()
        tokens = jnp.maximum(keys + (start - self.subtile.position_offset), 0)
        before_tree = keys < base - start
        positions = self._gather_tree(tokens, _TREE_COLUMN.position, self._layout.per_key)
        return jnp.where(before_tree, keys, positions - start)

    def _first_base(self) -> jax.Array:
        first_token = quotient(self.subtile.first_row, self.spec.group)
        return self.tree_ref[self._tree_index(first_token, _TREE_COLUMN.base)]

    def _tree_column(self, column: int) -> jax.Array:
        """One field of each row's `TreeRow`."""
        return self._gather_tree(self._row_tokens(), column, self._layout.per_row)

    def _gather_tree(self, tokens: jax.Array, column: int, layout: Any) -> jax.Array:
        return gather(self.tree_ref, self._tree_index(tokens, column), layout)

    def _tree_index(self, token: jax.Array, column: int) -> jax.Array:
        """A subtile's spare rows may lie past the last token, so the token is clamped."""
        last_token = self.tree_ref.size // _TREE_WIDTH - 1
        return jnp.minimum(token, last_token) * _TREE_WIDTH + column


def _first_key(position: jax.Array, left: int, begin: jax.Array) -> jax.Array:
    """The first key of the window at a position, and at least `begin`."""
    return jnp.maximum(begin, jnp.maximum(position, left) - left)


def _stop_key(position: jax.Array, right: int, end: jax.Array) -> jax.Array:
    """One past the window's last key, and at most `end`. In this order nothing overflows."""
    return position + 1 + jnp.minimum(right, end - 1 - position)


def zero_unowned_values(
    spec: MosaicSpec, piece: Piece, start: jax.Array, v_parts_smem: list[Ref], *, may_be_first: bool
) -> None:
    """The mask's counterpart for V: zero the values that lie outside the piece but came in a box with its own.

    Their weight is 0, but they may be NaN. Only a box that an end of the piece cuts can hold any, and only the piece's
    first block can hold its beginning.
    """
    begin, end = piece.key_begin - start, piece.key_end - start

    def zero_around(edge: jax.Array) -> None:
        """It rewrites the aligned run of 64 keys that holds the edge, and so the edge's whole box."""
        first = pl.multiple_of(edge & ~(WGMMA_ROWS - 1), WGMMA_ROWS)
        keys = first + plgpu.broadcasted_iota(jnp.int32, (WGMMA_ROWS, PANEL), 0, layout=plgpu.Layout.WGMMA)

        def zero_panel(part_smem: Ref, panel: jax.Array | int) -> None:
            v_smem = part_smem.at[pl.ds(first, WGMMA_ROWS), pl.ds(panel * PANEL, PANEL)]
            owned = (keys >= begin) & (keys < end)
            v_smem[...] = jnp.where(owned, v_smem[...], jnp.zeros((), v_smem.dtype))

        for part_smem in v_parts_smem:
            panels = part_smem.shape[1] // PANEL
            if spec.pool.latent:  # unrolled, its eight panels would take registers that the mainloop needs
                pl.loop(0, panels)(functools.partial(zero_panel, part_smem))
            else:
                for panel in range(panels):
                    zero_panel(part_smem, panel)
        if not spec.tile.splits_columns:  # there the handover of P follows, with its own fence
            plgpu.commit_smem()  # wgmma sees these stores only after a fence

    edges = [begin, end] if may_be_first and spec.mask.bounded_left else [end]
    for edge in edges:
        in_block = edge.astype(jnp.uint32) < spec.tile.keys
        cuts_a_box = remainder(edge, spec.box_keys) != 0
        pl.when(in_block & cuts_a_box)(functools.partial(zero_around, edge))
