"""Store a slab's result: in the output if the piece is a whole item, and otherwise as a partial for the merge."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels import work
from jaxattn.backends.mosaic.kernels.frame import store
from jaxattn.backends.mosaic.kernels.indexed import gather, scatter
from jaxattn.backends.mosaic.kernels.rows import copy_rows
from jaxattn.backends.mosaic.kernels.shared import Shared, out_panels
from jaxattn.backends.mosaic.kernels.softmax import LOG2_E, Softmax, State, query_heads
from jaxattn.backends.mosaic.kernels.spec import Operands, Results
from jaxattn.backends.mosaic.tiles import PANEL


def finish(
    softmax: Softmax,
    operands: Operands,
    results: Results,
    shared: Shared,
    seat: jax.Array | int,
    state: State,
    parts: list[jax.Array],
) -> None:
    """`parts` are the weighted sums of values, split along the head. `seat` is the slab's place in the tile."""
    lax.cond(
        softmax.slab.partial < 0,
        lambda: _store_output(softmax, operands, results, shared, seat, state, parts),
        lambda: _store_partial(softmax, results, seat, state, parts),
    )


def _store_output(
    softmax: Softmax,
    operands: Operands,
    results: Results,
    shared: Shared,
    seat: jax.Array | int,
    state: State,
    parts: list[jax.Array],
) -> None:
    spec, frame, slab, scale = softmax.spec, softmax.frame, softmax.slab, softmax.scales.value
    if operands.sinks is not None:
        sink = gather(operands.sinks, query_heads(spec, slab), frame.row_layout) * LOG2_E
        top = jnp.maximum(state.top, sink)
        decay = jnp.exp2(state.top - top)
        state, scale = State(top, state.total * decay + jnp.exp2(sink - top)), scale * decay
    if results.lse is not None:
        rows = frame.row_numbers()
        tokens = work.quotient(slab.first_row + rows, spec.group)
        index = tokens * (spec.group * spec.pool.num_kv_heads) + query_heads(spec, slab)
        lse = (state.top + jnp.log2(state.total)) * math.log(2)
        scatter(results.lse, jnp.where(rows < slab.num_rows, index, -1), lse, frame.row_layout)

    tiled, boxes = shared.out
    count, swizzled = out_panels(spec), spec.out_dtype.itemsize == 2
    panels = [
        frame.cut(part, column, PANEL)
        for part in _normalise(softmax, state, scale, parts)
        for column in range(0, part.shape[frame.axis], PANEL)
    ]
    for first in range(0, len(panels), count):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for i in range(count):
            frame.store(tiled.at[seat * count + i], panels[first + i].astype(spec.out_dtype), optimized=swizzled)
        plgpu.commit_smem()
        staged = [((first + i) * PANEL, boxes.at[seat * count + i]) for i in range(count)]
        copy_rows(spec, slab, results.out, staged, lambda there, here: plgpu.copy_smem_to_gmem(here, there), exact=True)


def _store_partial(
    softmax: Softmax, results: Results, seat: jax.Array | int, state: State, parts: list[jax.Array]
) -> None:
    frame, index = softmax.frame, softmax.slab.partial
    rows = pl.ds(seat * frame.tile.slab_size, frame.tile.slab_size)
    for i, part in enumerate(_normalise(softmax, state, softmax.scales.value, parts)):
        width = part.shape[frame.axis]
        frame.store(results.partial.at[index, rows, pl.ds(i * width, width)], part, optimized=False)
    store(results.partial_lse.at[index, rows], state.top + jnp.log2(state.total), optimized=False)


def _normalise(softmax: Softmax, state: State, scale: jax.Array, parts: list[jax.Array]) -> list[jax.Array]:
    factor = scale / jnp.where(state.total == 0, 1, state.total)
    return [part * softmax.frame.spread(factor, part.shape[softmax.frame.axis]) for part in parts]
