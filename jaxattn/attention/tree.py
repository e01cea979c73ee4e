"""Trees of draft tokens: their mask in the form that the backends take, and the step that keeps one path."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.backends.problem import Lengths, Problem, Tree
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.core import checks, placement
from jaxattn.core.checks import Indices
from jaxattn.core.hoist import hoisted
from jaxattn.core.options import Window
from jaxattn.core.ragged import owners

MAX_TOKENS = 64


def with_tree(problem: Problem, mask: Any, positions: Indices | None) -> Problem:
    if mask is None:
        if positions is not None:
            raise ValueError("tree_positions needs a tree_mask")
        return problem
    lengths, window = problem.lengths, problem.options.window
    if isinstance(mask, list | tuple):
        mask = np.asarray(mask)
    mask = checks.tensor("tree_mask", mask, "T, n", [np.dtype(bool)])
    if len(mask) != lengths.num_tokens or not 1 <= mask.shape[1] <= MAX_TOKENS:
        raise ValueError(f"tree_mask must have shape [{lengths.num_tokens}, n <= {MAX_TOKENS}], got {mask.shape}")
    if window.right != 0:
        raise ValueError("tree_mask says which new tokens are seen, so it needs causal=True")
    if positions is not None:
        positions = checks.indices("tree_positions", positions, 1)
        if len(positions) != len(mask):
            raise ValueError(f"tree_positions must have shape [{len(mask)}], got {positions.shape}")
    if not lengths.num_requests:
        return problem
    if positions is not None and (checks.checking() or not checks.is_traced(positions, lengths)):
        checks.on_host(functools.partial(_check_positions, mask.shape[1]), positions, *lengths.spans())
    table = hoisted(lambda inputs: _table(window, *inputs), (lengths, mask, positions))
    return dataclasses.replace(problem, tree=Tree(table, mask.shape[1]))


@functools.partial(jax.jit, static_argnums=0)
@checks.numpy_rules
def _table(window: Window, lengths: Lengths, mask: jax.Array, positions: jax.Array | None) -> jax.Array:
    lengths, mask, positions = placement.replicated((lengths, mask, positions))
    starts, query_lens, key_lens = lengths.spans()
    token, column = jnp.arange(len(mask), dtype=jnp.int32), jnp.arange(MAX_TOKENS, dtype=jnp.int32)
    request, width = owners(starts + query_lens, token), mask.shape[1]
    start, count, context = starts[request], query_lens[request], (key_lens - query_lens)[request]
    seen = jnp.pad(mask, ((0, 0), (0, MAX_TOKENS - width))) & (column < count[:, None])
    depth = seen.sum(axis=1, dtype=jnp.int32) - 1 if positions is None else positions - context
    position = context + jnp.clip(depth, 0, width - 1)
    if window.left is not None:
        seen &= position[:, None] - position.at[start[:, None] + column].get(mode="clip") <= window.left

    # A token of a request that is too long for the mask is a tree of one, whose context is all that comes before it.
    is_tree, natural = count <= width, context + token - start
    bits = jnp.where(is_tree[:, None], seen, column == 0).reshape(-1, 2, 32).astype(jnp.uint32) << column[:32].astype(
        jnp.uint32
    )
    words = bits.sum(axis=2, dtype=jnp.uint32).view(jnp.int32)
    return jnp.column_stack([jnp.where(is_tree, context, natural), jnp.where(is_tree, position, natural), words])


def _check_positions(width: int, positions: np.ndarray, *spans: np.ndarray) -> None:
    for request, (start, count, length) in enumerate(zip(*spans, strict=True)):
        own, context = positions[start : start + count], length - count
        if length and count <= width and ((own < context) | (own >= context + width)).any():
            wanted = f"from {context}, its number of earlier tokens, to {context + width - 1}"
            raise ValueError(f"request {request}: tree_positions are {own.tolist()}, but must be {wanted}")


def keep_path(cache: KVCache, batch: Batch, path: Indices) -> KVCache:
    """After a tree has been verified, move the accepted tokens' keys and values up to the context, in every layer.

    `batch` is the one that the tree was written with. `path` is `[B, n]`: each request's accepted tokens in order, by
    their index among its new tokens, and then -1. Its length afterwards is its earlier tokens plus those.
    """
    checks.instance("cache", cache, KVCache)
    checks.instance("batch", batch, Batch)
    chosen = checks.indices("path", path, 2)
    if len(chosen) != batch.num_requests:
        raise ValueError(f"path must have shape [{batch.num_requests}, n], got {chosen.shape}")
    counts = jnp.diff(batch.query_start_loc)
    if checks.checking() or not checks.is_traced(chosen, batch):
        checks.on_host(_check_path, chosen, counts)
    if not chosen.size:
        return cache
    return cache._copy_slots(*_path_slots(batch, chosen, cache.page_size))


@functools.partial(jax.jit, static_argnums=2)
def _path_slots(batch: Batch, path: jax.Array, page_size: int) -> tuple[jax.Array, jax.Array]:
    batch, path = placement.replicated((batch, path))
    counts, rank = jnp.diff(batch.query_start_loc)[:, None], jnp.arange(path.shape[1], dtype=jnp.int32)[None]
    context, request = batch.seq_lens[:, None] - counts, jnp.arange(len(path))[:, None]
    moves = (path >= 0) & (path < counts) & (rank < counts) & (path != rank)
    source, target = (batch._slots_at(request, context + index, moves, page_size).ravel() for index in (path, rank))
    return source, jnp.where(source < 0, -1, target)


def _check_path(path: np.ndarray, counts: np.ndarray) -> None:
    for request, (row, count) in enumerate(zip(path, counts, strict=True)):
        kept = row[: (row >= 0).sum()]
        if len(set(kept)) < len(kept) or ((kept < 0) | (kept >= count)).any():
            wanted = f"distinct indices below {count}, and then only -1"
            raise ValueError(f"request {request}: path is {row.tolist()}, but must be {wanted}")
