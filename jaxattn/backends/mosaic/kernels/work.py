"""A worker's share of the schedule. Every role walks the same pieces and blocks, each at its own pace."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.backends.mosaic.kernels.spec import Operands, Spec
from jaxattn.backends.planning.schedule import Piece

type Work = Piece[jax.Array]

WORKER_AXIS = "_jaxattn_worker"  # a mesh axis of the same name would take its place


def for_each_piece[C](operands: Operands, body: Callable[[Work, C], C], carry: C) -> C:
    def step(index: jax.Array, carry: C) -> C:
        return body(Piece(*(operands.pieces[index, column] for column in range(len(Piece._fields)))), carry)

    worker = lax.axis_index(WORKER_AXIS)
    return lax.fori_loop(operands.worker_starts[worker], operands.worker_starts[worker + 1], step, carry)


def block_range(spec: Spec, piece: Work) -> tuple[jax.Array, jax.Array]:
    """The piece's blocks of keys. One that has no keys gets a block all the same, wholly masked."""
    first = quotient(piece.key_begin, spec.tile.keys)
    return first, quotient(jnp.maximum(piece.key_end - 1, piece.key_begin), spec.tile.keys) + 1


def for_each_block[C](spec: Spec, piece: Work, body: Callable[[jax.Array, C], C], carry: C, skip: int = 0) -> C:
    """`body` is given the first key of each block."""
    first, stop = block_range(spec, piece)
    return lax.fori_loop(first + skip, stop, lambda block, carry: body(block * spec.tile.keys, carry), carry)


def locate_layer(spec: Spec, operands: Operands) -> tuple[jax.Array | int, jax.Array | bool]:
    """A layer that may be indexed, and whether it is the one that was asked for."""
    if operands.layer is None:
        return 0, True
    layer = operands.layer[0]
    exists = (layer >= 0) & (layer < spec.pool.size("layer"))
    return jnp.where(exists, layer, jnp.int32(0)), exists


def quotient(x: jax.Array, divisor: int) -> jax.Array:
    """For `x` from 0, without the instructions that a sign would take."""
    if divisor & (divisor - 1):
        return lax.div(x, jnp.full_like(x, divisor))
    return x >> divisor.bit_length() - 1


def remainder(x: jax.Array, divisor: int) -> jax.Array:
    return x - quotient(x, divisor) * divisor if divisor & (divisor - 1) else x & divisor - 1
