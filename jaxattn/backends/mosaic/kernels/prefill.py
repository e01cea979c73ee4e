"""The two consumers of a tile of 128 rows, which take half of the rows each."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels.epilogue import Epilogue
from jaxattn.backends.mosaic.kernels.fragments import FragmentLayout
from jaxattn.backends.mosaic.kernels.masks import zero_unowned_values
from jaxattn.backends.mosaic.kernels.memory import KVStages, SharedMemory, transposed, wgmma_view
from jaxattn.backends.mosaic.kernels.softmax import OnlineSoftmax, Scales, SoftmaxState
from jaxattn.backends.mosaic.kernels.spec import (
    MosaicSpec,
    Operands,
    Ref,
    Results,
    block_range,
    for_each_block,
    for_each_piece,
    subtile_of,
)
from jaxattn.backends.planning.schedule import Piece


def consume(spec: MosaicSpec, in_refs: Operands, out_refs: Results, smem: SharedMemory, consumer: jax.Array) -> None:
    """One of the two consumers of a wide tile. `consumer` is 0 or 1."""
    mainloop = _PrefillMainloop(spec, smem, consumer)
    scales = Scales.read(spec, in_refs)
    for pipeline in smem.q, smem.k, smem.v:
        pipeline.release_all()
    pl.when(consumer == 1)(mainloop.pass_turn)  # so that consumer 0 goes first

    def run_piece(piece: Piece, stages: KVStages) -> KVStages:
        subtile = subtile_of(spec, piece, consumer)
        softmax = OnlineSoftmax.of(spec, in_refs, scales, subtile)
        smem.q.consumer_wait(0)
        pending = mainloop.first_block(softmax, stages)
        state, out_parts, stages = pl.run_scoped(
            functools.partial(mainloop.remaining_blocks, softmax, pending),
            [FragmentLayout(spec.tile).accumulator(mainloop.acc_width)] * mainloop.num_accs,
        )
        Epilogue(spec, in_refs, out_refs, smem, subtile, consumer).store(state, out_parts, scales.value)
        return stages

    for_each_piece(in_refs, run_piece, KVStages.first())


class _PendingBlock(NamedTuple):
    """A block whose softmax is done, and whose PV is not."""

    state: SoftmaxState
    weights: jax.Array  # P
    rescale: jax.Array  # for the output so far, before this block's PV is added
    next_k_stage: jax.Array
    v_stage: jax.Array


@dataclasses.dataclass(frozen=True)
class _PrefillMainloop:
    """FlashAttention-3's ping-pong schedule, with its overlap of softmax and PV within a warpgroup.

    The two consumers take turns at the tensor cores. In its turn, one issues QKᵀ for a block and PV for the block
    before. It then computes the softmax while that PV and the other consumer's products run.
    """

    spec: MosaicSpec
    smem: SharedMemory
    consumer: jax.Array

    def first_block(self, softmax: OnlineSoftmax, stages: KVStages) -> _PendingBlock:
        """The prologue, which has no earlier PV to issue."""
        spec, smem = self.spec, self.smem
        first, _ = block_range(spec, softmax.subtile)
        start = first * spec.tile.keys
        state = softmax.initial_state()
        state, weights, rescale = softmax.update(state, self._scores(stages.k), start)
        smem.v.consumer_wait(stages.v)
        self._zero_unowned_values(softmax.subtile, start, stages.v, may_be_first=True)
        return _PendingBlock(state, weights.astype(spec.v_dtype), rescale, smem.k.next_stage(stages.k), stages.v)

    def remaining_blocks(
        self, softmax: OnlineSoftmax, first: _PendingBlock, out_accs: list[Ref]
    ) -> tuple[SoftmaxState, list[jax.Array], KVStages]:
        spec, smem = self.spec, self.smem

        def step(start: jax.Array, pending: _PendingBlock) -> _PendingBlock:
            scores = self._scores(pending.next_k_stage, pending, out_accs)
            state, weights, rescale = softmax.update(pending.state, scores, start)
            # ptxas moves a wait for wgmma as far up as it can. The branch in the wait for V keeps it below the softmax.
            v_stage = smem.v.next_stage(pending.v_stage)
            smem.v.consumer_wait(v_stage)
            plgpu.wgmma_wait(0)
            smem.v.consumer_release(pending.v_stage)
            weights = weights.astype(spec.v_dtype)
            self._zero_unowned_values(softmax.subtile, start, v_stage, may_be_first=False)
            return _PendingBlock(state, weights, rescale, smem.k.next_stage(pending.next_k_stage), v_stage)

        last = for_each_block(spec, softmax.subtile, step, first, skip=1)

        # Only the last PV is left, so the producer may already load the next piece's queries.
        smem.q.consumer_release(0)
        self.wait_for_turn()
        self._issue_pv(last, out_accs)
        self.pass_turn()
        plgpu.wgmma_wait(0)
        smem.v.consumer_release(last.v_stage)
        out_parts = [plgpu.wgmma_accumulator_load(acc, wait_n=None) for acc in out_accs]
        return last.state, out_parts, KVStages(last.next_k_stage, smem.v.next_stage(last.v_stage))

    def _scores(
        self, k_stage: jax.Array, pending: _PendingBlock | None = None, out_accs: Sequence[Ref] = ()
    ) -> jax.Array:
        """One turn at the tensor cores. It returns when QKᵀ is done, and leaves the pending block's PV running."""
        spec, smem = self.spec, self.smem

        def multiply(scores_acc: Ref) -> jax.Array:
            for panel, k_smem in enumerate(smem.key_panels(spec, k_stage)):
                q_smem = wgmma_view(smem.q.buffer).at[self.consumer * spec.k_panels + panel]
                plgpu.wgmma(scores_acc, q_smem, transposed(k_smem))
            if pending is not None:
                self._issue_pv(pending, out_accs)
            self.pass_turn()
            # wgmmas finish in order, and PV has one for each accumulator.
            return plgpu.wgmma_accumulator_load(scores_acc, wait_n=len(out_accs))

        smem.k.consumer_wait(k_stage)
        self.wait_for_turn()
        scores = pl.run_scoped(multiply, FragmentLayout(spec.tile).accumulator(spec.tile.keys))
        smem.k.consumer_release(k_stage)
        return scores

    def _issue_pv(self, block: _PendingBlock, out_accs: Sequence[Ref]) -> None:
        rescale = FragmentLayout(self.spec.tile).broadcast_rows(block.rescale, self.acc_width)
        for acc in out_accs:
            acc[...] = plgpu.wgmma_accumulator_load(acc, wait_n=None) * rescale
        v_parts_smem = self.smem.value_parts(self.spec, block.v_stage, self.acc_width)
        for acc, v_smem in zip(out_accs, v_parts_smem, strict=True):
            plgpu.wgmma(acc, block.weights, v_smem)

    def _zero_unowned_values(self, subtile: Piece, start: jax.Array, v_stage: jax.Array, *, may_be_first: bool) -> None:
        """Consumer 0 does it for both, because consumer 1 multiplies by these values only after 0's next turn."""
        v_parts_smem = self.smem.value_parts(self.spec, v_stage, self.acc_width)

        @pl.when(self.consumer == 0)
        def _() -> None:
            zero_unowned_values(self.spec, subtile, start, v_parts_smem, may_be_first=may_be_first)

    def wait_for_turn(self) -> None:
        plgpu.barrier_wait(self.smem.turn_barriers.at[self.consumer])

    def pass_turn(self) -> None:
        plgpu.barrier_arrive(self.smem.turn_barriers.at[1 - self.consumer])

    @property
    def num_accs(self) -> int:
        """How many accumulators the output's columns are divided among."""
        if self.spec.kv_in_panels:
            return self.spec.v_panels
        if self.spec.pool.quantised and self.spec.v.width == 256:
            return 2  # with four warpgroups, ptxas refuses a wgmma of 256 columns
        return 1

    @property
    def acc_width(self) -> int:
        return self.spec.v.width // self.num_accs
