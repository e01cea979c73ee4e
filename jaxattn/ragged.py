"""Arithmetic on ragged lists that are described by offsets."""

import jax
import jax.numpy as jnp

_MAX_COMPARISONS = 1 << 22


def offsets(counts: jax.Array) -> jax.Array:
    """`[0, c0, c0 + c1, ...]`."""
    return jnp.cumsum(jnp.pad(counts.astype(jnp.int32), (1, 0)), dtype=jnp.int32)


def count_up_to(ends: jax.Array, places: jax.Array) -> jax.Array:
    """How many of the sorted `ends` are at most each of `places`."""
    # Comparing all pairs is one launch. Neither method is a loop, which a CUDA graph could not hold.
    method = "compare_all" if ends.size * places.size <= _MAX_COMPARISONS else "scan_unrolled"
    return jnp.searchsorted(ends, places, side="right", method=method).astype(jnp.int32)


def owners(ends: jax.Array, places: jax.Array) -> jax.Array:
    """The list that holds each of `places`, given where each list ends. Places past the end get the last list."""
    return jnp.minimum(count_up_to(ends, places), ends.size - 1)
