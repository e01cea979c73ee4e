"""The one draw behind all of FlashInfer's samplers."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn.compat.flashinfer.row_keys import Randomness
from jaxattn.core import checks
from jaxattn.serving import filters
from jaxattn.serving.sampling_settings import LARGEST, SMALLEST, PerRow, SamplingSettings, read_settings

type RowKind = Literal["probs", "logits"]

_MOST_NOISE = 2**24  # random numbers held at once, when `indices` asks for many draws from few rows


class Drawn(NamedTuple):
    """Each is `[draws]`. The log-probabilities are None unless they were asked for."""

    tokens: jax.Array
    valid: jax.Array
    logprob: jax.Array | None
    kept_logprob: jax.Array | None


def from_probs(
    probs: Any, indices: Any, randomness: Randomness, check_nan: bool, return_valid: bool, out: Any, **settings: Any
) -> Any:
    drawn = _draw("probs", probs, indices, randomness, check_nan, out, **settings)
    if not return_valid:
        return drawn.tokens
    # FlashInfer's token 0 for an unusable row is safe only beside the flag that says so.
    return drawn.tokens if randomness.batch_invariant else jnp.maximum(drawn.tokens, 0), drawn.valid


def from_logits(logits: Any, indices: Any, randomness: Randomness, check_nan: bool, out: Any, **settings: Any) -> Any:
    drawn = _draw("logits", logits, indices, randomness, check_nan, out, **settings)
    logprobs = [each for each in (drawn.logprob, drawn.kept_logprob) if each is not None]
    return (drawn.tokens, *logprobs) if logprobs else drawn.tokens


def read_for_rows(rows: Any, given: dict[str, PerRow]) -> SamplingSettings:
    """In FlashInfer, a `top_k` of 0 keeps the likeliest token."""
    return read_settings(rows.shape, given, zero_k_means=1)


def weigh(probs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Weights for `filters`, and which rows are distributions, `[n, 1]`. A power of two scales them exactly."""
    top = probs.max(axis=1, keepdims=True)
    power_of_two = lax.bitcast_convert_type(lax.bitcast_convert_type(top, jnp.int32) & 0x7F800000, jnp.float32)
    valid = (top >= SMALLEST) & (top <= LARGEST) & (probs >= 0).all(axis=1, keepdims=True)
    return probs / (2 * power_of_two), valid


def _draw(
    kind: RowKind,
    rows: Any,
    indices: Any,
    randomness: Randomness,
    check_nan: bool,
    out: Any,
    *,
    order: str = "top_k_first",
    temperature: PerRow = None,
    logprob: bool = False,
    kept_logprob: bool = False,
    **given: PerRow,
) -> Drawn:
    filters.check_rows(kind, rows)
    if order not in ("top_k_first", "joint"):
        raise ValueError(f"filter_apply_order must be 'top_k_first' or 'joint', got {order!r}")
    if check_nan:
        checks.on_host(functools.partial(_refuse_nan, kind), jnp.isnan(rows).any(axis=1))
    sources = None if indices is None else _sources(indices, len(rows))
    count = len(rows if sources is None else sources)
    if out is not None and (out.shape != (count,) or not jnp.issubdtype(out.dtype, jnp.signedinteger)):
        raise ValueError(f"out must hold signed integers and have shape ({count},), got {out.dtype}{out.shape}")

    # FlashInfer's filters have a value for each row, but its temperature has one for each draw.
    for_draws = read_settings((count, rows.shape[1]), {"temperature": temperature})
    settings = read_for_rows(rows, given)._replace(temperature=for_draws.temperature)
    run = functools.partial(_run, kind=kind, joint=order == "joint", logprob=logprob, kept_logprob=kept_logprob)
    keys = randomness.keys(count)
    if logprob or kept_logprob:
        drawn = checks.forward_only("a sampler's log-probability", run, rows, settings, sources, keys)
    else:
        drawn = run(*lax.stop_gradient((rows, settings)), sources, keys)
    if randomness.is_global and checks.is_traced(drawn):
        raise ValueError(
            "a sampler that is traced, as under jax.jit, would draw the same numbers in every call: pass a new key "
            "as generator, such as generator=jax.random.key(step), or pass seed and offset"
        )
    is_wide = getattr(indices if out is None else out, "dtype", None) == np.int64
    return drawn._replace(tokens=drawn.tokens.astype(int)) if is_wide else drawn


def _refuse_nan(kind: RowKind, has_nan: np.ndarray) -> None:
    if has_nan.any():
        raise ValueError(f"Input {kind} contains NaN, in row {has_nan.argmax()}")


def _sources(indices: Any, rows: int) -> jax.Array:
    sources = checks.narrowable("indices", indices, 1)
    if not checks.is_traced(sources):
        known = np.asarray(sources)
        bad = np.flatnonzero((known < 0) | (known >= rows))
        if bad.size:
            raise ValueError(f"indices must be from 0 to {rows - 1}, got {known[bad[0]]} at entry {bad[0]}")
    return checks.indices("indices", sources, 1)


@jax.jit(static_argnames=("kind", "joint", "logprob", "kept_logprob"))
@checks.numpy_rules
def _run(
    rows: jax.Array,
    settings: SamplingSettings,
    sources: jax.Array | None,
    keys: jax.Array,
    *,
    kind: RowKind,
    joint: bool,
    logprob: bool,
    kept_logprob: bool,
) -> Drawn:
    rows = rows.astype(jnp.float32)
    exists = True if sources is None else (sources >= 0) & (sources < len(rows))
    if sources is not None and settings.temperature is not None and len(settings.temperature) > 1:
        # Draws from one row may then differ in their distributions, so each gets a row of its own.
        rows, shared = jax.tree.map(lambda x: x[sources], (rows, settings._replace(temperature=None)))
        settings, sources = shared._replace(temperature=settings.temperature), None

    if kind == "logits":
        scores = filters.to_scores(rows, settings.temperature)
        weights, valid = jnp.exp(scores), filters.usable(rows, settings)
    else:
        weights, valid = weigh(rows)
        scores, valid = jnp.log(weights), valid & settings.in_range()
    kept_scores = jnp.where(filters.kept(rows, weights, settings, joint=joint), scores, -jnp.inf)

    def for_draws(x: jax.Array) -> jax.Array:
        return x if sources is None else x[sources]

    tokens = _tokens(kept_scores, sources, keys)
    valid = for_draws(valid)[:, 0] & exists

    def log_probability(scores: jax.Array) -> jax.Array:
        return jnp.where(valid, filters.log_probability(for_draws(scores), tokens), jnp.nan)

    return Drawn(
        tokens=jnp.where(valid, tokens, -1),
        valid=valid,
        logprob=log_probability(scores) if logprob else None,
        kept_logprob=log_probability(kept_scores) if kept_logprob else None,
    )


def _tokens(scores: jax.Array, sources: jax.Array | None, keys: jax.Array) -> jax.Array:
    def draw(key: jax.Array, row: jax.Array) -> jax.Array:
        return jax.random.categorical(key, row).astype(jnp.int32)

    if sources is None:
        return jax.vmap(draw)(keys, scores)
    at_once = max(1, _MOST_NOISE // scores.shape[1])
    return lax.map(lambda pair: draw(pair[0], scores[pair[1]]), (keys, sources), batch_size=at_once)
