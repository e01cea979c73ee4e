"""Where values live: the pipelines in shared memory, and the layout of a consumer's fragments in registers.

wgmma reads *panels*: rows of 128 bytes, swizzled, and tiled in groups of 8. A TMA into such a buffer must start at a
multiple of 8 rows of its source, which a page does. Queries, outputs and unpaged keys start anywhere, so their buffers
are unions of two views: `wgmma_view` is tiled, and in `tma_view` a panel is a plain swizzled box. The two agree because
both start at the union's first byte, which Pallas does not promise.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels.spec import MosaicSpec, Ref, quotient, remainder
from jaxattn.backends.mosaic.tiles import PANEL, MosaicTile
from jaxattn.backends.planning.schedule import Piece

_TILING, _SWIZZLE = plgpu.TilingTransform((8, PANEL)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]


class SharedMemory(NamedTuple):
    """Descriptions of buffers outside the kernel, and references to them inside it."""

    q: "Pipeline"  # a union of [stages * consumers * panels, subtile_size, 64]
    k: "Pipeline"  # [stages, keys, Dk], or with `kv_in_panels` a union of [stages * panels, keys, 64]
    v: "Pipeline"
    k_fp8: "Pipeline | None"  # bytes, [stages, keys, Dk]
    v_fp8: "Pipeline | None"
    out: Ref  # a union of [consumers * staged_out_panels, subtile_size, 64]
    weights: Ref  # P, [subtile_size, keys], in decode; else None
    turn_barriers: Ref  # one for each consumer, in prefill; else None

    @classmethod
    def allocate(cls, spec: MosaicSpec) -> Self:
        tile, pool = spec.tile, spec.pool
        return cls(
            q=_query_pipeline(spec),
            k=_kv_pipeline(spec, tile.k_stages, pool.k.width, spec.q_dtype),
            v=_kv_pipeline(spec, tile.v_stages, pool.v.width, spec.v_dtype),
            k_fp8=_fp8_pipeline(spec, pool.k.width) if pool.quantised else None,
            v_fp8=_fp8_pipeline(spec, pool.v.width) if pool.quantised else None,
            out=_panel_union(tile.consumers * staged_out_panels(spec), tile.subtile_size, spec.out_dtype),
            weights=None if tile.wide else _tiled((tile.subtile_size, tile.keys), spec.v_dtype),
            turn_barriers=plgpu.Barrier(num_barriers=tile.consumers) if tile.wide else None,
        )

    def key_panels(self, spec: MosaicSpec, stage: jax.Array) -> list[Ref]:
        """A block of K as wgmma reads it."""
        return _column_parts(spec, self.k.buffer, stage, spec.pool.k.width, PANEL)

    def value_parts(self, spec: MosaicSpec, stage: jax.Array, part_width: int) -> list[Ref]:
        """A block of V as wgmma reads it, in parts of at most `part_width` columns."""
        return _column_parts(spec, self.v.buffer, stage, spec.pool.v.width, part_width)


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

    def producer_acquire(self, stage: jax.Array) -> None:
        plgpu.barrier_wait(self.empty_barriers.at[stage])

    def producer_commit(self, stage: jax.Array) -> None:
        """For a stage that was filled by stores, which wgmma sees only after a fence. A TMA arrives by itself."""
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


def wgmma_view(union_smem: Ref) -> Ref:
    tiled_smem, _ = union_smem
    return tiled_smem


def tma_view(union_smem: Ref) -> Ref:
    _, boxes_smem = union_smem
    return boxes_smem


def staged_out_panels(spec: MosaicSpec) -> int:
    """How many panels of its output a consumer puts in shared memory at a time."""
    return min(spec.v_panels, 2) if spec.out_dtype.itemsize == 2 else 1


def _query_pipeline(spec: MosaicSpec) -> Pipeline:
    tile = spec.tile
    stages = 1 if tile.wide else 2
    panels = tile.consumers * spec.k_panels
    boxes_per_panel = 1 if spec.group <= tile.subtile_size else tile.subtile_size  # see `copy_rows`
    buffer = _panel_union(stages * panels, tile.subtile_size, spec.q_dtype)
    return Pipeline.allocate(buffer, stages=stages, writes=panels * boxes_per_panel, consumers=tile.consumers)


def _kv_pipeline(spec: MosaicSpec, stages: int, width: int, dtype: np.dtype) -> Pipeline:
    tile = spec.tile
    boxes, panels = tile.keys // spec.box_keys, width // PANEL
    if spec.kv_in_panels:
        buffer = _panel_union(stages * panels, tile.keys, dtype)
        writes = boxes * panels
    else:
        buffer = _tiled((stages, tile.keys, width), dtype)
        writes = 1 if spec.pool.quantised else boxes  # the converter commits a whole stage at once
    return Pipeline.allocate(buffer, stages=stages, writes=writes, consumers=tile.consumers)


def _fp8_pipeline(spec: MosaicSpec, width: int) -> Pipeline:
    """Its one consumer is the converter."""
    tile = spec.tile
    buffer = plgpu.SMEM((tile.fp8_stages, tile.keys, width), np.uint8)
    return Pipeline.allocate(buffer, stages=tile.fp8_stages, writes=tile.keys // spec.box_keys, consumers=1)


def _tiled(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    return plgpu.SMEM(shape, dtype, transforms=(_TILING, _SWIZZLE))


def _panel_union(panels: int, rows: int, dtype: np.dtype) -> Any:
    shape = panels, rows, PANEL
    if dtype.itemsize == 4:  # too wide to swizzle, and never given to wgmma
        return plgpu.RefUnion(plgpu.SMEM(shape, dtype), plgpu.SMEM(shape, dtype))
    return plgpu.RefUnion(_tiled(shape, dtype), plgpu.SMEM(shape, dtype, transforms=(_SWIZZLE,)))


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


@dataclasses.dataclass(frozen=True)
class FragmentLayout:
    """How a consumer holds a matrix of its query rows by `n` keys, or by `n` columns of a head, in registers.

    Prefill holds it as [rows, n]. Decode holds its transpose, [n, rows]: a wgmma always has 64 rows but may have as few
    as 8 columns, so keys fill the rows and no work goes to the 56 that queries would leave empty. Here "row" always
    means a query row, so that the softmax, the mask and the epilogue are written once for both.
    """

    tile: MosaicTile

    @property
    def row_axis(self) -> int:
        return 0 if self.tile.wide else 1

    @property
    def column_axis(self) -> int:
        """The axis that runs over keys, or over a head's columns."""
        return 1 - self.row_axis

    @property
    def per_row(self) -> Any:
        """The layout of a vector with one value for each row."""
        return plgpu.Layout.WGMMA.reduce(self.column_axis)

    @property
    def per_key(self) -> Any:
        return plgpu.Layout.WGMMA.reduce(self.row_axis)

    def shape(self, n: int) -> tuple[int, int]:
        return (self.tile.subtile_size, n) if self.tile.wide else (n, self.tile.subtile_size)

    def accumulator(self, n: int) -> Any:
        return plgpu.ACC(self.shape(n), jnp.float32)

    def fill_rows(self, value: float) -> jax.Array:
        return plgpu.layout_cast(jnp.full(self.tile.subtile_size, value, jnp.float32), self.per_row)

    def row_indices(self) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, (self.tile.subtile_size,), 0, layout=self.per_row)

    def key_indices(self) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, (self.tile.keys,), 0, layout=self.per_key)

    def split_key_indices(self) -> tuple[jax.Array, jax.Array]:
        """Each score's key within the block, as two matrices `coarse + fine`.

        In prefill `coarse` is a constant for each register and `fine` takes two registers. Their sum would take 32.
        """
        shape = self.shape(self.tile.keys)
        keys = plgpu.broadcasted_iota(jnp.int32, shape, self.column_axis, layout=plgpu.Layout.WGMMA)
        return keys & ~7, keys & 7

    def broadcast_rows(self, per_row: jax.Array, n: int) -> jax.Array:
        matrix = lax.broadcast_in_dim(per_row, self.shape(n), [self.row_axis])
        return plgpu.layout_cast(matrix, plgpu.Layout.WGMMA)

    def broadcast_keys(self, per_key: jax.Array) -> jax.Array:
        matrix = lax.broadcast_in_dim(per_key, self.shape(self.tile.keys), [self.column_axis])
        return plgpu.layout_cast(matrix, plgpu.Layout.WGMMA)

    def width(self, matrix: jax.Array) -> int:
        return matrix.shape[self.column_axis]

    def columns(self, matrix: jax.Array, first: int, n: int) -> jax.Array:
        return matrix[:, first : first + n] if self.tile.wide else matrix[first : first + n]

    def store(self, target: Ref, matrix: jax.Array, *, optimized: bool = True) -> None:
        """Into a reference of shape [rows, n], in either memory."""
        if not self.tile.wide:
            target = target.transpose((1, 0))
            matrix = plgpu.layout_cast(matrix, plgpu.Layout.WGMMA_TRANSPOSED)
        store(target, matrix, optimized=optimized)


def store(target: Ref, value: jax.Array, *, optimized: bool) -> None:
    """Newer versions of Pallas refuse a store that may be slow unless it is marked, and older ones have no mark."""
    if hasattr(plgpu, "store"):
        plgpu.store(target, value, optimized=optimized)
    else:
        target[...] = value
