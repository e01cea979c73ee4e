"""Which tokens top-k, top-p and min-p keep, and the arithmetic that the samplers share.

Rows are float32 `[n, vocab]`. A *score* is a logit less its row's largest, over the temperature. A *weight* is
proportional to a probability, and a row's largest weight is between 1/2 and 1.

XLA adds floats in an order that depends on the number of rows, so sums here are of integers, which round alike in every
batch. The exception is the nucleus of `sample`, whose rounding users' seeds rely on.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn.serving.sampling_settings import LARGEST, SMALLEST, Column, SamplingSettings

_CERTAIN = 2.0**30  # a probability of 1, as an integer
_PROBABILITY_BITS = 30  # a float from 0 to 1 has its two highest bits clear


def check_rows(name: str, value: Any) -> None:
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{name} must be a JAX or NumPy array of shape [n, vocab], got {type(value).__name__}")
    if value.ndim != 2 or not value.shape[1]:
        raise ValueError(f"{name} must have shape [n, vocab], with at least one token; got {value.shape}")
    if not (jnp.issubdtype(value.dtype, jnp.floating) or jnp.issubdtype(value.dtype, jnp.integer)):
        raise TypeError(f"{name} must hold real numbers, got {value.dtype}")


def usable(logits: jax.Array, settings: SamplingSettings) -> jax.Array:
    """Which rows have no NaN, a finite maximum and allowed settings, as `[n, 1]`."""
    # In some versions of XLA, the CPU's maximum of a large array skips a NaN.
    top = jnp.where(jnp.isnan(logits), jnp.inf, logits).max(axis=1, keepdims=True)
    return jnp.isfinite(top) & settings.in_range()


def to_scores(logits: jax.Array, temperature: Column | None) -> jax.Array:
    scores = logits - logits.max(axis=1, keepdims=True)
    if temperature is None:
        return scores
    # A constant and an array must round alike. XLA would multiply by the one's reciprocal and divide by the other,
    # and without the barrier it would take a constant's reciprocal on the host.
    return scores * (1 / lax.optimization_barrier(jnp.clip(temperature, SMALLEST, LARGEST)))


def total(weights: jax.Array) -> jax.Array:
    """Each row's sum, as `[n, 1]`. It adds a few binary digits of every weight at a time, as many as int32 can hold."""
    carry_bits = weights.shape[1].bit_length()
    digits = 31 - carry_bits
    sums = []
    for _ in range(math.ceil((26 + carry_bits) / digits)):
        weights *= 2.0**digits
        whole = jnp.floor(weights)
        weights -= whole
        sums.append(_add(whole.astype(jnp.int32)).astype(jnp.float32))
    result = jnp.zeros_like(sums[0])
    for part in reversed(sums):
        result = (result + part) * 2.0**-digits
    return result


def log_probability(scores: jax.Array, tokens: jax.Array) -> jax.Array:
    """The log-probability of one token in each row, as `[n]`."""
    chosen = jnp.where(jnp.arange(scores.shape[1]) == tokens[:, None], scores, -jnp.inf).max(axis=1)
    return chosen - jnp.log(total(jnp.exp(scores))[:, 0])


def filtered_scores(logits: jax.Array, settings: SamplingSettings) -> jax.Array:
    """The scores of `sample`, with `-inf` for the tokens that top-k, then top-p, then min-p drop."""
    scores = to_scores(logits, settings.temperature)
    if settings.top_k is not None:
        scores = jnp.where(among_top_k(logits, settings.top_k), scores, -jnp.inf)
    if settings.top_p is not None:
        scores = jnp.where(_in_float_nucleus(scores, settings.top_p), scores, -jnp.inf)
    if settings.min_p is not None:
        scores = jnp.where(jnp.exp(scores) >= settings.min_p, scores, -jnp.inf)
    return scores


def kept(values: jax.Array, weights: jax.Array, settings: SamplingSettings, *, joint: bool = False) -> jax.Array:
    """Which tokens pass the same filters, for samplers that may start from probabilities.

    Args:
        values: The logits or probabilities as they were given. Top-k ranks these, since rounding adds ties to weights.
        weights: The weights, after the temperature.
        settings: The filters. The temperature is not read.
        joint: Whether top-p measures the whole row, and not only what top-k left.
    """
    keep = jnp.ones_like(values, bool)
    if settings.top_k is not None:
        keep &= among_top_k(values, settings.top_k)
    if settings.top_p is not None:
        keep &= _in_nucleus(weights if joint else jnp.where(keep, weights, 0), settings.top_p)
    if settings.min_p is not None:
        keep &= weights >= settings.min_p * weights.max(axis=1, keepdims=True)
    return keep


def among_top_k(values: jax.Array, top_k: Column) -> jax.Array:
    def find() -> jax.Array:
        bits = _bits(values)
        middle = jnp.uint32(1 << 31)  # where both zeros go
        ranks = jnp.where(bits >= middle, middle - (bits - middle), middle + bits)
        return _fewest_largest(ranks, 32, lambda keep: _add(keep.astype(jnp.int32)) >= top_k)

    return _in_rows((top_k > 0) & (top_k < values.shape[1]), find, values)


def _in_float_nucleus(scores: jax.Array, top_p: Column) -> jax.Array:
    def find() -> jax.Array:
        probabilities = jax.nn.softmax(scores)

        def enough(keep: jax.Array) -> jax.Array:
            return jnp.where(keep, probabilities, 0).sum(axis=1, keepdims=True) >= top_p

        return _fewest_largest(_bits(probabilities), _PROBABILITY_BITS, enough)

    return _in_rows(top_p < 1, find, scores)


def _in_nucleus(weights: jax.Array, top_p: Column) -> jax.Array:
    def find() -> jax.Array:
        probabilities = jnp.abs(weights) / total(weights)  # the bits of a caller's -0 would rank first
        units = jnp.round(probabilities * _CERTAIN).astype(jnp.int32)

        def enough(keep: jax.Array) -> jax.Array:
            return _add(units * keep).astype(jnp.float32) >= top_p * _CERTAIN

        return _fewest_largest(_bits(probabilities), _PROBABILITY_BITS, enough)

    return _in_rows(top_p < 1, find, weights)


def _in_rows(used: Column, find: Callable[[], jax.Array], like: jax.Array) -> jax.Array:
    """What `find` keeps in the rows that use a filter, and all of the others. If no row uses it, it does not run."""
    return lax.cond(used.any(), lambda: find() | ~used, lambda: jnp.ones_like(like, bool))


def _fewest_largest(ranks: jax.Array, width: int, enough: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """The fewest of each row's largest `ranks` that are `enough`, with any that tie, or all if no set is enough.

    It finds the threshold's `width` bits one at a time. A sort is far slower.
    """

    def try_bit(i: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | jnp.uint32(1 << (width - 1)) >> i
        return jnp.where(enough(ranks >= higher), higher, threshold)

    lowest = jnp.zeros_like(ranks.max(axis=1, keepdims=True))  # sharded as the rows are
    return ranks >= lax.fori_loop(jnp.uint32(0), jnp.uint32(width), try_bit, lowest)


def _bits(values: jax.Array) -> jax.Array:
    """Positive floats sort as their bits do."""
    return lax.bitcast_convert_type(values, jnp.uint32)


def _add(integers: jax.Array) -> jax.Array:
    return integers.sum(axis=1, keepdims=True, dtype=jnp.int32)
