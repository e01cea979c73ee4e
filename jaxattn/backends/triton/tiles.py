"""Tile shapes for the attention kernel. They come from the compiler's figures; `jaxattn tune` sweeps others."""

import dataclasses
import functools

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


def narrow_tile(gpu: Gpu, rows: int, block_dim: int, kv_bytes: int, dot_bytes: int) -> TritonTile:
    """For decode. Two workers share an SM, so that one's loads are in flight while the other computes."""
    if dot_bytes == 4:
        return TritonTile(min(rows, 32), 16, 4, 3, 2 if gpu.roomy else 1)
    elements = 8192 if (gpu.roomy or kv_bytes == 1) and rows < 64 else 4096
    stages = _STAGES + 2 if gpu.roomy and kv_bytes == 1 else _STAGES  # fp8 blocks are small, so keep one more
    return TritonTile(rows, min(elements // block_dim, 128), 4, stages, 2)


def wide_tile(gpu: Gpu, block_dim: int, kv_bytes: int, dot_bytes: int) -> TritonTile:
    """For prefill: the largest tile that stays in registers."""
    if dot_bytes == 4:  # exact float32 products do not use the tensor cores
        return TritonTile(64 if block_dim <= 128 else 32, 16, 8, 3, 1)
    if block_dim == 256:
        return TritonTile(128, 32, 8, _STAGES, 1) if gpu.roomy else TritonTile(64, 16, 4, _STAGES, 1)
    if gpu.capability == 90 and kv_bytes == 2:
        return TritonTile(128, 128, 8, _STAGES, 1)
    return TritonTile(128, 64 if gpu.roomy or block_dim <= 64 else 32, 8, _STAGES, 1)
