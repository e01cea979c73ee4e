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
    """

    left: int | None = static_field()
    right: int | None = static_field()
    max_shift: int = static_field(0)
    tree: jax.Array | None = None  # int32 [T, 4]: a TreeRow for each query token

    def without_arrays(self) -> Self:
        """The hashable part, on which a kernel is specialised."""
        return dataclasses.replace(self, tree=None)

    def without_first_keys(self, count: jax.Array) -> Self:
        """For a call that is not given the first `count[t]` keys of token `t`'s request."""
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
