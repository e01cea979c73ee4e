"""What a kernel is specialised on, and the arrays that it is given."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxattn.backends.mosaic.tiles import PANEL, WGMMA_ROWS, Tile
from jaxattn.core.masks import Mask
from jaxattn.core.pool import Pool

type Ref = Any  # Pallas has no public type for a view of a reference


@dataclasses.dataclass(frozen=True)
class Spec:
    tile: Tile
    pool: Pool
    paged: bool
    group: int
    q_dtype: np.dtype
    out_dtype: np.dtype
    mask: Mask  # without its arrays
    soft_cap: float | None

    @property
    def slab_rows(self) -> int:
        return self.tile.slab_rows(self.group)

    @property
    def v_dtype(self) -> np.dtype:
        """What V and the weights are multiplied in. fp8 reaches float16 in a quarter of the instructions."""
        return np.dtype(jnp.float16) if self.pool.quantised else self.q_dtype

    @property
    def box_keys(self) -> int:
        """The keys that one TMA fetches. They lie in one page."""
        return math.gcd(self.pool.page_size, WGMMA_ROWS) if self.paged else WGMMA_ROWS

    @property
    def panels(self) -> int:
        return self.pool.head_dim // PANEL


class Operands(NamedTuple):
    """Global memory. Scalars have shape [1]."""

    worker_starts: Ref  # Schedule.worker_starts
    pieces: Ref  # Schedule.pieces
    q: Ref  # [T, Hkv, group, D]
    k: Ref  # the whole pool, or [total_keys, Hkv, D]
    v: Ref | None  # None unless K and V are separate arrays
    table: Ref | None  # [B, max_pages]
    key_starts: Ref | None  # [B + 1]
    layer: Ref | None
    scale: Ref
    q_scale: Ref | None  # [1] or [B * Hkv]
    k_scale: Ref  # [1] or [num_layers]
    v_scale: Ref
    slopes: Ref | None  # [Hq] or [B * Hq]
    sinks: Ref | None  # [Hq]
    tree: Ref | None  # Mask.tree, flattened


class Results(NamedTuple):
    out: Ref  # [T, Hkv, group, D]
    lse: Ref | None  # [T * Hq]
    partial: Ref  # [partials, tile.rows, D]
    partial_lse: Ref  # [partials, tile.rows]
