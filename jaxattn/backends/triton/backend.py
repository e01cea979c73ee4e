"""Turn a problem into kernel launches."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from jaxattn.backends.hoist import hoisted
from jaxattn.backends.problem import Lengths, Pages, Problem
from jaxattn.backends.schedule import Job, Schedule, make_schedule
from jaxattn.backends.target import Gpu
from jaxattn.backends.triton import cuda, interpreter
from jaxattn.backends.triton.kernels.attention import attention_kernel
from jaxattn.backends.triton.kernels.merge import merge_kernel
from jaxattn.backends.triton.kernels.spec import AttentionSpec, MergeSpec, PoolSpec
from jaxattn.backends.triton.kernels.write import write_kernel
from jaxattn.backends.triton.launch import Launch, type_name
from jaxattn.backends.triton.tiles import Tile, narrow_tile, wide_tile
from jaxattn.checks import INT32_MAX
from jaxattn.pool import PoolData, halves
from jaxattn.quant import fp8

# The interpreter runs an H100's tiles on a few SMs, so that small inputs are cut and merged too.
_INTERPRETED_GPU = Gpu(capability=90, num_sms=3)
_MAX_NARROW_ROWS = 64
_MAX_DECODE_TOKENS = 256
_WRITE_ELEMENTS = 2048  # per program


class Plan(NamedTuple):
    schedules: tuple[Schedule, ...]  # one per launch of the attention kernel
    owned: jax.Array  # int32 [2]: query rows outside this range are padding


@dataclasses.dataclass(frozen=True)
class TritonBackend:
    """The kernels for one kind of GPU. `narrow` and `wide` override the default tiles."""

    gpu: Gpu
    interpret: bool = False
    narrow: Tile | None = None
    wide: Tile | None = None

    @classmethod
    def interpreted(cls) -> Self:
        return cls(_INTERPRETED_GPU, interpret=True)

    def jobs(self, problem: Problem) -> list[tuple[Tile, Job]]:
        """One launch for requests that fit a narrow tile, which bandwidth limits, and one for the rest."""
        pool, lengths, options, group = problem.pages.pool, problem.lengths, problem.options, problem.group
        sizes = triton.next_power_of_2(pool.head_dim), pool.dtype.itemsize, _dot_dtype(problem).itemsize
        # Short multi-token decode should read its keys once, so the narrow tile grows to hold an average request.
        tokens = 1 if options.batch_invariant else -(-lengths.num_tokens // lengths.num_requests)
        rows = tokens * group if tokens * group <= _MAX_NARROW_ROWS and tokens <= 8 else group
        rows = min(max(triton.next_power_of_2(rows), 16), _MAX_NARROW_ROWS)
        narrow = self.narrow or narrow_tile(self.gpu, rows, *sizes)

        def job(tile: Tile, min_rows: int, max_rows: int) -> tuple[Tile, Job]:
            workers = self.gpu.num_sms * tile.workers_per_sm
            shared = group, pool.num_kv_heads, options.window, options.batch_invariant
            return tile, Job(min_rows, max_rows, tile.rows, tile.keys, workers, *shared)

        if lengths.num_tokens * group <= narrow.rows:
            return [job(narrow, 1, narrow.rows)]
        if not options.batch_invariant and lengths.num_tokens <= min(lengths.num_requests, _MAX_DECODE_TOKENS):
            # A batch shaped like decode saves two launches. A longer request in it takes several narrow tiles.
            return [job(narrow, 1, INT32_MAX)]
        return [job(narrow, 1, narrow.rows), job(self.wide or wide_tile(self.gpu, *sizes), narrow.rows + 1, INT32_MAX)]

    def plan(self, problem: Problem) -> Plan:
        jobs = tuple(job for _, job in self.jobs(problem))
        return hoisted(functools.partial(_make_plan, jobs), problem.lengths)

    @functools.partial(jax.jit, static_argnums=0)
    def attend(self, plan: Plan, problem: Problem) -> tuple[jax.Array, jax.Array | None]:
        shape, options = problem.q.shape, problem.options
        results: dict[str, jax.Array] = {}
        outputs: dict[str, Any] = {
            "Out": jax.ShapeDtypeStruct(shape, options.out_dtype),
            "Lse": jax.ShapeDtypeStruct(shape[:2], jnp.float32) if options.return_lse else None,
        }
        for (tile, job), schedule in zip(self.jobs(problem), plan.schedules, strict=True):
            owned = None if results else plan.owned
            results = self._run(self._attention_launch(problem, tile, job, schedule, outputs))
            outputs = {name: results.get(name) for name in outputs}
            results = self._run(self._merge_launch(problem, tile, schedule, owned, results))
            outputs = {name: results.get(name) for name in outputs}
        return results["Out"], results.get("Lse")

    @functools.partial(jax.jit, static_argnums=0)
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
            soft_cap=options.soft_cap,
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
            },
            outputs={
                **outputs,
                "Partial": jax.ShapeDtypeStruct((*partials, spec.head_dim), jnp.float32),
                "PartialLse": jax.ShapeDtypeStruct(partials, jnp.float32),
            },
            scalars={"table_width": np.int32(0 if table is None else table.shape[1]), **_pool_scalars(pages)},
            constants={"S": spec},
            num_warps=tile.num_warps,
            num_stages=(tile.num_stages + 1) // 2 if table is None else tile.num_stages,  # see tiles._STAGES
        )

    def _merge_launch(
        self, problem: Problem, tile: Tile, schedule: Schedule, owned: jax.Array | None, results: dict[str, jax.Array]
    ) -> Launch:
        pool = self._pool_spec(problem.pages)
        # A narrow item may be cut into many partials, and a wide one has many rows.
        block_rows, block_partials = (4, 8) if tile.rows <= 32 else (16, 2)
        spec = MergeSpec(
            pool.kv_heads,
            pool.head_dim,
            pool.block_dim,
            problem.group,
            tile.rows,
            block_rows,
            block_partials,
            pool.capability,
        )
        return Launch(
            merge_kernel,
            grid=(len(schedule.merges), tile.rows // block_rows),
            inputs={
                "Merges": schedule.merges,
                "Partial": results["Partial"],
                "PartialLse": results["PartialLse"],
                "Sinks": problem.options.sinks,
                "Owned": owned,
            },
            outputs={"Out": results["Out"], "Lse": results.get("Lse")},
            scalars={"num_tokens": np.int32(problem.lengths.num_tokens)},
            constants={"S": spec},
            num_warps=4,
        )


@functools.partial(jax.jit, static_argnums=0)
def _make_plan(jobs: tuple[Job, ...], lengths: Lengths) -> Plan:
    with jax.named_scope("jaxattn_schedule"):
        starts, query_lens, _ = lengths.spans()
        owned = jnp.stack([starts[0], starts[-1] + query_lens[-1]])
        return Plan(tuple(make_schedule(lengths, job) for job in jobs), owned)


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
