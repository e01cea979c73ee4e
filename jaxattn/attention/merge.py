"""Combine attention results over disjoint sets of keys."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxattn.core import checks
from jaxattn.core.pool import FLOAT_DTYPES


def merge_states(out_a: ArrayLike, lse_a: ArrayLike, out_b: ArrayLike, lse_b: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The `(out, lse)` of attention over the keys of both states, which must not share any.

    Outputs are `[T, Hq, D]` and LSEs `[T, Hq]`, in natural logarithms. A state whose LSE is infinite is empty, and its
    output is ignored. A sink must be counted in exactly one of the states.
    """
    outs = [checks.tensor(name, x, "T, Hq, D", FLOAT_DTYPES) for name, x in (("out_a", out_a), ("out_b", out_b))]
    lses = [checks.tensor(name, x, "T, Hq", FLOAT_DTYPES) for name, x in (("lse_a", lse_a), ("lse_b", lse_b))]
    if outs[1].shape != outs[0].shape:
        raise ValueError(f"out_b must have out_a's shape {outs[0].shape}, got {outs[1].shape}")
    for name, lse in zip(("lse_a", "lse_b"), lses, strict=True):
        if lse.shape != outs[0].shape[:2]:
            raise ValueError(f"{name} must have shape [T, Hq] = {outs[0].shape[:2]}, got {lse.shape}")
    return checks.forward_only("merge_states", _merge, outs, lses)


@jax.jit
def _merge(outs: list[jax.Array], lses: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    lses = [jnp.where(jnp.isinf(lse), -jnp.inf, lse.astype(jnp.float32)) for lse in lses]
    top = jnp.maximum(*lses)
    top = jnp.where(jnp.isinf(top), 0.0, top)
    weights = [jnp.exp(lse - top)[..., None] for lse in lses]
    a, b = (jnp.where(w == 0, 0.0, w * out.astype(jnp.float32)) for w, out in zip(weights, outs, strict=True))
    total = weights[0] + weights[1]
    out = (a + b) / jnp.where(total == 0, 1.0, total)
    return out.astype(jnp.result_type(*outs)), top + jnp.log(total[..., 0])
