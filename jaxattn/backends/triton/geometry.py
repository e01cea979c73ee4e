"""A pool as the kernels address it: their constants, and the numbers that they read at run time."""

from typing import NamedTuple

import jax
import numpy as np
import triton

from jaxattn.backends.problem import Pages
from jaxattn.backends.triton.kernels.spec import HalfSpec, HeadSpec, PoolSpec
from jaxattn.core import fp8
from jaxattn.core.pool import Half, Pool

_LEAST_BLOCK = 16  # of a product's operand
_LEAST_SPLIT = 128  # below this, padding a head costs less than another product


class Columns(NamedTuple):
    """What the attention kernel multiplies. See `AttentionSpec`."""

    k: HalfSpec
    k_tail: HalfSpec | None
    v: HalfSpec
    v_tail: HalfSpec | None

    @property
    def k_width(self) -> int:
        """With the padding."""
        return self.k.block_width + (self.k_tail.block_width if self.k_tail else 0)

    @property
    def v_width(self) -> int:
        return self.v.block_width + (self.v_tail.block_width if self.v_tail else 0)


def columns(pages: Pages) -> Columns:
    pool = pages.pool
    if pool.rope is not None:
        latent = _half_spec(pool, pool.k, pages.k_scale)
        return Columns(latent, _half_spec(pool, pool.rope, pages.k_scale), latent, None)
    return Columns(*_with_tail(pool, pool.k, pages.k_scale), *_with_tail(pool, pool.v, pages.v_scale))


def whole_head(width: int) -> HeadSpec:
    return HeadSpec(head_width=width, first=0, width=width, block_width=_block_width(width))


def pool_spec(pages: Pages, capability: int) -> PoolSpec:
    """With the two halves whole, as they are written."""
    pool = pages.pool
    first, second = pool.halves
    return PoolSpec(
        kv_heads=pool.num_kv_heads,
        page_size=pool.page_size,
        k=_half_spec(pool, first, pages.k_scale),
        v=_half_spec(pool, second, pages.v_scale),
        e5m2=pool.dtype == fp8.E5M2,
        capability=capability,
    )


def pool_scalars(pool: Pool) -> dict[str, np.integer]:
    """Offsets are given in rows, so that the compiler can see that they keep the alignment."""
    first, second = pool.halves
    return {
        "num_layers": np.int32(pool.size("layer")),
        "num_pages": np.int32(pool.num_pages),
        "layer_rows": np.int64(first.layer_stride // _row_width(pool, first)),  # a pair's arrays have as many
        "v_rows": np.int64(second.offset // _row_width(pool, second)),
    }


def _block_width(width: int) -> int:
    return max(triton.next_power_of_2(width), _LEAST_BLOCK)


def _row_width(pool: Pool, half: Half) -> int:
    return pool.shapes[half.array][-1]


def _with_tail(pool: Pool, half: Half, scale: jax.Array) -> tuple[HalfSpec, HalfSpec | None]:
    """Two parts, where they pad the head less than one."""
    main = _block_width(half.width) // 2
    if main < _LEAST_SPLIT or _block_width(half.width - main) == main:
        return _half_spec(pool, half, scale), None
    return _half_spec(pool, half, scale, stop=main), _half_spec(pool, half, scale, first=main)


def _half_spec(pool: Pool, half: Half, scale: jax.Array, *, first: int = 0, stop: int | None = None) -> HalfSpec:
    width, row_width = (stop or half.width) - first, _row_width(pool, half)
    return HalfSpec(
        head_width=half.width,
        first=first,
        width=width,
        block_width=_block_width(width),
        row_width=row_width,
        column=half.offset % row_width + first,
        page_stride=half.page_stride,
        token_stride=half.token_stride,
        head_stride=half.head_stride,
        scale_stride=scale.ndim,
    )
