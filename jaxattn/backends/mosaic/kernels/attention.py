"""The kernel: a persistent grid, in whose thread blocks a producer warpgroup feeds one or two consumers."""

import functools
import zlib
from typing import NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.fence import fence
from jaxattn.backends.mosaic.kernels import decode, latent, prefill, producer
from jaxattn.backends.mosaic.kernels.memory import SharedMemory
from jaxattn.backends.mosaic.kernels.spec import (
    WORKER_AXIS,
    MosaicSpec,
    Operands,
    Results,
)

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
        kernel_name=f"mosaic_{_kind(spec)}_{zlib.crc32(identity.encode()):08x}",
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


def _kind(spec: MosaicSpec) -> str:
    if spec.tile.splits_columns:
        return "latent"
    return "prefill" if spec.tile.wide else "decode"


def _kernel(spec: MosaicSpec, in_refs: Operands, out_refs: Results, smem: SharedMemory) -> None:
    """One thread block. Its warpgroups walk the same pieces, each at its own pace, and meet only at barriers."""
    warpgroup, consumers = lax.axis_index(_WARPGROUP_AXIS), spec.tile.consumers
    registers = _register_budget(spec)

    @pl.when(warpgroup < consumers)
    def _consumer_warpgroup() -> None:
        if registers is not None:
            plgpu.set_max_registers(registers.consumer, action="increase")
        if spec.tile.splits_columns:
            latent.consume(spec, in_refs, out_refs, smem, warpgroup)
        elif spec.tile.wide:
            prefill.consume(spec, in_refs, out_refs, smem, warpgroup)
        else:
            decode.consume(spec, in_refs, out_refs, smem)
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
