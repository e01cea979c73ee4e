"""The options of an attention call, checked once and carried as one value."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxattn.core import checks, fp8
from jaxattn.core.checks import Floats
from jaxattn.core.pool import FLOAT_DTYPES

QUERY_DTYPES = (*FLOAT_DTYPES, fp8.E4M3)

type WindowArgument = tuple[int | None, int | None]


def static_field() -> Any:
    """A dataclass field that belongs to a pytree's structure, so that changing it compiles again."""
    return dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class Window:
    """A query at position `p` sees keys `p - left` to `p + right`. `None` is no bound; causal is `right=0`."""

    left: int | None
    right: int | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Options:
    scale: jax.Array  # f32 []
    q_scale: jax.Array | None  # f32 [] or [B, Hkv]
    alibi_slopes: jax.Array | None  # f32 [Hq] or [B, Hq]
    sinks: jax.Array | None  # f32 [Hq]
    window: Window = static_field()
    soft_cap: float | None = static_field()
    out_dtype: np.dtype = static_field()
    return_lse: bool = static_field()
    batch_invariant: bool = static_field()


def parse_options(
    q: jax.Array,
    num_requests: int,
    num_kv_heads: int,
    *,
    causal: bool = True,
    scale: Floats | None = None,
    sliding_window: int | None = None,
    window: WindowArgument | None = None,
    soft_cap: float | None = None,
    alibi_slopes: Floats | None = None,
    sinks: Floats | None = None,
    q_scale: Floats | None = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> Options:
    _, heads, head_dim = q.shape
    if q.dtype == fp8.E4M3 and q_scale is None:
        raise ValueError("q is float8_e4m3fn, so q_scale is required; pass q_scale=1.0 if q was not scaled")
    if out_dtype is None:
        out_dtype = jnp.bfloat16 if q.dtype == fp8.E4M3 else q.dtype
    slope_shapes = [(heads,), (num_requests, heads)]
    scale_shapes = [(), (num_requests, num_kv_heads)]
    return Options(
        scale=checks.floats("scale", head_dim**-0.5 if scale is None else scale, [()]),
        q_scale=None if q_scale is None else checks.floats("q_scale", q_scale, scale_shapes, positive=True),
        alibi_slopes=None if alibi_slopes is None else checks.floats("alibi_slopes", alibi_slopes, slope_shapes),
        sinks=None if sinks is None else checks.floats("sinks", sinks, [(heads,)], logits=True),
        window=_parse_window(checks.flag("causal", causal), sliding_window, window),
        soft_cap=_parse_soft_cap(soft_cap),
        out_dtype=checks.dtype_among("out_dtype", out_dtype, FLOAT_DTYPES),
        return_lse=checks.flag("return_lse", return_lse),
        batch_invariant=checks.flag("batch_invariant", batch_invariant),
    )


def _parse_window(causal: bool, sliding_window: int | None, window: WindowArgument | None) -> Window:
    if sliding_window is not None:
        if window is not None:
            raise ValueError(f"give sliding_window or window, not both; got {sliding_window!r} and {window!r}")
        window = (checks.static_int("sliding_window", sliding_window, minimum=1) - 1, 0)
    if window is None:
        window = (None, None)
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), got {window!r}")
    left, right = (_parse_distance(side, value) for side, value in zip(("left", "right"), window, strict=True))
    return Window(left, 0 if causal else right)


def _parse_distance(side: str, value: int | None) -> int | None:
    if value is None:
        return None
    distance = checks.static_int(f"window's {side} distance (None for no bound)", value, minimum=0)
    return distance if distance < checks.INT32_MAX else None


def _parse_soft_cap(soft_cap: float | None) -> float | None:
    if soft_cap is None:
        return None
    if isinstance(soft_cap, bool) or not isinstance(soft_cap, numbers.Real):
        raise TypeError(f"soft_cap must be a Python number (static under jax.jit) or None, got {soft_cap!r}")
    if not 0 <= soft_cap < math.inf:
        raise ValueError(f"soft_cap must be positive and finite, or None or 0 for off; got {soft_cap}")
    return float(soft_cap) or None
