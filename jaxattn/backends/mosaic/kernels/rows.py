"""Move query rows between [T, Hkv, group, D] in global memory and panels in shared memory, by TMA."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxattn.backends.mosaic.kernels.spec import Ref, Spec
from jaxattn.backends.mosaic.kernels.work import Work, quotient, remainder


def slab_of(spec: Spec, piece: Work, slab: jax.Array | int) -> Work:
    """The part of a piece that one compute warpgroup takes. It may have no rows."""
    before = slab * spec.slab_rows
    num_rows = jnp.minimum(jnp.maximum(piece.num_rows - before, 0), spec.slab_rows)
    return piece._replace(first_row=piece.first_row + before, num_rows=num_rows)


def copy_rows(
    spec: Spec, slab: Work, array: Ref, panels: list[tuple[int, Ref]], copy: Callable[[Ref, Ref], None], *, exact: bool
) -> None:
    """Call `copy(in array, in panel)` on boxes that cover the slab. `panels` pairs each with its first column.

    A box has a fixed size. Unless it must be `exact`, the whole slab is covered, whoever owns its last rows.
    """
    group = spec.group

    def box(token: jax.Array, tokens: int, head: jax.Array | int, heads: int, row: jax.Array | int) -> None:
        for column, panel in panels:
            width = panel.shape[1]
            there = array.at[pl.ds(token, tokens), slab.kv_head, pl.ds(head, heads), pl.ds(column, width)]
            copy(there, panel.at[pl.ds(row, tokens * heads)].reshape(tokens, heads, width))

    if group > spec.slab_rows:

        @pl.loop(0, slab.num_rows if exact else spec.slab_rows)
        def _(row: jax.Array) -> None:
            box(quotient(slab.first_row + row, group), 1, remainder(slab.first_row + row, group), 1, row)

        return

    first, most = quotient(slab.first_row, group), spec.slab_rows // group
    if not exact:
        box(first, most, 0, group, 0)
        return

    # One box for each set bit of the number of tokens.
    count = quotient(slab.num_rows, group)
    for size in (1 << bit for bit in range(most.bit_length())):

        @pl.when(count & size != 0)
        def _(size: int = size) -> None:
            done = count & -2 * size
            box(first + done, size, 0, group, done * group)
