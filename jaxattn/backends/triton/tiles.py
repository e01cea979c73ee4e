"""Tile shapes for the attention kernel. They come from the compiler's figures; `jaxattn tune` sweeps others."""

import dataclasses
import functools
from typing import NamedTuple

from jaxattn.backends.target import Gpu


@dataclasses.dataclass(frozen=True)
class TritonTile:
    rows: int
    keys: int
    num_warps: int
    num_stages: int
    workers_per_sm: int

    def __post_init__(self) -> None:
        for name in "rows", "keys":
            size = getattr(self, name)
            if size < 16 or size & (size - 1):
                raise ValueError(f"a tile's {name} must be a power of two from 16, got {size}")

    def rivals(self) -> list["TritonTile"]:
        """Other tiles that are worth timing. Some may not fit a GPU's shared memory."""
        change = functools.partial(dataclasses.replace, self)
        shorter, deeper, workers = max(self.keys // 2, 16), self.num_stages + 2, self.workers_per_sm
        others = [change(keys=shorter, num_stages=deeper), change(num_stages=deeper)]
        if workers > 1:
            others += [
                change(workers_per_sm=workers + 1),
                change(keys=shorter, num_stages=deeper, workers_per_sm=2 * workers),
                change(keys=2 * self.keys, num_warps=2 * self.num_warps, workers_per_sm=workers // 2),
            ]
        else:
            others += [
                change(keys=shorter),
                change(rows=self.rows // 2, keys=shorter, num_warps=self.num_warps // 2, workers_per_sm=2),
            ]
        return [tile for tile in dict.fromkeys(others) if tile != self]


# A key's address depends on a load from the block table, so Triton spends half of the stages on page ids. Five stages
# keep two blocks of K and V in shared memory, and three where the matrix instruction reads them from there.
# Without a table, three stages do the same.
_STAGES = 5


class TileSizes(NamedTuple):
    """What a tile depends on. The widths include their padding."""

    k_width: int
    v_width: int
    latent: bool  # whether the values are part of the keys
    kv_bytes: int
    dot_bytes: int

    @property
    def widest(self) -> int:
        return max(self.k_width, self.v_width)


def narrow_tile(gpu: Gpu, rows: int, sizes: TileSizes) -> TritonTile:
    """For decode. Two workers share an SM, so that one's loads are in flight while the other computes."""
    if sizes.widest > 256:
        return _large_head_tile(gpu, rows, sizes)
    if sizes.dot_bytes == 4:
        return TritonTile(min(rows, 32), 16, 4, 3, 2 if gpu.roomy else 1)
    elements = 8192 if (gpu.roomy or sizes.kv_bytes == 1) and rows < 64 else 4096
    stages = _STAGES + 2 if gpu.roomy and sizes.kv_bytes == 1 else _STAGES  # fp8 blocks are small, so keep one more
    return TritonTile(rows, min(elements >> (sizes.widest - 1).bit_length(), 128), 4, stages, 2)


def wide_tile(gpu: Gpu, sizes: TileSizes) -> TritonTile:
    """For prefill: the largest tile that stays in registers."""
    if sizes.widest > 256:
        return _large_head_tile(gpu, 64, sizes)
    if sizes.dot_bytes == 4:  # exact float32 products do not use the tensor cores
        return TritonTile(64 if sizes.widest <= 128 else 32, 16, 8, 3, 1)
    if sizes.widest > 128:
        keys = 64 if gpu.capability == 90 and sizes.k_width + sizes.v_width <= 320 else 32
        return TritonTile(128, keys, 8, _STAGES, 1) if gpu.roomy else TritonTile(64, 16, 4, _STAGES, 1)
    if gpu.capability == 90 and sizes.kv_bytes == 2:
        return TritonTile(128, 128, 8, _STAGES, 1)
    return TritonTile(128, 64 if gpu.roomy or sizes.widest <= 64 else 32, 8, _STAGES, 1)


def _large_head_tile(gpu: Gpu, rows: int, sizes: TileSizes) -> TritonTile:
    """For heads past 256. More than 32 rows of such an output spill, and one worker's blocks fill an SM."""
    if sizes.dot_bytes == 4:
        return TritonTile(16, 16, 8, 3, 1)
    rows = min(rows, 32)
    if not gpu.roomy:
        return TritonTile(rows, 16, rows // 4, _STAGES, 1)
    long_block_fits = gpu.capability == 90 and sizes.latent and (sizes.kv_bytes == 2 or rows == 16)
    return TritonTile(rows, 64 if long_block_fits else 32, 8, _STAGES, 1)
