"""A compute warpgroup of the prefill kernel.

Two of them take turns at the tensor cores. In its turn, one issues QKᵀ for a block and PV for the block before, and it
computes the softmax while those and the other's products run.
"""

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
type _Carry = tuple[State, jax.Array, jax.Array, _Slots]


def prefill(spec: Spec, operands: Operands, results: Results, shared: Shared, seat: jax.Array) -> None:
    """`seat` is 0 for the warpgroup that leads, and 1 for the other."""
    frame, scales, turns = Frame(spec.tile), Scales.read(spec, operands), shared.turns
    assert turns is not None
    width = PANEL if in_panels(spec) else spec.pool.head_dim
    parts = spec.pool.head_dim // width

    def take_turn() -> None:
        plgpu.barrier_wait(turns.at[seat])

    def pass_turn() -> None:
        plgpu.barrier_arrive(turns.at[1 - seat])

    def issue_scores(scores: Ref, slot: jax.Array) -> None:
        shared.k.wait(slot)
        take_turn()
        for panel, keys in enumerate(operand(spec, shared.k, slot, PANEL)):
            plgpu.wgmma(scores, shared.q.slots[0].at[seat * spec.panels + panel], keys.transpose((1, 0)))

    def issue_values(sums: tuple[Ref, ...], weights: jax.Array, decay: jax.Array, slot: jax.Array) -> None:
        for part, values in zip(sums, operand(spec, shared.v, slot, width), strict=True):
            part[...] = plgpu.wgmma_accumulator_load(part, wait_n=None) * frame.spread(decay, width)
            plgpu.wgmma(part, weights, values)

    def clear(piece: Work, start: jax.Array, slot: jax.Array) -> None:
        # The other warpgroup multiplies by these values only after the leader's next turn.
        pl.when(seat == 0)(lambda: clear_strays(spec, piece, start, operand(spec, shared.v, slot, width)))

    def run_piece(piece: Work, slots: _Slots) -> _Slots:
        softmax = Softmax.of(spec, operands, scales, slab_of(spec, piece, seat))

        def first_block(scores: Ref) -> _Carry:
            start, (k, v) = work.block_range(spec, piece)[0] * spec.tile.keys, slots
            shared.q.wait(0)
            issue_scores(scores, k)
            pass_turn()
            block = plgpu.wgmma_accumulator_load(scores, wait_n=0)
            shared.k.release(k)
            state, weights, decay = softmax.update(softmax.start(), block, start)
            weights = weights.astype(spec.v_dtype)
            shared.v.wait(v)
            clear(piece, start, v)
            return state, weights, decay, (shared.k.after(k), v)

        def accumulate(carry: _Carry, *sums: Ref) -> tuple[State, list[jax.Array], _Slots]:
            def next_block(start: jax.Array, carry: _Carry, scores: Ref) -> _Carry:
                state, weights, decay, (k, v) = carry
                issue_scores(scores, k)
                issue_values(sums, weights, decay, v)
                pass_turn()
                block = plgpu.wgmma_accumulator_load(scores, wait_n=parts)
                shared.k.release(k)
                state, weights, decay = softmax.update(state, block, start)
                # ptxas moves a wait for wgmma as far up as it can. The branch in this wait keeps it below the softmax.
                shared.v.wait(next_v := shared.v.after(v))
                plgpu.wgmma_wait(0)
                shared.v.release(v)
                weights = weights.astype(spec.v_dtype)
                clear(piece, start, next_v)
                return state, weights, decay, (shared.k.after(k), next_v)

            def step(start: jax.Array, carry: _Carry) -> _Carry:
                return pl.run_scoped(lambda ref: next_block(start, carry, ref), frame.accumulator(spec.tile.keys))

            state, weights, decay, (k, v) = work.for_each_block(spec, piece, step, carry, skip=1)
            shared.q.release(0)
            take_turn()
            issue_values(sums, weights, decay, v)
            pass_turn()
            totals = [plgpu.wgmma_accumulator_load(part, wait_n=0) for part in sums]
            shared.v.release(v)
            return state, totals, (k, shared.v.after(v))

        carry = pl.run_scoped(first_block, frame.accumulator(spec.tile.keys))
        state, totals, after = pl.run_scoped(
            lambda *sums: accumulate(carry, *sums), *[frame.accumulator(width)] * parts
        )
        finish(softmax, operands, results, shared, seat, state, totals)
        return after

    for ring in shared.q, shared.k, shared.v:
        ring.open()
    pl.when(seat == 1)(pass_turn)
    work.for_each_piece(operands, run_piece, (jnp.int32(0), jnp.int32(0)))
    plgpu.wait_smem_to_gmem(0)
