"""The warpgroup that turns an fp8 cache's bytes into 16-bit operands, exactly."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu.fragmented_array import Tiling
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels import work
from jaxattn.backends.mosaic.kernels.ring import Ring
from jaxattn.backends.mosaic.kernels.shared import Shared
from jaxattn.backends.mosaic.kernels.spec import Operands, Spec

type _Cursors = tuple[jax.Array, jax.Array]

_VALUES_PER_STEP = 4096  # what fits in the few registers that prefill leaves


def widen(spec: Spec, operands: Operands, shared: Shared) -> None:
    k_bytes, v_bytes = shared.k_bytes, shared.v_bytes
    assert k_bytes and v_bytes
    k_bytes.open()
    v_bytes.open()

    def block(_: jax.Array, cursors: tuple[_Cursors, _Cursors]) -> tuple[_Cursors, _Cursors]:
        k, v = cursors
        return _convert(spec, k_bytes, shared.k, k, spec.q_dtype), _convert(spec, v_bytes, shared.v, v, spec.v_dtype)

    cursors = (jnp.int32(0), jnp.int32(0))
    work.for_each_piece(operands, lambda piece, c: work.for_each_block(spec, piece, block, c), (cursors, cursors))


def _convert(spec: Spec, source: Ring, target: Ring, cursors: _Cursors, dtype: np.dtype) -> _Cursors:
    read, write = cursors
    step = _VALUES_PER_STEP // spec.pool.head_dim if spec.tile.wide else spec.tile.keys
    source.wait(read)
    target.acquire(write)
    for first in range(0, spec.tile.keys, step):
        keys = pl.ds(first, step)
        codes = plgpu.load(source.slots.at[read, keys], layout=_layout(spec), optimized=False)
        values = lax.bitcast_convert_type(codes, spec.pool.dtype).astype(jnp.float16)
        target.slots[write, keys] = values if dtype == jnp.float16 else values.astype(jnp.float32).astype(dtype)
    target.publish(write)
    source.release(read)
    return source.after(read), target.after(write)


def _layout(spec: Spec) -> Any:
    """Each thread reads 8 bytes and writes 16. Half a warp reads 128 bytes in a row, so no banks conflict."""
    if spec.pool.head_dim == 64:
        return plgpu.Layout.TILED(Tiling(((16, 64), (4, 64), (8,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
    tiling = Tiling(((8, 128), (2, 128), (64,), (8,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-6,), lane_dims=(-4, -3, -2), vector_dim=-1)
