"""The rules for arguments that hold in JAX and in Torch alike.

Nothing here calls either framework, and `torch.compile` can trace all of it.
"""

import math
import numbers
import operator
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

INT32_MAX = 2**31 - 1
INT32_MIN = -(2**31)
MAX_TREE_TOKENS = 64
FP8_NAMES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}  # as engines write them

type Window = tuple[int | None, int | None]
type Shape = tuple[int, ...]


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False (static under jax.jit), got {value!r}")
    return bool(value)


def count(name: str, value: Any, *, minimum: int) -> int:
    try:
        # `operator.index` would make `torch.compile` compile again for each value.
        number = int(value) if isinstance(value, int) else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    return number


def cap(name: str, value: Any) -> float | None:
    """A positive number, where 0 means None."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number (static under jax.jit) or None, got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, or None or 0 for off; got {value}")
    # Past these bounds a cap changes no float32 result any further, but a score divided by it may leave that range.
    return min(max(float(value), 1e-20), 1e20) if value else None


def window(name: str, value: Any) -> Window:
    """Two distances. One that reaches past every key becomes None."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair (left, right), got {value!r}")
    return _distance(f"{name}'s left", value[0]), _distance(f"{name}'s right", value[1])


def _distance(side: str, value: Any) -> int | None:
    if value is None:
        return None
    distance = count(f"{side} distance (None for no bound)", value, minimum=0)
    return distance if distance < INT32_MAX else None


def fitted_shape(name: str, shape: Shape, allowed: Collection[Shape]) -> Shape:
    """The one of `allowed` that an array has. An array of shape `(1,)` may stand for a scalar."""
    if shape in allowed:
        return shape
    if shape == (1,) and () in allowed:
        return ()
    raise ValueError(f"{name} must have shape {' or '.join(map(str, allowed))}, got {shape}")


def check_numbers(name: str, values: Iterable[float], *, positive: bool, logits: bool) -> None:
    """`values` are rounded to float32 already. They must be finite, though `logits` may be -inf."""
    for number in values:
        finite = math.isfinite(number) or (logits and number < 0)
        if not finite or (positive and number <= 0):
            wanted = "positive and finite" if positive else "finite"
            raise ValueError(f"{name} must be {wanted} in float32, got {number}")


def check_layout(layout: Any, kv_axis: Any) -> None:
    if layout not in ("NHD", "HND"):
        raise ValueError(f"layout must be 'NHD' or 'HND', got {layout!r}")
    if isinstance(kv_axis, bool) or kv_axis not in (0, 1, None):
        raise ValueError(f"kv_axis must be 0, 1 or None, got {kv_axis!r}")


def kv_axis_of(name: str, kv_axis: int | None, *, is_pair: bool) -> int | None:
    """A pair has no such axis, so the default of 1 is passed over for it."""
    if kv_axis is None and not is_pair:
        raise TypeError(f"kv_axis=None means that {name} is a (k, v) pair, got one array")
    if kv_axis not in (1, None) and is_pair:
        raise ValueError(f"{name} is a (k, v) pair, which has no kv_axis; got kv_axis={kv_axis!r}")
    return None if is_pair else kv_axis


def check_has_layer(layer: Any, num_layers: int | None) -> None:
    if num_layers is None and layer is not None:
        raise ValueError(f"layer must be None, because the cache has no layer axis; got {layer}")
    if num_layers is not None and layer is None:
        raise ValueError(f"layer is required, because the cache holds {num_layers} layers")


def check_query_shape(shape: Shape, num_kv_heads: int, head_dim: int) -> None:
    _, heads, width = shape
    if width != head_dim:
        raise ValueError(f"q must have the keys' head_dim of {head_dim}, got shape {shape}")
    if not heads or heads % num_kv_heads:
        raise ValueError(f"q's number of heads must be a multiple of the {num_kv_heads} KV heads, got {heads}")


def check_batch_shapes(starts: Shape, seq_lens: Shape, table: Shape) -> None:
    if not starts[0] - 1 == seq_lens[0] == table[0]:
        raise ValueError(
            "query_start_loc, seq_lens and block_table must have shapes [B + 1], [B] and [B, max_pages]; "
            f"got {starts}, {seq_lens} and {table}"
        )


def check_tree_shapes(mask: Shape, positions: Shape | None, num_tokens: int) -> None:
    if mask[0] != num_tokens or not 1 <= mask[1] <= MAX_TREE_TOKENS:
        raise ValueError(f"tree_mask must have shape [{num_tokens}, n <= {MAX_TREE_TOKENS}], got {mask}")
    if positions not in (None, (num_tokens,)):
        raise ValueError(f"tree_positions must have shape [{num_tokens}], got {positions}")
