"""A rule of routing, and its meaning in plain JAX."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.core.rules import INT32_MAX, INT32_MIN

type Scoring = Literal["softmax", "sigmoid", "none"]

LEAST_TOTAL = 1e-20  # added to the picks' sum, since all of their sigmoids may be 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoutingRule:
    top_k: int
    scoring: Scoring
    normalize: bool
    by_logits: bool  # whether the choice is among logits, which still differ where scores have rounded to 0 or 1
    groups: int
    top_groups: int
    scale: float


def route(rule: RoutingRule, logits: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    logits = logits.astype(jnp.float32)
    scores = _scores(rule.scoring, logits)
    merit = logits if rule.by_logits else scores
    if bias is not None:
        merit += bias.astype(jnp.float32)
    ranks = _ranks(merit)
    if rule.groups > 1:
        ranks = jnp.where(_in_best_groups(rule, merit), ranks, INT32_MIN)
    _, ids = lax.top_k(ranks, rule.top_k)
    weights = jnp.take_along_axis(scores, ids, axis=1)
    if rule.normalize:
        weights /= weights.sum(1, keepdims=True) + LEAST_TOTAL
    return ids, weights * rule.scale


def _scores(scoring: Scoring, logits: jax.Array) -> jax.Array:
    if scoring == "softmax":
        return jax.nn.softmax(logits)
    return jax.nn.sigmoid(logits) if scoring == "sigmoid" else logits


def _in_best_groups(rule: RoutingRule, merit: jax.Array) -> jax.Array:
    runs = merit.reshape(len(merit), rule.groups, -1)
    _, best_two = lax.top_k(_ranks(runs), 2)
    _, best = lax.top_k(_ranks(jnp.take_along_axis(runs, best_two, axis=2).sum(2)), rule.top_groups)
    group = jnp.arange(merit.shape[1]) // runs.shape[2]
    return (best[:, :, None] == group).any(1)


def _ranks(x: jax.Array) -> jax.Array:
    """int32 in the order of float32, with any NaN on top. None is INT32_MIN, which marks what cannot be picked."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where(jnp.isnan(x), INT32_MAX, jnp.where(bits < 0, -(bits & INT32_MAX), bits))
