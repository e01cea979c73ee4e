"""FlashInfer's calls that turn one distribution into another."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.compat.common import parse_dtype
from jaxattn.compat.flashinfer.draws import read_for_rows, weigh
from jaxattn.core import checks
from jaxattn.serving import filters
from jaxattn.serving.sampling_settings import PerRow, SamplingSettings


def softmax(
    logits: Any,
    temperature: PerRow = None,
    enable_pdl: bool | None = None,
    *,
    batch_invariant: bool = False,
    out_dtype: Any = None,
    out: Any = None,
) -> jax.Array:
    """The softmax of `logits / temperature`.

    Args:
        logits: The scores, `[n, vocab]`.
        temperature: A scalar, or `[n]`. With 0, a row's largest logits share all of its probability.
        enable_pdl: It is accepted, and not needed.
        batch_invariant: Whether the result has the dtype of `logits`, in place of float32. A row's result never
            depends on the batch.
        out_dtype: The result's dtype, if it is to be another.
        out: An array of the result's shape, which gives only the dtype.

    Returns:
        The probabilities, `[n, vocab]`. A row that cannot be sampled is NaN.
    """
    probs = _apply("softmax", _softmax, "logits", logits, temperature=temperature)
    dtype = None if out_dtype is None else parse_dtype("out_dtype", out_dtype)
    if out is not None:
        if out.shape != logits.shape or (dtype is not None and dtype != out.dtype):
            raise ValueError(f"out must have shape {logits.shape} and any out_dtype, got {out.dtype}{out.shape}")
        dtype = out.dtype
    if dtype is None and batch_invariant:
        dtype = logits.dtype
    return probs if dtype is None else probs.astype(jax.dtypes.canonicalize_dtype(dtype))


def top_k_renorm_probs(probs: Any, top_k: PerRow, is_deterministic: bool = False) -> jax.Array:
    """Keep each row's `top_k` likeliest tokens, with any that tie, and scale them to add up to 1.

    Args:
        probs: The probabilities, `[n, vocab]`.
        top_k: A scalar, or `[n]`. -1 and any count from `vocab` up keep all, and 0 means 1.
        is_deterministic: It is accepted, and not needed: the result always is.

    Returns:
        The probabilities, in their own dtype. A row of zeros stays so, and any other that cannot be sampled is NaN.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> flashinfer.top_k_renorm_probs(jnp.array([[0.125, 0.375, 0.125, 0.375]]), 2).tolist()
        [[0.0, 0.5, 0.0, 0.5]]
    """
    return _apply("top_k_renorm_probs", functools.partial(_renormalised, same_dtype=True), "probs", probs, top_k=top_k)


def top_p_renorm_probs(probs: Any, top_p: PerRow, is_deterministic: bool = False) -> jax.Array:
    """Keep each row's fewest likeliest tokens that reach `top_p`, with any that tie, and scale them to add up to 1.

    Args:
        probs: The probabilities, `[n, vocab]`.
        top_p: A scalar, or `[n]`. It is a share of the row's sum, and 1 keeps all.
        is_deterministic: It is accepted, and not needed: the result always is.

    Returns:
        The probabilities, as float32. A row of zeros stays so, and any other that cannot be sampled is NaN.
    """
    return _apply("top_p_renorm_probs", functools.partial(_renormalised, same_dtype=False), "probs", probs, top_p=top_p)


def top_k_mask_logits(logits: Any, top_k: PerRow) -> jax.Array:
    """Keep each row's `top_k` largest logits, with any that tie, and set the others to `-inf`.

    Args:
        logits: The scores, `[n, vocab]`.
        top_k: A scalar, or `[n]`. -1 and any count from `vocab` up keep all, and 0 means 1.

    Returns:
        The logits, in their dtype. A NaN stays, and a row whose traced `top_k` is out of range is NaN.
    """
    return _apply("top_k_mask_logits", _masked, "logits", logits, top_k=top_k)


def _apply(name: str, fn: Callable[..., jax.Array], kind: str, rows: Any, **given: PerRow) -> jax.Array:
    filters.check_rows(kind, rows)
    return checks.forward_only(name, fn, rows, read_for_rows(rows, given))


@jax.jit
@checks.numpy_rules
def _softmax(logits: jax.Array, settings: SamplingSettings) -> jax.Array:
    logits = logits.astype(jnp.float32)
    weights = jnp.exp(filters.to_scores(logits, settings.temperature))
    return jnp.where(filters.usable(logits, settings), weights / filters.total(weights), jnp.nan)


@jax.jit(static_argnames="same_dtype")
@checks.numpy_rules
def _renormalised(probs: jax.Array, settings: SamplingSettings, *, same_dtype: bool) -> jax.Array:
    wide = probs.astype(jnp.float32)
    weights, valid = weigh(wide)
    weights = jnp.where(filters.kept(wide, weights, settings), weights, 0)
    result = jnp.where(valid & settings.in_range(), weights / filters.total(weights), jnp.nan)
    result = jnp.where((wide == 0).all(axis=1, keepdims=True), 0, result)
    return result.astype(probs.dtype) if same_dtype and jnp.issubdtype(probs.dtype, jnp.floating) else result


@jax.jit
@checks.numpy_rules
def _masked(logits: jax.Array, settings: SamplingSettings) -> jax.Array:
    if settings.top_k is None:
        return logits
    keep = filters.among_top_k(logits.astype(jnp.float32), settings.top_k) | jnp.isnan(logits)
    return jnp.where(settings.in_range(), jnp.where(keep, logits, -jnp.inf), jnp.nan)
