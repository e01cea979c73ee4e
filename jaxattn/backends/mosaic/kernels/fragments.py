"""The layout of a consumer's fragments in registers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels.spec import Ref
from jaxattn.backends.mosaic.tiles import MosaicTile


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
