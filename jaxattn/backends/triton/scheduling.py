"""The launch that schedules a batch, for Triton's attention kernel or Mosaic's."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import triton

from jaxattn.backends.planning.schedule import Job, Merge, Piece, Plan, Schedule
from jaxattn.backends.target import Gpu
from jaxattn.backends.triton.kernels.schedule import ItemRow, JobRow, RequestRow, WorkerRow, schedule_kernel
from jaxattn.backends.triton.kernels.spec import ScheduleSpec
from jaxattn.backends.triton.launch import Launch
from jaxattn.core.lengths import Lengths
from jaxattn.core.rules import INT32_MAX

_OUTPUTS = ("WorkerStarts", "Pieces", "Merges"), ("WideWorkerStarts", "WidePieces", "WideMerges")
_MOST_WARPS = 16


def schedule_launch(
    gpu: Gpu, jobs: Sequence[Job], lengths: Lengths, ranges: jax.Array | None = None, least_block: int = 32
) -> Launch:
    """The schedule does not depend on the block, which is how many rows of a table the kernel takes at once."""
    block = max(triton.next_power_of_2(max(job.workers for job in jobs)), least_block)
    max_items = max(job.max_items(lengths) for job in jobs)
    outputs: dict[str, Any] = dict.fromkeys(_OUTPUTS[0] + _OUTPUTS[1])
    for (starts, pieces, merges), job in zip(_OUTPUTS, jobs, strict=False):
        outputs[starts] = _integers(job.workers + 1)
        outputs[pieces] = _integers(job.max_pieces(lengths), len(Piece._fields))
        outputs[merges] = _integers(job.max_merges(lengths), len(Merge._fields))
    return Launch(
        schedule_kernel,
        grid=(len(jobs),),
        inputs={
            "Jobs": np.array([_job_row(job, lengths) for job in jobs], np.int32),
            "QueryStarts": lengths.query_start_loc,
            "SeqLens": lengths.seq_lens,
            "KeyStarts": lengths.key_start_loc,
            "KeysBeyond": lengths.keys_beyond,
            "Ranges": ranges,
        },
        outputs={
            **outputs,
            "Owned": _integers(2),
            "Requests": _integers(len(jobs), lengths.num_requests, len(RequestRow._fields)),
            "Items": _integers(len(jobs), max_items, len(ItemRow._fields)),
            "Workers": _integers(len(jobs), block, len(WorkerRow._fields)),
        },
        scalars={
            "num_requests": np.int32(lengths.num_requests),
            "num_tokens": np.int32(lengths.num_tokens),
            "max_keys": np.int32(lengths.max_keys),
            "max_items": np.int32(max_items),
        },
        constants={"S": ScheduleSpec(block, gpu.capability)},
        num_warps=min(block // 32, _MOST_WARPS),
        max_registers=128,
    )


def read_plan(results: Mapping[str, Any]) -> Plan:
    """From the results of that launch."""
    schedules = [Schedule(*(results[name] for name in names)) for names in _OUTPUTS if names[0] in results]
    return Plan(tuple(schedules), results["Owned"])


def _job_row(job: Job, lengths: Lengths) -> JobRow[int]:
    most_blocks = job.max_items(lengths) * (lengths.max_keys // job.block_keys)
    return JobRow(
        min_rows=job.min_rows,
        max_rows=job.max_rows,
        tile_rows=job.tile_rows,
        block_keys=job.block_keys,
        workers=job.workers,
        group=job.group,
        kv_heads=job.kv_heads,
        left=INT32_MAX if job.mask.left is None else job.mask.left,
        right=INT32_MAX if job.mask.right is None else job.mask.right,
        max_shift=job.mask.max_shift,
        step_keys=job.block_keys * (most_blocks // 2**30 + 1),
        may_cut=int(not job.batch_invariant),
        in_parts=int(job.max_parts(lengths) > 1),
        max_merges=job.max_merges(lengths),
    )


def _integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)
