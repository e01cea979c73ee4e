"""Turn a problem into kernel launches."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from jaxattn.backends.planning import jobs as plans
from jaxattn.backends.planning.schedule import Job, Plan, Schedule
from jaxattn.backends.problem import Pages, Problem, Result
from jaxattn.backends.target import Gpu, Target
from jaxattn.backends.triton import cuda, geometry, scheduling
from jaxattn.backends.triton.kernels.attention import attention_kernel
from jaxattn.backends.triton.kernels.merge import merge_kernel
from jaxattn.backends.triton.kernels.spec import AttentionSpec, MergeSpec, PartialSpec
from jaxattn.backends.triton.kernels.write import write_kernel
from jaxattn.backends.triton.launch import Launch, type_name
from jaxattn.backends.triton.tiles import TileSizes, TritonTile, narrow_tile, wide_tile
from jaxattn.core.hoist import hoisted
from jaxattn.core.lengths import Lengths
from jaxattn.core.placement import per_device
from jaxattn.core.pool import PoolData

_MAX_NARROW_ROWS = 64
_WRITE_ELEMENTS = 2048  # per program


class Partials(NamedTuple):
    """What one launch of an attention kernel leaves for the merge. For the subtiles, see `PartialSpec`."""

    merges: jax.Array
    values: jax.Array
    lse: jax.Array
    subtile_rows: int
    subtile_size: int

    @property
    def spec(self) -> PartialSpec:
        _, tile_rows, width = self.values.shape
        # A narrow item may be cut into many partials, and a wide one has many rows.
        block_rows, block_partials = (4, 8) if tile_rows <= 32 else (16, 2)
        if width > 256:
            block_rows //= 2
        return PartialSpec(tile_rows, self.subtile_rows, self.subtile_size, block_rows, block_partials)

    @property
    def programs(self) -> int:
        return len(self.merges) * (self.spec.tile_rows // self.spec.block_rows)


@dataclasses.dataclass(frozen=True)
class TritonBackend:
    """The kernels for one kind of GPU. `tuned` replaces default tiles, by the name of their kind of launch."""

    gpu: Gpu
    tuned: tuple[tuple[str, TritonTile], ...] = ()

    @classmethod
    def for_target(cls, target: Target) -> Self:
        assert target.gpu is not None
        return cls(target.gpu)

    def with_tiles(self, tiles: Mapping[str, Mapping[str, int]]) -> Self:
        return dataclasses.replace(self, tuned=tuple((kind, TritonTile(**fields)) for kind, fields in tiles.items()))

    def decline(self, problem: Problem) -> None:
        return None

    def default_tiles(self, problem: Problem) -> dict[str, TritonTile]:
        """The narrow tile, for requests that bandwidth limits, and the wide one for the rest."""
        pool, dot_dtype = problem.pages.pool, _dot_dtype(problem)
        columns = geometry.columns(problem.pages)
        sizes = TileSizes(columns.k_width, columns.v_width, pool.latent, pool.dtype.itemsize, dot_dtype.itemsize)
        rows = min(max(triton.next_power_of_2(plans.narrow_rows(problem, _MAX_NARROW_ROWS)), 16), _MAX_NARROW_ROWS)
        kind = f"of {plans.head_name(pool)}, {8 * sizes.kv_bytes}-bit keys, {8 * sizes.dot_bytes}-bit products"
        return {f"{rows} rows {kind}": narrow_tile(self.gpu, rows, sizes), f"wide {kind}": wide_tile(self.gpu, sizes)}

    def jobs(self, problem: Problem) -> list[tuple[TritonTile, Job]]:
        chosen = [dict(self.tuned).get(kind, tile) for kind, tile in self.default_tiles(problem).items()]
        return [
            (tile, plans.make_job(problem, served, tile.rows, tile.keys, self.gpu.num_sms * tile.workers_per_sm))
            for tile, served in zip(chosen, plans.row_ranges(problem, chosen[0].rows), strict=False)
        ]

    def plan(self, problem: Problem) -> Plan:
        return self.schedule([job for _, job in self.jobs(problem)], problem.lengths, problem.mask.ranges)

    def schedule(self, jobs: Sequence[Job], lengths: Lengths, ranges: jax.Array | None = None) -> Plan:
        """The schedules of one or two launches, made outside any loop that `lengths` and `ranges` do not depend on."""
        return hoisted(lambda inputs: self._schedule(*inputs, jobs=tuple(jobs)), (lengths, ranges))

    @functools.partial(jax.jit, static_argnums=0, static_argnames="jobs")
    @per_device
    def _schedule(self, lengths: Lengths, ranges: jax.Array | None, *, jobs: tuple[Job, ...]) -> Plan:
        launch = scheduling.schedule_launch(self.gpu, jobs, lengths, ranges)
        return scheduling.read_plan(self._run_schedule(launch))

    @functools.partial(jax.jit, static_argnums=0)
    @per_device
    def attend(self, plan: Plan, problem: Problem) -> Result:
        shape, options = problem.out_shape, problem.options
        out: Any = jax.ShapeDtypeStruct(shape, options.out_dtype)
        lse: Any = jax.ShapeDtypeStruct(shape[:2], jnp.float32) if options.return_lse else None
        launches = []
        for (tile, job), schedule in zip(self.jobs(problem), plan.schedules, strict=True):
            results = self._run(self._attention_launch(problem, tile, job, schedule, {"Out": out, "Lse": lse}))
            out, lse = results["Out"], results.get("Lse")
            launches.append(Partials(schedule.merges, results["Partial"], results["PartialLse"], tile.rows, tile.rows))
        return self.merge(problem, plan.owned, launches, out, lse)

    def merge(
        self, problem: Problem, owned: jax.Array, launches: Sequence[Partials], out: jax.Array, lse: jax.Array | None
    ) -> Result:
        """Finish the cut items of one or two launches, and fill the rows outside `owned`."""
        pool = problem.pages.pool
        first, wide = launches[0], launches[1] if len(launches) > 1 else None
        launch = Launch(
            merge_kernel,
            grid=(sum(partials.programs for partials in launches),),
            inputs={
                "Merges": first.merges,
                "Partial": first.values,
                "PartialLse": first.lse,
                "WideMerges": wide.merges if wide else None,
                "WidePartial": wide.values if wide else None,
                "WidePartialLse": wide.lse if wide else None,
                "Sinks": problem.options.sinks,
                "Owned": owned,
            },
            outputs={"Out": out, "Lse": lse},
            scalars={"num_tokens": np.int32(problem.lengths.num_tokens), "first_wide": np.int32(first.programs)},
            constants={
                "S": MergeSpec(
                    pool.num_kv_heads, problem.group, geometry.whole_head(pool.v.width), self.gpu.capability
                ),
                "FIRST": first.spec,
                "WIDE": wide.spec if wide else None,
            },
            num_warps=4,
            max_registers=168 if wide else None,  # three blocks to an SM
        )
        results = self._run(launch)
        return results["Out"], results.get("Lse")

    @functools.partial(jax.jit, static_argnums=0)
    @per_device
    def write(self, pages: Pages, k: jax.Array, v: jax.Array, slots: jax.Array) -> PoolData:
        spec, is_pair = geometry.pool_spec(pages, self.gpu.capability), isinstance(pages.data, tuple)
        first, second = pages.half_arrays
        block_rows = _WRITE_ELEMENTS // max(spec.k.block_width, spec.v.block_width)
        launch = Launch(
            write_kernel,
            grid=(triton.cdiv(len(slots) * spec.kv_heads, block_rows),),
            inputs={"NewK": k, "NewV": v, "Slots": slots, "Layer": pages.layer, **_scales(pages)},
            outputs={"K": first, "V": second if is_pair else None},
            scalars={"num_tokens": np.int32(len(slots)), **geometry.pool_scalars(pages.pool)},
            constants={"S": spec, "BLOCK_ROWS": block_rows},
            num_warps=4,
        )
        results = self._run(launch)
        return (results["K"], results["V"]) if is_pair else results["K"]

    def _run(self, launch: Launch) -> dict[str, jax.Array]:
        return cuda.run(launch, self.gpu)

    def _run_schedule(self, launch: Launch) -> dict[str, jax.Array]:
        """On another platform `PortableBackend` needs no schedule, but this is traced outside its choice."""
        unused = functools.partial(jax.tree.map, jnp.zeros_like, launch.results)
        return jax.lax.platform_dependent(cuda=functools.partial(self._run, launch), default=unused)

    def _attention_launch(
        self, problem: Problem, tile: TritonTile, job: Job, schedule: Schedule, outputs: dict
    ) -> Launch:
        pages, options, table = problem.pages, problem.options, problem.block_table
        dot_dtype, slopes = _dot_dtype(problem), options.alibi_slopes
        columns, mask = geometry.columns(pages), problem.mask
        q_tail = k_tail = None
        if pages.pool.latent:
            q_tail, k_tail = problem.q_rope, pages.half_arrays[1]
        elif columns.k_tail:
            q_tail, k_tail = problem.q, pages.k_array
        spec = AttentionSpec(
            **vars(geometry.pool_spec(pages, self.gpu.capability)) | columns._asdict(),
            latent=pages.pool.latent,
            group=problem.group,
            tile_rows=tile.rows,
            block_keys=tile.keys,
            dot_dtype=tl.str_to_ty(type_name(dot_dtype), None),
            normalise_q=problem.q.dtype == jnp.bfloat16 and dot_dtype == jnp.float16,
            left=mask.left,
            right=mask.right,
            max_shift=mask.max_shift,
            bounded_left=mask.bounded_left,
            soft_cap=options.soft_cap,
            q_scale_stride=int(options.q_scale is not None and options.q_scale.ndim == 2),
            slope_stride=slopes.shape[1] if slopes is not None and slopes.ndim == 2 else 0,
        )
        partials = job.max_partials(problem.lengths), tile.rows
        return Launch(
            attention_kernel,
            grid=(job.workers,),
            inputs={
                "WorkerStarts": schedule.worker_starts,
                "Pieces": schedule.pieces,
                "Q": problem.q,
                "K": pages.k_array,
                "V": None if pages.pool.latent else pages.v_array,
                "QTail": q_tail,
                "KTail": k_tail,
                "Table": table,
                "KeyStarts": problem.lengths.key_start_loc,
                "Layer": pages.layer,
                "Scale": options.scale,
                "QScale": options.q_scale,
                **_scales(pages),
                "Slopes": slopes,
                "Sinks": options.sinks,
                "Tree": mask.tree,
                "Ranges": mask.ranges,
                "Bits": mask.bits,
            },
            outputs={
                **outputs,
                "Partial": jax.ShapeDtypeStruct((*partials, pages.pool.v.width), jnp.float32),
                "PartialLse": jax.ShapeDtypeStruct(partials, jnp.float32),
            },
            scalars={
                "table_width": np.int32(0 if table is None else table.shape[1]),
                "num_tokens": np.int32(problem.lengths.num_tokens),
                **geometry.pool_scalars(pages.pool),
                "mask_words": np.int32(0 if mask.bits is None else mask.bits.shape[1]),
            },
            constants={"S": spec},
            num_warps=tile.num_warps,
            num_stages=(tile.num_stages + 1) // 2 if table is None else tile.num_stages,  # see tiles._STAGES
            max_registers=255 if max(columns.k_width, columns.v_width) > 256 and tile.num_warps <= 8 else None,
            pools=() if table is None else ("K", "V", "KTail"),
        )


def _dot_dtype(problem: Problem) -> np.dtype:
    """With an fp8 cache, float16 stands in for bfloat16: see the kernel's `_normalisation`."""
    cheaper = problem.pages.pool.quantised and problem.dot_dtype == jnp.bfloat16
    return jnp.dtype(jnp.float16) if cheaper else problem.dot_dtype


def _scales(pages: Pages) -> dict[str, jax.Array]:
    return {"KScale": pages.k_scale, "VScale": pages.v_scale}
