"""Choose tokens from logits."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.core import checks
from jaxattn.core.checks import Indices


def check_sampling(temperature: float, top_p: float) -> None:
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be 0, for the likeliest token, or a positive number; got {temperature}")
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")


def sample(
    logits: jax.Array, seeds: Indices, positions: Indices, *, temperature: float = 1.0, top_p: float = 1.0
) -> jax.Array:
    """Choose a token for each row of `logits`.

    A row's randomness depends only on its entries of `seeds` and `positions`. So a request gets the same tokens
    whatever shares its batch, with or without speculation.

    Args:
        logits: The scores, `[n, vocab]`.
        seeds: The seed of each row's request, as integers `[n]`.
        positions: Each row's position in its request, as integers `[n]`.
        temperature: What the logits are divided by. It is static, and 0 takes the likeliest token.
        top_p: Only the fewest likeliest tokens that reach this probability are kept, with any that tie. It is static.

    Returns:
        The tokens, as int32 `[n]`. A row with a NaN or without a finite maximum gets -1.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.serving import sample
        >>> sample(jnp.array([[0.1, 2.0, 0.3]]), seeds=[0], positions=[5], temperature=0).tolist()
        [1]
    """
    check_sampling(temperature, top_p)
    seeds, positions = checks.indices("seeds", seeds, 1), checks.indices("positions", positions, 1)
    if logits.ndim != 2 or not len(logits) == len(seeds) == len(positions):
        shapes = logits.shape, seeds.shape, positions.shape
        raise ValueError(f"logits, seeds and positions must have shapes [n, vocab], [n] and [n]; got {shapes}")
    scores = logits.astype(jnp.float32)
    top = scores.max(axis=1, keepdims=True)
    if temperature:
        scores = (scores - top) / max(temperature, 1e-30)
        if top_p < 1:
            scores = jnp.where(_nucleus(jax.nn.softmax(scores), top_p), scores, -jnp.inf)

        def noise(seed: jax.Array, position: jax.Array) -> jax.Array:
            key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), position)
            return jax.random.gumbel(key, scores.shape[1:], jnp.float32)

        scores += jax.vmap(noise)(seeds, positions)
    return jnp.where(jnp.isfinite(top[:, 0]), scores.argmax(axis=1), -1).astype(jnp.int32)


def _nucleus(probabilities: jax.Array, top_p: float) -> jax.Array:
    """Finds the threshold one bit at a time, since positive floats sort as their bits do. A sort is far slower."""
    bits = lax.bitcast_convert_type(probabilities, jnp.int32)

    def try_bit(i: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | jnp.int32(1 << 29) >> i
        enough = jnp.where(bits >= higher, probabilities, 0).sum(axis=1, keepdims=True) >= max(top_p, 1e-30)
        return jnp.where(enough, higher, threshold)

    return bits >= lax.fori_loop(jnp.int32(0), jnp.int32(30), try_bit, jnp.zeros((len(bits), 1), jnp.int32))
