"""The grouped product in plain JAX: a loop over tiles of rows, each of which belongs to one group."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.core import fp8, rules
from jaxattn.moe.matrices import Matrices
from jaxattn.quant import e2m1, layouts


def multiply(w: Matrices, x: jax.Array, sources: jax.Array, starts: jax.Array) -> jax.Array:
    """A `GroupedProduct`. `lax.ragged_dot` would multiply every row by every matrix, on a CPU and on a GPU alike."""
    (count, width, _), rows = w.shape, len(sources)
    height = min(max(rules.power_of_two(2 * rows // count), 8), 256)
    tiles = -(-jnp.diff(starts) // height)
    ends = jnp.cumsum(tiles, dtype=jnp.int32)
    sources = jnp.pad(sources, (0, height))

    def multiply_tile(tile: jax.Array, out: jax.Array) -> jax.Array:
        group = jnp.sum(ends <= tile, dtype=jnp.int32)
        first = starts[group] + (tile - ends[group] + tiles[group]) * height
        inputs = x[lax.dynamic_slice_in_dim(sources, first, height)].astype(jnp.float32)
        matrix = _decode(w, group)
        products = jnp.matmul(inputs, matrix if w.by_column else matrix.T, precision="highest")
        # Rows past the group's end are zeros, until a later group's tile replaces them.
        products = jnp.where(first + jnp.arange(height)[:, None] < starts[group + 1], products, 0)
        return lax.dynamic_update_slice_in_dim(out, products, first, 0)

    return lax.fori_loop(jnp.int32(0), ends[-1], multiply_tile, jnp.zeros((rows + height, width), jnp.float32))[:rows]


def _decode(w: Matrices, group: jax.Array) -> jax.Array:
    """One matrix in float32, with its block scales."""
    _, rows, columns = w.shape
    if w.format == "float":
        return w.values[group].astype(jnp.float32)
    # XLA would widen all the fp8 matrices to slice one. It slices bytes in place, unless it makes them before the loop.
    values, group = lax.optimization_barrier((w.values, group))
    bits = lax.bitcast_convert_type(values, jnp.uint8)[group]
    if w.block_scales is None:
        return fp8.decode(bits, fp8.E4M3, jnp.float32)
    scales = w.block_scales[group]
    if w.is_fp4:
        return e2m1.decode(bits, layouts.unswizzle(scales, rows, columns // w.block[1], w.scale_layout), w.block[1])
    scales = jnp.repeat(jnp.repeat(scales, w.block[0], axis=0), w.block[1], axis=1)[:rows, :columns]
    return fp8.decode(bits, fp8.E4M3, jnp.float32) * scales
