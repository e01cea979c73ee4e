"""Tile shapes for the Mosaic kernels. They come from the compiler's figures; `jaxattn tune` sweeps others."""

import dataclasses

WGMMA_ROWS = 64  # every wgmma has this many rows
PANEL = 64  # the 16-bit columns in one swizzled row of 128 bytes
WIDE_ROWS = 2 * WGMMA_ROWS
MAX_NARROW_ROWS = 32


@dataclasses.dataclass(frozen=True)
class Tile:
    """128 rows select the prefill kernel, and fewer the decode kernel. Stages are the slots of each ring."""

    rows: int
    keys: int
    k_stages: int
    v_stages: int
    fp8_stages: int = 0  # for K's bytes, and as many for V's

    def __post_init__(self) -> None:
        if self.rows not in (*range(8, MAX_NARROW_ROWS + 1, 8), WIDE_ROWS) or self.keys not in (64, 128):
            raise ValueError(f"a tile has 8, 16, 24, 32 or 128 rows, and 64 or 128 keys; got {self}")
        if self.k_stages < 1 or self.v_stages < self.slabs or self.fp8_stages < 0:
            raise ValueError(f"a tile needs a stage for K and for V, and prefill two for V; got {self}")

    @property
    def wide(self) -> bool:
        return self.rows == WIDE_ROWS

    @property
    def slabs(self) -> int:
        """Each compute warpgroup takes one slab of the rows."""
        return 2 if self.wide else 1

    @property
    def slab_size(self) -> int:
        return self.rows // self.slabs

    def slab_rows(self, group: int) -> int:
        """How many of a slab's rows are used: whole tokens, unless even one does not fit."""
        return self.slab_size // group * group or self.slab_size

    def rivals(self) -> list["Tile"]:
        """Other tiles that take no more shared memory: shallower rings, or shorter blocks in longer ones."""
        k, v, fp8 = self.k_stages, self.v_stages, self.fp8_stages
        others = [(self.keys, min(k, 2), min(v, 2), min(fp8, 2))]
        others += [(self.keys, v, k, fp8)] if k >= self.slabs else []
        others += [(self.keys, 2, 2, fp8 - 2)] if (k, v) == (1, 1) and fp8 > 2 else []
        others += [(64, 2 * k, 2 * v, 2 * fp8)] if self.keys == 128 else []
        return [tile for tile in dict.fromkeys(Tile(self.rows, *other) for other in others) if tile != self]


def narrow_tile(rows: int, head_dim: int, fp8: bool) -> Tile:
    """For decode: rings of 192 KiB, or as near to that as the queries leave room for."""
    keys, laps = 64 if head_dim == 256 else 128, 2 if head_dim == 64 else 1
    cramped = rows * head_dim > 6144
    return Tile(rows, keys, laps, laps, 4 * laps - cramped) if fp8 else Tile(rows, keys, 3 * laps - cramped, 3 * laps)


def wide_tile(head_dim: int, fp8: bool) -> Tile:
    """For prefill: the longest block that stays in registers. V is released later than K, so it gets the odd slot."""
    if head_dim == 256:
        return Tile(WIDE_ROWS, 64, 1, 2, 1) if fp8 else Tile(WIDE_ROWS, 64, 2, 2)
    if head_dim == 128:
        return Tile(WIDE_ROWS, 128, 2, 2, 1) if fp8 else Tile(WIDE_ROWS, 128, 2, 3)
    return Tile(WIDE_ROWS, 128, 3, 3, 4) if fp8 else Tile(WIDE_ROWS, 128, 4, 4)
