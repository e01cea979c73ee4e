"""The geometry of a page pool: where each layout keeps each value."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.core import checks, fp8, rules

type PoolData = jax.Array | tuple[jax.Array, jax.Array]

FLOAT_DTYPES = tuple(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
QUERY_DTYPES = (*FLOAT_DTYPES, fp8.E4M3)
CACHE_DTYPES = FLOAT_DTYPES + fp8.FORMATS
DTYPE_NAMES = {"auto": None} | {name: jnp.dtype(full) for name, full in rules.FP8_NAMES.items()}
LATENT = "latent"  # the layout of a `LatentCache`, which has no axis for heads
LATENT_BY_PAGE = "latent by page"  # the same with its layers inside each page, as vLLM may store it

_VLLM_AXES = {"L": "layer", "B": "page", "H": "head", "N": "token", "C": "dim"}
_PAGE_AXES = {"NHD": ("token", "head", "dim"), "HND": ("head", "token", "dim"), LATENT: ("token", "dim")}


def axis_names(layout: str, kv_axis: int | None, stacked: bool) -> tuple[str, ...]:
    if layout in rules.VLLM_LAYOUTS:
        return tuple(_VLLM_AXES[letter] for letter in layout)
    if layout == LATENT_BY_PAGE:
        return "page", "layer", "token", "dim"
    outer = {0: ("kv", "page"), 1: ("page", "kv"), -1: ("page",), None: ("page",)}[kv_axis]
    axes = (*outer, *_PAGE_AXES[layout])
    return ("layer", *axes) if stacked else axes


class Half(NamedTuple):
    """Where a pool keeps its keys, or its values. The two are described apart, and a kernel assumes no relation.

    Offsets and strides count elements, and an axis that the layout lacks has a stride of 0.
    """

    array: int  # which of the pool's arrays: 1 for the second of a pair, and otherwise 0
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
    """Everything about a cache that is known when a program is compiled.

    A slot holds two `halves` for each KV head: a key and a value, or in a latent pool a latent and the key's rotary
    part. Writes and transfers know only the halves. Attention reads them as `k`, `v` and `rope`.
    """

    num_pages: int
    page_size: int
    num_kv_heads: int
    widths: tuple[int, int]  # of the halves
    dtype: np.dtype
    layout: str
    kv_axis: int | None  # the axis that tells the halves apart, where -1 is side by side; None for a pair of arrays
    num_layers: int | None

    def __post_init__(self) -> None:
        if self.latent:
            rules.check_latent_widths(*self.widths)
        else:
            rules.check_layout(self.layout, self.kv_axis)
            rules.check_width("head_dim", self.widths[0])
            rules.check_width("v_head_dim", self.widths[1])
        if self.kv_axis in (0, 1) and self.widths[0] != self.widths[1]:
            raise ValueError(
                f"v_head_dim is {self.widths[1]} and head_dim {self.widths[0]}, so they cannot be stacked on "
                f"kv_axis={self.kv_axis}; pass kv_axis=None for a pair, or -1 to put them side by side"
            )
        if self.layout in rules.VLLM_LAYOUTS and self.num_layers is None:
            raise ValueError(f"layout={self.layout!r} has an axis for layers, so num_layers is required")
        checks.static_int("page_size", self.page_size, minimum=1)
        checks.static_int("num_kv_heads", self.num_kv_heads, minimum=1)
        if self.num_slots > rules.INT32_MAX:
            raise ValueError(f"num_pages * page_size must be below 2**31, got {self.num_pages} * {self.page_size}")

    @classmethod
    def of(
        cls,
        data: Any,
        dtype: np.dtype,
        layout: str,
        kv_axis: int | None,
        first_width: int | None = None,
        *,
        name: str = "data",
    ) -> Self:
        """From the shapes of an array or a pair. With `kv_axis=-1`, the halves are equal unless `first_width` says."""
        shape, last = (tuple(x.shape) for x in (data if isinstance(data, tuple) else (data, data)))
        plain = axis_names(layout, kv_axis, stacked=False)
        names = axis_names(layout, kv_axis, stacked=len(shape) > len(plain))
        sizes = dict(zip(names, shape, strict=False))
        if len(shape) != len(names) or sizes.get("kv", 2) != 2:
            wanted = ", ".join(plain).replace("kv", "2")
            optional = "" if "layer" in plain else ", after an optional layer axis"
            because = "" if layout == LATENT else f", for layout={layout!r} and kv_axis={kv_axis}"
            raise ValueError(f"{name} must have shape [{wanted}]{optional}{because}; got {shape}")
        widths = shape[-1], last[-1]
        if kv_axis == -1:
            first = shape[-1] // 2 if first_width is None else first_width
            widths = first, shape[-1] - first
        heads, layers = sizes.get("head", 1), sizes.get("layer")
        return cls(sizes["page"], sizes["token"], heads, widths, dtype, layout, kv_axis, layers)

    @property
    def num_slots(self) -> int:
        return self.num_pages * self.page_size

    @property
    def latent(self) -> bool:
        return self.layout in (LATENT, LATENT_BY_PAGE)

    @property
    def head_dim(self) -> int:
        """The width of a whole key, and so of a query."""
        return sum(self.widths) if self.latent else self.widths[0]

    @property
    def halves(self) -> tuple[Half, Half]:
        first = self._half(array=0, offset=0, width=self.widths[0])
        if self.kv_axis is None:
            return first, self._half(array=1, offset=0, width=self.widths[1])
        offset = self.widths[0] if self.kv_axis == -1 else self.stride("kv")
        return first, self._half(array=0, offset=offset, width=self.widths[1])

    @property
    def k(self) -> Half:
        """The keys, less their `rope`."""
        return self.halves[0]

    @property
    def v(self) -> Half:
        """The values. A latent is a key and a value at once."""
        return self.halves[0 if self.latent else 1]

    @property
    def rope(self) -> Half | None:
        """The rest of each key, in a latent pool."""
        return self.halves[1] if self.latent else None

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
    def tokens_first(self) -> bool:
        """Whether a page is seen as `[P, Hkv, D]`, and not as `[Hkv, P, D]`."""
        return self.latent or self.axes[-2] == "head"

    @property
    def shapes(self) -> list[rules.Shape]:
        """The shape of the one array, or of each array of a pair."""
        rows = {None: self.widths, -1: [sum(self.widths)]}.get(self.kv_axis, self.widths[:1])
        return [(*map(self.size, self.axes[:-1]), row) for row in rows]

    def size(self, axis: str) -> int:
        """Along any axis but the last."""
        sizes = {"page": self.num_pages, "token": self.page_size, "head": self.num_kv_heads}
        return (sizes | {"kv": 2, "layer": self.num_layers or 1})[axis]

    def stride(self, axis: str, array: int = 0) -> int:
        """Elements between neighbours along `axis`; 0 for an axis that this layout lacks."""
        return math.prod(self.shapes[array][self.axes.index(axis) + 1 :]) if axis in self.axes else 0

    def allocate(self) -> PoolData:
        arrays = [jnp.zeros(shape, self.storage_dtype) for shape in self.shapes]
        return (arrays[0], arrays[1]) if self.kv_axis is None else arrays[0]

    def _half(self, *, array: int, offset: int, width: int) -> Half:
        return Half(
            array=array,
            offset=offset,
            layer_stride=self.stride("layer", array),
            page_stride=self.stride("page", array),
            token_stride=self.stride("token", array),
            head_stride=self.stride("head", array),
            width=width,
        )


def first_array(data: PoolData) -> jax.Array:
    """The fused array, or the K of a pair. It says where a cache is."""
    return data[0] if isinstance(data, tuple) else data
