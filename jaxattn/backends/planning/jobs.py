"""Divide a batch between a narrow and a wide launch. Both GPU backends do it this way."""

from jaxattn.backends.planning.schedule import Job
from jaxattn.backends.problem import Problem
from jaxattn.core.pool import Pool
from jaxattn.core.rules import INT32_MAX

_MAX_DECODE_TOKENS = 256
_MAX_TOKENS_EACH = 8


def head_name(pool: Pool) -> str:
    """How the name of a kind of launch gives the size of a head. `jaxattn tune` stores those names."""
    first, second = pool.widths
    if pool.latent:
        return f"{first}+{second} latent"
    return str(first) if first == second else f"{first}/{second}"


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
        # A batch shaped like decode saves a launch. A longer request in it takes several narrow tiles.
        return [(1, INT32_MAX)]
    return [(1, rows), (rows + 1, INT32_MAX)]


def make_job(problem: Problem, rows: tuple[int, int], tile_rows: int, block_keys: int, workers: int) -> Job:
    min_rows, max_rows = rows
    return Job(
        min_rows=min_rows,
        max_rows=max_rows,
        tile_rows=tile_rows,
        block_keys=block_keys,
        workers=workers,
        group=problem.group,
        kv_heads=problem.pages.pool.num_kv_heads,
        mask=problem.mask.without_arrays(),
        batch_invariant=problem.options.batch_invariant,
    )
