"""The online softmax of one subtile, block by block. Scores are in base 2, as the hardware's exponential is."""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.backends.mosaic.kernels.fragments import FragmentLayout
from jaxattn.backends.mosaic.kernels.indexed import gather
from jaxattn.backends.mosaic.kernels.masks import SubtileMask
from jaxattn.backends.mosaic.kernels.spec import MosaicSpec, Operands, locate_layer, remainder
from jaxattn.backends.planning.schedule import Piece

LOG2_E = math.log2(math.e)
_NO_MAXIMUM = -1e30  # finite, so that a row which has seen no key never computes inf - inf


class SoftmaxState(NamedTuple):
    row_max: jax.Array  # each row's largest score so far
    row_sum: jax.Array  # and its sum of weights, relative to that


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnlineSoftmax:
    """What stays the same over a subtile's blocks. The mainloop carries the `SoftmaxState`."""

    spec: MosaicSpec
    subtile: Piece
    mask: SubtileMask
    unmasked_begin: jax.Array  # a block that lies between these two keys skips the mask
    unmasked_end: jax.Array
    scale: jax.Array
    sign: jax.Array | None  # see `Scales`
    slopes: jax.Array | None  # ALiBi's, for each row

    @classmethod
    def of(cls, spec: MosaicSpec, in_refs: Operands, scales: "Scales", subtile: Piece) -> Self:
        mask = SubtileMask(spec, subtile, in_refs.tree, in_refs.ranges)
        begin, end = mask.keys_seen_by_all()
        if scales.sign is not None:
            end = jnp.where(scales.sign > 0, end, jnp.int32(0))

        scale = scales.score
        if in_refs.q_scale is not None:
            per_request = in_refs.q_scale.size > 1
            index = subtile.request * spec.pool.num_kv_heads + subtile.kv_head if per_request else 0
            scale *= in_refs.q_scale[index]

        slopes = None
        if in_refs.slopes is not None:
            per_request = in_refs.slopes.size > spec.num_heads
            first = subtile.request * spec.num_heads if per_request else 0
            slopes = gather(in_refs.slopes, first + query_heads(spec, subtile), FragmentLayout(spec.tile).per_row)
            slopes *= LOG2_E

        return cls(
            spec=spec,
            subtile=subtile,
            mask=mask,
            unmasked_begin=begin,
            unmasked_end=end,
            scale=scale,
            sign=scales.sign,
            slopes=slopes,
        )

    def initial_state(self) -> SoftmaxState:
        layout = FragmentLayout(self.spec.tile)
        return SoftmaxState(row_max=layout.fill_rows(_NO_MAXIMUM), row_sum=layout.fill_rows(0))

    def update(
        self, state: SoftmaxState, scores: jax.Array, start: jax.Array
    ) -> tuple[SoftmaxState, jax.Array, jax.Array]:
        """Take in QKᵀ of the block at `start`. Returns the new state, P, and what rescales the output so far."""
        layout, block_keys = FragmentLayout(self.spec.tile), self.spec.tile.keys
        scores, scale = self._cap_and_bias(scores, start)
        scores = self._mask_at_edges(scores, start)

        row_max = jnp.maximum(state.row_max, scores.max(axis=layout.column_axis) * scale)
        weights = jnp.exp2(scores * scale - layout.broadcast_rows(row_max, block_keys))
        rescale = jnp.exp2(state.row_max - row_max)
        row_sum = state.row_sum * rescale + weights.sum(axis=layout.column_axis)
        return SoftmaxState(row_max, row_sum), weights, rescale

    def _cap_and_bias(self, scores: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        """The scores, and a scale that they still lack. Kept apart, it shares an FMA with subtracting the maximum."""
        scale: jax.Array | float = self.scale
        cap = self.spec.soft_cap
        if cap is not None:
            scores = _tanh(scores * (scale * (1 / (cap * LOG2_E))), precise=cap > 256)
            scale = cap * LOG2_E
        if self.slopes is not None:
            layout = FragmentLayout(self.spec.tile)
            distances = self.mask.distances(start)
            scores = scores * scale - layout.broadcast_rows(self.slopes, self.spec.tile.keys) * distances
            scale = 1.0
        return scores, scale

    def _mask_at_edges(self, scores: jax.Array, start: jax.Array) -> jax.Array:
        """Most blocks are seen whole, and branch past the mask. The whole warpgroup takes the same branch."""

        def masked(scores: jax.Array) -> jax.Array:
            visible = self.mask.visible(start)
            if self.sign is not None:
                scores *= self.sign
            return jnp.where(visible, scores, -jnp.inf)

        at_edge = self.unmasked_end - start < self.spec.tile.keys
        if self.spec.mask.bounded_left:
            at_edge |= start < self.unmasked_begin
        return lax.cond(at_edge, masked, lambda scores: scores, scores)


class Scales(NamedTuple):
    """The scales that hold for the whole launch.

    Masking with -inf, and taking the maximum before scaling, both need a positive scale. So where the scale is applied
    last, `score` is made positive and `sign` has what it lost. A sign other than 1 sends every block through the mask,
    which applies it.
    """

    score: jax.Array  # the softmax's scale and K's, in base 2
    sign: jax.Array | None
    value: jax.Array  # V's

    @classmethod
    def read(cls, spec: MosaicSpec, in_refs: Operands) -> Self:
        layer, _ = locate_layer(spec, in_refs)
        k_scale = in_refs.k_scale[layer if in_refs.k_scale.size > 1 else 0]
        v_scale = in_refs.v_scale[layer if in_refs.v_scale.size > 1 else 0]
        scale = in_refs.scale[0] * k_scale * LOG2_E
        if spec.soft_cap is not None or in_refs.slopes is not None:  # these apply the scale before the mask
            return cls(score=scale, sign=None, value=v_scale)
        one = jnp.float32(1)
        sign = jnp.where(scale > 0, one, jnp.where(scale < 0, -one, jnp.float32(0)))
        return cls(score=jnp.where(scale == 0, one, scale * sign), sign=sign, value=v_scale)


def query_heads(spec: MosaicSpec, subtile: Piece) -> jax.Array:
    """Each row's index among all the query heads."""
    first_head = subtile.kv_head * spec.group
    rows = subtile.first_row + FragmentLayout(spec.tile).row_indices()
    return first_head + remainder(rows, spec.group)


def _tanh(x: jax.Array, *, precise: bool) -> jax.Array:
    """The hardware's tanh is good to 11 bits only, and the cap multiplies its error."""
    y = 1 - 2 / (jnp.exp2(x * (2 * LOG2_E)) + 1)
    if precise:  # near zero that form cancels, and the series is better
        square = x * x
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        y = jnp.where(square < 0.09, series, y)
    return y
