"""The loader warpgroup. One warp fetches Q, one K and one V, so that none waits for another's ring."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels import work
from jaxattn.backends.mosaic.kernels.ring import Ring
from jaxattn.backends.mosaic.kernels.rows import copy_rows, slab_of
from jaxattn.backends.mosaic.kernels.shared import Shared, in_panels
from jaxattn.backends.mosaic.kernels.spec import Operands, Spec
from jaxattn.backends.mosaic.kernels.work import Work
from jaxattn.backends.mosaic.tiles import PANEL

type _Box = dict[str, jax.Array | pl.Slice]  # indices by the name of their axis


def load(spec: Spec, operands: Operands, shared: Shared) -> None:
    @plgpu.warp_map
    def _(warp: jax.Array) -> None:
        pl.when(warp == 0)(lambda: _load_keys(spec, operands, shared.k_bytes or shared.k, 0))
        pl.when(warp == 1)(lambda: _load_keys(spec, operands, shared.v_bytes or shared.v, 1))
        pl.when(warp == 2)(lambda: _load_queries(spec, operands, shared.q))


def _load_queries(spec: Spec, operands: Operands, ring: Ring) -> None:
    def fetch(piece: Work, slot: jax.Array) -> jax.Array:
        ring.acquire(slot)
        copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=ring.full.at[slot])
        for slab in range(spec.tile.slabs):
            first = (slot * spec.tile.slabs + slab) * spec.panels
            panels = [(i * PANEL, ring.slots[1].at[first + i]) for i in range(spec.panels)]
            copy_rows(spec, slab_of(spec, piece, slab), operands.q, panels, copy, exact=False)
        return ring.after(slot)

    work.for_each_piece(operands, fetch, jnp.int32(0))


def _load_keys(spec: Spec, operands: Operands, ring: Ring, half: int) -> None:
    """`half` is 0 for K and 1 for V. A box that is not wanted is read from outside the array, which gives zeros."""
    source = operands.v if half and operands.v is not None else operands.k
    layer, layer_exists = work.locate_layer(spec, operands)
    num_pages = jnp.where(layer_exists, jnp.uint32(spec.pool.num_pages), jnp.uint32(0))
    find = functools.partial(_find_pages, num_pages=num_pages) if spec.paged else _find_rows
    axes = spec.pool.axes if spec.paged else ("token", "head", "dim")

    def fetch_piece(piece: Work, slot: jax.Array) -> jax.Array:
        def fetch(start: jax.Array, slot: jax.Array) -> jax.Array:
            # The table is read before the wait, which hides its latency.
            boxes = find(spec, operands, piece, start)
            ring.acquire(slot)
            for offset, box in zip(range(0, spec.tile.keys, spec.box_keys), boxes, strict=True):
                index = box | {"layer": layer, "kv": half, "head": piece.kv_head, "dim": slice(None)}
                there, keys = source.at[tuple(index[axis] for axis in axes)], pl.ds(offset, spec.box_keys)
                if in_panels(spec):
                    for panel in range(spec.panels):
                        here = ring.slots[1].at[slot * spec.panels + panel, keys]
                        plgpu.copy_gmem_to_smem(there.at[:, pl.ds(panel * PANEL, PANEL)], here, ring.full.at[slot])
                else:
                    plgpu.copy_gmem_to_smem(there, ring.slots.at[slot, keys], ring.full.at[slot])
            return ring.after(slot)

        return work.for_each_block(spec, piece, fetch, slot)

    work.for_each_piece(operands, fetch_piece, jnp.int32(0))


def _wanted(spec: Spec, piece: Work, start: jax.Array, offset: int) -> jax.Array:
    wanted = piece.key_end - start > offset
    return wanted if spec.mask.left is None else wanted & (piece.key_begin - start < offset + spec.box_keys)


def _find_pages(spec: Spec, operands: Operands, piece: Work, start: jax.Array, num_pages: jax.Array) -> list[_Box]:
    assert operands.table is not None
    page_size, last_column = spec.pool.page_size, operands.table.shape[1] - 1
    # Mosaic may fold the outer axes into one, so only a page past the end of the whole array is surely outside it.
    outside = jnp.int32(math.prod(operands.k.shape[: spec.pool.axes.index("page") + 1]))
    boxes: list[_Box] = []
    token: jax.Array | int
    for offset in range(0, spec.tile.keys, spec.box_keys):
        if spec.tile.keys % page_size:
            column, token = work.quotient(start + offset, page_size), work.remainder(start + offset, page_size)
        else:
            column, token = work.quotient(start, page_size) + offset // page_size, offset % page_size
        page = operands.table[piece.request, jnp.minimum(column, last_column)]
        follow = _wanted(spec, piece, start, offset) & (page.astype(jnp.uint32) < num_pages)
        boxes.append({"page": jnp.where(follow, page, outside), "token": pl.ds(token, spec.box_keys)})
    return boxes


def _find_rows(spec: Spec, operands: Operands, piece: Work, start: jax.Array) -> list[_Box]:
    assert operands.key_starts is not None
    first, outside = operands.key_starts[piece.request] + start, jnp.int32(operands.k.shape[0])
    return [
        {"token": pl.ds(jnp.where(_wanted(spec, piece, start, offset), first + offset, outside), spec.box_keys)}
        for offset in range(0, spec.tile.keys, spec.box_keys)
    ]
