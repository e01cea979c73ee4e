"""Check the types and shapes of a Torch call's arguments. `torch.compile` can trace all of this module."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from jaxattn.core import options, rules
from jaxattn.core.options import OPTIONS, Given, Option
from jaxattn.core.pool import LATENT
from jaxattn.torch_common import dtypes

type KV = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def tensor(name: str, value: Any, axes: str, allowed: Collection[torch.dtype]) -> torch.Tensor:
    """A tensor with the axes named in `axes`, such as "T, Hq, D"."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a Torch tensor of shape [{axes}], got {type(value).__name__}")
    dtypes.torch_dtype(f"{name}.dtype", value.dtype, allowed)
    if value.ndim != axes.count(",") + 1:
        raise ValueError(f"{name} must have shape [{axes}], got {tuple(value.shape)}")
    return value


def indices(name: str, value: Any, axes: str) -> torch.Tensor:
    """Integers, from a tensor, a NumPy or JAX array, or a list."""
    if not isinstance(value, torch.Tensor) and isinstance(value, list | tuple | np.ndarray | jax.Array):
        value = _from_host(name, value)
        value = value if value.numel() else value.int()
    return tensor(name, value, axes, dtypes.INTEGERS)


def booleans(name: str, value: Any, axes: str, *, may_be_packed: bool = False) -> torch.Tensor:
    """Bools, from the same. Packed ones are uint8."""
    if not isinstance(value, torch.Tensor) and isinstance(value, list | tuple | np.ndarray | jax.Array):
        value = _from_host(name, value)
    return tensor(name, value, axes, (torch.bool, torch.uint8) if may_be_packed else (torch.bool,))


def floats(name: str, value: Any) -> torch.Tensor:
    """Numbers become tensors, so that changing one compiles nothing."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        if torch.compiler.is_compiling():  # only arithmetic keeps the number out of the compiled graph
            return torch.ones((), dtype=torch.float32, device="cpu") * value
        return _scalar(value)
    if isinstance(value, list | tuple | np.ndarray | np.generic):
        value = _from_host(name, value)
    if not isinstance(value, torch.Tensor) or value.dtype == torch.bool or value.is_complex():
        raise TypeError(f"{name} must be a real number, or a Torch tensor or list of them; got {value!r}")
    return value.detach().float()


@functools.lru_cache(maxsize=256)
def _scalar(value: float) -> torch.Tensor:
    """Nothing writes to it."""
    return torch.from_numpy(np.array(value, np.float32))


def _from_host(name: str, value: Any) -> torch.Tensor:
    if not isinstance(value, list | tuple) and not torch.compiler.is_compiling():
        value = np.array(value, order="C")  # Torch takes no negative strides, and does little with unsigned types
        value = value.astype(np.int64) if value.dtype in (np.uint16, np.uint32) else value
    try:
        return torch.tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None


class Storage(NamedTuple):
    """A cache as the caller gave it. Inductor may copy a tensor to view it as another dtype, so uint8 stays uint8."""

    first: torch.Tensor  # the fused tensor, or the first of a pair
    second: torch.Tensor | None
    dtype: torch.dtype  # the number format
    layout: str
    kv_axis: int | None
    k_scale: torch.Tensor
    v_scale: torch.Tensor
    layer: torch.Tensor | None
    first_width: int | None = None  # of a key or a latent, where the halves lie side by side


def storage(
    kv: Any,
    layout: str,
    kv_axis: int | None,
    dtype: Any,
    k_scale: Any,
    v_scale: Any,
    layer: Any,
    v_head_dim: int | None = None,
) -> Storage:
    first, second = _tensor_or_pair("kv", kv, ("k", "v"))
    rules.check_layout(layout, kv_axis)
    kv_axis = rules.kv_axis_of("kv", kv_axis, is_pair=second is not None)
    columns, key_width = (first if second is None else second).shape[-1], None
    if v_head_dim is not None:
        v_head_dim = rules.count("v_head_dim", v_head_dim, minimum=1)
    if kv_axis == -1:
        if v_head_dim is not None and v_head_dim >= columns:
            raise ValueError(f"v_head_dim is {v_head_dim}, but kv's {columns} columns must hold a key as well")
        key_width = columns // 2 if v_head_dim is None else columns - v_head_dim
    elif v_head_dim is not None and v_head_dim != columns:
        raise ValueError(f"v_head_dim is {v_head_dim}, but kv's values have {columns} columns")
    return Storage(
        first=first,
        second=second,
        dtype=_number_format("kv", first.dtype, dtype),
        layout=layout,
        kv_axis=kv_axis,
        k_scale=floats("k_scale", k_scale),
        v_scale=floats("v_scale", v_scale),
        layer=_layer(layer),
        first_width=key_width,
    )


def latent_storage(cache: Any, latent_dim: int, dtype: Any, cache_scale: Any, layer: Any) -> Storage:
    first, second = _tensor_or_pair("cache", cache, ("latent", "rope"))
    latent_dim = rules.count("latent_dim", latent_dim, minimum=1)
    rules.check_latent_dim("cache", tuple(first.shape), latent_dim, is_pair=second is not None)
    number_format, scale = _number_format("cache", first.dtype, dtype), floats("cache_scale", cache_scale)
    return of_latents(first, second, number_format, latent_dim, scale, _layer(layer))


def of_latents(
    first: torch.Tensor,
    second: torch.Tensor | None,
    dtype: torch.dtype,
    latent_dim: int,
    cache_scale: torch.Tensor,
    layer: torch.Tensor | None,
) -> Storage:
    """From arguments that are checked already."""
    kv_axis = -1 if second is None else None
    return Storage(first, second, dtype, LATENT, kv_axis, cache_scale, cache_scale, layer, latent_dim)


def _tensor_or_pair(name: str, value: Any, halves: tuple[str, str]) -> tuple[torch.Tensor, torch.Tensor | None]:
    is_pair = isinstance(value, tuple | list)
    parts = list(value) if is_pair else [value]
    if (is_pair and len(parts) != 2) or not all([isinstance(part, torch.Tensor) for part in parts]):
        found = ", ".join([type(part).__name__ for part in parts])
        raise TypeError(f"{name} must be a Torch tensor or a ({', '.join(halves)}) pair of them, got {found}")
    first, last = parts[0], parts[-1]
    if first.shape[:-1] != last.shape[:-1] or first.dtype != last.dtype or first.device != last.device:
        found = " and ".join([f"{part.dtype}{tuple(part.shape)} on {part.device}" for part in parts])
        raise ValueError(f"the cache's {' and '.join(halves)} must be alike but for their last axis, got {found}")
    if not first.ndim or not last.ndim:
        raise ValueError(f"{name} must have shape [num_pages, ...], got a scalar")
    return first, last if is_pair else None


def _number_format(name: str, stored: torch.dtype, dtype: Any) -> torch.dtype:
    if stored == torch.uint8:
        if dtype is None:
            raise ValueError(f"{name} is uint8, so dtype must name its format: float8_e4m3fn or float8_e5m2")
        return dtypes.torch_dtype(f"dtype of a uint8 {name}", dtype, dtypes.FP8)
    dtypes.torch_dtype(f"{name}.dtype", stored, dtypes.FLOATS + dtypes.FP8)
    if dtype is not None and dtypes.torch_dtype("dtype", dtype, dtypes.FLOATS + dtypes.FP8) != stored:
        raise ValueError(f"dtype is {dtype}, but {name} is {stored}, and a cache is never converted")
    return stored


def _layer(layer: Any) -> torch.Tensor | None:
    return None if layer is None else index("layer", layer)


def index(name: str, value: Any) -> torch.Tensor:
    """An int becomes a tensor, so that changing it compiles nothing."""
    if not isinstance(value, torch.Tensor):
        return torch.full((), rules.count(name, value, minimum=0), dtype=torch.int64, device="cpu")
    if value.ndim or value.dtype not in dtypes.INTEGERS:
        raise TypeError(f"{name} must be an int or an integer scalar, got {value.dtype}{tuple(value.shape)}")
    return value


def check_key_width(name: str, x: torch.Tensor, cache: Storage) -> None:
    """Where keys and values lie side by side, a query or a new key must be as wide as the cache's keys."""
    if cache.first_width is not None and x.shape[-1] != cache.first_width:
        raise ValueError(
            f"{name} must have the keys' head_dim of {cache.first_width}, got shape {tuple(x.shape)}; with kv_axis=-1 "
            f"the keys have those of kv's {cache.first.shape[-1]} columns that v_head_dim leaves, by default half"
        )


