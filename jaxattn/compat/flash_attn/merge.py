"""vLLM's merge of two attention results, whose LSEs are laid out as FlashAttention returns them."""

from typing import Any

import jax.numpy as jnp

from jaxattn.attention.merge import merge_states
from jaxattn.compat.flash_attn.settings import parse_output_scale
from jaxattn.core import checks, fp8
from jaxattn.core.pool import FLOAT_DTYPES


def merge_attn_states(
    output: Any,
    prefix_output: Any,
    prefix_lse: Any,
    suffix_output: Any,
    suffix_lse: Any,
    output_lse: Any = None,
    prefill_tokens_with_context: Any = None,
    output_scale: Any = None,
) -> Any:
    """Merge the results of attention over two separate sets of keys.

    An LSE of `+inf` or `-inf` marks a row without keys, whose output is ignored. Two such rows give 0 and `-inf`.

    Args:
        output: An array shaped like `prefix_output`, which gives only the result's dtype, or None for that one's.
        prefix_output: The output over the first set, `[T, Hq, D]`.
        prefix_lse: Its LSE, `[Hq, T]`.
        suffix_output: The output over the second set, `[T, Hq, D]`.
        suffix_lse: Its LSE, `[Hq, T]`.
        output_lse: An array `[Hq, T]`, which asks for the merged LSE too.
        prefill_tokens_with_context: Tokens from this one on have no prefix, and keep their suffix's result.
        output_scale: A scalar that the result is divided by, to be stored as float8_e4m3fn.

    Returns:
        The new `output`, or with `output_lse` the new `(output, output_lse)`.

    Examples:
        >>> from jaxattn.compat import flash_attn
        >>> ones, lse = jnp.ones((1, 2, 16)), jnp.zeros((2, 1))
        >>> float(flash_attn.merge_attn_states(ones, ones, lse, 3 * ones, lse)[0, 0, 0])
        2.0
    """
    prefix = checks.tensor("prefix_output", prefix_output, "T, Hq, D", FLOAT_DTYPES)
    suffix = checks.tensor("suffix_output", suffix_output, "T, Hq, D", FLOAT_DTYPES)
    prefix_lse = checks.tensor("prefix_lse", prefix_lse, "Hq, T", FLOAT_DTYPES)
    suffix_lse = checks.tensor("suffix_lse", suffix_lse, "Hq, T", FLOAT_DTYPES)
    tokens, heads, _ = prefix.shape
    for name, array in ("suffix_output", suffix), ("output", output):
        if array is not None and array.shape != prefix.shape:
            raise ValueError(f"{name} must have prefix_output's shape {prefix.shape}, got {array.shape}")
    for name, array in ("prefix_lse", prefix_lse), ("suffix_lse", suffix_lse), ("output_lse", output_lse):
        if array is not None and array.shape != (heads, tokens):
            raise ValueError(f"{name} must have shape [Hq, T] = {(heads, tokens)}, got {array.shape}")
    scale = parse_output_scale(output_scale, output)

    suffix = suffix.astype(jnp.float32)
    out, lse = merge_states(prefix.astype(jnp.float32), prefix_lse.T, suffix, suffix_lse.T)
    if prefill_tokens_with_context is not None:
        has_prefix = jnp.arange(tokens) < checks.indices("prefill_tokens_with_context", prefill_tokens_with_context, 0)
        out = jnp.where(has_prefix[:, None, None], out, suffix)
        lse = jnp.where(has_prefix[:, None], lse, jnp.where(jnp.isinf(suffix_lse), -jnp.inf, suffix_lse).T)
    if scale is None:
        dtype = prefix.dtype if output is None else output.dtype
        out = out.astype(checks.dtype_among("output.dtype, without output_scale,", dtype, FLOAT_DTYPES))
    else:
        out = fp8.encode(out, scale, fp8.E4M3).view(fp8.E4M3)
    return out if output_lse is None else (out, lse.T)
