"""Blockwise attention in loops whose trip counts are data, so that cost follows the real tokens."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.backends.problem import Problem
from jaxattn.backends.xla.products import dot
from jaxattn.core import fp8, indexing
from jaxattn.core.checks import numpy_rules
from jaxattn.core.masks import TreeRow
from jaxattn.core.placement import per_device
from jaxattn.core.ragged import offsets, owners

F32 = jnp.float32
_NO_MAXIMUM = -1e30  # finite, so that a row which has seen no key never computes inf - inf


@dataclasses.dataclass(frozen=True)
class Blocking:
    """How requests of up to `max_query_len` new tokens are cut up."""

    max_query_len: int
    tokens: int  # query tokens per block
    keys: int  # keys per step where nothing is masked


BLOCKINGS = (Blocking(1, 1, 512), Blocking(24, 8, 512), Blocking(2**31 - 1, 128, 256))
_EDGE_KEYS = 128  # keys per masked step


class _RunningSums(NamedTuple):
    """A running softmax over rows `[Hkv, tokens * group]`."""

    top: jax.Array
    total: jax.Array
    weighted: jax.Array


@jax.jit
@per_device
@numpy_rules
def attend(problem: Problem) -> tuple[jax.Array, jax.Array]:
    q = problem.whole_q
    problem = dataclasses.replace(problem, q=q, q_rope=None)
    result = jnp.zeros(problem.out_shape, problem.options.out_dtype), jnp.full(q.shape[:2], -jnp.inf, F32)
    shortest = 1
    for blocking in BLOCKINGS:
        if shortest <= len(q):
            result = _attend_requests(problem, blocking, shortest, result)
        shortest = blocking.max_query_len + 1
    return result


def _attend_requests(
    problem: Problem, blocking: Blocking, shortest: int, result: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Fill in `result` for the requests with `shortest` to `blocking.max_query_len` new tokens."""
    num_tokens, size = len(problem.q), blocking.tokens
    if not problem.options.batch_invariant:
        size = min(size, num_tokens)
    starts, query_lens, key_lens = problem.lengths.spans()
    contexts = problem.lengths.contexts()
    chosen = (query_lens >= shortest) & (query_lens <= blocking.max_query_len)
    first_block = offsets(jnp.where(chosen, -(-query_lens // size), 0))

    def attend_block(block: jax.Array, result: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        request = owners(first_block[1:], block)
        query_len, key_len = query_lens[request], key_lens[request]
        index = (block - first_block[request]) * size + jnp.arange(size, dtype=jnp.int32)
        real = jnp.minimum(index, query_len - 1)  # spare rows repeat the last token, and are dropped below
        out, lse = _attend_block(problem, blocking, request, starts[request], real, contexts[request], key_len)
        rows = jnp.where(index < query_len, starts[request] + index, num_tokens)
        return result[0].at[rows].set(out, mode="drop"), result[1].at[rows].set(lse, mode="drop")

    return lax.fori_loop(jnp.int32(0), first_block[-1], attend_block, result)


def _attend_block(
    problem: Problem,
    blocking: Blocking,
    request: jax.Array,
    first_row: jax.Array,
    tokens: jax.Array,
    context: jax.Array,
    key_len: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Attend from some of one request's new `tokens` to all the keys that they see."""
    q, places = problem.q.at[first_row + tokens].get(mode="clip"), context + tokens
    options, pool, mask = problem.options, problem.pages.pool, problem.mask
    size, heads, head_dim = q.shape
    kv_heads, group, dtype = pool.num_kv_heads, problem.group, problem.dot_dtype
    k_scale, v_scale = problem.pages.scales()
    scale = options.scale * k_scale
    if (q_scale := options.q_scale) is not None:
        scale *= q_scale[request][:, None, None] if q_scale.ndim else q_scale

    # The query heads that share a KV head become rows of one matrix product.
    q = q.astype(dtype).reshape(size, kv_heads, group, head_dim).swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
    row_positions = jnp.repeat(places, group)[:, None]
    tree_rows = None
    if mask.tree is not None:
        tree_rows = TreeRow(*jnp.repeat(mask.tree[first_row + tokens], group, axis=0).T[..., None])
        row_positions = tree_rows.position

    def per_row(per_head: jax.Array) -> jax.Array:
        return jnp.tile(per_head.reshape(kv_heads, group), (1, size))[..., None]

    def step(start: jax.Array, length: int, state: _RunningSums, *, masked: bool) -> _RunningSums:
        k, v = _load(problem, request, start, length)
        keys = start + jnp.arange(length, dtype=jnp.int32)
        distance = keys - row_positions
        if mask.tree is not None:
            new_positions = TreeRow(*mask.tree.at[first_row + keys - context].get(mode="clip").T).position
            distance = jnp.where(keys < context, keys, new_positions) - row_positions
        scores = dot("hqd,hkd->hqk", q, k) * scale
        if options.soft_cap is not None:
            scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
        if (slopes := options.alibi_slopes) is not None:
            scores -= per_row(slopes if slopes.ndim == 1 else slopes[request]) * jnp.abs(distance).astype(F32)
        if masked:
            owned = (keys >= begin) & (keys < end)
            if mask.ranged:
                seen = jnp.repeat(mask.sees_in_ranges(first_row + tokens, keys), group, axis=0)
            else:
                seen = mask.sees(keys, distance, tree_rows)
            scores = jnp.where(owned & seen, scores, -jnp.inf)
            v = jnp.where(owned[:, None], v, 0)  # what lies beyond may be NaN, which a zero weight would not hide
        top = jnp.maximum(state.top, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - top), jnp.exp(state.top - top)
        weighted = dot("hqk,hkd->hqd", weights.astype(dtype), v)
        return _RunningSums(
            top, state.total * decay + weights.sum(-1, keepdims=True), state.weighted * decay + weighted
        )

    # Keys go in edge-sized units. Runs of units that every row sees whole are taken in larger steps, with no mask.
    run = _run_length(pool.page_size)
    unit = _EDGE_KEYS // run * run
    units_per_step = blocking.keys // _EDGE_KEYS
    if mask.ranged:
        (begin, end), (shared_begin, shared_end) = mask.bounds_of_ranges(first_row + tokens, key_len)
    else:
        begin, end = mask.keys_in_reach(places[0], places[-1], context, key_len)
        shared_begin, shared_end = mask.keys_seen_by_all(places[0], places[-1], context, key_len)
    first, stop, inner = begin // unit, -(-end // unit), -(-shared_begin // unit)
    steps = jnp.maximum(shared_end // unit - inner, 0) // units_per_step
    skipped = steps * units_per_step

    def inner_step(i: jax.Array, state: _RunningSums) -> _RunningSums:
        return step((inner + i * units_per_step) * unit, unit * units_per_step, state, masked=False)

    def edge_step(i: jax.Array, state: _RunningSums) -> _RunningSums:
        return step(jnp.where(i < inner, i, i + skipped) * unit, unit, state, masked=True)

    zeros = jnp.zeros((*q.shape[:2], 1), F32)
    state = _RunningSums(zeros + _NO_MAXIMUM, zeros, jnp.zeros((*q.shape[:2], pool.v.width), F32))
    if problem.lengths.max_keys >= unit * units_per_step:
        state = lax.fori_loop(jnp.int32(0), steps, inner_step, state)
    top, total, weighted = lax.fori_loop(first, stop - skipped, edge_step, state)

    if options.sinks is not None:
        sinks = per_row(options.sinks)
        new_top = jnp.maximum(top, sinks)
        decay = jnp.exp(top - new_top)
        top, total, weighted = new_top, total * decay + jnp.exp(sinks - new_top), weighted * decay
    out = (weighted * (v_scale / jnp.where(total == 0, 1.0, total))).astype(options.out_dtype)
    out, lse = (
        x.reshape(kv_heads, size, group, -1).swapaxes(0, 1).reshape(size, heads, -1)
        for x in (out, top + jnp.log(total))
    )
    return out, lse[..., 0]


def _run_length(page_size: int) -> int:
    """How many tokens to gather at once: a whole page, or else an even share of one."""
    return max(n for n in range(1, min(page_size, _EDGE_KEYS) + 1) if page_size % n == 0)


def _load(problem: Problem, request: jax.Array, start: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """K and V of a request's positions from `start`, each `[Hkv, length, D]`."""
    pages, pool = problem.pages, problem.pages.pool
    run = _run_length(pool.page_size)
    column, token = jnp.divmod(start + jnp.arange(0, length, run, dtype=jnp.int32), pool.page_size)
    if problem.block_table is not None:
        page = problem.block_table.at[request, column].get(mode="clip")
    else:
        assert problem.lengths.key_start_loc is not None
        page = problem.lengths.key_start_loc[request] + column
    index = {"layer": pages.layer_index, "page": page, "token": token}
    dtype = problem.dot_dtype
    first, second = (
        fp8.decode(tile, pool.dtype, dtype) if pool.quantised else tile.astype(dtype)
        for tile in indexing.gather_runs(pool, pages.data, index, run)
    )
    return (jnp.concatenate([first, second], axis=-1), first) if pool.latent else (first, second)
