"""The layout of shared memory.

wgmma reads *panels*: rows of 128 bytes, swizzled, in groups of 8. A TMA into such a buffer must start at a multiple of
8 rows of its source, which a page does. Queries, outputs and unpaged keys start anywhere, so their buffers have a
second view of the same bytes, in which a panel is a plain swizzled box. Both views start at the union's first byte.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels.ring import Ring
from jaxattn.backends.mosaic.kernels.spec import Ref, Spec
from jaxattn.backends.mosaic.tiles import PANEL

_TILING, _SWIZZLE = plgpu.TilingTransform((8, PANEL)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]


class Shared(NamedTuple):
    q: Ring  # slots: [stages * slabs * panels, slab_size, 64], and as boxes
    k: Ring  # slots: [stages, keys, D], or [stages * panels, keys, 64] and as boxes
    v: Ring
    k_bytes: Ring | None  # slots: [stages, keys, D], for an fp8 cache
    v_bytes: Ring | None
    out: Ref  # [slabs * out_panels, slab_size, 64], and as boxes
    weights: Ref  # [slab_size, keys] in decode, else None
    turns: Ref  # in prefill, a barrier for each compute warpgroup; else None


def allocate(spec: Spec) -> Shared:
    tile, pool = spec.tile, spec.pool
    boxes, q_stages = tile.keys // spec.box_keys, 1 if tile.wide else 2

    def operand_ring(stages: int, dtype: np.dtype) -> Ring:
        if in_panels(spec):
            slots, writes = _panels(stages * spec.panels, tile.keys, dtype), boxes * spec.panels
        else:
            slots, writes = _tiled((stages, tile.keys, pool.head_dim), dtype), 1 if pool.quantised else boxes
        return Ring.of(slots, stages, writes, tile.slabs)

    def byte_ring() -> Ring | None:
        slots = plgpu.SMEM((tile.fp8_stages, tile.keys, pool.head_dim), np.uint8)
        return Ring.of(slots, tile.fp8_stages, boxes, 1) if pool.quantised else None

    q_panels = tile.slabs * spec.panels
    q_boxes = q_panels * (1 if spec.group <= tile.slab_size else tile.slab_size)
    return Shared(
        q=Ring.of(_panels(q_stages * q_panels, tile.slab_size, spec.q_dtype), q_stages, q_boxes, tile.slabs),
        k=operand_ring(tile.k_stages, spec.q_dtype),
        v=operand_ring(tile.v_stages, spec.v_dtype),
        k_bytes=byte_ring(),
        v_bytes=byte_ring(),
        out=_panels(tile.slabs * out_panels(spec), tile.slab_size, spec.out_dtype),
        weights=None if tile.wide else _tiled((tile.slab_size, tile.keys), spec.v_dtype),
        turns=plgpu.Barrier(num_barriers=2) if tile.wide else None,
    )


def in_panels(spec: Spec) -> bool:
    """Whether K and V lie panel by panel, because a TMA puts them there from any row."""
    return not spec.paged and not spec.pool.quantised


def out_panels(spec: Spec) -> int:
    """How many panels of its output a warpgroup stages at a time."""
    return min(spec.panels, 2) if spec.out_dtype.itemsize == 2 else 1


def operand(spec: Spec, ring: Ring, slot: jax.Array, width: int) -> list[Ref]:
    """A block of K or V as wgmma reads it, in parts of at most `width` columns."""
    if in_panels(spec):
        return [ring.slots[0].at[slot * spec.panels + panel] for panel in range(spec.panels)]
    return [ring.slots.at[slot, :, pl.ds(column, width)] for column in range(0, spec.pool.head_dim, width)]


def _tiled(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    return plgpu.SMEM(shape, dtype, transforms=(_TILING, _SWIZZLE))


def _panels(count: int, rows: int, dtype: np.dtype) -> Any:
    shape = count, rows, PANEL
    if dtype.itemsize == 4:  # too wide to swizzle, and never given to wgmma
        return plgpu.RefUnion(*[plgpu.SMEM(shape, dtype)] * 2)
    boxes = plgpu.SMEM(shape, dtype, transforms=(_SWIZZLE,))
    return plgpu.RefUnion(_tiled(shape, dtype), boxes)
