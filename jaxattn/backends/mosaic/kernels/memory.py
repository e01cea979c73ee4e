"""The pipelines in shared memory.

wgmma reads *panels*: rows of 128 bytes, swizzled, and tiled in groups of 8. A TMA into such a buffer must start at a
multiple of 8 rows of its source, which a page does. Queries, outputs and unpaged keys start anywhere, so their buffers
are unions of two views: `wgmma_view` is tiled, and in `tma_view` a panel is a plain swizzled box. The two agree because
both start at the union's first byte, which Pallas does not promise.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels.spec import MosaicSpec, Ref, quotient, remainder
from jaxattn.backends.mosaic.tiles import PANEL
from jaxattn.backends.planning.schedule import Piece

_TILING, _SWIZZLE = plgpu.TilingTransform((8, PANEL)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]


class SharedMemory(NamedTuple):
    """Descriptions of buffers outside the kernel, and references to them inside it."""

    q: "Pipeline"  # a union of [stages * subtiles * panels, subtile_size, 64]
    k: "Pipeline"  # [stages, keys, Dk], or with `kv_in_panels` a union of [stages * panels, keys, 64]
    v: "Pipeline"
    k_fp8: "Pipeline | None"  # bytes, [stages * parts, keys, fp8_part_width]
    v_fp8: "Pipeline | None"
    out: Ref  # a union of [consumers * staged_out_panels, subtile_size, 64], or None: see `out_views`
    weights: Ref  # P, [subtile_size, keys], in decode; else None
    turn_barriers: Ref  # one for each consumer, in prefill; else None
    handover: "Pipeline | None"  # a `Handover`, in the latent kernel

    @classmethod
    def allocate(cls, spec: MosaicSpec) -> Self:
        tile, pool = spec.tile, spec.pool
        return cls(
            q=_query_pipeline(spec),
            k=_kv_pipeline(spec, tile.k_stages, spec.k.width, spec.q_dtype, consumers=tile.subtiles),
            v=_kv_pipeline(spec, tile.v_stages, spec.v.width, spec.v_dtype, consumers=tile.consumers),
            k_fp8=_fp8_pipeline(spec, spec.k.width) if pool.quantised else None,
            v_fp8=_fp8_pipeline(spec, spec.v.width) if pool.quantised else None,
            out=None if tile.splits_columns else plgpu.RefUnion(*_output_views(spec)),
            weights=None if tile.wide else _tiled((tile.subtile_size, tile.keys), spec.v_dtype),
            turn_barriers=plgpu.Barrier(num_barriers=2) if tile.subtiles == 2 else None,
            handover=_handover_pipeline(spec) if tile.splits_columns else None,
        )

    @property
    def out_views(self) -> Ref:
        """The union in which the output is staged. The latent kernel has room for it only where its queries were."""
        return self.q.buffer[2:] if self.out is None else self.out

    def key_panels(self, spec: MosaicSpec, k_stage: jax.Array, v_stage: jax.Array | None = None) -> list[Ref]:
        """A block of whole keys as wgmma reads it. Latent keys begin with their values, so they need `v_stage`."""
        panels = _column_parts(spec, self.k.buffer, k_stage, spec.k.width, PANEL)
        return panels if v_stage is None else self.value_parts(spec, v_stage, PANEL) + panels

    def value_parts(self, spec: MosaicSpec, stage: jax.Array, part_width: int) -> list[Ref]:
        """A block of V as wgmma reads it, in parts of at most `part_width` columns."""
        return _column_parts(spec, self.v.buffer, stage, spec.v.width, part_width)


class Handover(NamedTuple):
    """What the latent kernel's first consumer leaves for the second."""

    weights: Ref  # P, [64, keys]
    per_row: Ref  # float32 [2, 64]


