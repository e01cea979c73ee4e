"""A stack of weight matrices, one for each expert, in any of the formats that the products read in place."""

import dataclasses
from typing import Literal

import jax
import numpy as np

from jaxattn.core.pytrees import static_field
from jaxattn.quant import layouts

type WeightFormat = Literal["float", "fp8", "nvfp4", "mxfp4"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrices:
    """A weight is its value, times its block's scale, times its row's scale. Every array starts with the experts."""

    values: jax.Array  # [E, N, K], or for fp4 [E, N, K / 2]
    block_scales: jax.Array | None = None
    scale: jax.Array | None = None  # [E, runs], for equal runs of the stored rows
    format: WeightFormat = static_field("float")
    block: tuple[int, int] = static_field((1, 1))  # the rows and columns that share a block scale
    scale_layout: str = static_field("linear")
    shuffle: int | None = static_field(None)  # the length of the runs within which the stored rows are shuffled
    by_column: bool = static_field(False)  # whether the values are [E, K, N]

    @property
    def is_fp4(self) -> bool:
        return self.format in ("nvfp4", "mxfp4")

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(E, N, K)`, however the values are stored."""
        count, rows, columns = self.values.shape
        if self.by_column:
            return count, columns, rows
        return count, rows, 2 * columns if self.is_fp4 else columns

    def stored_rows(self, order: str = "gate_up") -> np.ndarray | None:
        """Where each row is stored, for the gate's rows and then the up projection's. None if that is their order."""
        count = self.shape[1]
        rows = np.arange(count, dtype=np.int32)
        if self.shuffle:
            rows = layouts.shuffle(rows, 0, run=self.shuffle, undo=True)
        if order.endswith("interleaved"):
            rows = rows.reshape(-1, 2).T.ravel()
        if order.startswith("up_gate"):
            rows = np.roll(rows, count // 2)
        return None if (rows == np.arange(count)).all() else rows
