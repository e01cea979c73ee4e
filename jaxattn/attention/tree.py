"""Trees of draft tokens: their mask in the form that the backends take, and the step that keeps one path."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.cache.batch import Batch
from jaxattn.cache.paged import PooledCache, check_is_cache
from jaxattn.core import checks, placement, rules
from jaxattn.core.checks import Indices
from jaxattn.core.hoist import hoisted
from jaxattn.core.lengths import Lengths, row_owners
from jaxattn.core.masks import Mask, TreeRow
from jaxattn.core.metadata import check_tree_positions
from jaxattn.core.rules import MAX_TREE_TOKENS


def with_tree(mask: Mask, lengths: Lengths, tree_mask: jax.Array, positions: jax.Array | None) -> Mask:
    """A causal `mask`, with the tree in place of its rule among the new tokens."""
    rules.check_tree_shapes(tree_mask.shape, None if positions is None else positions.shape, lengths.num_tokens)
    width = tree_mask.shape[1]
    if not lengths.num_requests:
        return mask
    if positions is not None and (checks.checking() or not checks.is_traced(positions, lengths)):
        checks.on_host(functools.partial(check_tree_positions, width=width), positions, *lengths.spans())
    table = hoisted(lambda inputs: _table(mask.left, *inputs), (lengths, tree_mask, positions))
    return dataclasses.replace(mask, max_shift=width - 1, tree=table)


@functools.partial(jax.jit, static_argnums=0)
@checks.numpy_rules
def _table(left: int | None, lengths: Lengths, mask: jax.Array, positions: jax.Array | None) -> jax.Array:
    lengths, mask, positions = placement.replicated((lengths, mask, positions))
    starts, query_lens, _ = lengths.spans()
    token, column = jnp.arange(len(mask), dtype=jnp.int32), jnp.arange(MAX_TREE_TOKENS, dtype=jnp.int32)
    request, width = row_owners(lengths.query_start_loc, len(mask)).request, mask.shape[1]
    start, count, context = starts[request], query_lens[request], lengths.contexts()[request]
    seen = jnp.pad(mask, ((0, 0), (0, MAX_TREE_TOKENS - width))) & (column < count[:, None])
    depth = seen.sum(axis=1, dtype=jnp.int32) - 1 if positions is None else positions - context
    position = context + jnp.clip(depth, 0, width - 1)
    if left is not None:
        seen &= position[:, None] - position.at[start[:, None] + column].get(mode="clip") <= left

    # A token of a request that is too long for the mask is a tree of one, whose context is all that comes before it.
    is_tree, natural = count <= width, context + token - start
    bits = jnp.where(is_tree[:, None], seen, column == 0).reshape(-1, 2, 32).astype(jnp.uint32)
    words = (bits << jnp.arange(32, dtype=jnp.uint32)).sum(axis=2, dtype=jnp.uint32).view(jnp.int32)
    rows = TreeRow(
        base=jnp.where(is_tree, context, natural),
        position=jnp.where(is_tree, position, natural),
        low_bits=words[:, 0],
        high_bits=words[:, 1],
    )
    return jnp.column_stack(rows)


def keep_path[Cache: PooledCache](cache: Cache, batch: Batch, path: Indices) -> Cache:
    """After a tree has been verified, move the accepted tokens' keys and values up to the context, in every layer.

    A request's length afterwards is its earlier tokens plus the accepted ones.

    Args:
        cache: The `KVCache` or `LatentCache` that holds the tree.
        batch: The batch that the tree was written with.
        path: `[B, n]`: each request's accepted tokens in order, by their index among its new tokens, and then -1.

    Examples:
        Of three drafts in slots 1 to 3, the first and the last are accepted.

        >>> from jaxattn import KVCache
        >>> kv = jnp.arange(4.0)[:, None, None] * jnp.ones((4, 1, 16))
        >>> cache = KVCache.zeros(1, 8, 1, 16).write(kv, kv, slots=[0, 1, 2, 3])
        >>> cache = keep_path(cache, Batch.from_lengths([3], [4], [[0]]), path=[[0, 2]])
        >>> cache.read([0, 1, 2])[0][:, 0, 0].tolist()
        [0.0, 1.0, 3.0]
    """
    check_is_cache("cache", cache)
    checks.instance("batch", batch, Batch)
    chosen = checks.indices("path", path, 2)
    if len(chosen) != batch.num_requests:
        raise ValueError(f"path must have shape [{batch.num_requests}, n], got {chosen.shape}")
    if checks.checking() or not checks.is_traced(chosen, batch):
        _, counts, _ = batch._lengths().spans()
        checks.on_host(_check_path, chosen, counts)
    if not chosen.size:
        return cache
    return cache._copy_slots(*_path_slots(batch, chosen, cache.page_size))


@functools.partial(jax.jit, static_argnums=2)
def _path_slots(batch: Batch, path: jax.Array, page_size: int) -> tuple[jax.Array, jax.Array]:
    batch, path = placement.replicated((batch, path))
    lengths = batch._lengths()
    counts, context = lengths.spans()[1][:, None], lengths.contexts()[:, None]
    request, rank = jnp.indices(path.shape, jnp.int32, sparse=True)
    moves = (path >= 0) & (path < counts) & (rank < counts) & (path != rank)
    source, target = (batch._slots_at(request, context + index, moves, page_size).ravel() for index in (path, rank))
    return source, jnp.where(source < 0, -1, target)


def _check_path(path: np.ndarray, counts: np.ndarray) -> None:
    for request, (row, count) in enumerate(zip(path, counts, strict=True)):
        kept = row[: (row >= 0).sum()]
        if len(set(kept)) < len(kept) or ((kept < 0) | (kept >= count)).any():
            wanted = f"distinct indices below {count}, and then only -1"
            raise ValueError(f"request {request}: path is {row.tolist()}, but must be {wanted}")
