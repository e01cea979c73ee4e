"""Check the types and shapes of a Torch call's arguments. `torch.compile` can trace all of this module."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from jaxattn.core import options, rules
from jaxattn.core.options import OPTIONS, Given, Option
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

    first: torch.Tensor  # the fused tensor, or K
    second: torch.Tensor | None  # V
    dtype: torch.dtype  # the number format
    layout: str
    kv_axis: int | None
    k_scale: torch.Tensor
    v_scale: torch.Tensor
    layer: torch.Tensor | None


def storage(kv: Any, layout: str, kv_axis: int | None, dtype: Any, k_scale: Any, v_scale: Any, layer: Any) -> Storage:
    is_pair = isinstance(kv, tuple | list)
    parts = list(kv) if is_pair else [kv]
    if (is_pair and len(parts) != 2) or not all([isinstance(part, torch.Tensor) for part in parts]):
        found = ", ".join([type(part).__name__ for part in parts])
        raise TypeError(f"kv must be a Torch tensor or a (k, v) pair of them, got {found}")
    rules.check_layout(layout, kv_axis)
    kv_axis = rules.kv_axis_of("kv", kv_axis, is_pair=is_pair)
    k, v = parts[0], parts[-1]
    if k.shape[:-1] != v.shape[:-1] or k.dtype != v.dtype or k.device != v.device:
        found = " and ".join([f"{part.dtype}{tuple(part.shape)} on {part.device}" for part in parts])
        raise ValueError(f"the cache's k and v must be alike but for their last axis, got {found}")
    if k.dtype == torch.uint8:
        if dtype is None:
            raise ValueError("kv is uint8, so dtype must name its format: float8_e4m3fn or float8_e5m2")
        stored = dtypes.torch_dtype("dtype of a uint8 kv", dtype, dtypes.FP8)
    else:
        stored = dtypes.torch_dtype("kv.dtype", k.dtype, dtypes.FLOATS + dtypes.FP8)
        if dtype is not None and dtypes.torch_dtype("dtype", dtype, dtypes.FLOATS + dtypes.FP8) != k.dtype:
            raise ValueError(f"dtype is {dtype}, but kv is {k.dtype}, and a cache is never converted")
    if isinstance(layer, torch.Tensor):
        if layer.ndim or layer.dtype not in dtypes.INTEGERS:
            raise TypeError(f"layer must be an int or an integer scalar, got {layer.dtype}{tuple(layer.shape)}")
    elif layer is not None:
        layer = torch.full((), rules.count("layer", layer, minimum=0), dtype=torch.int64, device="cpu")
    return Storage(
        first=k,
        second=v if is_pair else None,
        dtype=stored,
        layout=layout,
        kv_axis=kv_axis,
        k_scale=floats("k_scale", k_scale),
        v_scale=floats("v_scale", v_scale),
        layer=layer,
    )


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


def batch(query_start_loc: Any, seq_lens: Any, block_table: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    starts, lens = indices("query_start_loc", query_start_loc, "B + 1"), indices("seq_lens", seq_lens, "B")
    table = indices("block_table", block_table, "B, max_pages")
    rules.check_batch_shapes(tuple(starts.shape), tuple(lens.shape), tuple(table.shape))
    return starts, lens, table
