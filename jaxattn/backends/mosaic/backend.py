"""Turn a problem into launches of the Mosaic kernels. Triton's kernels schedule, merge and write the cache."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxattn.backends.mosaic import tiles
from jaxattn.backends.mosaic.tiles import MosaicTile
from jaxattn.backends.planning import jobs as plans
from jaxattn.backends.planning.schedule import Job, Plan
from jaxattn.backends.problem import Pages, Problem, Result
from jaxattn.backends.target import Gpu, Target
from jaxattn.backends.triton.backend import Partials, TritonBackend
from jaxattn.core.checks import numpy_rules
from jaxattn.core.placement import per_device
from jaxattn.core.pool import PoolData
from jaxattn.core.rules import INT32_MAX

_HEAD_SIZES = ((64, 64), (128, 128), (256, 256), (192, 128))  # of K and V
_LATENT_SIZES = (512, 64)
_MAX_POOL_ROWS = 2**30  # a TMA's coordinates have 32 bits, and the producer points past the end of the pool


@dataclasses.dataclass(frozen=True)
class MosaicBackend:
    """The kernels for one kind of GPU. `tuned` replaces default tiles, by the name of their kind of launch."""

    gpu: Gpu
    tuned: tuple[tuple[str, MosaicTile], ...] = ()

    @classmethod
    def for_target(cls, target: Target) -> Self:
        assert target.gpu is not None
        return cls(target.gpu)

    def with_tiles(self, tiles: Mapping[str, Mapping[str, int]]) -> Self:
        return dataclasses.replace(self, tuned=tuple((kind, MosaicTile(**fields)) for kind, fields in tiles.items()))

    def decline(self, problem: Problem) -> str | None:
        pool, q_dtype = problem.pages.pool, problem.q.dtype
        if problem.dot_dtype == jnp.float32:
            return f"it multiplies in bfloat16 or float16, and {q_dtype} queries on {pool.dtype} keys need float32"
        if pool.latent and pool.widths != _LATENT_SIZES:
            return f"its latent keys are 512+64, and these are {plans.head_name(pool)}"
        if not pool.latent and pool.widths not in _HEAD_SIZES:
            return f"its head sizes are 64, 128, 256 and 192/128, and this one is {plans.head_name(pool)}"
        if problem.mask.bits is not None:
            return "it takes key_ranges, but no general mask"
        if problem.block_table is not None and pool.page_size % 8:
            return f"its page sizes are multiples of 8, and this one is {pool.page_size}"
        if pool.num_slots * pool.num_kv_heads * pool.size("layer") * 2 >= _MAX_POOL_ROWS:
            return "it addresses fewer than 2**30 keys and values, counted over all heads and layers"
        return None

    def default_tiles(self, problem: Problem) -> dict[str, MosaicTile]:
        """The narrow tile, unless a token's rows are too many for it, and then the wide one."""
        pool = problem.pages.pool
        kind = f"of {plans.head_name(pool)}, {'fp8' if pool.quantised else '16-bit'}"
        needed = plans.narrow_rows(problem, tiles.MAX_NARROW_ROWS)
        rows = math.ceil(needed / tiles.NARROW_ROW_STEP) * tiles.NARROW_ROW_STEP
        chosen = {}
        if rows <= tiles.MAX_NARROW_ROWS:
            chosen[f"{rows} rows {kind}"] = tiles.narrow_tile(rows, pool)
        wide = tiles.wide_tile(pool)
        if pool.head_dim == 192 and problem.options.out_dtype == jnp.float32:
            kind += ", float32 output"
            wide = wide if pool.quantised else tiles.WIDE_192_FLOAT32_TILE
        return chosen | {f"{wide.rows} rows {kind}": wide}

    def jobs(self, problem: Problem) -> list[tuple[MosaicTile, Job]]:
        chosen = [dict(self.tuned).get(kind, tile) for kind, tile in self.default_tiles(problem).items()]
        used_rows = [tile.subtiles * tile.subtile_rows(problem.group) for tile in chosen]
        ranges = [(1, INT32_MAX)] if chosen[0].wide else plans.row_ranges(problem, used_rows[0])
        return [
            (tile, plans.make_job(problem, served, tile_rows, tile.keys, self.gpu.num_sms))
            for tile, tile_rows, served in zip(chosen, used_rows, ranges, strict=False)
        ]

    def plan(self, problem: Problem) -> Plan:
        return self._triton.schedule([job for _, job in self.jobs(problem)], problem.lengths, problem.mask.ranges)

    @functools.partial(jax.jit, static_argnums=0)
    @per_device
    @numpy_rules
    def attend(self, plan: Plan, problem: Problem) -> Result:
        # Mosaic GPU is experimental, and a call that is only offered to this backend must not depend on it.
        from jaxattn.backends.mosaic import arguments
        from jaxattn.backends.mosaic.kernels.attention import attention
        from jaxattn.backends.mosaic.kernels.spec import Results

        tokens, heads, width = problem.out_shape
        options = problem.options
        # The first launch allocates these two, and the later ones fill in their own rows.
        out: Any = jax.ShapeDtypeStruct((tokens, heads // problem.group, problem.group, width), options.out_dtype)
        lse: Any = jax.ShapeDtypeStruct((tokens * heads,), jnp.float32) if options.return_lse else None
        launches = []
        for (tile, job), schedule in zip(self.jobs(problem), plan.schedules, strict=True):
            max_partials = job.max_partials(problem.lengths)
            results = Results(
                out=out,
                lse=lse,
                partial=jax.ShapeDtypeStruct((max_partials, tile.rows, width), jnp.float32),
                partial_lse=jax.ShapeDtypeStruct((max_partials, tile.rows), jnp.float32),
            )
            kernel = functools.partial(attention, arguments.spec(problem, tile), job.workers)
            results = self._run(kernel, arguments.operands(problem, schedule), results)
            out, lse = results.out, results.lse
            launches.append(
                Partials(
                    merges=schedule.merges,
                    values=results.partial,
                    lse=results.partial_lse,
                    subtile_rows=tile.subtile_rows(problem.group),
                    subtile_size=tile.subtile_size,
                )
            )
        out, lse = self._triton.merge(problem, plan.owned, launches, out, lse)
        return out.reshape(problem.out_shape), None if lse is None else lse.reshape(tokens, heads)

    def write(self, pages: Pages, k: jax.Array, v: jax.Array, slots: jax.Array) -> PoolData:
        return self._triton.write(pages, k, v, slots)

    def _run[R](self, kernel: Callable[[Any, R], R], operands: Any, results: R) -> R:
        return kernel(operands, results)

    @property
    def _triton(self) -> TritonBackend:
        return TritonBackend(self.gpu)
