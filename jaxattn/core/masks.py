"""Which keys a query sees.

A backend asks a mask three things: which keys a tile of queries can see at all, so that it loads no others; which of
them every row sees, so that it masks only the rest; and, for the rest, which row sees which key. This is the answer in
JAX. Each kernel language restates it once.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxattn.core.pytrees import static_field
from jaxattn.core.rules import MAX_TREE_TOKENS

type KeyRange = tuple[jax.Array, jax.Array]  # `[begin, end)`


class TreeRow[T](NamedTuple):
    """The columns of `Mask.tree`: what one query token of a draft tree sees.

    It sees the keys before `base` that its window reaches from `position`, and key `base + i` if bit `i` is set.
    """

    base: T
    position: T
    low_bits: T
    high_bits: T


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """A query at position `p` sees keys `p - left` to `p + right`. `None` is no bound, and causal is `right=0`.

    A token's *place* is the position that its row in the request gives it. A tree takes over from the causal rule, and
    may move a token's position, its base and the last key that it sees by up to `max_shift` from its place.

    A mask that is `ranged` has no window and no tree. Each token sees its own range of keys, as far as they exist, and
    if there are `bits`, only those keys of the range whose bit is set.
    """

    left: int | None = static_field()
    right: int | None = static_field()
    max_shift: int = static_field(0)
    tree: jax.Array | None = None  # int32 [T, 4]: a TreeRow for each query token
    ranged: bool = static_field(False)
    ranges: jax.Array | None = None  # int32 [T, 2]: `[begin, end)`, not yet clamped
    bits: jax.Array | None = None  # int32 [T, words]: key j is bit j % 32 of word j // 32. They cover the ranges.

    @property
    def bounded_left(self) -> bool:
        """Whether a tile's first key may be any other than its request's first."""
        return self.left is not None or self.ranged

    def without_arrays(self) -> Self:
        """The hashable part, on which a kernel is specialised."""
        return dataclasses.replace(self, tree=None, ranges=None, bits=None)

    def without_first_keys(self, count: jax.Array) -> Self:
        """For a call that is not given the first `count[t]` keys of token `t`'s request."""
        if self.ranges is not None:
            ranges = jnp.maximum(self.ranges, count[:, None]) - count[:, None]
            bits = None if self.bits is None else _without_first_bits(self.bits, count[:, None])
            return dataclasses.replace(self, ranges=ranges, bits=bits)
        if self.tree is None:
            return self
        rows = TreeRow(*self.tree.T)
        moved = rows._replace(base=rows.base - count, position=rows.position - count)
        return dataclasses.replace(self, tree=jnp.column_stack(moved))

    def keys_in_reach(
        self, first: jax.Array, last: jax.Array, context: jax.Array, key_len: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The keys `[begin, end)` that some token at a place from `first` to `last` may see.

        `context` is the place of the request's first new token, and `key_len` is its number of keys.
        """
        lowest, highest = self._positions(first, last, context)
        return self._between(lowest, highest, key_len)

    def keys_seen_by_all(
        self, first: jax.Array, last: jax.Array, context: jax.Array, key_len: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The keys `[begin, end)` that each of those tokens sees for certain."""
        lowest, highest = self._positions(first, last, context)
        if self.tree is not None:
            lowest -= 1  # in a tree, a token need not even see itself
        return self._between(highest, lowest, key_len)

    def sees(self, keys: jax.Array, distance: jax.Array, rows: TreeRow[jax.Array] | None) -> jax.Array:
        """Whether each row sees each of `keys`, given `distance`, which is the key's position less the row's.

        `rows` are the rows' entries in the tree, if there is one. The caller must know that the keys exist.
        """
        seen = jnp.full(distance.shape, True) if self.left is None else distance >= -self.left
        if rows is not None:
            bit = keys - rows.base
            word = jnp.where(bit < 32, rows.low_bits, rows.high_bits)
            is_set = (word >> (bit & 31)) & 1 == 1
            return jnp.where(bit < 0, seen, (bit < MAX_TREE_TOKENS) & is_set)
        return seen if self.right is None else seen & (distance <= self.right)

    def bounds_of_ranges(self, tokens: jax.Array, key_len: jax.Array) -> tuple[KeyRange, KeyRange]:
        """If it is ranged: the keys that some of these tokens of one request may see, and those that all do."""
        assert self.ranges is not None
        begins, ends = jnp.clip(self.ranges[tokens], 0, key_len).T
        end = jnp.where(begins < ends, ends, 0).max()
        begin = jnp.where(begins < ends, begins, end).min()
        return (begin, end), (begins.max(), ends.min() if self.bits is None else jnp.zeros_like(end))

    def sees_in_ranges(self, tokens: jax.Array, keys: jax.Array) -> jax.Array:
        """If it is ranged: whether each of `tokens` sees each of `keys`, which the caller must know to exist."""
        assert self.ranges is not None
        begins, ends = self.ranges[tokens].T[..., None]
        seen = (keys >= begins) & (keys < ends)
        if self.bits is not None:
            words = self.bits.at[tokens[:, None], keys >> 5].get(mode="clip")
            seen &= (words >> (keys & 31)) & 1 == 1
        return seen

    def _positions(self, first: jax.Array, last: jax.Array, context: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not self.max_shift:
            return first, last
        return jnp.maximum(first - self.max_shift, context), last + self.max_shift

    def _between(self, first: jax.Array, last: jax.Array, key_len: jax.Array) -> tuple[jax.Array, jax.Array]:
        """From the first key of the window at position `first` to the last key of the one at `last`."""
        # In this order nothing overflows, even with a window of nearly 2**31.
        end = key_len if self.right is None else last + 1 + jnp.minimum(self.right, key_len - 1 - last)
        end = jnp.maximum(end, 0)
        begin = jnp.zeros_like(end) if self.left is None else jnp.maximum(first, self.left) - self.left
        return jnp.minimum(begin, end), end


def _without_first_bits(bits: jax.Array, count: jax.Array) -> jax.Array:
    """Shift each row's bits down by its `count`, across words."""
    words, shift = bits.view(jnp.uint32), (count & 31).astype(jnp.uint32)
    first = (count >> 5) + jnp.arange(bits.shape[1], dtype=jnp.int32)
    low, high = (jnp.take_along_axis(words, first + i, axis=1, mode="fill", fill_value=0) for i in (0, 1))
    return ((low >> shift) | (high << 1 << (31 - shift))).view(jnp.int32)