class Pipeline(NamedTuple):
    """A circular buffer of stages, each with an mbarrier for "full" and one for "empty".

    Its producer and its consumers each keep the index of their own next stage, and visit every stage in turn.
    """

    buffer: Ref
    full_barriers: Ref
    empty_barriers: Ref

    @classmethod
    def allocate(cls, buffer: Any, *, stages: int, writes: int, consumers: int) -> Self:
        """A stage is full after `writes` arrivals, such as one for each TMA."""
        return cls(
            buffer=buffer,
            full_barriers=plgpu.Barrier(num_arrivals=writes, num_barriers=stages),
            empty_barriers=plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
        )

    @property
    def stages(self) -> int:
        return self.full_barriers.shape[0]

    def next_stage(self, stage: jax.Array) -> jax.Array:
        if self.stages <= 2:  # one subtraction, in place of a comparison and a select
            return self.stages - 1 - stage
        return jnp.where(stage == self.stages - 1, jnp.int32(0), stage + 1)

    def producer_acquire(self, stage: jax.Array | int) -> None:
        plgpu.barrier_wait(self.empty_barriers.at[stage])

    def producer_commit(self, stage: jax.Array | int, *, for_wgmma: bool = True) -> None:
        """For a stage that was filled by stores, which wgmma sees only after a fence. A TMA arrives by itself."""
        if for_wgmma:
            plgpu.commit_smem()
        plgpu.barrier_arrive(self.full_barriers.at[stage])

    def consumer_wait(self, stage: jax.Array | int) -> None:
        plgpu.barrier_wait(self.full_barriers.at[stage])

    def consumer_release(self, stage: jax.Array | int) -> None:
        plgpu.barrier_arrive(self.empty_barriers.at[stage])

    def release_all(self) -> None:
        """Each consumer starts with this, so that the producer's first pass over the stages is like the others."""
        for stage in range(self.stages):
            self.consumer_release(stage)


class KVStages(NamedTuple):
    """A consumer's place in the pipelines of K and V, which run on from one piece to the next."""

    k: jax.Array
    v: jax.Array

    @classmethod
    def first(cls) -> Self:
        return cls(jnp.int32(0), jnp.int32(0))


def unhoisted(stage: jax.Array | int, start: jax.Array) -> jax.Array:
    """`stage`, in a form that seems to depend on the block at `start`, which is never negative.

    The compiler moves the descriptors of a stage that does not change out of the mainloop, and keeps them in
    registers. A latent has so many that they would spill.
    """
    return stage + (start >> 31)


def transposed(matrix_smem: Ref) -> Ref:
    """A view. wgmma reads a 16-bit operand from shared memory in either order."""
    return matrix_smem.transpose((1, 0))


def wgmma_view(union_smem: Ref) -> Ref:
    return union_smem[0]


def tma_view(union_smem: Ref) -> Ref:
    return union_smem[1]


def staged_out_panels(spec: MosaicSpec) -> int:
    """How many panels of its output a consumer puts in shared memory at a time."""
    cramped = spec.out_dtype.itemsize == 4 or spec.pool.head_dim == 192
    return 1 if cramped else min(spec.v_panels, 2)


def fp8_part_width(width: int) -> int:
    """A block of bytes lies in parts of this many columns. A TMA's box has at most 256."""
    return math.gcd(width, 256)


def _query_pipeline(spec: MosaicSpec) -> Pipeline:
    tile = spec.tile
    stages = 1 if tile.wide or (spec.pool.latent and tile.rows > 16) else 2
    panels = tile.subtiles * spec.k_panels
    boxes_per_panel = 1 if spec.group <= tile.subtile_size or spec.rows_align else tile.subtile_size  # see `copy_rows`
    views = _panel_views(stages * panels, tile.subtile_size, spec.q_dtype)
    buffer = plgpu.RefUnion(*views, *(_output_views(spec) if tile.splits_columns else ()))
    return Pipeline.allocate(buffer, stages=stages, writes=panels * boxes_per_panel, consumers=tile.consumers)


def _output_views(spec: MosaicSpec) -> tuple[Any, Any]:
    return _panel_views(spec.tile.consumers * staged_out_panels(spec), spec.tile.subtile_size, spec.out_dtype)


def _handover_pipeline(spec: MosaicSpec) -> Pipeline:
    rows = spec.tile.rows
    buffer = Handover(_tiled((rows, spec.tile.keys), spec.v_dtype), plgpu.SMEM((2, rows), np.float32))
    return Pipeline.allocate(buffer, stages=1, writes=1, consumers=1)


