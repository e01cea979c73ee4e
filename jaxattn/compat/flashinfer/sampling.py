"""FlashInfer's samplers, on JAX keys. Every filter also keeps the tokens that tie with the last one that it keeps."""

from typing import Any

from jaxattn.compat.flashinfer import draws
from jaxattn.compat.flashinfer.renorm import softmax, top_k_mask_logits, top_k_renorm_probs, top_p_renorm_probs
from jaxattn.compat.flashinfer.row_keys import Randomness
from jaxattn.serving.sampling_settings import PerRow

__all__ = [
    "min_p_sampling_from_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "softmax",
    "top_k_mask_logits",
    "top_k_renorm_prob",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_prob",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]

top_k_renorm_prob = top_k_renorm_probs
top_p_renorm_prob = top_p_renorm_probs


def sampling_from_probs(
    probs: Any,
    indices: Any = None,
    deterministic: bool = True,
    generator: Any = None,
    check_nan: bool = False,
    seed: Any = None,
    offset: Any = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Any = None,
) -> Any:
    """Draw a token from each row of `probs`.

    Args:
        probs: The probabilities, `[n, vocab]`. A row need not add up to 1.
        indices: The row that each draw is from, `[draws]`. By default there is one draw from each.
        deterministic: It is accepted, and not needed: the result always is.
        generator: A JAX key, typed or raw, or one for each draw. It does not advance, so pass a new one each time.
            With neither it nor `seed`, a call outside `jax.jit` takes a seed from NumPy's global generator.
        check_nan: Whether a NaN raises a `ValueError`. Under `jax.jit` the program then fails when it runs.
        seed: In place of `generator`, an integer of up to 64 bits, or one for each draw.
        offset: The same, for the place in that seed's stream. It is 0 by default.
        return_valid: Whether to return which draws were from a usable row.
        batch_invariant: Whether a draw is independent of its place in the batch. Each then needs its own `seed`,
            `offset` or key.
        out: An array `[draws]`, which gives only the dtype.

    Returns:
        The tokens, as int32 `[draws]`, or as int64 if `indices` are and JAX allows it. With `return_valid`,
            `(tokens, valid)`. An unusable row gets -1, or 0 with `return_valid` but without `batch_invariant`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> flashinfer.sampling_from_probs(jnp.eye(3), indices=[2, 2, 0], generator=jax.random.key(0)).tolist()
        [2, 2, 0]
    """
    randomness = Randomness(generator, seed, offset, batch_invariant)
    return draws.from_probs(probs, indices, randomness, check_nan, return_valid, out)


def sampling_from_logits(
    logits: Any,
    indices: Any = None,
    deterministic: bool = True,
    generator: Any = None,
    check_nan: bool = False,
    seed: Any = None,
    offset: Any = None,
    *,
    batch_invariant: bool = False,
    temperature: PerRow = None,
    return_logprob: bool = False,
    out: Any = None,
    logprob_out: Any = None,
) -> Any:
    """Draw from the softmax of `logits`. The other arguments are those of `sampling_from_probs`.

    Args:
        logits: The scores, `[n, vocab]`.
        temperature: What they are divided by: a scalar, or `[draws]`. With 0, the draw is among the largest.
        return_logprob: Whether to return `(tokens, logprob)`, with the natural log-probabilities after `temperature`.
        logprob_out: Anything but None means `return_logprob`.
    """
    randomness = Randomness(generator, seed, offset, batch_invariant)
    logprob = return_logprob or logprob_out is not None
    return draws.from_logits(logits, indices, randomness, check_nan, out, temperature=temperature, logprob=logprob)


def top_k_sampling_from_probs(
    probs: Any,
    top_k: PerRow,
    indices: Any = None,
    deterministic: bool = True,
    generator: Any = None,
    check_nan: bool = False,
    seed: Any = None,
    offset: Any = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Any = None,
) -> Any:
    """Draw among the likeliest tokens. The other arguments and the results are those of `sampling_from_probs`.

    Args:
        probs: The probabilities, `[n, vocab]`.
        top_k: How many are kept: a scalar, or `[n]`. -1 and any count from `vocab` up keep all, and 0 means 1.
    """
    randomness = Randomness(generator, seed, offset, batch_invariant)
    return draws.from_probs(probs, indices, randomness, check_nan, return_valid, out, top_k=top_k)


def top_p_sampling_from_probs(
    probs: Any,
    top_p: PerRow,
    indices: Any = None,
    deterministic: bool = True,
    generator: Any = None,
    check_nan: bool = False,
    seed: Any = None,
    offset: Any = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Any = None,
) -> Any:
    """Draw from the nucleus. The other arguments and the results are those of `sampling_from_probs`.

    Args:
        probs: The probabilities, `[n, vocab]`.
        top_p: The fewest likeliest tokens that reach this share of the row are kept. It is a scalar, or `[n]`.
    """
    randomness = Randomness(generator, seed, offset, batch_invariant)
    return draws.from_probs(probs, indices, randomness, check_nan, return_valid, out, top_p=top_p)


def min_p_sampling_from_probs(
    probs: Any,
    min_p: PerRow,
    indices: Any = None,
    deterministic: bool = True,
    generator: Any = None,
    check_nan: bool = False,
    seed: Any = None,
    offset: Any = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Any = None,
) -> Any:
    """Draw among the likely tokens. The other arguments and the results are those of `sampling_from_probs`.

    Args:
        probs: The probabilities, `[n, vocab]`.
        min_p: Tokens at least this many times as likely as the likeliest are kept. It is a scalar, or `[n]`.
    """
    randomness = Randomness(generator, seed, offset, batch_invariant)
    return draws.from_probs(probs, indices, randomness, check_nan, return_valid, out, min_p=min_p)


def top_k_top_p_sampling_from_probs(
    probs: Any,
    top_k: PerRow,
    top_p: PerRow,
    indices: Any = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Any = None,
    check_nan: bool = False,
    seed: Any = None,
    offset: Any = None,
    return_valid: bool = False,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    out: Any = None,
) -> Any:
    """Draw with both filters. The other arguments and the results are those of `sampling_from_probs`.

    Args:
        probs: The probabilities, `[n, vocab]`.
        top_k: As for `top_k_sampling_from_probs`.
        top_p: As for `top_p_sampling_from_probs`.
        filter_apply_order: With `"top_k_first"`, `top_p` is a share of what `top_k` left. With `"joint"`, it is a
            share of the whole row, and a token must pass both.
        top_k_max: It is accepted, and not needed.
    """
    randomness = Randomness(generator, seed, offset, batch_invariant)
    return draws.from_probs(
        probs, indices, randomness, check_nan, return_valid, out, top_k=top_k, top_p=top_p, order=filter_apply_order
    )


def top_k_top_p_sampling_from_logits(
    logits: Any,
    top_k: PerRow,
    top_p: PerRow,
    indices: Any = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Any = None,
    check_nan: bool = False,
    seed: Any = None,
    offset: Any = None,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    temperature: PerRow = None,
    return_logprob: bool = False,
    return_kept_logprob: bool = False,
    out: Any = None,
    logprob_out: Any = None,
    kept_logprob_out: Any = None,
) -> Any:
    """`sampling_from_logits`, with the filters of `top_k_top_p_sampling_from_probs`.

    Args:
        return_logprob: Whether the tokens are followed by their log-probabilities before the filters.
        return_kept_logprob: Whether the last result is their log-probabilities after the filters.
        kept_logprob_out: Anything but None means `return_kept_logprob`.
    """
    return draws.from_logits(
        logits,
        indices,
        Randomness(generator, seed, offset, batch_invariant),
        check_nan,
        out,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        order=filter_apply_order,
        logprob=return_logprob or logprob_out is not None,
        kept_logprob=return_kept_logprob or kept_logprob_out is not None,
    )
