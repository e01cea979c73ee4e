"""Tile shapes for the attention kernel. They come from the compiler's figures; `jaxattn tune` sweeps others."""

import dataclasses

from jaxattn.backends.target import Gpu


@dataclasses.dataclass(frozen=True)
class Tile:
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

    def rivals(self) -> list["Tile"]:
        """Other tiles that are worth timing. Some may not fit a GPU's shared memory."""
        rows, keys, warps, stages, workers = dataclasses.astuple(self)
        half = max(keys // 2, 16)
        others = [(rows, half, warps, stages + 2, workers), (rows, keys, warps, stages + 2, workers)]
        if workers > 1:
            others += [(rows, keys, warps, stages, workers + 1), (rows, half, warps, stages + 2, 2 * workers)]
            others += [(rows, 2 * keys, 2 * warps, stages, workers // 2)]
        else:
            others += [(rows, half, warps, stages, workers), (rows // 2, half, warps // 2, stages, 2)]
        return [tile for tile in dict.fromkeys(Tile(*other) for other in others) if tile != self]


# A key's address depends on a load from the block table, so Triton spends half of the stages on page ids. Five stages
# keep two blocks of K and V in shared memory, and three where the matrix instruction reads them from there.
# Without a table, three stages do the same.
_STAGES = 5


def narrow_tile(gpu: Gpu, rows: int, block_dim: int, kv_bytes: int, dot_bytes: int) -> Tile:
    """For decode. Two workers share an SM, so that one's loads are in flight while the other computes."""
    if dot_bytes == 4:
        return Tile(min(rows, 32), 16, 4, 3, 2 if gpu.roomy else 1)
    elements = 8192 if (gpu.roomy or kv_bytes == 1) and rows < 64 else 4096
    stages = _STAGES + 2 if gpu.roomy and kv_bytes == 1 else _STAGES  # fp8 blocks are small, so keep one more
    return Tile(rows, min(elements // block_dim, 128), 4, stages, 2)


def wide_tile(gpu: Gpu, block_dim: int, kv_bytes: int, dot_bytes: int) -> Tile:
    """For prefill: the largest tile that stays in registers."""
    if dot_bytes == 4:  # exact float32 products do not use the tensor cores
        return Tile(64 if block_dim <= 128 else 32, 16, 8, 3, 1)
    if block_dim == 256:
        return Tile(128, 32, 8, _STAGES, 1) if gpu.roomy else Tile(64, 16, 4, _STAGES, 1)
    if gpu.capability == 90 and kv_bytes == 2:
        return Tile(128, 128, 8, _STAGES, 1)
    return Tile(128, 64 if gpu.roomy or block_dim <= 64 else 32, 8, _STAGES, 1)
