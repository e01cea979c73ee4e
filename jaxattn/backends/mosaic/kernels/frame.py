"""How a compute warpgroup holds its query rows in registers.

Prefill holds matrices as [rows, n]. Decode holds their transposes, [n, rows]: a wgmma always has 64 rows but may have
as few as 8 columns, so keys fill the rows and no work goes to the 56 that queries would leave empty.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels.spec import Ref
from jaxattn.backends.mosaic.tiles import Tile

_WGMMA = plgpu.Layout.WGMMA


@dataclasses.dataclass(frozen=True)
class Frame:
    tile: Tile

    @property
    def axis(self) -> int:
        """The axis of a matrix that runs over keys or over a head's dimensions."""
        return 1 if self.tile.wide else 0

    @property
    def row_layout(self) -> Any:
        return _WGMMA.reduce(self.axis)

    def shape(self, n: int) -> tuple[int, int]:
        return (self.tile.slab_size, n) if self.tile.wide else (n, self.tile.slab_size)

    def accumulator(self, n: int) -> Any:
        return plgpu.ACC(self.shape(n), jnp.float32)

    def per_row(self, value: float) -> jax.Array:
        return plgpu.layout_cast(jnp.full(self.tile.slab_size, value, jnp.float32), self.row_layout)

    def row_numbers(self) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, (self.tile.slab_size,), 0, layout=self.row_layout)

    def key_numbers(self) -> tuple[jax.Array, jax.Array]:
        """As a sum. In prefill one term is a constant and the other takes two registers; the whole would take 32."""
        keys = plgpu.broadcasted_iota(jnp.int32, self.shape(self.tile.keys), self.axis, layout=_WGMMA)
        return keys & -8, keys & 7

    def per_key(self, compute: Callable[[jax.Array, Any], jax.Array]) -> jax.Array:
        """A matrix from `compute(key numbers, their layout)`."""
        layout, keys = _WGMMA.reduce(1 - self.axis), self.tile.keys
        values = compute(plgpu.broadcasted_iota(jnp.int32, (keys,), 0, layout=layout), layout)
        return plgpu.layout_cast(lax.broadcast_in_dim(values, self.shape(keys), [self.axis]), _WGMMA)

    def spread(self, per_row: jax.Array, n: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(per_row, self.shape(n), [1 - self.axis]), _WGMMA)

    def cut(self, matrix: jax.Array, first: int, n: int) -> jax.Array:
        return matrix[:, first : first + n] if self.tile.wide else matrix[first : first + n]

    def store(self, ref: Ref, matrix: jax.Array, *, optimized: bool = True) -> None:
        """Into a reference of shape [rows, n]."""
        if not self.tile.wide:
            ref, matrix = ref.transpose((1, 0)), plgpu.layout_cast(matrix, plgpu.Layout.WGMMA_TRANSPOSED)
        store(ref, matrix, optimized=optimized)


def store(ref: Ref, value: jax.Array, *, optimized: bool) -> None:
    """Newer versions refuse a store that may be slow unless it is marked, and older ones have no mark."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=optimized)
    else:
        ref[...] = value
