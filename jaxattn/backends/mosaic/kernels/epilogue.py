"""Normalise a subtile's result and store it: in the output if the piece had all its keys, and else as a partial."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels import memory
from jaxattn.backends.mosaic.kernels.fragments import FragmentLayout, store
from jaxattn.backends.mosaic.kernels.indexed import gather, scatter
from jaxattn.backends.mosaic.kernels.memory import SharedMemory
from jaxattn.backends.mosaic.kernels.softmax import LOG2_E, SoftmaxState, query_heads
from jaxattn.backends.mosaic.kernels.spec import MosaicSpec, Operands, Ref, Results, quotient
from jaxattn.backends.mosaic.tiles import PANEL
from jaxattn.backends.planning.schedule import Piece


@dataclasses.dataclass(frozen=True)
class Epilogue:
    spec: MosaicSpec
    in_refs: Operands
    out_refs: Results
    smem: SharedMemory
    subtile: Piece
    consumer: jax.Array | int
    first_column: int = 0  # of this consumer's part of the output. The consumer with column 0 stores the LSE.

    def store(self, state: SoftmaxState, out_parts: list[jax.Array], v_scale: jax.Array) -> None:
        """`out_parts` are the sums of PV, divided along the head's columns."""
        lax.cond(
            self.subtile.partial < 0,
            lambda: self._store_final(state, out_parts, v_scale),
            lambda: self._store_partial(state, out_parts, v_scale),
        )

    def _store_final(self, state: SoftmaxState, out_parts: list[jax.Array], scale: jax.Array) -> None:
        if self.in_refs.sinks is not None:
            # A sink is one more score, without a value. For partials, the merge adds it.
            sink = gather(self.in_refs.sinks, query_heads(self.spec, self.subtile), self._layout.per_row) * LOG2_E
            row_max = jnp.maximum(state.row_max, sink)
            rescale = jnp.exp2(state.row_max - row_max)
            state = SoftmaxState(row_max, state.row_sum * rescale + jnp.exp2(sink - row_max))
            scale *= rescale
        if self.out_refs.lse is not None and self.first_column == 0:
            self._store_lse(state)
        self._store_output(self._normalise(state, out_parts, scale))

    def _store_lse(self, state: SoftmaxState) -> None:
        spec, subtile, layout = self.spec, self.subtile, self._layout
        rows = layout.row_indices()
        tokens = quotient(subtile.first_row + rows, spec.group)
        index = tokens * spec.num_heads + query_heads(spec, subtile)
        lse = (state.row_max + jnp.log2(state.row_sum)) * math.log(2)
        scatter(self.out_refs.lse, jnp.where(rows < subtile.num_rows, index, -1), lse, layout.per_row)

    def _store_output(self, out_parts: list[jax.Array]) -> None:
        """From registers to shared memory, and from there by TMA, a few panels at a time."""
        spec, layout = self.spec, self._layout
        panels = [
            layout.columns(part, column, PANEL) for part in out_parts for column in range(0, layout.width(part), PANEL)
        ]
        staged = memory.staged_out_panels(spec)
        swizzled = spec.out_dtype.itemsize == 2
        tiled_smem, boxes_smem = memory.wgmma_view(self.smem.out_views), memory.tma_view(self.smem.out_views)

        def copy(box_ref: Ref, box_smem: Ref) -> None:
            plgpu.copy_smem_to_gmem(box_smem, box_ref)

        for first in range(0, len(panels), staged):
            # The buffer is free once the last TMA has read it. Its write to global memory may still be under way.
            if first > 0 or not spec.tile.splits_columns:  # the latent kernel has waited after its last piece
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for i in range(staged):
                panel_smem = tiled_smem.at[self.consumer * staged + i]
                layout.store(panel_smem, panels[first + i].astype(spec.out_dtype), optimized=swizzled)
            plgpu.commit_smem()  # TMA sees these stores only after a fence
            column = self.first_column + first * PANEL
            panels_smem = {column + i * PANEL: boxes_smem.at[self.consumer * staged + i] for i in range(staged)}
            memory.copy_rows(spec, self.subtile, self.out_refs.out, panels_smem, copy, exact=True)

    def _store_partial(self, state: SoftmaxState, out_parts: list[jax.Array], scale: jax.Array) -> None:
        """Straight from registers, in float32. A partial has room for the whole tile, so spare rows do no harm."""
        layout, size, index = self._layout, self.spec.tile.subtile_size, self.subtile.partial
        rows = pl.ds(0 if self.spec.tile.splits_columns else self.consumer * size, size)
        for i, part in enumerate(self._normalise(state, out_parts, scale)):
            width = layout.width(part)
            columns = pl.ds(self.first_column + i * width, width)
            layout.store(self.out_refs.partial.at[index, rows, columns], part, optimized=False)
        if self.first_column == 0:
            lse = state.row_max + jnp.log2(state.row_sum)
            store(self.out_refs.partial_lse.at[index, rows], lse, optimized=False)

    def _normalise(self, state: SoftmaxState, out_parts: list[jax.Array], scale: jax.Array) -> list[jax.Array]:
        """A row that saw no key stays 0."""
        layout = self._layout
        factor = scale / jnp.where(state.row_sum == 0, 1, state.row_sum)
        return [part * layout.broadcast_rows(factor, layout.width(part)) for part in out_parts]

    @property
    def _layout(self) -> FragmentLayout:
        return FragmentLayout(self.spec.tile)
