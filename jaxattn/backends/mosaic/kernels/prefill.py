"""A compute warpgroup of the prefill kernel.

Two of them take turns at the tensor cores. In its turn, one issues QKᵀ for a block and PV for the block before, and it
computes the softmax while those and the other's products run.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels import work
from jaxattn.backends.mosaic.kernels.finish import finish
from jaxattn.backends.mosaic.kernels.frame import Frame
from jaxattn.backends.mosaic.kernels.rows import slab_of
from jaxattn.backends.mosaic.kernels.shared import Shared, in_panels, operand
from jaxattn.backends.mosaic.kernels.softmax import Scales, Softmax, State, clear_strays
from jaxattn.backends.mosaic.kernels.spec import Operands, Ref, Results, Spec
from jaxattn.backends.mosaic.kernels.work import Work
from jaxattn.backends.mosaic.tiles import PANEL

type _Slots = tuple[jax.Array, jax.Array]  # in the rings of K and V


class _Pending(NamedTuple):
    """A block whose softmax is done, and whose PV is not."""

    state: State
    weights: jax.Array
    decay: jax.Array
    k: jax.Array  # the slot of the next block's keys
    v: jax.Array  # the slot of this block's values


def prefill(spec: Spec, operands: Operands, results: Results, shared: Shared, seat: jax.Array) -> None:
    """`seat` is 0 for the warpgroup that leads, and 1 for the other."""
    player, scales = _Player(spec, shared, seat), Scales.read(spec, operands)

    def run_piece(piece: Work, slots: _Slots) -> _Slots:
        softmax = Softmax.of(spec, operands, scales, slab_of(spec, piece, seat))
        shared.q.wait(0)
        rest = functools.partial(player.other_blocks, softmax, player.first_block(softmax, *slots))
        state, sums, slots = pl.run_scoped(rest, [softmax.frame.accumulator(player.width)] * player.parts)
        finish(softmax, operands, results, shared, seat, state, sums)
        return slots

    for ring in shared.q, shared.k, shared.v:
        ring.open()
    pl.when(seat == 1)(player.pass_turn)
    work.for_each_piece(operands, run_piece, (jnp.int32(0), jnp.int32(0)))
    plgpu.wait_smem_to_gmem(0)


@dataclasses.dataclass(frozen=True)
class _Player:
    spec: Spec
    shared: Shared
    seat: jax.Array

    @property
    def parts(self) -> int:
        """How many accumulators a head takes. With four warpgroups, ptxas refuses a wgmma of 256 columns."""
        if in_panels(self.spec):
            return self.spec.panels
        return 2 if self.spec.pool.quantised and self.spec.pool.head_dim == 256 else 1

    @property
    def width(self) -> int:
        return self.spec.pool.head_dim // self.parts

    def take_turn(self) -> None:
        plgpu.barrier_wait(self.shared.turns.at[self.seat])

    def pass_turn(self) -> None:
        plgpu.barrier_arrive(self.shared.turns.at[1 - self.seat])

    def first_block(self, softmax: Softmax, k: jax.Array, v: jax.Array) -> _Pending:
        start = work.block_range(self.spec, softmax.slab)[0] * self.spec.tile.keys
        state, weights, decay = softmax.update(softmax.start(), self._scores(k), start)
        self.shared.v.wait(v)
        self._clear_strays(softmax.slab, start, v, first=True)
        return _Pending(state, weights.astype(self.spec.v_dtype), decay, self.shared.k.after(k), v)

    def other_blocks(self, softmax: Softmax, first: _Pending, sums: list[Ref]) -> tuple[State, list[jax.Array], _Slots]:
        values = self.shared.v

        def step(start: jax.Array, last: _Pending) -> _Pending:
            state, weights, decay = softmax.update(last.state, self._scores(last.k, sums, last), start)
            # ptxas moves a wait for wgmma as far up as it can. The branch in this wait keeps it below the softmax.
            values.wait(v := values.after(last.v))
            plgpu.wgmma_wait(0)
            values.release(last.v)
            weights = weights.astype(self.spec.v_dtype)
            self._clear_strays(softmax.slab, start, v, first=False)
            return _Pending(state, weights, decay, self.shared.k.after(last.k), v)

        last = work.for_each_block(self.spec, softmax.slab, step, first, skip=1)
        self.shared.q.release(0)
        self.take_turn()
        self._issue_values(sums, last)
        self.pass_turn()
        plgpu.wgmma_wait(0)
        values.release(last.v)
        totals = [plgpu.wgmma_accumulator_load(part, wait_n=None) for part in sums]
        return last.state, totals, (last.k, values.after(last.v))

    def _scores(self, slot: jax.Array, sums: Sequence[Ref] = (), last: _Pending | None = None) -> jax.Array:
        """One turn. It returns when QKᵀ is done, and leaves the last block's PV running."""
        spec, shared = self.spec, self.shared

        def multiply(scores: Ref) -> jax.Array:
            for panel, keys in enumerate(operand(spec, shared.k, slot, PANEL)):
                plgpu.wgmma(scores, shared.q.slots[0].at[self.seat * spec.panels + panel], keys.transpose((1, 0)))
            if last:
                self._issue_values(sums, last)
            self.pass_turn()
            return plgpu.wgmma_accumulator_load(scores, wait_n=len(sums))

        shared.k.wait(slot)
        self.take_turn()
        scores = pl.run_scoped(multiply, Frame(spec.tile).accumulator(spec.tile.keys))
        shared.k.release(slot)
        return scores

    def _issue_values(self, sums: Sequence[Ref], block: _Pending) -> None:
        decay = Frame(self.spec.tile).spread(block.decay, self.width)
        for part in sums:
            part[...] = plgpu.wgmma_accumulator_load(part, wait_n=None) * decay
        for part, values in zip(sums, operand(self.spec, self.shared.v, block.v, self.width), strict=True):
            plgpu.wgmma(part, block.weights, values)

    def _clear_strays(self, piece: Work, start: jax.Array, slot: jax.Array, *, first: bool) -> None:
        """The leader does it for both: the other multiplies by these values only after the leader's next turn."""
        values = operand(self.spec, self.shared.v, slot, self.width)
        pl.when(self.seat == 0)(lambda: clear_strays(self.spec, piece, start, values, may_begin=first))