def latent_queries(q_latent: Any, q_rope: Any, scale: Any) -> tuple[torch.Tensor, torch.Tensor]:
    rules.check_has_latent_scale(scale)
    q = tensor("q_latent", q_latent, "T, Hq, latent_dim", dtypes.QUERIES)
    return q, tensor("q_rope", q_rope, "T, Hq, rope_dim", (q.dtype,))


def read_options(q: torch.Tensor, given: Given, table: Collection[Option] = OPTIONS) -> dict[str, Any]:
    """Every option by name, with arrays as tensors. `values.checked_options` checks what those hold."""
    return options.read(given, _convert, q_dtype=q.dtype, q_is_fp8=q.dtype in dtypes.FP8, table=table)


def _convert(option: Option, value: Any) -> Any:
    if option.kind == "dtype":
        return dtypes.torch_dtype(option.name, value, dtypes.FLOATS)
    if option.kind in ("booleans", "bits"):
        return booleans(option.name, value, ", ".join(option.shapes[0]), may_be_packed=option.kind == "bits")
    if option.kind == "indices":
        return indices(option.name, value, ", ".join(option.shapes[0]))
    return floats(option.name, value)


def new_tokens(k: Any, v: Any, slots: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    k, v = tensor("k", k, "T, Hkv, D", dtypes.FLOATS), tensor("v", v, "T, Hkv, D", dtypes.FLOATS)
    return k.detach(), v.detach(), indices("slots", slots, "T")


def new_latents(latent: Any, rope: Any, slots: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    latent = tensor("latent", latent, "T, latent_dim", dtypes.FLOATS)
    rope = tensor("rope", rope, "T, rope_dim", dtypes.FLOATS)
    return latent.detach(), rope.detach(), indices("slots", slots, "T")


def batch(query_start_loc: Any, seq_lens: Any, block_table: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    starts, lens = indices("query_start_loc", query_start_loc, "B + 1"), indices("seq_lens", seq_lens, "B")
    table = indices("block_table", block_table, "B, max_pages")
    rules.check_batch_shapes(tuple(starts.shape), tuple(lens.shape), tuple(table.shape))
    return starts, lens, table
