"""FlashInfer's merges of attention states, whose LSEs are in base 2."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.attention import merge
from jaxattn.compat.flashinfer.results import in_base_2, merge_many
from jaxattn.core import checks
from jaxattn.core.pool import FLOAT_DTYPES


def merge_state(v_a: Any, s_a: Any, v_b: Any, s_b: Any) -> tuple[jax.Array, jax.Array]:
    """Merge the results of attention over two separate sets of keys.

    Args:
        v_a: The first output, `[T, Hq, D]`.
        s_a: Its base-2 LSE, `[T, Hq]`.
        v_b: The second output, `[T, Hq, D]`.
        s_b: Its base-2 LSE, `[T, Hq]`.

    Returns:
        The output and the base-2 LSE over both sets.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> v, s = jnp.ones((1, 1, 16)), jnp.zeros((1, 1))
        >>> out, lse = flashinfer.merge_state(v, s, 3 * v, s)
        >>> round(float(out[0, 0, 0]), 3), round(float(lse[0, 0]), 3)
        (2.0, 1.0)
    """
    return in_base_2(merge.merge_states(v_a, _natural(s_a), v_b, _natural(s_b)))


def merge_state_in_place(v: Any, s: Any, v_other: Any, s_other: Any, mask: Any = None) -> tuple[jax.Array, jax.Array]:
    """`merge_state`, for the tokens that a mask chooses.

    Args:
        v: The first output, `[T, Hq, D]`.
        s: Its base-2 LSE, `[T, Hq]`.
        v_other: The second output, `[T, Hq, D]`.
        s_other: Its base-2 LSE, `[T, Hq]`.
        mask: bool `[T]`. Where it is false, a token keeps its first state.

    Returns:
        The new `v` and `s`.
    """
    out, lse = merge_state(v, s, v_other, s_other)
    out = out.astype(v.dtype)
    if mask is None:
        return out, lse
    mask = checks.booleans("mask", mask, "T")
    if len(mask) != len(out):
        raise ValueError(f"mask must have shape [T] = ({len(out)},), got {mask.shape}")
    return jnp.where(mask[:, None, None], out, v), jnp.where(mask[:, None], lse, jnp.asarray(s, jnp.float32))


def merge_states(v: Any, s: Any) -> tuple[jax.Array, jax.Array]:
    """Merge the results of attention over `n` separate sets of keys.

    Args:
        v: The outputs, `[T, n, Hq, D]`.
        s: Their base-2 LSEs, `[T, n, Hq]`.

    Returns:
        The output `[T, Hq, D]` and the base-2 LSE `[T, Hq]` over all the sets.
    """
    v = checks.tensor("v", v, "T, n, Hq, D", FLOAT_DTYPES)
    s = checks.tensor("s", s, "T, n, Hq", FLOAT_DTYPES)
    if s.shape != v.shape[:3]:
        raise ValueError(f"s must have shape [T, n, Hq] = {v.shape[:3]}, got {s.shape}")
    return in_base_2(checks.forward_only("merge_states", merge_many, v, _natural(s)))


def _natural(lse: Any) -> jax.Array:
    return jnp.asarray(lse, jnp.float32) * math.log(2)
