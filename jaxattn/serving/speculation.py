"""Propose draft tokens, and see how many of them the model agrees with."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.core import checks


def lookup_drafts(tokens: Sequence[int], count: int, *, longest_match: int = 4) -> list[int]:
    """Propose drafts by prompt lookup: what followed the latest of the longest earlier matches of the text's ending.

    Args:
        tokens: The text so far.
        count: How many drafts to propose.
        longest_match: The most tokens of the ending that are compared.

    Returns:
        `count` tokens, or none if the last token has not occurred before.

    Examples:
        >>> from jaxattn.serving import lookup_drafts
        >>> lookup_drafts([1, 2, 3, 4, 1, 2], 2)
        [3, 4]
    """
    count = checks.static_int("count", count, minimum=0)
    longest_match = checks.static_int("longest_match", longest_match, minimum=1)
    history = np.asarray(tokens)
    ends, best = np.arange(len(history) - 1), None
    for back in range(min(longest_match, len(history))):
        ends = ends[(ends >= back) & (history[ends - back] == history[-1 - back])]
        if ends.size:
            best = ends[-1]
    # A match near the end means that the text is repeating, so what follows it is continued round and round.
    return [] if best is None else np.resize(history[best + 1 :], count).tolist()


def count_accepted(sampled: jax.Array, drafts: jax.Array, num_drafts: jax.Array) -> jax.Array:
    """Count each request's leading drafts that the model would have chosen too.

    Args:
        sampled: The model's choices after the last token and after each draft, `[B, steps + 1]`.
        drafts: The drafts, `[B, steps]`.
        num_drafts: How many of them each request really has, `[B]`.

    Returns:
        The counts, as int32 `[B]`. The first `count + 1` of a request's `sampled` are good: they are just the tokens
            that the model would have given one by one.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.serving import count_accepted
        >>> count_accepted(jnp.array([[3, 9, 5]]), jnp.array([[3, 4]]), jnp.array([2])).tolist()
        [1]
    """
    if drafts.ndim != 2 or sampled.shape != (len(drafts), drafts.shape[1] + 1) or num_drafts.shape != (len(drafts),):
        shapes = sampled.shape, drafts.shape, num_drafts.shape
        raise ValueError(f"sampled, drafts and num_drafts must have shapes [B, n + 1], [B, n] and [B]; got {shapes}")
    steps = jnp.arange(drafts.shape[1], dtype=jnp.int32)[None]
    first_miss = jnp.where(sampled[:, :-1] == drafts, drafts.shape[1], steps).min(axis=1, initial=drafts.shape[1])
    return jnp.minimum(first_miss, num_drafts).astype(jnp.int32)
