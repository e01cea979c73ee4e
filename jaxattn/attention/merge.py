"""Combine attention results over disjoint sets of keys."""

import jax
from jax.typing import ArrayLike

from jaxattn.core import checks, states
from jaxattn.core.pool import FLOAT_DTYPES


def merge_states(out_a: ArrayLike, lse_a: ArrayLike, out_b: ArrayLike, lse_b: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The `(out, lse)` of attention over the keys of both states, which must not share any.

    A state whose LSE is infinite is empty, and its output is ignored. A sink must be counted in exactly one state.

    Args:
        out_a: `[T, Hq, D]`: the output of attention over one set of keys.
        lse_a: `[T, Hq]`: its LSE, as a natural logarithm.
        out_b: `[T, Hq, D]`: the output over the other set.
        lse_b: `[T, Hq]`: its LSE.

    Examples:
        >>> import jax.numpy as jnp
        >>> ones, lse = jnp.ones((1, 1, 16)), jnp.zeros((1, 1))
        >>> out, lse = merge_states(ones, lse, 3 * ones, lse)
        >>> float(out[0, 0, 0])
        2.0
    """
    out_a = checks.tensor("out_a", out_a, "T, Hq, D", FLOAT_DTYPES)
    out_b = checks.tensor("out_b", out_b, "T, Hq, D", FLOAT_DTYPES)
    lse_a = checks.tensor("lse_a", lse_a, "T, Hq", FLOAT_DTYPES)
    lse_b = checks.tensor("lse_b", lse_b, "T, Hq", FLOAT_DTYPES)
    if out_b.shape != out_a.shape:
        raise ValueError(f"out_b must have out_a's shape {out_a.shape}, got {out_b.shape}")
    for name, lse in ("lse_a", lse_a), ("lse_b", lse_b):
        if lse.shape != out_a.shape[:2]:
            raise ValueError(f"{name} must have shape [T, Hq] = {out_a.shape[:2]}, got {lse.shape}")
    return checks.forward_only("merge_states", states.merge, out_a, lse_a, out_b, lse_b)
