"""Check the types and shapes of a Torch call's arguments. `torch.compile` can trace all of this module."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from jaxattn.torch_common import dtypes

type KV = torch.Tensor | tuple[torch.Tensor, torch.Tensor]

_INT32_MAX = 2**31 - 1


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


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def _count(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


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
    if len(parts) != 1 + is_pair or not all([isinstance(part, torch.Tensor) for part in parts]):
        found = ", ".join([type(part).__name__ for part in parts])
        raise TypeError(f"kv must be a Torch tensor or a (k, v) pair of them, got {found}")
    if layout not in ("NHD", "HND"):
        raise ValueError(f"layout must be 'NHD' or 'HND', got {layout!r}")
    if isinstance(kv_axis, bool) or kv_axis not in (0, 1, None):
        raise ValueError(f"kv_axis must be 0, 1 or None, got {kv_axis!r}")
    if kv_axis is None and not is_pair:
        raise TypeError("kv_axis=None means that kv is a (k, v) pair, got one tensor")
    if kv_axis == 0 and is_pair:
        raise ValueError("kv is a (k, v) pair, which has no kv_axis; got kv_axis=0")
    k, v = parts[0], parts[-1]
    if k.shape != v.shape or k.dtype != v.dtype or k.device != v.device:
        found = " and ".join([f"{part.dtype}{tuple(part.shape)} on {part.device}" for part in parts])
        raise ValueError(f"the cache's k and v must be alike, got {found}")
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
        layer = torch.full((), _count("layer", layer, 0), dtype=torch.int64, device="cpu")
    scales = floats("k_scale", k_scale), floats("v_scale", v_scale)
    return Storage(k, v if is_pair else None, stored, layout, None if is_pair else kv_axis, *scales, layer)


class Options(NamedTuple):
    """The options of `jaxattn.paged_attention`, with every kind of mask as two distances."""

    scale: torch.Tensor | None
    q_scale: torch.Tensor | None
    alibi_slopes: torch.Tensor | None
    sinks: torch.Tensor | None
    left: int | None
    right: int | None  # 0 is causal
    soft_cap: float | None
    out_dtype: torch.dtype
    return_lse: bool
    batch_invariant: bool


def options(
    q: torch.Tensor,
    *,
    causal: bool = True,
    scale: Any = None,
    sliding_window: int | None = None,
    window: tuple[int | None, int | None] | None = None,
    soft_cap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    q_scale: Any = None,
    out_dtype: Any = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> Options:
    if q.dtype in dtypes.FP8 and q_scale is None:
        raise ValueError("q is float8_e4m3fn, so q_scale is required; pass q_scale=1.0 if q was not scaled")
    if out_dtype is None:
        out_dtype = torch.bfloat16 if q.dtype in dtypes.FP8 else q.dtype
    if soft_cap is not None:
        if isinstance(soft_cap, bool) or not isinstance(soft_cap, int | float | np.integer | np.floating):
            raise TypeError(f"soft_cap must be a Python number or None, got {soft_cap!r}")
        if not 0 <= soft_cap < float("inf"):
            raise ValueError(f"soft_cap must be positive and finite, or None or 0 for off; got {soft_cap}")
    left, right = _window(sliding_window, window)
    return Options(
        None if scale is None else floats("scale", scale),
        None if q_scale is None else floats("q_scale", q_scale),
        None if alibi_slopes is None else floats("alibi_slopes", alibi_slopes),
        None if sinks is None else floats("sinks", sinks),
        left,
        0 if flag("causal", causal) else right,
        float(soft_cap) if soft_cap else None,
        dtypes.torch_dtype("out_dtype", out_dtype, dtypes.FLOATS),
        flag("return_lse", return_lse),
        flag("batch_invariant", batch_invariant),
    )


def _window(sliding_window: Any, window: Any) -> tuple[int | None, int | None]:
    if sliding_window is not None:
        if window is not None:
            raise ValueError(f"give sliding_window or window, not both; got {sliding_window!r} and {window!r}")
        window = (_count("sliding_window", sliding_window, 1) - 1, 0)
    if window is None:
        return None, None
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), got {window!r}")
    return _distance("left", window[0]), _distance("right", window[1])


def _distance(side: str, value: Any) -> int | None:
    if value is None or _count(f"window's {side} distance (None for no bound)", value, 0) >= _INT32_MAX:
        return None
    return int(value)


def new_tokens(k: Any, v: Any, slots: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    k, v = tensor("k", k, "T, Hkv, D", dtypes.FLOATS), tensor("v", v, "T, Hkv, D", dtypes.FLOATS)
    return k.detach(), v.detach(), indices("slots", slots, "T")


def batch(query_start_loc: Any, seq_lens: Any, block_table: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    starts, lens = indices("query_start_loc", query_start_loc, "B + 1"), indices("seq_lens", seq_lens, "B")
    table = indices("block_table", block_table, "B, max_pages")
    if not starts.shape[0] - 1 == lens.shape[0] == table.shape[0]:
        raise ValueError(
            "query_start_loc, seq_lens and block_table must have shapes [B + 1], [B] and [B, max_pages]; "
            f"got {tuple(starts.shape)}, {tuple(lens.shape)} and {tuple(table.shape)}"
        )
    return starts, lens, table
