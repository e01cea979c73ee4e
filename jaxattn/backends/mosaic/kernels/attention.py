"""One kernel: a persistent grid whose blocks have a warpgroup for each role."""

import functools
import zlib
from collections.abc import Callable

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.fence import fence
from jaxattn.backends.mosaic.kernels.decode import decode
from jaxattn.backends.mosaic.kernels.loader import load
from jaxattn.backends.mosaic.kernels.prefill import prefill
from jaxattn.backends.mosaic.kernels.shared import Shared, allocate
from jaxattn.backends.mosaic.kernels.spec import Operands, Results, Spec
from jaxattn.backends.mosaic.kernels.widen import widen
from jaxattn.backends.mosaic.kernels.work import WORKER_AXIS

_ROLE_AXIS = "_jaxattn_role"
# Warpgroup lowering cannot reshape a reference inside a single warp, as the loader does.
_LOWERING = plgpu.LoweringSemantics.Lane


def attention(spec: Spec, workers: int, operands: Operands, results: Results) -> Results:
    """A result that is an array is updated in place, and one that is a shape and dtype is allocated."""
    identity = repr((spec, jax.tree.map(lambda x: x.shape, (operands, results))))
    kernel = functools.partial(
        plgpu.kernel,
        functools.partial(_block, spec),
        scratch_types=[allocate(spec)],
        grid=(workers,),
        grid_names=(WORKER_AXIS,),
        num_threads=spec.tile.slabs + 1 + spec.pool.quantised,
        thread_name=_ROLE_AXIS,
        kernel_name=f"mosaic_{'prefill' if spec.tile.wide else 'decode'}_{zlib.crc32(identity.encode()):08x}",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=1024, lowering_semantics=_LOWERING
        ),
    )

    @jax.custom_batching.sequential_vmap
    def make(operands: Operands) -> Results:
        pool = {"k": operands.k, "v": operands.v} if spec.paged else {}
        (made,) = kernel(out_type=(results,))(fence(operands)._replace(**pool))
        return fence(made)

    @jax.custom_batching.sequential_vmap
    def update(operands: Operands, arrays: Results) -> Results:
        fenced = fence(operands)

        def run(refs: Results) -> None:
            kernel(out_type=())(fenced, refs)

        return fence(pl.run_state(run)(fence(arrays)))

    if not isinstance(results.out, jax.Array):
        return make(operands)
    return update(operands, jax.tree.map(_allocated, results))


def _allocated(x: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
    return x if isinstance(x, jax.Array) else lax.empty(x.shape, x.dtype)


def _block(spec: Spec, operands: Operands, results: Results, shared: Shared) -> None:
    role, slabs = lax.axis_index(_ROLE_AXIS), spec.tile.slabs
    shares = _register_shares(spec)

    def run(name: str, when: jax.Array, job: Callable[[], None]) -> None:
        @pl.when(when)
        def _() -> None:
            if shares:
                plgpu.set_max_registers(shares[name], action="increase" if name == "compute" else "decrease")
            job()

    arguments = spec, operands, results, shared
    compute = functools.partial(prefill, *arguments, role) if spec.tile.wide else functools.partial(decode, *arguments)
    run("compute", role < slabs, compute)
    run("load", role == slabs, lambda: load(spec, operands, shared))
    if spec.pool.quantised:
        run("widen", role > slabs, lambda: widen(spec, operands, shared))


def _register_shares(spec: Spec) -> dict[str, int]:
    """Registers per thread in each role, where the compute warpgroups need more than an equal part of the SM's."""
    if spec.tile.wide:
        return {"compute": 224 if spec.pool.quantised else 240, "load": 24, "widen": 40}
    return {"compute": 256, "load": 96, "widen": 128} if spec.pool.quantised and spec.tile.rows > 8 else {}
