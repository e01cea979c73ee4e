"""Attention states: an output and its LSE, which stand for attention over some of a query's keys."""

import jax
import jax.numpy as jnp


@jax.jit
def merge(out_a: jax.Array, lse_a: jax.Array, out_b: jax.Array, lse_b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The state over the keys of both. A state whose LSE is infinite is empty, and its output may be anything."""
    lse_a, lse_b = _canonical(lse_a), _canonical(lse_b)
    top = jnp.maximum(lse_a, lse_b)
    top = jnp.where(jnp.isinf(top), 0.0, top)
    weight_a, weight_b = jnp.exp(lse_a - top)[..., None], jnp.exp(lse_b - top)[..., None]
    total = weight_a + weight_b
    out = (_weighted(out_a, weight_a) + _weighted(out_b, weight_b)) / jnp.where(total == 0, 1.0, total)
    return out.astype(jnp.result_type(out_a, out_b)), top + jnp.log(total[..., 0])


def _canonical(lse: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(lse), -jnp.inf, lse.astype(jnp.float32))


def _weighted(out: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.where(weight == 0, 0.0, weight * out.astype(jnp.float32))
