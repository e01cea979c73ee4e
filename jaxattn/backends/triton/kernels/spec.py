"""What the kernels are specialised on. Sizes that change between batches or pools are run-time arguments instead."""

import dataclasses

import triton.language as tl


@dataclasses.dataclass(frozen=True)
class HeadSpec:
    """Some columns of a head, or all."""

    head_width: int
    first: int
    width: int
    block_width: int  # the width, rounded up to a power of two


@dataclasses.dataclass(frozen=True)
class HalfSpec(HeadSpec):
    """Those columns of the keys, or of the values, in a pool. A *row* is the last axis of the pool's array."""

    row_width: int
    column: int  # where they start in a row
    page_stride: int
    token_stride: int
    head_stride: int
    scale_stride: int  # 1 for a scale per layer, else 0


@dataclasses.dataclass(frozen=True)
class PoolSpec:
    kv_heads: int
    page_size: int
    k: HalfSpec
    v: HalfSpec
    e5m2: bool  # which fp8 format a pool of bytes has
    capability: int


@dataclasses.dataclass(frozen=True)
class AttentionSpec(PoolSpec):
    """Triton's blocks are powers of two, so a head of 192 is taken as 128 columns and a *tail* of 64.

    In a latent pool the keys' tail is the rope, and the keys before it serve as the values too.
    """

    k_tail: HalfSpec | None
    v_tail: HalfSpec | None
    latent: bool
    group: int
    tile_rows: int
    block_keys: int
    dot_dtype: tl.dtype
    normalise_q: bool  # q's dtype has more range than dot_dtype
    left: int | None  # these four are the Mask's
    right: int | None
    max_shift: int
    bounded_left: bool
    soft_cap: float | None
    q_scale_stride: int  # 1 for a scale per request and KV head, else 0
    slope_stride: int  # Hq for slopes per request, else 0


@dataclasses.dataclass(frozen=True)
class ScheduleSpec:
    block: int  # the rows of a table that are taken at once; no job has more workers
    capability: int


@dataclasses.dataclass(frozen=True)
class MergeSpec:
    kv_heads: int
    group: int
    v: HeadSpec
    capability: int


@dataclasses.dataclass(frozen=True)
class PartialSpec:
    """One launch's partials, and how many of them and of their rows a program of the merge takes at once."""

    tile_rows: int
    subtile_rows: int  # a partial's rows come in runs of this many,
    subtile_size: int  # which start this far apart
    block_rows: int
    block_partials: int
