"""The one consumer of a narrow tile."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels.epilogue import Epilogue
from jaxattn.backends.mosaic.kernels.fragments import FragmentLayout
from jaxattn.backends.mosaic.kernels.masks import zero_unowned_values
from jaxattn.backends.mosaic.kernels.memory import KVStages, SharedMemory, transposed, unhoisted, wgmma_view
from jaxattn.backends.mosaic.kernels.softmax import OnlineSoftmax, Scales, SoftmaxState
from jaxattn.backends.mosaic.kernels.spec import (
    MosaicSpec,
    Operands,
    Ref,
    Results,
    for_each_block,
    for_each_piece,
)
from jaxattn.backends.mosaic.tiles import PANEL
from jaxattn.backends.planning.schedule import Piece


def consume(spec: MosaicSpec, in_refs: Operands, out_refs: Results, smem: SharedMemory) -> None:
    """Bandwidth limits it, so it makes no attempt to overlap its own steps."""
    scales = Scales.read(spec, in_refs)
    for pipeline in smem.q, smem.k, smem.v:
        pipeline.release_all()

    def run_piece(piece: Piece, carry: tuple[jax.Array, KVStages]) -> tuple[jax.Array, KVStages]:
        q_stage, stages = carry
        softmax = OnlineSoftmax.of(spec, in_refs, scales, piece)
        smem.q.consumer_wait(q_stage)
        state, out_parts, stages = pl.run_scoped(
            functools.partial(_mainloop, spec, smem, softmax, q_stage, stages),
            [FragmentLayout(spec.tile).accumulator(PANEL)] * spec.v_panels,
        )
        smem.q.consumer_release(q_stage)
        Epilogue(spec, in_refs, out_refs, smem, subtile=piece, consumer=0).store(state, out_parts, scales.value)
        return smem.q.next_stage(q_stage), stages

    for_each_piece(in_refs, run_piece, (jnp.int32(0), KVStages.first()))


def _mainloop(
    spec: MosaicSpec,
    smem: SharedMemory,
    softmax: OnlineSoftmax,
    q_stage: jax.Array,
    stages: KVStages,
    out_accs: list[Ref],
) -> tuple[SoftmaxState, list[jax.Array], KVStages]:
    """It multiplies transposes, so that the few query rows are a wgmma's columns: see `FragmentLayout`."""
    layout, latent = FragmentLayout(spec.tile), spec.pool.latent

    def step(start: jax.Array, carry: tuple[SoftmaxState, KVStages]) -> tuple[SoftmaxState, KVStages]:
        state, stages = carry
        q_at, v_at = (unhoisted(stage, start) if latent else stage for stage in (q_stage, stages.v))

        # Sᵀ = K Qᵀ
        def multiply(scores_acc: Ref) -> jax.Array:
            for panel, k_smem in enumerate(smem.key_panels(spec, stages.k, v_at if latent else None)):
                q_smem = wgmma_view(smem.q.buffer).at[q_at * spec.k_panels + panel]
                plgpu.wgmma(scores_acc, k_smem, transposed(q_smem))
            return plgpu.wgmma_accumulator_load(scores_acc, wait_n=0)

        smem.k.consumer_wait(stages.k)
        if latent:
            smem.v.consumer_wait(stages.v)
        scores = pl.run_scoped(multiply, layout.accumulator(spec.tile.keys))
        smem.k.consumer_release(stages.k)

        # Pᵀ is the right operand of the next product, and wgmma takes that only from shared memory.
        state, weights, rescale = softmax.update(state, scores, start)
        layout.store(smem.weights, weights.astype(spec.v_dtype))
        plgpu.commit_smem()

        # Oᵀ += Vᵀ Pᵀ, where each panel of V gives one wgmma its 64 rows.
        v_panels_smem = smem.value_parts(spec, v_at, PANEL)
        if not latent:
            smem.v.consumer_wait(stages.v)
        zero_unowned_values(spec, softmax.subtile, start, smem.value_parts(spec, v_at, spec.v.width), may_be_first=True)
        for acc in out_accs:
            acc[...] = plgpu.wgmma_accumulator_load(acc, wait_n=None) * layout.broadcast_rows(rescale, PANEL)
        for acc, v_smem in zip(out_accs, v_panels_smem, strict=True):
            plgpu.wgmma(acc, transposed(v_smem), transposed(smem.weights))
        plgpu.wgmma_wait(0)
        smem.v.consumer_release(stages.v)
        return state, KVStages(smem.k.next_stage(stages.k), smem.v.next_stage(stages.v))

    state, stages = for_each_block(spec, softmax.subtile, step, (softmax.initial_state(), stages))
    out_parts = [plgpu.wgmma_accumulator_load(acc, wait_n=None) for acc in out_accs]
    return state, out_parts, stages
