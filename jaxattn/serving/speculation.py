"""Propose draft tokens, and see how many of them the model agrees with."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.core import checks


def lookup_drafts(tokens: Sequence[int], count: int, *, longest_match: int = 4) -> list[int]:
    """Prompt lookup: `count` tokens that followed the latest of the longest earlier matches of the ending, or none."""
    count, history = checks.static_int("count", count, minimum=0), np.asarray(tokens)
    ends, best = np.arange(len(history) - 1), None
    for back in range(min(checks.static_int("longest_match", longest_match, minimum=1), len(history))):
        ends = ends[(ends >= back) & (history[ends - back] == history[-1 - back])]
        best = ends[-1] if ends.size else best
    # A match near the end means that the text is repeating, so what follows it is continued round and round.
    return [] if best is None else np.resize(history[best + 1 :], count).tolist()


def count_accepted(sampled: jax.Array, drafts: jax.Array, num_drafts: jax.Array) -> jax.Array:
    """int32 `[B]`: how many of each request's first `num_drafts` drafts, `[B, steps]`, the model would have chosen.

    `sampled`, `[B, steps + 1]`, has its choices after the last token and after each draft. One more than the result
    of them are good, and they are just the tokens that it would have given one by one.
    """
    if drafts.ndim != 2 or sampled.shape != (len(drafts), drafts.shape[1] + 1) or num_drafts.shape != (len(drafts),):
        shapes = sampled.shape, drafts.shape, num_drafts.shape
        raise ValueError(f"sampled, drafts and num_drafts must have shapes [B, n + 1], [B, n] and [B]; got {shapes}")
    steps = jnp.arange(drafts.shape[1], dtype=jnp.int32)[None]
    first_miss = jnp.where(sampled[:, :-1] == drafts, drafts.shape[1], steps).min(axis=1, initial=drafts.shape[1])
    return jnp.minimum(first_miss, num_drafts).astype(jnp.int32)
