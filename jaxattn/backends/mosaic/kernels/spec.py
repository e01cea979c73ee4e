"""What every warpgroup is given: the static sizes, the arrays, and its part of the schedule."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn.backends.mosaic.tiles import PANEL, WGMMA_ROWS, MosaicTile
from jaxattn.backends.planning.schedule import Piece
from jaxattn.core.masks import Mask
from jaxattn.core.pool import Half, Pool

type Ref = Any  # Pallas has no public type for a view of a reference

WORKER_AXIS = "_jaxattn_worker"  # a mesh axis of the same name would take its place


@dataclasses.dataclass(frozen=True, kw_only=True)
class MosaicSpec:
    tile: MosaicTile
    pool: Pool
    paged: bool
    group: int  # query heads per KV head
    q_dtype: np.dtype  # what Q and K are multiplied in
    out_dtype: np.dtype
    mask: Mask  # without its arrays
    soft_cap: float | None

    def __post_init__(self) -> None:
        if self.tile.wide and self.tile.splits_columns != self.pool.latent:
            raise ValueError(f"a wide tile has 64 rows for a latent cache, and 128 for any other; got {self.tile}")

    @property
    def k(self) -> Half:
        """What passes through the pipeline of K. A latent passes through that of V only, and QKᵀ reads it there."""
        return self.pool.rope or self.pool.k

    @property
    def v(self) -> Half:
        return self.pool.v

    @property
    def num_heads(self) -> int:
        return self.group * self.pool.num_kv_heads

    @property
    def subtile_rows(self) -> int:
        return self.tile.subtile_rows(self.group)

    @property
    def v_dtype(self) -> np.dtype:
        """What P and V are multiplied in. fp8 reaches float16 in a quarter of the instructions that bfloat16 takes."""
        return np.dtype(jnp.float16) if self.pool.quantised and not self.pool.latent else self.q_dtype

    @property
    def box_keys(self) -> int:
        """The keys that one TMA fetches. They lie in one page."""
        return math.gcd(self.pool.page_size, WGMMA_ROWS) if self.paged else WGMMA_ROWS

    @property
    def k_panels(self) -> int:
        """The panels in a head of Q, or in a whole key."""
        return self.pool.head_dim // PANEL

    @property
    def v_panels(self) -> int:
        """The panels in a head of V or the output."""
        return self.v.width // PANEL

    @property
    def rows_align(self) -> bool:
        """Whether each subtile is a full run of one token's heads."""
        return self.group > self.tile.subtile_size and self.group % self.tile.subtile_size == 0

    @property
    def kv_in_panels(self) -> bool:
        """Whether K and V lie in shared memory panel by panel, because a TMA must put them there from any row."""
        return not self.paged and not self.pool.quantised


class Operands(NamedTuple):
    """Arrays outside the kernel, and references to global memory inside it. Scalars have shape [1]."""

    worker_starts: Ref  # Schedule.worker_starts
    pieces: Ref  # Schedule.pieces
    q: Ref  # [T, Hkv, group, Dk]
    q_rope: Ref | None  # [T, 1, group, 64], for a latent pool
    k: Ref  # the whole pool, or the first array of a pair, or [total_keys, Hkv, Dk]
    v: Ref | None  # the second array of a pair, or None
    table: Ref | None  # [B, max_pages], for paged keys
    key_starts: Ref | None  # [B + 1], for unpaged keys
    layer: Ref | None
    scale: Ref
    q_scale: Ref | None  # [1] or [B * Hkv]
    k_scale: Ref  # [1] or [num_layers]
    v_scale: Ref
    slopes: Ref | None  # [Hq] or [B * Hq]
    sinks: Ref | None  # [Hq]
    tree: Ref | None  # Mask.tree, flattened
    ranges: Ref | None  # Mask.ranges, flattened


class Results(NamedTuple):
    out: Ref  # [T, Hkv, group, Dv]
    lse: Ref | None  # [T * Hq]
    partial: Ref  # [partials, tile.rows, Dv]
    partial_lse: Ref  # [partials, tile.rows], in base 2


def for_each_piece[C](in_refs: Operands, body: Callable[[Piece, C], C], carry: C) -> C:
    """Loop over this worker's pieces."""

    def step(index: jax.Array, carry: C) -> C:
        piece = Piece(*(in_refs.pieces[index, column] for column in range(len(Piece._fields))))
        return body(piece, carry)

    worker = lax.axis_index(WORKER_AXIS)
    return lax.fori_loop(in_refs.worker_starts[worker], in_refs.worker_starts[worker + 1], step, carry)


def for_each_block[C](
    spec: MosaicSpec, piece: Piece, body: Callable[[jax.Array, C], C], carry: C, *, skip: int = 0
) -> C:
    """Loop over a piece's blocks of keys, after the first `skip`. `body` is given the first key of each."""
    first, stop = block_range(spec, piece)
    return lax.fori_loop(first + skip, stop, lambda block, carry: body(block * spec.tile.keys, carry), carry)


def block_range(spec: MosaicSpec, piece: Piece) -> tuple[jax.Array, jax.Array]:
    """The piece's blocks `[first, stop)`. A piece without keys gets one block all the same, wholly masked."""
    first = quotient(piece.key_begin, spec.tile.keys)
    last_key = jnp.maximum(piece.key_end - 1, piece.key_begin)
    return first, quotient(last_key, spec.tile.keys) + 1


def subtile_of(spec: MosaicSpec, piece: Piece, consumer: jax.Array | int) -> Piece:
    """The part of a piece that one consumer takes. It may have no rows."""
    rows_before = consumer * spec.subtile_rows
    num_rows = jnp.minimum(jnp.maximum(piece.num_rows - rows_before, 0), spec.subtile_rows)
    return piece._replace(first_row=piece.first_row + rows_before, num_rows=num_rows)


def locate_layer(spec: MosaicSpec, in_refs: Operands) -> tuple[jax.Array | int, jax.Array | bool]:
    """A layer that is safe to index, and whether it is the one that was asked for."""
    if in_refs.layer is None:
        return 0, True
    layer = in_refs.layer[0]
    exists = (layer >= 0) & (layer < spec.pool.size("layer"))
    return jnp.where(exists, layer, jnp.int32(0)), exists


def quotient(x: jax.Array, divisor: int) -> jax.Array:
    """`x // divisor` for `x` from 0, without the instructions that a sign would take."""
    if _is_power_of_two(divisor):
        return x >> (divisor.bit_length() - 1)
    return lax.div(x, jnp.full_like(x, divisor))


def remainder(x: jax.Array, divisor: int) -> jax.Array:
    """`x % divisor`, likewise."""
    if _is_power_of_two(divisor):
        return x & (divisor - 1)
    return x - quotient(x, divisor) * divisor


def _is_power_of_two(n: int) -> bool:
    return n.bit_count() == 1
