"""The warpgroups that fill the pipelines: the producer, which issues TMA loads, and the converter of an fp8 cache.

16-bit cache:  producer ─TMA─> K, V ─> consumers
fp8 cache:     producer ─TMA─> K, V as bytes ─> converter ─> K, V ─> consumers
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu.fragmented_array import Tiling
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels.memory import Pipeline, SharedMemory, copy_rows, fp8_part_width, tma_view
from jaxattn.backends.mosaic.kernels.spec import (
    MosaicSpec,
    Operands,
    Ref,
    for_each_block,
    for_each_piece,
    locate_layer,
    quotient,
    remainder,
    subtile_of,
)
from jaxattn.backends.mosaic.tiles import PANEL
from jaxattn.backends.planning.schedule import Piece
from jaxattn.core.pool import Half

type _BoxIndex = dict[str, jax.Array | pl.Slice]  # by the name of the axis

_VALUES_PER_CONVERSION = 4096  # what fits in the few registers that prefill leaves to the converter


def load(spec: MosaicSpec, in_refs: Operands, smem: SharedMemory) -> None:
    """The producer. One thread can issue a TMA, so K, V and Q get a warp each, and none waits for another's stages."""
    k_pipeline = smem.k if smem.k_fp8 is None else smem.k_fp8
    v_pipeline = smem.v if smem.v_fp8 is None else smem.v_fp8

    @plgpu.warp_map
    def _(warp: jax.Array) -> None:
        @pl.when(warp == 0)
        def _k_warp() -> None:
            _load_blocks(spec, in_refs, spec.k, k_pipeline)

        @pl.when(warp == 1)
        def _v_warp() -> None:
            _load_blocks(spec, in_refs, spec.v, v_pipeline)

        @pl.when(warp == 2)
        def _q_warp() -> None:
            _load_queries(spec, in_refs, smem.q)


def _load_queries(spec: MosaicSpec, in_refs: Operands, pipeline: Pipeline) -> None:
    def load_piece(piece: Piece, stage: jax.Array) -> jax.Array:
        pipeline.producer_acquire(stage)
        copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=pipeline.full_barriers.at[stage])
        for index in range(spec.tile.subtiles):
            subtile, first_panel = subtile_of(spec, piece, index), (stage * spec.tile.subtiles + index) * spec.k_panels
            panels = [tma_view(pipeline.buffer).at[first_panel + i] for i in range(spec.k_panels)]
            if in_refs.q_rope is not None:
                copy_rows(spec, subtile, in_refs.q_rope, {0: panels.pop()}, copy, exact=False)
            panels_smem = {i * PANEL: panel_smem for i, panel_smem in enumerate(panels)}
            copy_rows(spec, subtile, in_refs.q, panels_smem, copy, exact=False)
        return pipeline.next_stage(stage)

    for_each_piece(in_refs, load_piece, jnp.int32(0))


def _load_blocks(spec: MosaicSpec, in_refs: Operands, half: Half, pipeline: Pipeline) -> None:
    """Load one half of the pool, such as K or V.

    A stage's barrier expects a fixed number of TMAs, so every box is issued. One that is not wanted is aimed outside
    the array, where TMA reads nothing and writes zeros.
    """
    layer, layer_exists = locate_layer(spec, in_refs)
    num_pages = jnp.where(layer_exists, jnp.uint32(spec.pool.num_pages), jnp.uint32(0))
    axes = spec.pool.axes if spec.paged else ("token", "head", "dim")
    source_ref: Ref = in_refs.v if half.array else in_refs.k
    kv_index = int(half.offset > 0)  # where an axis tells the halves apart
    first_column = half.offset if spec.pool.kv_axis == -1 else 0
    part_width = _part_width(spec, half)
    parts = half.width // part_width
    buffer_smem = tma_view(pipeline.buffer) if spec.kv_in_panels else pipeline.buffer

    def load_block(piece: Piece, start: jax.Array, stage: jax.Array) -> jax.Array:
        # The block table is read before the wait for a stage, which hides its latency.
        if spec.paged:
            boxes = _paged_boxes(spec, in_refs.table, source_ref, piece, start, num_pages)
        else:
            boxes = _unpaged_boxes(spec, in_refs.key_starts, source_ref, piece, start)
        pipeline.producer_acquire(stage)
        barrier = pipeline.full_barriers.at[stage]
        for offset, box in boxes.items():
            for part in range(parts):
                columns = pl.ds(first_column + part * part_width, part_width)
                index = box | {"layer": layer, "kv": kv_index, "head": piece.kv_head, "dim": columns}
                box_ref = source_ref.at[tuple(index[axis] for axis in axes)]
                box_smem = buffer_smem.at[stage * parts + part, pl.ds(offset, spec.box_keys)]
                plgpu.copy_gmem_to_smem(box_ref, box_smem, barrier)
        return pipeline.next_stage(stage)

    def load_piece(piece: Piece, stage: jax.Array) -> jax.Array:
        return for_each_block(spec, piece, functools.partial(load_block, piece), stage)

    for_each_piece(in_refs, load_piece, jnp.int32(0))


def _part_width(spec: MosaicSpec, half: Half) -> int:
    """The columns that one TMA fetches."""
    if spec.pool.quantised:
        return fp8_part_width(half.width)
    return PANEL if spec.kv_in_panels else half.width


