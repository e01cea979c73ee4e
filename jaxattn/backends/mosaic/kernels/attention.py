"""The kernel: a persistent grid, in whose thread blocks a producer warpgroup feeds one or two consumers.

This file has the launch, the roles, and then the consumer of prefill and the consumer of decode.
"""

import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.fence import fence
from jaxattn.backends.mosaic.kernels import producer
from jaxattn.backends.mosaic.kernels.epilogue import Epilogue
from jaxattn.backends.mosaic.kernels.masks import zero_unowned_values
from jaxattn.backends.mosaic.kernels.memory import FragmentLayout, SharedMemory, wgmma_view
from jaxattn.backends.mosaic.kernels.softmax import OnlineSoftmax, Scales, SoftmaxState
from jaxattn.backends.mosaic.kernels.spec import (
    WORKER_AXIS,
    MosaicSpec,
    Operands,
    Ref,
    Results,
    block_range,
    for_each_block,
    for_each_piece,
    subtile_of,
)
from jaxattn.backends.mosaic.tiles import PANEL
from jaxattn.backends.planning.schedule import Piece

_WARPGROUP_AXIS = "_jaxattn_warpgroup"


def attention(spec: MosaicSpec, workers: int, operands: Operands, results: Results) -> Results:
    """Launch the kernel. A result that is an array is updated in place, and a shape and dtype is allocated."""
    identity = repr((spec, jax.tree.map(lambda x: x.shape, (operands, results))))
    producers = 2 if spec.pool.quantised else 1  # the second converts fp8
    kernel = functools.partial(
        plgpu.kernel,
        functools.partial(_kernel, spec),
        scratch_types=[SharedMemory.allocate(spec)],
        grid=(workers,),
        grid_names=(WORKER_AXIS,),
        num_threads=spec.tile.consumers + producers,  # a thread of Pallas is a warpgroup
        thread_name=_WARPGROUP_AXIS,
        kernel_name=f"mosaic_{'prefill' if spec.tile.wide else 'decode'}_{zlib.crc32(identity.encode()):08x}",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=1024,
            # Warpgroup lowering cannot reshape a reference inside a single warp, as the producer does.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )

    @jax.custom_batching.sequential_vmap
    def launch_into_new_arrays(operands: Operands) -> Results:
        fenced = fence(operands)
        if spec.paged:  # the fence could copy the pool, and this launch aliases nothing
            fenced = fenced._replace(k=operands.k, v=operands.v)
        (made,) = kernel(out_type=(results,))(fenced)
        return fence(made)

    @jax.custom_batching.sequential_vmap
    def launch_in_place(operands: Operands, arrays: Results) -> Results:
        fenced = fence(operands)

        def run(out_refs: Results) -> None:
            kernel(out_type=())(fenced, out_refs)

        return fence(pl.run_state(run)(fence(arrays)))

    if not isinstance(results.out, jax.Array):
        return launch_into_new_arrays(operands)
    arrays = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else lax.empty(x.shape, x.dtype), results)
    return launch_in_place(operands, arrays)


def _kernel(spec: MosaicSpec, in_refs: Operands, out_refs: Results, smem: SharedMemory) -> None:
    """One thread block. Its warpgroups walk the same pieces, each at its own pace, and meet only at barriers."""
    warpgroup, consumers = lax.axis_index(_WARPGROUP_AXIS), spec.tile.consumers
    registers = _register_budget(spec)

    @pl.when(warpgroup < consumers)
    def _consumer_warpgroup() -> None:
        if registers is not None:
            plgpu.set_max_registers(registers.consumer, action="increase")
        if spec.tile.wide:
            _consume_prefill(spec, in_refs, out_refs, smem, warpgroup)
        else:
            _consume_decode(spec, in_refs, out_refs, smem)
        # The epilogue's TMA stores read shared memory, so the block must outlive them.
        plgpu.wait_smem_to_gmem(0)

    @pl.when(warpgroup == consumers)
    def _producer_warpgroup() -> None:
        if registers is not None:
            plgpu.set_max_registers(registers.producer, action="decrease")
        producer.load(spec, in_refs, smem)

    if spec.pool.quantised:

        @pl.when(warpgroup > consumers)
        def _converter_warpgroup() -> None:
            if registers is not None:
                plgpu.set_max_registers(registers.converter, action="decrease")
            producer.convert_fp8(spec, in_refs, smem)


class _RegisterBudget(NamedTuple):
    """Registers for each thread. A warpgroup that asks for more than the others give up waits for ever."""

    consumer: int
    producer: int
    converter: int


def _register_budget(spec: MosaicSpec) -> _RegisterBudget | None:
    """None where an equal part of the SM's registers is enough for a consumer."""
    if spec.tile.wide:
        return _RegisterBudget(consumer=224 if spec.pool.quantised else 240, producer=24, converter=40)
    if spec.pool.quantised and spec.tile.rows > 8:
        return _RegisterBudget(consumer=256, producer=96, converter=128)
    return None


class _KVStages(NamedTuple):
    """A consumer's place in the pipelines of K and V, which run on from one piece to the next."""

    k: jax.Array
    v: jax.Array


