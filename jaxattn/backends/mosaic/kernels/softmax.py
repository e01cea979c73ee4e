"""The online softmax of one slab, block by block. Scores are in base 2."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels import work
from jaxattn.backends.mosaic.kernels.frame import Frame
from jaxattn.backends.mosaic.kernels.indexed import gather
from jaxattn.backends.mosaic.kernels.spec import Operands, Ref, Spec
from jaxattn.backends.mosaic.kernels.work import Work
from jaxattn.backends.mosaic.tiles import PANEL, WGMMA_ROWS

LOG2_E = math.log2(math.e)
_NO_MAXIMUM = -1e30  # finite, so that a row which has seen no key never computes inf - inf


class Scales(NamedTuple):
    score: jax.Array
    sign: jax.Array | None  # of the scale that was given, where `score` has been made positive
    value: jax.Array

    @classmethod
    def read(cls, spec: Spec, operands: Operands) -> Self:
        layer, _ = work.locate_layer(spec, operands)
        k_scale, v_scale = (ref[layer if ref.size > 1 else 0] for ref in (operands.k_scale, operands.v_scale))
        scale = operands.scale[0] * k_scale * LOG2_E
        if spec.soft_cap is not None or operands.slopes is not None:
            return cls(scale, None, v_scale)
        # Masking with -inf, and taking the maximum before scaling, both need a positive scale. Any other sends each
        # block down the masked path, which applies the sign.
        one = jnp.float32(1)
        sign = jnp.where(scale > 0, one, jnp.where(scale < 0, -one, jnp.float32(0)))
        return cls(jnp.where(scale == 0, one, scale * sign), sign, v_scale)


class State(NamedTuple):
    top: jax.Array  # each row's largest score so far
    total: jax.Array  # and its sum of weights, relative to that


@dataclasses.dataclass(frozen=True)
class Softmax:
    spec: Spec
    scales: Scales
    slab: Work
    slopes: jax.Array | None
    tree: Ref | None
    shared_begin: jax.Array  # every row sees the keys from here to `shared_end`, so those need no mask
    shared_end: jax.Array

    @classmethod
    def of(cls, spec: Spec, operands: Operands, scales: Scales, slab: Work) -> Self:
        begin, end, (left, right) = slab.key_begin, slab.key_end, (spec.mask.left, spec.mask.right)
        if left is not None:
            last = work.quotient(slab.first_row + spec.slab_rows - 1, spec.group) + slab.position_offset
            begin = _first_key(last + spec.mask.max_shift, left, begin)
        if operands.tree is not None:
            end = jnp.minimum(end, operands.tree[_node(operands.tree, work.quotient(slab.first_row, spec.group))])
        elif right is not None:
            end = _stop_key(work.quotient(slab.first_row, spec.group) + slab.position_offset, right, end)
        if scales.sign is not None:
            end = jnp.where(scales.sign > 0, end, jnp.int32(0))
        if (q_scale := operands.q_scale) is not None:
            index = slab.request * spec.pool.num_kv_heads + slab.kv_head if q_scale.size > 1 else 0
            scales = scales._replace(score=scales.score * q_scale[index])
        slopes = None
        if operands.slopes is not None:
            heads = spec.group * spec.pool.num_kv_heads
            first = slab.request * heads if operands.slopes.size > heads else 0
            slopes = gather(operands.slopes, first + query_heads(spec, slab), Frame(spec.tile).row_layout) * LOG2_E
        return cls(spec, scales, slab, slopes, operands.tree, begin, end)

    @property
    def frame(self) -> Frame:
        return Frame(self.spec.tile)

    def start(self) -> State:
        return State(self.frame.per_row(_NO_MAXIMUM), self.frame.per_row(0))

    def update(self, state: State, scores: jax.Array, start: jax.Array) -> tuple[State, jax.Array, jax.Array]:
        """Take in the block at `start`. Also returns its weights, and the decay of each row's earlier ones."""
        frame, cap, keys = self.frame, self.spec.soft_cap, self.spec.tile.keys
        # The scale stays apart from the scores where it can, to share an FMA with the subtraction of the maximum.
        scale: jax.Array | float = self.scales.score
        if cap is not None:
            scores, scale = _tanh(scores * (scale * (1 / (cap * LOG2_E))), precise=cap > 256), cap * LOG2_E
        if self.slopes is not None:
            coarse, fine = frame.key_numbers()
            here = frame.spread(self._positions() - start, keys) - fine
            if self.tree is not None:
                here, coarse = here + fine, frame.per_key(functools.partial(self._key_positions, start))
            distance = jnp.abs(here.astype(jnp.float32) - coarse.astype(jnp.float32))
            scores, scale = scores * scale - frame.spread(self.slopes, keys) * distance, 1.0
        at_edge = self.shared_end - start < keys
        if self.spec.mask.left is not None:
            at_edge |= start < self.shared_begin
        scores = lax.cond(at_edge, functools.partial(self._mask, start), lambda scores: scores, scores)

        top = jnp.maximum(state.top, scores.max(axis=frame.axis) * scale)
        weights, decay = jnp.exp2(scores * scale - frame.spread(top, keys)), jnp.exp2(state.top - top)
        return State(top, state.total * decay + weights.sum(axis=frame.axis)), weights, decay

    def _positions(self) -> jax.Array:
        return self._tokens() + self.slab.position_offset if self.tree is None else self._of_nodes(1)

    def _tokens(self) -> jax.Array:
        return work.quotient(self.slab.first_row + self.frame.row_numbers(), self.spec.group)

    def _of_nodes(self, column: int) -> jax.Array:
        return gather(self.tree, _node(self.tree, self._tokens()) + column, self.frame.row_layout)

    def _key_positions(self, start: jax.Array, numbers: jax.Array, layout: Any) -> jax.Array:
        """Less `start`. A tree's new tokens have positions of their own."""
        assert self.tree is not None
        base = self.tree[_node(self.tree, work.quotient(self.slab.first_row, self.spec.group))]
        tokens = jnp.maximum(numbers + (start - self.slab.position_offset), 0)
        return jnp.where(
            numbers < base - start, numbers, gather(self.tree, _node(self.tree, tokens) + 1, layout) - start
        )

    def _mask(self, start: jax.Array, scores: jax.Array) -> jax.Array:
        frame, slab, window, count = self.frame, self.slab, self.spec.mask, self.spec.tile.keys
        (coarse, fine), positions = frame.key_numbers(), self._positions()
        if window.right is None or self.tree is not None:
            visible = coarse < slab.key_end - start - fine
        else:
            visible = coarse < frame.spread(_stop_key(positions, window.right, slab.key_end) - start, count) - fine
        reached = None
        if window.left is not None:
            reached = coarse >= frame.spread(_first_key(positions, window.left, slab.key_begin) - start, count) - fine
        if self.tree is not None:
            # The bits have the window in them already.
            base, low, high = (frame.spread(self._of_nodes(column), count) for column in (0, 2, 3))
            bit = coarse + (fine + start - base)
            chosen = (bit >= 0) & (bit < 64) & (jnp.where(bit < 32, low, high) >> (bit & 31) & 1 == 1)
            visible &= chosen | (bit < 0 if reached is None else (bit < 0) & reached)
        elif reached is not None:
            visible &= reached
        return jnp.where(visible, scores if self.scales.sign is None else scores * self.scales.sign, -jnp.inf)


