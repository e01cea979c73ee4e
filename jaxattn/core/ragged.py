"""Arithmetic on ragged lists that are described by offsets."""

import jax
import jax.numpy as jnp

# On a GPU, one reduction over all pairs is one launch, where a scan or a search is several.
_MAX_COMPARISONS = 1 << 22
_MAX_GPU_COMPARISONS = 1 << 28


def offsets(counts: jax.Array) -> jax.Array:
    """`[0, c0, c0 + c1, ...]`."""
    padded = jnp.pad(counts.astype(jnp.int32), (1, 0))
    if padded.size**2 > _MAX_COMPARISONS:
        return jnp.cumsum(padded, dtype=jnp.int32)
    return _up_to_each(padded).sum(axis=1, dtype=jnp.int32)


def running_maximum(values: jax.Array) -> jax.Array:
    """Of values that are not negative."""
    return jax.lax.cummax(values) if values.size**2 > _MAX_COMPARISONS else _up_to_each(values).max(axis=1)


def _up_to_each(values: jax.Array) -> jax.Array:
    return jnp.where(jnp.tri(values.size, dtype=bool), values[None], 0)


def count_up_to(ends: jax.Array, places: jax.Array) -> jax.Array:
    """How many of the sorted `ends` are at most each of `places`."""
    # Neither method is a loop, which a CUDA graph could not hold.
    method = "compare_all" if ends.size * jnp.size(places) <= _MAX_COMPARISONS else "scan_unrolled"
    return jnp.searchsorted(ends, places, side="right", method=method).astype(jnp.int32)


def first_above(ends: jax.Array, places: jax.Array) -> jax.Array:
    """For each of `places`, the index of the first larger one of `ends`, or `ends.size`. They may be unsorted."""

    def compare_all() -> jax.Array:
        index = jnp.arange(ends.size, dtype=jnp.int32)
        return jnp.where(ends[None] > places[:, None], index[None], ends.size).min(axis=1)

    def search() -> jax.Array:
        # Fused with what reads it, the unrolled search takes JAX 0.11.2 most of a minute to compile for a CPU.
        return jax.lax.optimization_barrier(count_up_to(jax.lax.cummax(ends), places))

    comparisons = ends.size * places.size
    if comparisons <= _MAX_COMPARISONS:
        return compare_all()
    if comparisons > _MAX_GPU_COMPARISONS:
        return search()
    return jax.lax.platform_dependent(cuda=compare_all, default=search)


def owners(ends: jax.Array, places: jax.Array) -> jax.Array:
    """The list that holds each of `places`, given where each list ends. Places past the end get the last list."""
    return jnp.minimum(count_up_to(ends, places), ends.size - 1)
