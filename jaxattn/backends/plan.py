"""Divide a batch between a narrow and a wide launch, and schedule each. Both GPU backends plan this way."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxattn.backends.hoist import hoisted
from jaxattn.backends.problem import Lengths, Problem
from jaxattn.backends.schedule import Job, Schedule, make_schedule
from jaxattn.checks import INT32_MAX

_MAX_DECODE_TOKENS = 256
_MAX_TOKENS_EACH = 8


class Plan(NamedTuple):
    schedules: tuple[Schedule, ...]  # one per launch of an attention kernel
    owned: jax.Array  # int32 [2]: query rows outside this range are padding


def narrow_rows(problem: Problem, most: int) -> int:
    """Short multi-token decode should read its keys once, so the narrow tile grows to hold an average request."""
    lengths = problem.lengths
    tokens = 1 if problem.options.batch_invariant else -(-lengths.num_tokens // lengths.num_requests)
    return tokens * problem.group if tokens * problem.group <= most and tokens <= _MAX_TOKENS_EACH else problem.group


def row_ranges(problem: Problem, rows: int) -> list[tuple[int, int]]:
    """The requests, by their rows, for a narrow launch whose tile has `rows`, and for a wide one if it is needed."""
    lengths = problem.lengths
    if lengths.num_tokens * problem.group <= rows:
        return [(1, rows)]
    if not problem.options.batch_invariant and lengths.num_tokens <= min(lengths.num_requests, _MAX_DECODE_TOKENS):
        # A batch shaped like decode saves two launches. A longer request in it takes several narrow tiles.
        return [(1, INT32_MAX)]
    return [(1, rows), (rows + 1, INT32_MAX)]


def make_job(problem: Problem, rows: tuple[int, int], tile_rows: int, block_keys: int, workers: int) -> Job:
    options, kv_heads = problem.options, problem.pages.pool.num_kv_heads
    sizes = *rows, tile_rows, block_keys, workers, problem.group, kv_heads
    return Job(*sizes, window=options.window, batch_invariant=options.batch_invariant, slack=problem.slack)


def make_plan(problem: Problem, jobs: Iterable[Job]) -> Plan:
    return hoisted(functools.partial(_make_plan, tuple(jobs)), problem.lengths)


@functools.partial(jax.jit, static_argnums=0)
def _make_plan(jobs: tuple[Job, ...], lengths: Lengths) -> Plan:
    with jax.named_scope("jaxattn_schedule"):
        starts, query_lens, _ = lengths.spans()
        owned = jnp.stack([starts[0], starts[-1] + query_lens[-1]])
        return Plan(tuple(make_schedule(lengths, job) for job in jobs), owned)