def query_heads(spec: Spec, slab: Work) -> jax.Array:
    return slab.kv_head * spec.group + work.remainder(slab.first_row + Frame(spec.tile).row_numbers(), spec.group)


def clear_strays(spec: Spec, piece: Work, start: jax.Array, values: list[Ref], *, may_begin: bool = True) -> None:
    """Zero the values that came in a box with the piece's own. Their weight is 0, but they may be NaN."""
    begin, end = piece.key_begin - start, piece.key_end - start

    def clear(edge: jax.Array) -> None:
        first = pl.multiple_of(edge & -WGMMA_ROWS, WGMMA_ROWS)
        keys = first + plgpu.broadcasted_iota(jnp.int32, (WGMMA_ROWS, PANEL), 0, layout=plgpu.Layout.WGMMA)
        for part in values:
            for column in range(0, part.shape[1], PANEL):
                ref = part.at[pl.ds(first, WGMMA_ROWS), pl.ds(column, PANEL)]
                ref[...] = jnp.where((keys >= begin) & (keys < end), ref[...], jnp.zeros((), ref.dtype))
        plgpu.commit_smem()

    for edge in (begin, end) if may_begin and spec.mask.left is not None else (end,):
        inside = edge.astype(jnp.uint32) < spec.tile.keys
        pl.when(inside & (work.remainder(edge, spec.box_keys) != 0))(functools.partial(clear, edge))


def _node(tree: Ref, token: jax.Array) -> jax.Array:
    """Where a token's row of the tree starts. A slab's spare rows may lie past the last token."""
    return jnp.minimum(token, tree.size // 4 - 1) * 4


def _first_key(position: jax.Array, left: int, begin: jax.Array) -> jax.Array:
    return jnp.maximum(begin, jnp.maximum(position, left) - left)


def _stop_key(position: jax.Array, right: int, end: jax.Array) -> jax.Array:
    return position + 1 + jnp.minimum(right, end - 1 - position)


def _tanh(x: jax.Array, *, precise: bool) -> jax.Array:
    """The hardware's tanh is good to 11 bits only, and the cap multiplies its error."""
    y = 1 - 2 / (jnp.exp2(x * (2 * LOG2_E)) + 1)
    if precise:  # near zero that form cancels, and the series is better
        square = x * x
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        y = jnp.where(square < 0.09, series, y)
    return y
