"""The two consumers of a latent pool's wide tile, which take half of the output's columns each.

An output of 64 rows by 512 columns fills half of an SM's registers, so there is no room for a second subtile, nor
for two blocks of scores. The *leader* computes QKᵀ and the softmax, and hands P to the *follower* through shared
memory. Each then multiplies P by its half of the latents, which lie where QKᵀ has just read them.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels.epilogue import Epilogue
from jaxattn.backends.mosaic.kernels.fragments import FragmentLayout, store
from jaxattn.backends.mosaic.kernels.masks import zero_unowned_values
from jaxattn.backends.mosaic.kernels.memory import (
    Handover,
    KVStages,
    Pipeline,
    SharedMemory,
    transposed,
    unhoisted,
    wgmma_view,
)
from jaxattn.backends.mosaic.kernels.softmax import OnlineSoftmax, Scales, SoftmaxState
from jaxattn.backends.mosaic.kernels.spec import (
    MosaicSpec,
    Operands,
    Ref,
    Results,
    for_each_block,
    for_each_piece,
)
from jaxattn.backends.planning.schedule import Piece


def consume(spec: MosaicSpec, in_refs: Operands, out_refs: Results, smem: SharedMemory, consumer: jax.Array) -> None:
    """`consumer` is 0 for the leader and 1 for the follower."""
    assert smem.handover is not None
    mainloop = _LatentMainloop(spec, smem, smem.handover)
    scales = Scales.read(spec, in_refs)
    accumulators = [FragmentLayout(spec.tile).accumulator(mainloop.acc_width)] * mainloop.num_accs
    smem.q.release_all()
    smem.v.release_all()

    def finish(piece: Piece, state: SoftmaxState, out_parts: list[jax.Array], half: int) -> None:
        epilogue = Epilogue(spec, in_refs, out_refs, smem, piece, half, first_column=half * spec.v.width // 2)
        epilogue.store(state, out_parts, scales.value)
        # The output was staged where the queries lay, so the next queries must wait until it has been read.
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        smem.q.consumer_release(0)

    def lead(piece: Piece, stages: KVStages) -> KVStages:
        softmax = OnlineSoftmax.of(spec, in_refs, scales, piece)
        smem.q.consumer_wait(0)
        state, out_parts, stages = pl.run_scoped(functools.partial(mainloop.lead, softmax, stages), accumulators)
        finish(piece, state, out_parts, half=0)
        return stages

    def follow(piece: Piece, v_stage: jax.Array) -> jax.Array:
        state, out_parts, v_stage = pl.run_scoped(functools.partial(mainloop.follow, piece, v_stage), accumulators)
        finish(piece, state, out_parts, half=1)
        return v_stage

    @pl.when(consumer == 0)
    def _leader() -> None:
        smem.k.release_all()
        for_each_piece(in_refs, lead, KVStages.first())

    @pl.when(consumer == 1)
    def _follower() -> None:
        mainloop.handover.release_all()
        for_each_piece(in_refs, follow, jnp.int32(0))


@dataclasses.dataclass(frozen=True)
class _LatentMainloop:
    """The handover carries P and the rescaling of each block, and at the end of a piece the softmax's state."""

    spec: MosaicSpec
    smem: SharedMemory
    handover: Pipeline

    def lead(
        self, softmax: OnlineSoftmax, stages: KVStages, out_accs: list[Ref]
    ) -> tuple[SoftmaxState, list[jax.Array], KVStages]:
        spec, smem = self.spec, self.smem

        def step(start: jax.Array, carry: tuple[SoftmaxState, KVStages]) -> tuple[SoftmaxState, KVStages]:
            state, stages = carry
            state, weights, rescale = softmax.update(state, self._scores(stages, start), start)
            weights = weights.astype(spec.v_dtype)
            # For both halves. The follower reads its half only after the handover.
            whole_smem = smem.value_parts(spec, stages.v, spec.v.width)
            zero_unowned_values(spec, softmax.subtile, start, whole_smem, may_be_first=True)
            self._hand_over([rescale], weights)
            v_parts_smem = smem.value_parts(spec, stages.v, self.acc_width)
            self._add_pv(out_accs, rescale, weights, v_parts_smem[: self.num_accs])
            smem.v.consumer_release(stages.v)
            return state, KVStages(smem.k.next_stage(stages.k), smem.v.next_stage(stages.v))

        state, stages = for_each_block(spec, softmax.subtile, step, (softmax.initial_state(), stages))
        self._hand_over(list(state))
        return state, [plgpu.wgmma_accumulator_load(acc, wait_n=None) for acc in out_accs], stages

    def follow(
        self, piece: Piece, v_stage: jax.Array, out_accs: list[Ref]
    ) -> tuple[SoftmaxState, list[jax.Array], jax.Array]:
        spec, smem, handover = self.spec, self.smem, self.handover

        def step(_: jax.Array, v_stage: jax.Array) -> jax.Array:
            # The leader has seen the latents arrive, so its handover stands for their barrier too.
            handover.consumer_wait(0)
            v_parts_smem = smem.value_parts(spec, v_stage, self.acc_width)
            self._add_pv(out_accs, self._handed(0), self._buffers.weights, v_parts_smem[self.num_accs :])
            smem.v.consumer_release(v_stage)
            handover.consumer_release(0)
            return smem.v.next_stage(v_stage)

        v_stage = for_each_block(spec, piece, step, v_stage)
        handover.consumer_wait(0)
        state = SoftmaxState(self._handed(0), self._handed(1))
        handover.consumer_release(0)
        return state, [plgpu.wgmma_accumulator_load(acc, wait_n=None) for acc in out_accs], v_stage

    def _scores(self, stages: KVStages, start: jax.Array) -> jax.Array:
        spec, smem = self.spec, self.smem

        def multiply(scores_acc: Ref) -> jax.Array:
            for panel, k_smem in enumerate(smem.key_panels(spec, stages.k, unhoisted(stages.v, start))):
                plgpu.wgmma(scores_acc, wgmma_view(smem.q.buffer).at[unhoisted(panel, start)], transposed(k_smem))
            return plgpu.wgmma_accumulator_load(scores_acc, wait_n=0)

        smem.k.consumer_wait(stages.k)
        smem.v.consumer_wait(stages.v)
        scores = pl.run_scoped(multiply, FragmentLayout(spec.tile).accumulator(spec.tile.keys))
        smem.k.consumer_release(stages.k)
        return scores

    def _add_pv(self, out_accs: list[Ref], rescale: jax.Array, weights: Ref, v_parts_smem: list[Ref]) -> None:
        """`weights` is P, in registers or in shared memory."""
        rescale = FragmentLayout(self.spec.tile).broadcast_rows(rescale, self.acc_width)
        for acc in out_accs:
            acc[...] = plgpu.wgmma_accumulator_load(acc, wait_n=None) * rescale
        for acc, v_smem in zip(out_accs, v_parts_smem, strict=True):
            plgpu.wgmma(acc, weights, v_smem)
        plgpu.wgmma_wait(0)

    def _hand_over(self, per_row: list[jax.Array], weights: jax.Array | None = None) -> None:
        self.handover.producer_acquire(0)
        for i, values in enumerate(per_row):
            store(self._buffers.per_row.at[i], values, optimized=False)
        if weights is not None:
            self._buffers.weights[...] = weights
        self.handover.producer_commit(0, for_wgmma=weights is not None)

    def _handed(self, index: int) -> jax.Array:
        layout = FragmentLayout(self.spec.tile).per_row
        return plgpu.load(self._buffers.per_row.at[index], layout=layout, optimized=False)

    @property
    def _buffers(self) -> Handover:
        return self.handover.buffer

    @property
    def num_accs(self) -> int:
        """Of one consumer. With four warpgroups, ptxas refuses a wgmma of 256 columns."""
        return 2 if self.spec.pool.quantised else 1

    @property
    def acc_width(self) -> int:
        return self.spec.v.width // (2 * self.num_accs)
