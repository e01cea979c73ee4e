"""A problem as the kernel's spec and operands."""

import jax
import jax.numpy as jnp

from jaxattn.backends.mosaic.kernels.spec import MosaicSpec, Operands
from jaxattn.backends.mosaic.tiles import MosaicTile
from jaxattn.backends.planning.schedule import Schedule
from jaxattn.backends.problem import Problem


def spec(problem: Problem, tile: MosaicTile) -> MosaicSpec:
    return MosaicSpec(
        tile=tile,
        pool=problem.pages.pool,
        paged=problem.block_table is not None,
        group=problem.group,
        q_dtype=problem.dot_dtype,
        out_dtype=problem.options.out_dtype,
        mask=problem.mask.without_arrays(),
        soft_cap=problem.options.soft_cap,
    )


def operands(problem: Problem, schedule: Schedule) -> Operands:
    pages, options = problem.pages, problem.options
    first, second = pages.half_arrays
    return Operands(
        worker_starts=schedule.worker_starts,
        pieces=schedule.pieces,
        q=_grouped(problem, problem.q),
        q_rope=None if problem.q_rope is None else _grouped(problem, problem.q_rope),
        k=_for_tma(problem, first),
        v=_for_tma(problem, second) if isinstance(pages.data, tuple) else None,
        table=problem.block_table,
        key_starts=problem.lengths.key_start_loc,
        layer=_flat(pages.layer),
        scale=_flat(options.scale),
        q_scale=_flat(options.q_scale),
        k_scale=_flat(pages.k_scale),
        v_scale=_flat(pages.v_scale),
        slopes=_flat(options.alibi_slopes),
        sinks=_flat(options.sinks),
        tree=_flat(problem.mask.tree),
        ranges=_flat(problem.mask.ranges),
    )


def _grouped(problem: Problem, q: jax.Array) -> jax.Array:
    tokens, heads, width = q.shape
    return q.astype(problem.dot_dtype).reshape(tokens, heads // problem.group, problem.group, width)


def _for_tma(problem: Problem, array: jax.Array) -> jax.Array:
    """The array of K or V, in the shape in which the producer indexes it."""
    pool = problem.pages.pool
    if problem.block_table is None:
        return array[:, 0]  # unpaged keys come as pages of one token
    if pool.num_pages == 1:
        # Mosaic ignores the index of an axis of size 1, so the producer would have no way to aim outside this pool.
        return jnp.repeat(array, 2, pool.axes.index("page"))
    return array


def _flat(x: jax.Array | None) -> jax.Array | None:
    return None if x is None else x.reshape(-1)
