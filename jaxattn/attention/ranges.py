"""The options `key_ranges` and `mask`, in the form that the backends take."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.core import checks, placement, rules
from jaxattn.core.hoist import hoisted
from jaxattn.core.lengths import Lengths
from jaxattn.core.masks import Mask
from jaxattn.core.metadata import check_key_ranges, check_mask_covers


def mask_of_ranges(lengths: Lengths, key_ranges: jax.Array) -> Mask:
    rules.check_ranges_shape(key_ranges.shape, lengths.num_tokens)
    if checks.checking():
        checks.on_host(check_key_ranges, key_ranges, *lengths.spans())
    return Mask(None, None, ranged=True, ranges=key_ranges)


def mask_of_bits(lengths: Lengths, visible: jax.Array) -> Mask:
    """Each row also gets the range from its first visible key to its last, so that tiles outside it are skipped."""
    width = rules.mask_width(visible.shape, lengths.num_tokens, lengths.max_keys, packed=visible.dtype == jnp.uint8)
    if width < lengths.max_keys and (checks.checking() or not checks.is_traced(lengths)):
        checks.on_host(functools.partial(check_mask_covers, width=width), *lengths.spans()[1:])
    ranges, bits = hoisted(_ranges_and_bits, visible)
    return Mask(None, None, ranged=True, ranges=ranges, bits=bits)


@jax.jit
@checks.numpy_rules
def _ranges_and_bits(visible: jax.Array) -> tuple[jax.Array, jax.Array]:
    visible = placement.replicated(visible)
    per_word = 4 if visible.dtype == jnp.uint8 else 32
    num_words = max(-(-visible.shape[1] // per_word), 1)
    padded = jnp.pad(visible, ((0, 0), (0, num_words * per_word - visible.shape[1])))
    parts = padded.reshape(len(visible), num_words, per_word).astype(jnp.uint32)
    words = (parts << jnp.arange(0, 32, 32 // per_word, dtype=jnp.uint32)).sum(axis=2, dtype=jnp.uint32)

    word_ends = 32 * jnp.arange(1, num_words + 1, dtype=jnp.int32)
    lowest_bits = words & (~words + 1)
    end = jnp.where(words != 0, word_ends - lax.clz(words).view(jnp.int32), 0).max(axis=1)
    begin = jnp.where(words != 0, word_ends - lax.clz(lowest_bits).view(jnp.int32) - 1, end[:, None]).min(axis=1)
    return jnp.column_stack([begin, end]), words.view(jnp.int32)
