"""Tile shapes for the Mosaic kernels. They come from the compiler's figures; `jaxattn tune` sweeps others."""

import dataclasses
import functools

from jaxattn.core.pool import Pool

WGMMA_ROWS = 64  # every wgmma has this many rows
PANEL = 64  # the 16-bit columns in one swizzled row of 128 bytes
WIDE_ROWS = 2 * WGMMA_ROWS
LATENT_ROWS = WGMMA_ROWS  # the wide tile of a latent pool, whose output would not fit the registers with more
MAX_NARROW_ROWS = 32
NARROW_ROW_STEP = 8  # a narrow tile's rows are a wgmma's columns, which come in eights


@dataclasses.dataclass(frozen=True)
class MosaicTile:
    """128 rows select the prefill kernel, 64 the latent kernel, and fewer the decode kernel.

    `jaxattn tune` stores these fields by name.
    """

    rows: int
    keys: int  # in a block
    k_stages: int
    v_stages: int
    fp8_stages: int = 0  # for K's bytes, and as many for V's

    def __post_init__(self) -> None:
        narrow_rows = range(NARROW_ROW_STEP, MAX_NARROW_ROWS + 1, NARROW_ROW_STEP)
        if self.rows not in (*narrow_rows, LATENT_ROWS, WIDE_ROWS) or self.keys not in (64, 128):
            raise ValueError(f"a tile has 8, 16, 24, 32, 64 or 128 rows, and 64 or 128 keys; got {self}")
        if self.k_stages < 1 or self.v_stages < self._least_v_stages or self.fp8_stages < 0:
            raise ValueError(f"a tile needs a stage for K and for V, and prefill two for V; got {self}")

    @property
    def wide(self) -> bool:
        return self.rows > MAX_NARROW_ROWS

    @property
    def consumers(self) -> int:
        """The consumer warpgroups."""
        return 2 if self.wide else 1

    @property
    def splits_columns(self) -> bool:
        """Whether the consumers divide the output's columns between them, and not its rows."""
        return self.rows == LATENT_ROWS

    @property
    def subtiles(self) -> int:
        return 2 if self.rows == WIDE_ROWS else 1

    @property
    def subtile_size(self) -> int:
        return self.rows // self.subtiles

    def subtile_rows(self, group: int) -> int:
        """How many of a subtile's rows are used: whole tokens, unless even one does not fit."""
        if group > self.subtile_size:
            return self.subtile_size
        return self.subtile_size // group * group

    def rivals(self) -> list["MosaicTile"]:
        """Other tiles that take no more shared memory: shallower pipelines, or shorter blocks in deeper ones."""
        change = functools.partial(dataclasses.replace, self)
        k, v, fp8 = self.k_stages, self.v_stages, self.fp8_stages
        others = [change(k_stages=min(k, 2), v_stages=min(v, 2), fp8_stages=min(fp8, 2))]
        if k >= self._least_v_stages:
            others.append(change(k_stages=v, v_stages=k))
        if k == v == 1 and fp8 > 2:
            others.append(change(k_stages=2, v_stages=2, fp8_stages=fp8 - 2))
        if self.keys == 128:
            others.append(change(keys=64, k_stages=2 * k, v_stages=2 * v, fp8_stages=2 * fp8))
        return [tile for tile in dict.fromkeys(others) if tile != self]

    @property
    def _least_v_stages(self) -> int:
        """Prefill waits for a block's values before it releases those of the block before."""
        return 2 if self.rows == WIDE_ROWS else 1


def narrow_tile(rows: int, pool: Pool) -> MosaicTile:
    """For decode: pipelines of 192 KiB in all, or as near to that as the queries leave room for."""
    width, fp8 = pool.k.width, pool.quantised
    if pool.latent:  # a stage of both has 72 KiB
        return MosaicTile(rows, 64, 1, 1, fp8_stages=3 if rows < 32 else 2) if fp8 else MosaicTile(rows, 64, 2, 2)
    if width == 192:  # a stage of K has 48 KiB, and one of V 32
        deepest = 3 if rows <= 16 else 2
        return MosaicTile(rows, 128, 1, 1, fp8_stages=deepest) if fp8 else MosaicTile(rows, 128, 2, deepest)
    keys = 64 if width == 256 else 128
    stages_in_32_kib = 2 if width == 64 else 1  # of 16-bit K or V
    given_to_queries = 1 if rows * width > 6144 else 0
    if fp8:
        fp8_stages = 4 * stages_in_32_kib - given_to_queries
        return MosaicTile(rows, keys, k_stages=stages_in_32_kib, v_stages=stages_in_32_kib, fp8_stages=fp8_stages)
    return MosaicTile(rows, keys, k_stages=3 * stages_in_32_kib - given_to_queries, v_stages=3 * stages_in_32_kib)


def wide_tile(pool: Pool) -> MosaicTile:
    """For prefill: the longest block that stays in registers. V is released later than K, so it gets the odd stage."""
    return (_WIDE_FP8_TILES if pool.quantised else _WIDE_TILES)[pool.head_dim]


_WIDE_TILES = {
    64: MosaicTile(WIDE_ROWS, keys=128, k_stages=4, v_stages=4),
    128: MosaicTile(WIDE_ROWS, keys=128, k_stages=2, v_stages=3),
    192: MosaicTile(WIDE_ROWS, keys=128, k_stages=2, v_stages=2),
    256: MosaicTile(WIDE_ROWS, keys=64, k_stages=2, v_stages=2),
    576: MosaicTile(LATENT_ROWS, keys=64, k_stages=2, v_stages=2),
}
_WIDE_FP8_TILES = {
    64: MosaicTile(WIDE_ROWS, keys=128, k_stages=3, v_stages=3, fp8_stages=4),
    128: MosaicTile(WIDE_ROWS, keys=128, k_stages=2, v_stages=2, fp8_stages=1),
    192: MosaicTile(WIDE_ROWS, keys=64, k_stages=2, v_stages=2, fp8_stages=3),
    256: MosaicTile(WIDE_ROWS, keys=64, k_stages=1, v_stages=2, fp8_stages=1),
    576: MosaicTile(LATENT_ROWS, keys=64, k_stages=1, v_stages=1, fp8_stages=2),
}
# At 192/128, staging an output in float32 takes the room of a longer block.
WIDE_192_FLOAT32_TILE = MosaicTile(WIDE_ROWS, keys=64, k_stages=3, v_stages=4)
