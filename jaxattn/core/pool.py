"""The geometry of a page pool: where each layout keeps each value."""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.core import checks, fp8, rules

type PoolData = jax.Array | tuple[jax.Array, jax.Array]

FLOAT_DTYPES = tuple(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
QUERY_DTYPES = (*FLOAT_DTYPES, fp8.E4M3)
CACHE_DTYPES = FLOAT_DTYPES + fp8.FORMATS
DTYPE_NAMES = {"auto": None} | {name: jnp.dtype(full) for name, full in rules.FP8_NAMES.items()}


def axis_names(layout: str, kv_axis: int | None, stacked: bool) -> tuple[str, ...]:
    rules.check_layout(layout, kv_axis)
    outer = {0: ("kv", "page"), 1: ("page", "kv"), None: ("page",)}[kv_axis]
    inner = ("token", "head") if layout == "NHD" else ("head", "token")
    axes = (*outer, *inner, "dim")
    return ("layer", *axes) if stacked else axes


def check_head_dim(head_dim: int) -> None:
    if not 16 <= head_dim <= 256 or head_dim % 8:
        raise ValueError(f"head_dim must be a multiple of 8 from 16 to 256, got {head_dim}")


class Half(NamedTuple):
    """Where a pool keeps its keys, or its values. The two are described apart, and a kernel assumes no relation.

    Offsets and strides count elements, and an axis that the layout lacks has a stride of 0.
    """

    array: int  # which of the pool's arrays: 1 for the V of a pair, and otherwise 0
    offset: int  # from the start of that array
    layer_stride: int
    page_stride: int
    token_stride: int
    head_stride: int
    width: int  # of a head, whose elements are adjacent

    def array_in(self, data: PoolData) -> jax.Array:
        """A fused array is given whole, because slicing it would copy it."""
        return data[self.array] if isinstance(data, tuple) else data


@dataclasses.dataclass(frozen=True)
class Pool:
    """Everything about a cache that is known when a program is compiled."""

    num_pages: int
    page_size: int
    num_kv_heads: int
    head_dim: int
    dtype: np.dtype
    layout: str
    kv_axis: int | None
    num_layers: int | None

    def __post_init__(self) -> None:
        rules.check_layout(self.layout, self.kv_axis)
        check_head_dim(self.head_dim)
        checks.static_int("page_size", self.page_size, minimum=1)
        checks.static_int("num_kv_heads", self.num_kv_heads, minimum=1)
        if self.num_slots > rules.INT32_MAX:
            raise ValueError(f"num_pages * page_size must be below 2**31, got {self.num_pages} * {self.page_size}")

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], dtype: np.dtype, layout: str, kv_axis: int | None) -> Self:
        plain = axis_names(layout, kv_axis, stacked=False)
        names = axis_names(layout, kv_axis, stacked=len(shape) > len(plain))
        sizes = dict(zip(names, shape, strict=False))
        if len(shape) != len(names) or sizes.get("kv", 2) != 2:
            wanted = ", ".join(plain).replace("kv", "2")
            raise ValueError(
                f"data must have shape [{wanted}], after an optional layer axis, "
                f"for layout={layout!r} and kv_axis={kv_axis}; got {shape}"
            )
        pages, page_size, heads, dim = (sizes[name] for name in ("page", "token", "head", "dim"))
        return cls(pages, page_size, heads, dim, dtype, layout, kv_axis, sizes.get("layer"))

    @property
    def num_slots(self) -> int:
        return self.num_pages * self.page_size

    @property
    def k(self) -> Half:
        return Half(
            array=0,
            offset=0,
            layer_stride=self.stride("layer"),
            page_stride=self.stride("page"),
            token_stride=self.stride("token"),
            head_stride=self.stride("head"),
            width=self.head_dim,
        )

    @property
    def v(self) -> Half:
        return self.k._replace(array=1 if self.kv_axis is None else 0, offset=self.stride("kv"))

    @property
    def quantised(self) -> bool:
        return self.dtype in fp8.FORMATS

    @property
    def storage_dtype(self) -> np.dtype:
        return np.dtype(np.uint8) if self.quantised else self.dtype

    @property
    def axes(self) -> tuple[str, ...]:
        return axis_names(self.layout, self.kv_axis, self.num_layers is not None)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the fused array, or of each array of a pair."""
        return tuple(self.size(axis) for axis in self.axes)

    def size(self, axis: str) -> int:
        sizes = {"page": self.num_pages, "token": self.page_size, "head": self.num_kv_heads, "dim": self.head_dim}
        return (sizes | {"kv": 2, "layer": self.num_layers or 1})[axis]

    def stride(self, axis: str) -> int:
        """Elements between neighbours along `axis`; 0 for an axis that this layout lacks."""
        return math.prod(self.shape[self.axes.index(axis) + 1 :]) if axis in self.axes else 0


def first_array(data: PoolData) -> jax.Array:
    """The fused array, or the K of a pair. It says where a cache is."""
    return data[0] if isinstance(data, tuple) else data
