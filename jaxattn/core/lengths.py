"""The one reading of a batch's offsets and lengths. Slots, positions and attention all take it from here.

Values on the device cannot be checked for free, so every value has a meaning:

- An offset counts as the largest one so far, and as at least 0. So no row has two owners, and offsets may be padded
  with 0 or -1. A negative length counts as 0.
- A request's last row has the position `length - 1`, and its other rows count back from there. That holds even if `q`
  ends before that row, or the block table before that key: what is missing moves nothing else.

So a request whose own two offsets and length are sound can lose rows to a neighbour's bad offset, but never gains one,
and those that it keeps stay where they belong. The GPU's schedule kernel restates this once.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxattn.core.pytrees import static_field
from jaxattn.core.ragged import first_above, running_maximum


def ordered(starts: jax.Array) -> jax.Array:
    """Offsets as they are read, which never go down."""
    return running_maximum(jnp.maximum(starts, 0))


class RowOwners(NamedTuple):
    request: jax.Array  # int32 [T], which is some request's index even for a row that none owns
    owned: jax.Array  # bool [T]


def row_owners(starts: jax.Array, num_tokens: int) -> RowOwners:
    """Whose each row is, by offsets that need not be `ordered`."""
    token, count = jnp.arange(num_tokens, dtype=jnp.int32), len(starts) - 1
    if not count:
        return RowOwners(jnp.zeros_like(token), token < 0)
    # The first end above a row is the largest so far. Not ordering the offsets first saves a launch on a GPU.
    first = first_above(starts[1:], token)
    return RowOwners(jnp.minimum(first, count - 1), (token >= starts[0]) & (first < count))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lengths:
    """All that a schedule depends on. Exactly one of `seq_lens` and `key_start_loc` is given."""

    query_start_loc: jax.Array  # int32 [B + 1]
    seq_lens: jax.Array | None  # int32 [B]
    key_start_loc: jax.Array | None  # int32 [B + 1]
    num_tokens: int = static_field()
    max_keys: int = static_field()
    keys_beyond: jax.Array | None = None  # int32 [B]: later keys that another device has, which move the queries on

    @property
    def num_requests(self) -> int:
        return self.query_start_loc.shape[0] - 1

    def spans(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each request's first row, its number of rows within `num_tokens`, and of keys within `max_keys`."""
        starts = jnp.minimum(ordered(self.query_start_loc), self.num_tokens)
        return starts[:-1], jnp.diff(starts), jnp.minimum(self._given_lens(), self.max_keys)

    def total_lens(self) -> jax.Array:
        """Each request's length, with the keys that this call cannot reach."""
        return self._given_lens() + (0 if self.keys_beyond is None else self.keys_beyond)

    def contexts(self) -> jax.Array:
        """The position of each request's first new token."""
        starts, _, _ = self.spans()
        return starts + self._position_offsets(ordered(self.query_start_loc)[1:])

    def positions(self) -> tuple[RowOwners, jax.Array]:
        """Each row's request and position. A row of a request without keys is not `owned`, and has position 0."""
        request, owned = row_owners(self.query_start_loc, self.num_tokens)
        if not self.num_requests:
            return RowOwners(request, owned), jnp.zeros_like(request)
        owned &= self.total_lens()[request] > 0
        shifts = self._position_offsets(self.query_start_loc[1:])  # the end of a request with rows is already ordered
        position = jnp.arange(self.num_tokens, dtype=jnp.int32) + shifts[request]
        return RowOwners(request, owned), jnp.where(owned, position, 0)

    def _given_lens(self) -> jax.Array:
        lens = self.seq_lens if self.key_start_loc is None else jnp.diff(self.key_start_loc)
        assert lens is not None
        return jnp.maximum(lens, 0)

    def _position_offsets(self, ends: jax.Array) -> jax.Array:
        """A row's position less its index. Below the bound every position is negative, and could only overflow."""
        return jnp.maximum(self.total_lens() - ends, -self.num_tokens)