def _paged_boxes(
    spec: MosaicSpec, table_ref: Ref, pool_ref: Ref, piece: Piece, start: jax.Array, num_pages: jax.Array
) -> dict[int, _BoxIndex]:
    """Where each box of the block at `start` lies in the pool, by its offset in the block."""
    page_size, last_column = spec.pool.page_size, table_ref.shape[1] - 1
    # Mosaic may fold the outer axes into one, so only a page past the end of the whole array is surely outside it.
    outside = jnp.int32(math.prod(pool_ref.shape[: spec.pool.axes.index("page") + 1]))
    boxes: dict[int, _BoxIndex] = {}
    token: jax.Array | int
    for offset in range(0, spec.tile.keys, spec.box_keys):
        if spec.tile.keys % page_size == 0:  # every block starts a page, so the place in the page is static
            column = quotient(start, page_size) + offset // page_size
            token = offset % page_size
        else:
            column = quotient(start + offset, page_size)
            token = remainder(start + offset, page_size)
        page = table_ref[piece.request, jnp.minimum(column, last_column)]
        # As an unsigned number, a negative page id is out of range too.
        follow = _box_is_wanted(spec, piece, start, offset) & (page.astype(jnp.uint32) < num_pages)
        boxes[offset] = {"page": jnp.where(follow, page, outside), "token": pl.ds(token, spec.box_keys)}
    return boxes


def _unpaged_boxes(
    spec: MosaicSpec, key_starts_ref: Ref, array_ref: Ref, piece: Piece, start: jax.Array
) -> dict[int, _BoxIndex]:
    first = key_starts_ref[piece.request] + start
    outside = jnp.int32(array_ref.shape[0])
    boxes: dict[int, _BoxIndex] = {}
    for offset in range(0, spec.tile.keys, spec.box_keys):
        token = jnp.where(_box_is_wanted(spec, piece, start, offset), first + offset, outside)
        boxes[offset] = {"token": pl.ds(token, spec.box_keys)}
    return boxes


def _box_is_wanted(spec: MosaicSpec, piece: Piece, start: jax.Array, offset: int) -> jax.Array:
    """Whether it holds any of the piece's keys. Only a window or a range makes a piece begin inside a block."""
    wanted = piece.key_end - start > offset
    if spec.mask.bounded_left:
        wanted &= piece.key_begin - start < offset + spec.box_keys
    return wanted


class _ConverterStages(NamedTuple):
    source: jax.Array  # in the pipeline of bytes
    target: jax.Array  # in the 16-bit pipeline


type _KAndV = tuple[_ConverterStages, _ConverterStages]


def convert_fp8(spec: MosaicSpec, in_refs: Operands, smem: SharedMemory) -> None:
    """The converter. It widens K and V exactly. Hopper's fp8 wgmma accumulates too coarsely for long contexts."""
    k_fp8, v_fp8 = smem.k_fp8, smem.v_fp8
    assert k_fp8 is not None and v_fp8 is not None
    k_fp8.release_all()
    v_fp8.release_all()

    def convert_block(_: jax.Array, stages: _KAndV) -> _KAndV:
        k_stages, v_stages = stages
        k_stages = _convert_stage(spec, k_fp8, smem.k, k_stages, spec.k.width, spec.q_dtype)
        v_stages = _convert_stage(spec, v_fp8, smem.v, v_stages, spec.v.width, spec.v_dtype)
        return k_stages, v_stages

    def convert_piece(piece: Piece, stages: _KAndV) -> _KAndV:
        return for_each_block(spec, piece, convert_block, stages)

    first = _ConverterStages(jnp.int32(0), jnp.int32(0))
    for_each_piece(in_refs, convert_piece, (first, first))


def _convert_stage(
    spec: MosaicSpec, source: Pipeline, target: Pipeline, stages: _ConverterStages, width: int, dtype: np.dtype
) -> _ConverterStages:
    part_width = fp8_part_width(width)
    parts, layout = width // part_width, _conversion_layout(part_width)
    keys_at_once = _VALUES_PER_CONVERSION // part_width if spec.tile.wide else spec.tile.keys
    source.consumer_wait(stages.source)
    target.producer_acquire(stages.target)
    for part, first in itertools.product(range(parts), range(0, spec.tile.keys, keys_at_once)):
        keys, columns = pl.ds(first, keys_at_once), pl.ds(part * part_width, part_width)
        codes = plgpu.load(source.buffer.at[stages.source * parts + part, keys], layout=layout, optimized=False)
        values = lax.bitcast_convert_type(codes, spec.pool.dtype).astype(jnp.float16)
        if dtype != jnp.float16:  # Hopper converts fp8 only to float16
            values = values.astype(jnp.float32).astype(dtype)
        target.buffer[stages.target, keys, columns] = values
    target.producer_commit(stages.target)
    source.consumer_release(stages.source)
    return _ConverterStages(source.next_stage(stages.source), target.next_stage(stages.target))


def _conversion_layout(width: int) -> Any:
    """Each thread reads 8 bytes and writes 16. Half a warp reads 128 bytes in a row, so no banks conflict."""
    if width == 64:
        tiling = Tiling(((16, 64), (4, 64), (8,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
    tiling = Tiling(((8, 128), (2, 128), (64,), (8,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-6,), lane_dims=(-4, -3, -2), vector_dim=-1)
