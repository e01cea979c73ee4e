"""What a backend is given: checked arguments, in one form for paged and unpaged keys."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.core import fp8
from jaxattn.core.options import Options, Window, static_field
from jaxattn.core.pool import Pool, PoolData
from jaxattn.core.ragged import running_maximum
from jaxattn.core.sharding import CacheSharding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pages:
    """One layer of a pool. `data` is the whole pool, which backends index in place."""

    data: PoolData
    k_scale: jax.Array  # f32 [] or [num_layers]
    v_scale: jax.Array
    layer: jax.Array | None  # int32 []
    pool: Pool = static_field()
    sharding: CacheSharding | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def layer_index(self) -> jax.Array | int:
        return 0 if self.layer is None else self.layer

    def scales(self) -> tuple[jax.Array, jax.Array]:
        k, v = (x.at[self.layer].get(mode="clip") if x.ndim else x for x in (self.k_scale, self.v_scale))
        return k, v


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
        """Each request's first query row, query length and key length, forced into range whatever was passed."""
        starts = running_maximum(jnp.clip(self.query_start_loc, 0, self.num_tokens))
        key_lens = self.seq_lens if self.key_start_loc is None else jnp.diff(self.key_start_loc)
        assert key_lens is not None
        return starts[:-1], jnp.diff(starts), jnp.clip(key_lens, 0, self.max_keys)

    def contexts(self) -> jax.Array:
        """The position of each request's first new token."""
        _, query_lens, key_lens = self.spans()
        return key_lens - query_lens + (0 if self.keys_beyond is None else self.keys_beyond)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tree:
    """What each query token sees. A row of `table` is `(base, position, low bits, high bits)`.

    The token sees the keys before `base` that its window reaches from `position`, and key `base + i` if bit `i` is set.
    Its `base` and `position`, and the last key that it sees, are less than `width` from its place in the request.
    """

    table: jax.Array  # int32 [T, 4]
    width: int = static_field()

    def shifted(self, keys: jax.Array) -> "Tree":
        """Without each token's first `keys`."""
        return Tree(self.table.at[:, :2].subtract(keys[:, None]), self.width)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """One attention call. Without a `block_table`, key `j` of request `b` is page `key_start_loc[b] + j`."""

    q: jax.Array  # [T, Hq, D]
    pages: Pages
    block_table: jax.Array | None  # int32 [B, max_pages]
    lengths: Lengths
    options: Options
    tree: Tree | None = None

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.q.shape[1] // self.pages.pool.num_kv_heads

    @property
    def slack(self) -> int:
        """How far a tree may move a token from its place."""
        return self.tree.width - 1 if self.tree else 0

    @property
    def dot_dtype(self) -> np.dtype:
        """A dtype that holds both queries and keys exactly, in which the matrix products take their operands."""
        q, kv = self.q.dtype, self.pages.pool.dtype
        wide = {dtype for dtype in (q, kv) if dtype not in fp8.FORMATS}
        return jnp.dtype(jnp.float32) if len(wide) > 1 else next(iter(wide), jnp.dtype(jnp.bfloat16))


def widen(first: jax.Array, last: jax.Array, slack: int, context: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The positions that the tokens of a tree at places `first` to `last` may have or see."""
    return (jnp.maximum(first - slack, context), last + slack) if slack else (first, last)


def key_range(window: Window, first: jax.Array, last: jax.Array, key_len: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The keys `[begin, end)` that some query at a position from `first` to `last` sees."""
    end = key_len if window.right is None else last + 1 + jnp.minimum(window.right, key_len - 1 - last)
    end = jnp.maximum(end, 0)
    begin = jnp.zeros_like(end) if window.left is None else jnp.maximum(first, window.left) - window.left
    return jnp.minimum(begin, end), end
