"""One kernel: a persistent grid whose blocks have a warpgroup for each role."""

from collections.abc import Callable

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels.decode import decode
from jaxattn.backends.mosaic.kernels.loader import load
from jaxattn.backends.mosaic.kernels.prefill import prefill
from jaxattn.backends.mosaic.kernels.shared import Shared, allocate
from jaxattn.backends.mosaic.kernels.spec import Operands, Results, Spec
from jaxattn.backends.mosaic.kernels.widen import widen


def attention(spec: Spec, workers: int, operands: Operands, results: Results) -> Results:
    """A result that is an array is updated in place, and one that is a shape and dtype is allocated."""
    slabs, quantised = spec.tile.slabs, spec.pool.quantised
    fresh = Results(*(x if isinstance(x, jax.ShapeDtypeStruct) else None for x in results))
    updated = Results(*(jax.new_ref(x) if isinstance(x, jax.Array) else None for x in results))

    def body(operands: Operands, updated: Results, fresh: Results, shared: Shared) -> None:
        results, role = _either(fresh, updated), lax.axis_index("role")

        def run(when: jax.Array, registers: int, job: Callable[[], None]) -> None:
            @pl.when(when)
            def _() -> None:
                if spec.tile.wide:  # the compute warpgroups take the registers that the others do not need
                    plgpu.set_max_registers(registers, action="increase" if registers > 168 else "decrease")
                job()

        if spec.tile.wide:
            run(role < slabs, 224 if quantised else 240, lambda: prefill(spec, operands, results, shared, role))
        else:
            run(role < slabs, 0, lambda: decode(spec, operands, results, shared))
        run(role == slabs, 24, lambda: load(spec, operands, shared))
        if quantised:
            run(role > slabs, 40, lambda: widen(spec, operands, shared))

    (made,) = plgpu.kernel(
        body,
        out_type=[fresh],
        scratch_types=[allocate(spec)],
        grid=(workers,),
        grid_names=("worker",),
        num_threads=slabs + 1 + quantised,
        thread_name="role",
        kernel_name="mosaic_prefill" if spec.tile.wide else "mosaic_decode",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=1024, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )(operands, updated)
    return _either(made, jax.tree.map(jax.freeze, updated))


def _either(first: Results, second: Results) -> Results:
    return Results(*(b if a is None else a for a, b in zip(first, second, strict=True)))