def _consume_prefill(
    spec: MosaicSpec, in_refs: Operands, out_refs: Results, smem: SharedMemory, consumer: jax.Array
) -> None:
    """One of the two consumers of a wide tile. `consumer` is 0 or 1."""
    mainloop = _PrefillMainloop(spec, smem, consumer)
    scales = Scales.read(spec, in_refs)
    for pipeline in smem.q, smem.k, smem.v:
        pipeline.release_all()
    pl.when(consumer == 1)(mainloop.pass_turn)  # so that consumer 0 goes first

    def run_piece(piece: Piece, stages: _KVStages) -> _KVStages:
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

    for_each_piece(in_refs, run_piece, _KVStages(jnp.int32(0), jnp.int32(0)))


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

    def first_block(self, softmax: OnlineSoftmax, stages: _KVStages) -> _PendingBlock:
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
    ) -> tuple[SoftmaxState, list[jax.Array], _KVStages]:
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
        return last.state, out_parts, _KVStages(last.next_k_stage, smem.v.next_stage(last.v_stage))

    def _scores(
        self, k_stage: jax.Array, pending: _PendingBlock | None = None, out_accs: Sequence[Ref] = ()
    ) -> jax.Array:
        """One turn at the tensor cores. It returns when QKᵀ is done, and leaves the pending block's PV running."""
        spec, smem = self.spec, self.smem

        def multiply(scores_acc: Ref) -> jax.Array:
            for panel, k_smem in enumerate(smem.key_panels(spec, k_stage)):
                q_smem = wgmma_view(smem.q.buffer).at[self.consumer * spec.k_panels + panel]
                plgpu.wgmma(scores_acc, q_smem, _transposed(k_smem))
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
        if self.spec.pool.quantised and self.spec.pool.v.width == 256:
            return 2  # with four warpgroups, ptxas refuses a wgmma of 256 columns
        return 1

    @property
    def acc_width(self) -> int:
        return self.spec.pool.v.width // self.num_accs


def _consume_decode(spec: MosaicSpec, in_refs: Operands, out_refs: Results, smem: SharedMemory) -> None:
    """The one consumer of a narrow tile. Bandwidth limits it, so it makes no attempt to overlap its own steps."""
    scales = Scales.read(spec, in_refs)
    for pipeline in smem.q, smem.k, smem.v:
        pipeline.release_all()

    def run_piece(piece: Piece, carry: tuple[jax.Array, _KVStages]) -> tuple[jax.Array, _KVStages]:
        q_stage, stages = carry
        softmax = OnlineSoftmax.of(spec, in_refs, scales, piece)
        smem.q.consumer_wait(q_stage)
        state, out_parts, stages = pl.run_scoped(
            functools.partial(_decode_mainloop, spec, smem, softmax, q_stage, stages),
            [FragmentLayout(spec.tile).accumulator(PANEL)] * spec.v_panels,
        )
        smem.q.consumer_release(q_stage)
        Epilogue(spec, in_refs, out_refs, smem, subtile=piece, consumer=0).store(state, out_parts, scales.value)
        return smem.q.next_stage(q_stage), stages

    for_each_piece(in_refs, run_piece, (jnp.int32(0), _KVStages(jnp.int32(0), jnp.int32(0))))


def _decode_mainloop(
    spec: MosaicSpec,
    smem: SharedMemory,
    softmax: OnlineSoftmax,
    q_stage: jax.Array,
    stages: _KVStages,
    out_accs: list[Ref],
) -> tuple[SoftmaxState, list[jax.Array], _KVStages]:
    """It multiplies transposes, so that the few query rows are a wgmma's columns: see `FragmentLayout`."""
    layout = FragmentLayout(spec.tile)

    def step(start: jax.Array, carry: tuple[SoftmaxState, _KVStages]) -> tuple[SoftmaxState, _KVStages]:
        state, stages = carry

        # Sᵀ = K Qᵀ
        def multiply(scores_acc: Ref) -> jax.Array:
            for panel, k_smem in enumerate(smem.key_panels(spec, stages.k)):
                q_smem = wgmma_view(smem.q.buffer).at[q_stage * spec.k_panels + panel]
                plgpu.wgmma(scores_acc, k_smem, _transposed(q_smem))
            return plgpu.wgmma_accumulator_load(scores_acc, wait_n=0)

        smem.k.consumer_wait(stages.k)
        scores = pl.run_scoped(multiply, layout.accumulator(spec.tile.keys))
        smem.k.consumer_release(stages.k)

        # Pᵀ is the right operand of the next product, and wgmma takes that only from shared memory.
        state, weights, rescale = softmax.update(state, scores, start)
        layout.store(smem.weights, weights.astype(spec.v_dtype))
        plgpu.commit_smem()

        # Oᵀ += Vᵀ Pᵀ, where each panel of V gives one wgmma its 64 rows.
        v_panels_smem = smem.value_parts(spec, stages.v, PANEL)
        smem.v.consumer_wait(stages.v)
        zero_unowned_values(spec, softmax.subtile, start, v_panels_smem, may_be_first=True)
        for acc in out_accs:
            acc[...] = plgpu.wgmma_accumulator_load(acc, wait_n=None) * layout.broadcast_rows(rescale, PANEL)
        for acc, v_smem in zip(out_accs, v_panels_smem, strict=True):
            plgpu.wgmma(acc, _transposed(v_smem), _transposed(smem.weights))
        plgpu.wgmma_wait(0)
        smem.v.consumer_release(stages.v)
        return state, _KVStages(smem.k.next_stage(stages.k), smem.v.next_stage(stages.v))

    state, stages = for_each_block(spec, softmax.subtile, step, (softmax.initial_state(), stages))
    out_parts = [plgpu.wgmma_accumulator_load(acc, wait_n=None) for acc in out_accs]
    return state, out_parts, stages


def _transposed(matrix_smem: Ref) -> Ref:
    """A view. wgmma reads a 16-bit operand from shared memory in either order."""
    return matrix_smem.transpose((1, 0))
