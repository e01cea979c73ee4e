"""The grouped product of the native CPU kernel, which is in `backends/cpu/kernel/grouped.cc`."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.backends import in_process
from jaxattn.backends.cpu import build
from jaxattn.backends.cpu.backend import FORMATS
from jaxattn.moe import xla
from jaxattn.moe.matrices import Matrices

_WHOLE_CHUNKS = 32  # the kernel reads its inputs in chunks, of at most this many values


def multiply(w: Matrices, x: jax.Array, sources: jax.Array, starts: jax.Array) -> jax.Array:
    """A `GroupedProduct`."""
    _, width, depth = w.shape
    result = jax.ShapeDtypeStruct((len(sources), width), jnp.float32)
    return jax.ffi.ffi_call(build.GROUPED_TARGET, result, vmap_method="sequential")(
        jnp.pad(x.astype(jnp.float32), ((0, 0), (0, -depth % _WHOLE_CHUNKS))),
        sources,
        starts,
        w.values,
        np.zeros((0, 0, 0), np.float32) if w.block_scales is None else w.block_scales,
        format=np.int64(0 if w.is_fp4 else FORMATS.index(w.values.dtype)),
        fp4=w.is_fp4,
        by_column=w.by_column,
        block=np.array(w.block, np.int64),
        swizzled=w.scale_layout == "128x4",
    )


def multiply_where_possible(w: Matrices, x: jax.Array, sources: jax.Array, starts: jax.Array) -> jax.Array:
    """The same, but in plain JAX if the program may leave this process, or is divided among devices by XLA."""
    result = jax.ShapeDtypeStruct((len(sources), w.shape[1]), jnp.float32)
    return in_process.either(multiply, xla.multiply, (w, x, sources, starts), result, like=x)
