"""Attention over the part of each request's keys that one device holds.

A backend takes keys at consecutive positions, so each run of the device's own pages is one call.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.backends.problem import Problem, Result
from jaxattn.core.lengths import row_owners
from jaxattn.core.states import merge

type _Backend = Callable[[Problem], Result]
type _State = tuple[jax.Array, jax.Array]


def attend_to_own_pages(run: _Backend, problem: Problem, *, consecutive: bool) -> _State:
    """The float32 output and the LSE, without sinks. Pages outside the problem's pool are other devices'."""
    pool, table, mask = problem.pages.pool, problem.block_table, problem.mask
    assert table is not None
    contexts, key_lens = problem.lengths.contexts()[:, None], problem.lengths.spans()[2][:, None]
    column = jnp.arange(table.shape[1], dtype=jnp.int32)
    mine = (table >= 0) & (table < pool.num_pages) & (column * pool.page_size < key_lens)
    if mask.left is not None:
        first_key, _ = mask.keys_in_reach(contexts, key_lens - 1, contexts, key_lens)
        mine &= column >= first_key // pool.page_size
    if consecutive:
        return _attend_to_run(run, problem, table, mine)

    if not mask.bounded_left and problem.options.alibi_slopes is None:
        table = _close_gaps(jnp.where(mine, table, -1), contexts // pool.page_size)
        mine = table >= 0
    begins = mine & ~jnp.pad(mine, ((0, 0), (1, 0)))[:, :-1]
    number = jnp.where(mine, begins.cumsum(axis=1, dtype=jnp.int32), 0)  # of each page's run, from 1

    def add_run(index: jax.Array, state: _State) -> _State:
        return merge(*state, *_attend_to_run(run, problem, table, number == index + 1))

    empty = jnp.zeros(problem.out_shape, jnp.float32), jnp.full(problem.q.shape[:2], -jnp.inf, jnp.float32)
    return lax.fori_loop(jnp.int32(0), number.max(initial=0), add_run, empty)


def _close_gaps(table: jax.Array, boundary: jax.Array) -> jax.Array:
    """Every query sees all of the pages before column `boundary`, wherever they are. Move them up to it, as one run."""
    row, column = jnp.indices(table.shape, jnp.int32, sparse=True)
    moves = (table >= 0) & (column < boundary)
    place = jnp.where(moves, boundary - lax.cumsum(moves.astype(jnp.int32), axis=1, reverse=True), column)
    return jnp.full_like(table, -1).at[row, jnp.where(table < 0, table.shape[1], place)].set(table, mode="drop")


def _attend_to_run(run: _Backend, problem: Problem, table: jax.Array, chosen: jax.Array) -> _State:
    """`chosen` marks consecutive columns in each row of `table`."""
    page_size, lengths = problem.pages.pool.page_size, problem.lengths
    _, _, key_lens = lengths.spans()
    column = jnp.arange(table.shape[1], dtype=jnp.int32)
    stop = jnp.where(chosen, column + 1, 0).max(axis=1, initial=0)
    first = jnp.minimum(jnp.where(chosen, column, len(column)).min(axis=1, initial=len(column)), stop)
    skipped, end = first * page_size, jnp.minimum(stop * page_size, key_lens)
    request, _ = row_owners(lengths.query_start_loc, lengths.num_tokens)
    out, lse = run(
        dataclasses.replace(
            problem,
            block_table=jnp.take_along_axis(table, first[:, None] + column, axis=1, mode="clip"),
            lengths=dataclasses.replace(lengths, seq_lens=end - skipped, keys_beyond=lengths.total_lens() - end),
            options=dataclasses.replace(problem.options, sinks=None, out_dtype=jnp.dtype(jnp.float32), return_lse=True),
            mask=problem.mask.without_first_keys(skipped[request]),
        )
    )
    assert lse is not None
    return out, lse
