"""Turn a problem into kernel launches."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from jaxattn.backends.interpret import triton as interpreter
from jaxattn.backends.planning import jobs as plans
from jaxattn.backends.planning.schedule import Job, Plan, Schedule
from jaxattn.backends.problem import Lengths, Pages, Problem
from jaxattn.backends.target import Gpu
from jaxattn.backends.triton import cuda
from jaxattn.backends.triton import scheduling as planning
from jaxattn.backends.triton.kernels.attention import attention_kernel
from jaxattn.backends.triton.kernels.merge import merge_kernel
from jaxattn.backends.triton.kernels.spec import AttentionSpec, MergeSpec, PartialSpec, PoolSpec
from jaxattn.backends.triton.kernels.write import write_kernel
from jaxattn.backends.triton.launch import Launch, type_name
from jaxattn.backends.triton.tiles import Tile, narrow_tile, wide_tile
from jaxattn.core import fp8
from jaxattn.core.hoist import hoisted
from jaxattn.core.placement import per_device
from jaxattn.core.pool import PoolData, halves

# The interpreter runs an H100's tiles on a few SMs, so that small inputs are cut and merged too.
_INTERPRETED_GPU = Gpu(capability=90, num_sms=3)
_MAX_NARROW_ROWS = 64
_WRITE_ELEMENTS = 2048  # per program


class Partials(NamedTuple):
    """What one launch of an attention kernel leaves for the merge. For the slabs, see `PartialSpec`."""

    merges: jax.Array
    values: jax.Array
    lse: jax.Array
    slab_rows: int
    slab_size: int

    @property
    def spec(self) -> PartialSpec:
        tile_rows = self.values.shape[1]
        # A narrow item may be cut into many partials, and a wide one has many rows.
        block_rows, block_partials = (4, 8) if tile_rows <= 32 else (16, 2)
        return PartialSpec(tile_rows, self.slab_rows, self.slab_size, block_rows, block_partials)

    @property
    def programs(self) -> int:
        return len(self.merges) * (self.spec.tile_rows // self.spec.block_rows)


@dataclasses.dataclass(frozen=True)
class TritonBackend:
    """The kernels for one kind of GPU. `tuned` replaces default tiles, by the name of their kind of launch."""

    gpu: Gpu
    interpret: bool = False
    tuned: tuple[tuple[str, Tile], ...] = ()

    @classmethod
    def interpreted(cls) -> Self:
        return cls(_INTERPRETED_GPU, interpret=True)

    def default_tiles(self, problem: Problem) -> dict[str, Tile]:
        """The narrow tile, for requests that bandwidth limits, and the wide one for the rest."""
        pool, dot_dtype = problem.pages.pool, _dot_dtype(problem)
        sizes = triton.next_power_of_2(pool.head_dim), pool.dtype.itemsize, dot_dtype.itemsize
        rows = min(max(triton.next_power_of_2(plans.narrow_rows(problem, _MAX_NARROW_ROWS)), 16), _MAX_NARROW_ROWS)
        kind = f"of {pool.head_dim}, {8 * sizes[1]}-bit keys, {8 * sizes[2]}-bit products"
        return {f"{rows} rows {kind}": narrow_tile(self.gpu, rows, *sizes), f"wide {kind}": wide_tile(self.gpu, *sizes)}

    def jobs(self, problem: Problem) -> list[tuple[Tile, Job]]:
        chosen = [dict(self.tuned).get(kind, tile) for kind, tile in self.default_tiles(problem).items()]
        return [
            (tile, plans.make_job(problem, served, tile.rows, tile.keys, self.gpu.num_sms * tile.workers_per_sm))
            for tile, served in zip(chosen, plans.row_ranges(problem, chosen[0].rows), strict=False)
        ]

    def plan(self, problem: Problem) -> Plan:
        return self.schedule([job for _, job in self.jobs(problem)], problem.lengths)

    def schedule(self, jobs: Sequence[Job], lengths: Lengths) -> Plan:
        """The schedules of one or two launches, made outside any loop that `lengths` do not depend on."""
        return hoisted(functools.partial(self._schedule, jobs=tuple(jobs)), lengths)

    @functools.partial(jax.jit, static_argnums=0, static_argnames="jobs")
    @per_device
    def _schedule(self, lengths: Lengths, *, jobs: tuple[Job, ...]) -> Plan:
        launch = planning.schedule_launch(self.gpu, jobs, lengths)
        if self.interpret:
            return planning.read_plan(self._run(launch))
        # On another platform `PortableBackend` needs no schedule, but this is traced outside its choice.
        unused = functools.partial(jax.tree.map, jnp.zeros_like, launch.results)
        return planning.read_plan(jax.lax.platform_dependent(cuda=functools.partial(self._run, launch), default=unused))

    @functools.partial(jax.jit, static_argnums=0)
    @per_device
    def attend(self, plan: Plan, problem: Problem) -> tuple[jax.Array, jax.Array | None]:
        shape, options = problem.q.shape, problem.options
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
    ) -> tuple[jax.Array, jax.Array | None]:
        """Finish the cut items of one or two launches, and fill the rows outside `owned`."""
        pool = self._pool_spec(problem.pages)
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
                "S": MergeSpec(pool.kv_heads, pool.head_dim, pool.block_dim, problem.group, pool.capability),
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
        spec, is_pair = self._pool_spec(pages), isinstance(pages.data, tuple)
        block_rows = _WRITE_ELEMENTS // spec.block_dim
        k_pool, v_pool = halves(pages.data)
        launch = Launch(
            write_kernel,
            grid=(triton.cdiv(len(slots) * spec.kv_heads, block_rows),),
            inputs={"NewK": k, "NewV": v, "Slots": slots, "Layer": pages.layer, **_scales(pages)},
            outputs={"K": k_pool, "V": v_pool if is_pair else None},
            scalars={"num_tokens": np.int32(len(slots)), **_pool_scalars(pages)},
            constants={"S": spec, "BLOCK_ROWS": block_rows},
            num_warps=4,
        )
        results = self._run(launch)
        return (results["K"], results["V"]) if is_pair else results["K"]

    def _run(self, launch: Launch) -> dict[str, jax.Array]:
        return interpreter.run(launch) if self.interpret else cuda.run(launch, self.gpu)

    def _pool_spec(self, pages: Pages) -> PoolSpec:
        pool = pages.pool
        return PoolSpec(
            kv_heads=pool.num_kv_heads,
            head_dim=pool.head_dim,
            block_dim=triton.next_power_of_2(pool.head_dim),
            page_size=pool.page_size,
            page_elements=pool.page_elements,
            page_step=pool.stride("page") // pool.page_elements,
            token_stride=pool.stride("token"),
            head_stride=pool.stride("head"),
            e5m2=pool.dtype == fp8.E5M2,
            k_scale_stride=pages.k_scale.ndim,
            v_scale_stride=pages.v_scale.ndim,
            capability=self.gpu.capability,
        )

    def _attention_launch(self, problem: Problem, tile: Tile, job: Job, schedule: Schedule, outputs: dict) -> Launch:
        pages, options, table = problem.pages, problem.options, problem.block_table
        dot_dtype, slopes = _dot_dtype(problem), options.alibi_slopes
        spec = AttentionSpec(
            **dataclasses.asdict(self._pool_spec(pages)),
            group=problem.group,
            tile_rows=tile.rows,
            block_keys=tile.keys,
            dot_dtype=tl.str_to_ty(type_name(dot_dtype), None),
            normalise_q=problem.q.dtype == jnp.bfloat16 and dot_dtype == jnp.float16,
            left=options.window.left,
            right=options.window.right,
            slack=problem.slack,
            soft_cap=options.soft_cap,
            q_scale_stride=int(options.q_scale is not None and options.q_scale.ndim == 2),
            slope_stride=slopes.shape[1] if slopes is not None and slopes.ndim == 2 else 0,
        )
        partials = job.max_partials(problem.lengths), tile.rows
        k, v = halves(pages.data)
        return Launch(
            attention_kernel,
            grid=(job.workers,),
            inputs={
                "WorkerStarts": schedule.worker_starts,
                "Pieces": schedule.pieces,
                "Q": problem.q,
                "K": k,
                "V": v,
                "Table": table,
                "KeyStarts": problem.lengths.key_start_loc,
                "Layer": pages.layer,
                "Scale": options.scale,
                "QScale": options.q_scale,
                **_scales(pages),
                "Slopes": slopes,
                "Sinks": options.sinks,
                "Tree": problem.tree.table if problem.tree else None,
            },
            outputs={
                **outputs,
                "Partial": jax.ShapeDtypeStruct((*partials, spec.head_dim), jnp.float32),
                "PartialLse": jax.ShapeDtypeStruct(partials, jnp.float32),
            },
            scalars={
                "table_width": np.int32(0 if table is None else table.shape[1]),
                "num_tokens": np.int32(problem.lengths.num_tokens),
                **_pool_scalars(pages),
            },
            constants={"S": spec},
            num_warps=tile.num_warps,
            num_stages=(tile.num_stages + 1) // 2 if table is None else tile.num_stages,  # see tiles._STAGES
            pools=() if table is None else ("K", "V"),
        )


def _dot_dtype(problem: Problem) -> np.dtype:
    """With an fp8 cache, float16 stands in for bfloat16: see the kernel's `_prepare_queries`."""
    cheaper = problem.pages.pool.quantised and problem.dot_dtype == jnp.bfloat16
    return jnp.dtype(jnp.float16) if cheaper else problem.dot_dtype


def _scales(pages: Pages) -> dict[str, jax.Array]:
    return {"KScale": pages.k_scale, "VScale": pages.v_scale}


def _pool_scalars(pages: Pages) -> dict[str, np.integer]:
    """Offsets are given in pages, so that the compiler can see that they keep the alignment."""
    pool = pages.pool
    return {
        "num_layers": np.int32(pool.size("layer")),
        "num_pages": np.int32(pool.num_pages),
        "layer_pages": np.int64(pool.stride("layer") // pool.page_elements),
        "v_pages": np.int64(pool.stride("kv") // pool.page_elements),
    }
