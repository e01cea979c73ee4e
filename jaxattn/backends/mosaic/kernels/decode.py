"""The compute warpgroup of the decode kernel. It works on transposes: Sᵀ = K Qᵀ and Oᵀ = Vᵀ Pᵀ."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels import work
from jaxattn.backends.mosaic.kernels.finish import finish
from jaxattn.backends.mosaic.kernels.frame import Frame
from jaxattn.backends.mosaic.kernels.shared import Shared, operand
from jaxattn.backends.mosaic.kernels.softmax import Scales, Softmax, State, clear_strays
from jaxattn.backends.mosaic.kernels.spec import Operands, Ref, Results, Spec
from jaxattn.backends.mosaic.kernels.work import Work
from jaxattn.backends.mosaic.tiles import PANEL

type _Slots = tuple[jax.Array, jax.Array]  # in the rings of K and V


def decode(spec: Spec, operands: Operands, results: Results, shared: Shared) -> None:
    frame, scales = Frame(spec.tile), Scales.read(spec, operands)

    def run_piece(piece: Work, cursors: tuple[jax.Array, _Slots]) -> tuple[jax.Array, _Slots]:
        (q, slots), softmax = cursors, Softmax.of(spec, operands, scales, piece)

        def multiply_keys(slot: jax.Array, scores: Ref) -> jax.Array:
            for panel, keys in enumerate(operand(spec, shared.k, slot, PANEL)):
                plgpu.wgmma(scores, keys, _transposed(shared.q.slots[0].at[q * spec.panels + panel]))
            return plgpu.wgmma_accumulator_load(scores, wait_n=0)

        def accumulate(*sums: Ref) -> tuple[State, list[jax.Array], _Slots]:
            def step(start: jax.Array, carry: tuple[State, _Slots]) -> tuple[State, _Slots]:
                state, (k, v) = carry
                shared.k.wait(k)
                scores = pl.run_scoped(lambda ref: multiply_keys(k, ref), frame.accumulator(spec.tile.keys))
                shared.k.release(k)
                state, weights, decay = softmax.update(state, scores, start)
                frame.store(shared.weights, weights.astype(spec.v_dtype))
                plgpu.commit_smem()

                values = operand(spec, shared.v, v, PANEL)
                shared.v.wait(v)
                clear_strays(spec, piece, start, values)
                for part in sums:
                    part[...] = plgpu.wgmma_accumulator_load(part, wait_n=None) * frame.spread(decay, PANEL)
                for part, panel in zip(sums, values, strict=True):
                    plgpu.wgmma(part, _transposed(panel), _transposed(shared.weights))
                plgpu.wgmma_wait(0)
                shared.v.release(v)
                return state, (shared.k.after(k), shared.v.after(v))

            state, after = work.for_each_block(spec, piece, step, (softmax.start(), slots))
            return state, [plgpu.wgmma_accumulator_load(part, wait_n=None) for part in sums], after

        shared.q.wait(q)
        state, totals, after = pl.run_scoped(accumulate, *[frame.accumulator(PANEL)] * spec.panels)
        shared.q.release(q)
        finish(softmax, operands, results, shared, 0, state, totals)
        return shared.q.after(q), after

    for ring in shared.q, shared.k, shared.v:
        ring.open()
    work.for_each_piece(operands, run_piece, (jnp.int32(0), (jnp.int32(0), jnp.int32(0))))
    plgpu.wait_smem_to_gmem(0)


def _transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))
