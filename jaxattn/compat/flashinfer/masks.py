"""FlashInfer's custom masks, which hold each request's `[Lq, Lk]` in turn, as our `mask` of `[T, max_keys]`."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.core import checks, rules
from jaxattn.core.lengths import ordered, row_owners
from jaxattn.core.pytrees import static_field
from jaxattn.core.ragged import offsets
from jaxattn.core.rules import Window, power_of_two
from jaxattn.core.serialisation import exportable


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CustomMask:
    packed: jax.Array  # uint8 [n], lowest bit first
    first_bits: jax.Array  # int32 [B]: where each request's rows begin
    query_starts: jax.Array  # int32 [B + 1]
    key_lens: jax.Array  # int32 [B]
    max_keys: int = static_field()  # of any one request

    @classmethod
    def parse(
        cls, custom_mask: Any, packed_custom_mask: Any, query_starts: Any, key_lens: Any, *, padded: bool = False
    ) -> Self | None:
        """As in FlashInfer, the packed form wins. A `padded` mask may be longer than its requests need."""
        if custom_mask is None and packed_custom_mask is None:
            return None
        is_packed = packed_custom_mask is not None
        name, given = ("packed_custom_mask", packed_custom_mask) if is_packed else ("custom_mask", custom_mask)
        array = given if isinstance(given, jax.Array) else np.asarray(given)
        checks.dtype_among(f"{name}.dtype", array.dtype, [np.dtype(np.uint8 if is_packed else bool)])
        bits_each = 8 if is_packed else 1
        if array.size * bits_each > rules.INT32_MAX:
            raise ValueError(f"{name} must hold fewer than 2**31 bits, got shape {array.shape}; split the batch")

        max_keys = array.size * bits_each
        if not checks.is_traced(query_starts, key_lens):
            max_keys = power_of_two(int(np.asarray(key_lens).max(initial=1)))
            query_lens = np.diff(np.maximum.accumulate(np.asarray(query_starts, np.int64)))
            needed = int((-(-query_lens * np.asarray(key_lens) // bits_each)).sum())
            if array.size < needed or (array.size > needed and not padded):
                unit = "bytes, where each request starts a new one" if is_packed else "entries"
                raise ValueError(
                    f"{name} must hold each request's [Lq, Lk] in turn, which is {needed} {unit}; "
                    f"got shape {array.shape}"
                )
        starts = ordered(checks.indices("qo_indptr", query_starts, 1))
        key_lens = jnp.maximum(checks.indices("seq_lens", key_lens, 1), 0)
        first_bits = offsets(-(-jnp.diff(starts) * key_lens // bits_each))[:-1] * bits_each
        return cls(_as_bytes(array.ravel()), first_bits, starts, key_lens, max_keys)

    def by_row(self, num_tokens: int, capacity: int, window: Window) -> jax.Array:
        """uint8 `[num_tokens, bytes]`, less what `window` hides. A request can have up to `capacity` keys."""
        num_bytes = -(-min(self.max_keys, capacity) // 8)
        if not len(self.key_lens):
            return jnp.zeros((num_tokens, num_bytes), jnp.uint8)
        return _by_row(self, num_tokens, num_bytes, window)


def _as_bytes(flat: jax.Array | np.ndarray) -> jax.Array:
    """A mask has a new length in most steps, and each length would be a compilation. So this pads it."""
    xp: Any = jnp if checks.is_traced(flat) else np
    flat = xp.asarray(flat)
    packed = flat if flat.dtype == np.uint8 else xp.packbits(flat, bitorder="little")
    return jnp.asarray(xp.pad(packed, (0, power_of_two(len(packed)) - len(packed))))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
@checks.numpy_rules
def _by_row(mask: CustomMask, num_tokens: int, num_bytes: int, window: Window) -> jax.Array:
    request, owned = row_owners(mask.query_starts, num_tokens)
    token, key_len = jnp.arange(num_tokens, dtype=jnp.int32), mask.key_lens[request]
    first_bit = mask.first_bits[request] + (token - mask.query_starts[request]) * key_len

    # A row may begin in the middle of a byte, so each of its bytes comes from two.
    column = jnp.arange(num_bytes, dtype=jnp.int32)
    source = (first_bit >> 3)[:, None] + column
    low, high = (mask.packed.at[source + i].get(mode="fill", fill_value=0).astype(jnp.int32) for i in (0, 1))
    row_bytes = (low | high << 8) >> (first_bit & 7)[:, None]

    def keys_before(bound: jax.Array) -> jax.Array:
        return (1 << jnp.clip(bound[:, None] - 8 * column, 0, 8)) - 1

    (left, right), position = window, key_len + token - mask.query_starts[request + 1]
    begin = jnp.zeros_like(token) if left is None else jnp.maximum(position, left) - left
    end = key_len if right is None else position + 1 + jnp.minimum(right, key_len - 1 - position)
    return (row_bytes & keys_before(jnp.where(owned, end, 0)) & ~keys_before(begin)).astype(jnp.uint8)
