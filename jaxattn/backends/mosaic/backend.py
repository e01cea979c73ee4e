"""Turn a problem into launches of the Mosaic kernels. Triton's kernels schedule, merge and write the cache."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxattn.backends.mosaic import limits, tiles
from jaxattn.backends.mosaic.kernels.attention import attention
from jaxattn.backends.mosaic.kernels.spec import Operands, Results, Spec
from jaxattn.backends.mosaic.tiles import Tile
from jaxattn.backends.planning import jobs as plans
from jaxattn.backends.planning.schedule import Job, Plan, Schedule
from jaxattn.backends.problem import Pages, Problem
from jaxattn.backends.target import Gpu, Target
from jaxattn.backends.triton.backend import Partials, TritonBackend
from jaxattn.core.checks import numpy_rules
from jaxattn.core.placement import per_device
from jaxattn.core.pool import Pool, PoolData
from jaxattn.core.rules import INT32_MAX


@dataclasses.dataclass(frozen=True)
class MosaicBackend:
    """The kernels for one kind of GPU. `tuned` replaces default tiles, by the name of their kind of launch."""

    gpu: Gpu
    tuned: tuple[tuple[str, Tile], ...] = ()

    @classmethod
    def for_target(cls, target: Target) -> Self:
        assert target.gpu is not None
        return cls(target.gpu)

    def with_tiles(self, tiles: Mapping[str, Mapping[str, int]]) -> Self:
        return dataclasses.replace(self, tuned=tuple((kind, Tile(**fields)) for kind, fields in tiles.items()))

    def decline(self, problem: Problem) -> str | None:
        return limits.decline(problem)

    def default_tiles(self, problem: Problem) -> dict[str, Tile]:
        """The narrow tile, unless a token's rows are too many for it, and then the wide one."""
        sizes = problem.pages.pool.head_dim, problem.pages.pool.quantised
        rows = -(-plans.narrow_rows(problem, tiles.MAX_NARROW_ROWS) // 8) * 8
        narrow = [tiles.narrow_tile(rows, *sizes)] if rows <= tiles.MAX_NARROW_ROWS else []
        chosen = [*narrow, tiles.wide_tile(*sizes)]
        return {f"{tile.rows} rows of {sizes[0]}, {'fp8' if sizes[1] else '16-bit'}": tile for tile in chosen}

    def jobs(self, problem: Problem) -> list[tuple[Tile, Job]]:
        chosen = [dict(self.tuned).get(kind, tile) for kind, tile in self.default_tiles(problem).items()]
        rows = [tile.slabs * tile.slab_rows(problem.group) for tile in chosen]
        ranges = [(1, INT32_MAX)] if chosen[0].wide else plans.row_ranges(problem, rows[0])
        return [
            (tile, plans.make_job(problem, served, tile_rows, tile.keys, self.gpu.num_sms))
            for tile, tile_rows, served in zip(chosen, rows, ranges, strict=False)
        ]

    def plan(self, problem: Problem) -> Plan:
        return self._triton.schedule([job for _, job in self.jobs(problem)], problem.lengths)

    @functools.partial(jax.jit, static_argnums=0)
    @per_device
    @numpy_rules
    def attend(self, plan: Plan, problem: Problem) -> tuple[jax.Array, jax.Array | None]:
        (tokens, heads, head_dim), options = problem.q.shape, problem.options
        grouped = tokens, heads // problem.group, problem.group, head_dim
        out: Any = jax.ShapeDtypeStruct(grouped, options.out_dtype)
        lse: Any = jax.ShapeDtypeStruct((tokens * heads,), jnp.float32) if options.return_lse else None
        launches = []
        for (tile, job), schedule in zip(self.jobs(problem), plan.schedules, strict=True):
            scratch = job.max_partials(problem.lengths), tile.rows
            partials = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((*scratch, head_dim), scratch))
            kernel = functools.partial(attention, _spec(problem, tile), job.workers)
            results = self._run(kernel, _operands(problem, schedule, grouped), Results(out, lse, *partials))
            out, lse = results.out, results.lse
            slabs = tile.slab_rows(problem.group), tile.slab_size
            launches.append(Partials(schedule.merges, results.partial, results.partial_lse, *slabs))
        out, lse = self._triton.merge(problem, plan.owned, launches, out, lse)
        return out.reshape(problem.q.shape), None if lse is None else lse.reshape(tokens, heads)

    def write(self, pages: Pages, k: jax.Array, v: jax.Array, slots: jax.Array) -> PoolData:
        return self._triton.write(pages, k, v, slots)

    def _run[R](self, kernel: Callable[[Any, R], R], operands: Any, results: R) -> R:
        return kernel(operands, results)

    @property
    def _triton(self) -> TritonBackend:
        return TritonBackend(self.gpu)


def _spec(problem: Problem, tile: Tile) -> Spec:
    options, paged = problem.options, problem.block_table is not None
    dtypes = problem.dot_dtype, options.out_dtype
    return Spec(
        tile, problem.pages.pool, paged, problem.group, *dtypes, problem.mask.without_arrays(), options.soft_cap
    )


def _operands(problem: Problem, schedule: Schedule, grouped: tuple[int, ...]) -> Operands:
    pages, options, table = problem.pages, problem.options, problem.block_table
    k, v = (x[:, 0] if table is None else _at_least_two_pages(pages.pool, x) for x in (pages.k_array, pages.v_array))
    tree = problem.mask.tree
    small = pages.layer, options.scale, options.q_scale, pages.k_scale, pages.v_scale
    flat = (None if x is None else x.reshape(-1) for x in (*small, options.alibi_slopes, options.sinks, tree))
    q = problem.q.astype(problem.dot_dtype).reshape(grouped)
    pool = k, v if isinstance(pages.data, tuple) else None
    return Operands(schedule.worker_starts, schedule.pieces, q, *pool, table, problem.lengths.key_start_loc, *flat)


def _at_least_two_pages(pool: Pool, array: jax.Array) -> jax.Array:
    """Mosaic ignores the index of an axis of size 1, so the loader would have no way to miss a pool of one page."""
    return jnp.repeat(array, 2, pool.axes.index("page")) if pool.num_pages == 1 else array