def _kv_pipeline(spec: MosaicSpec, stages: int, width: int, dtype: np.dtype, *, consumers: int) -> Pipeline:
    tile = spec.tile
    boxes, panels = tile.keys // spec.box_keys, width // PANEL
    if spec.kv_in_panels:
        buffer = plgpu.RefUnion(*_panel_views(stages * panels, tile.keys, dtype))
        writes = boxes * panels
    else:
        buffer = _tiled((stages, tile.keys, width), dtype)
        writes = 1 if spec.pool.quantised else boxes  # the converter commits a whole stage at once
    return Pipeline.allocate(buffer, stages=stages, writes=writes, consumers=consumers)


def _fp8_pipeline(spec: MosaicSpec, width: int) -> Pipeline:
    """Its one consumer is the converter."""
    tile, part_width = spec.tile, fp8_part_width(width)
    boxes, parts = tile.keys // spec.box_keys, width // part_width
    buffer = plgpu.SMEM((tile.fp8_stages * parts, tile.keys, part_width), np.uint8)
    return Pipeline.allocate(buffer, stages=tile.fp8_stages, writes=boxes * parts, consumers=1)


def _tiled(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    return plgpu.SMEM(shape, dtype, transforms=(_TILING, _SWIZZLE))


def _panel_views(panels: int, rows: int, dtype: np.dtype) -> tuple[Any, Any]:
    shape = panels, rows, PANEL
    if dtype.itemsize == 4:  # too wide to swizzle, and never given to wgmma
        return plgpu.SMEM(shape, dtype), plgpu.SMEM(shape, dtype)
    return _tiled(shape, dtype), plgpu.SMEM(shape, dtype, transforms=(_SWIZZLE,))


def _column_parts(spec: MosaicSpec, kv_smem: Ref, stage: jax.Array, width: int, part_width: int) -> list[Ref]:
    if spec.kv_in_panels:
        panels = width // PANEL
        return [wgmma_view(kv_smem).at[stage * panels + panel] for panel in range(panels)]
    return [kv_smem.at[stage, :, pl.ds(column, part_width)] for column in range(0, width, part_width)]


def copy_rows(
    spec: MosaicSpec,
    subtile: Piece,
    array_ref: Ref,
    panels_smem: dict[int, Ref],
    copy: Callable[[Ref, Ref], None],
    *,
    exact: bool,
) -> None:
    """Move a subtile of Q or the output between `[T, Hkv, group, D]` in global memory and panels in shared memory.

    It calls `copy(box_ref, box_smem)` on boxes that cover the rows. `panels_smem` has each panel by its first column.
    A box's size is fixed when the kernel is compiled, but the number of rows is not. A load may cover a full subtile,
    whoever owns its last rows, while a store must be `exact`.
    """
    group = spec.group

    def copy_box(*, token: jax.Array, tokens: int, head: jax.Array | int, heads: int, row: jax.Array | int) -> None:
        for column, panel_smem in panels_smem.items():
            box_ref = array_ref.at[pl.ds(token, tokens), subtile.kv_head, pl.ds(head, heads), pl.ds(column, PANEL)]
            copy(box_ref, panel_smem.at[pl.ds(row, tokens * heads)].reshape(tokens, heads, PANEL))

    if spec.rows_align:

        def copy_subtile() -> None:
            token, head = quotient(subtile.first_row, group), remainder(subtile.first_row, group)
            copy_box(token=token, tokens=1, head=head, heads=spec.subtile_rows, row=0)

        pl.when(subtile.num_rows > 0 if exact else True)(copy_subtile)
        return

    if group > spec.subtile_rows:
        # Not even one token fits, so the subtile may start at any head. Each row is a box.
        @pl.loop(0, subtile.num_rows if exact else spec.subtile_rows)
        def _(row: jax.Array) -> None:
            token = quotient(subtile.first_row + row, group)
            head = remainder(subtile.first_row + row, group)
            copy_box(token=token, tokens=1, head=head, heads=1, row=row)

        return

    first_token, max_tokens = quotient(subtile.first_row, group), spec.subtile_rows // group
    if not exact:
        copy_box(token=first_token, tokens=max_tokens, head=0, heads=group, row=0)
        return

    # One box for each set bit of the number of tokens. The larger boxes lie before the smaller.
    num_tokens = quotient(subtile.num_rows, group)
    for bit in range(max_tokens.bit_length()):
        size = 1 << bit

        @pl.when((num_tokens & size) != 0)
        def _(size: int = size) -> None:
            before = num_tokens & ~(2 * size - 1)
            copy_box(token=first_token + before, tokens=size, head=0, heads=group, row=before * group)
