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
# The orders in which vLLM stores all layers: L is the layer, B the page, H the head, N the token and C the column.
VLLM_LAYOUTS = ("LBNHC", "LBHNC", "LHBNC", "BLNHC", "BLHNC", "BHLNC")

type Window = tuple[int | None, int | None]
type Shape = tuple[int, ...]


def power_of_two(least: int) -> int:
    """The smallest from `least` on. Padding a length to it keeps the compilations few."""
    return 1 << max(least - 1, 0).bit_length()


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


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number (static under jax.jit), got {value!r}")
    return float(value)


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
    if layout not in ("NHD", "HND", *VLLM_LAYOUTS):
        raise ValueError(f"layout must be 'NHD' or 'HND', or one of vLLM's {', '.join(VLLM_LAYOUTS)}; got {layout!r}")
    if isinstance(kv_axis, bool) or kv_axis not in (0, 1, -1, None):
        raise ValueError(f"kv_axis must be 0, 1, -1 or None, got {kv_axis!r}")
    if layout in VLLM_LAYOUTS and kv_axis != -1:
        raise ValueError(f"layout={layout!r} has K and V side by side, so kv_axis must be -1; got {kv_axis!r}")


def check_width(name: str, width: int, *, least: int = 16, most: int = 512) -> None:
    """The size of a head, or of a latent."""
    if not least <= width <= most or width % 8:
        raise ValueError(f"{name} must be a multiple of 8 from {least} to {most}, got {width}")


def check_latent_widths(latent_dim: int, rope_dim: int) -> None:
    check_width("latent_dim", latent_dim)
    check_width("rope_dim", rope_dim, least=8, most=128)


def check_latent_dim(name: str, shape: Shape, latent_dim: int, *, is_pair: bool) -> None:
    """`shape` is that of the one array, or of a pair's latents. For a pair, the default is passed over."""
    if shape and not is_pair and shape[-1] <= latent_dim:
        raise ValueError(f"{name}'s last axis must hold latent_dim={latent_dim} and the rope part, got shape {shape}")
    if shape and is_pair and latent_dim not in (512, shape[-1]):
        raise ValueError(f"latent_dim is {latent_dim}, but {name}'s latents have {shape[-1]} columns")


def check_has_latent_scale(scale: Any) -> None:
    if scale is None:
        raise TypeError("scale is required, because the absorbed sizes do not tell it; DeepSeek's is 192 ** -0.5")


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


def check_latent_query_shapes(latent: Shape, rope: Shape, latent_dim: int, rope_dim: int) -> None:
    tokens, heads, width = latent
    if width != latent_dim or not heads:
        raise ValueError(
            f"q_latent must have shape [T, Hq, {latent_dim}], by the cache's latent_dim; got {latent}. "
            "It is the query after its product with the keys' up-projection"
        )
    if rope != (tokens, heads, rope_dim):
        raise ValueError(f"q_rope must have shape [T, Hq, rope_dim] = {(tokens, heads, rope_dim)}, got {rope}")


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


def check_ranges_shape(shape: Shape, num_tokens: int) -> None:
    if shape != (num_tokens, 2):
        raise ValueError(f"key_ranges must have shape [{num_tokens}, 2], got {shape}")


def mask_width(shape: Shape, num_tokens: int, max_keys: int, *, packed: bool) -> int:
    """How many keys a `mask` covers. `max_keys` is the most that a request of this call could have."""
    if len(shape) != 2 or shape[0] != num_tokens:
        raise ValueError(f"mask must have shape [{num_tokens}, max_keys], got {shape}")
    if packed and shape[1] > -(-max_keys // 64) * 8:
        raise ValueError(
            f"mask is uint8, so it holds 8 keys in a byte, but its shape {shape} is too wide for {max_keys} keys; "
            "pass a mask of zeros and ones as bool"
        )
    return 8 * shape[1] if packed else shape[1]
