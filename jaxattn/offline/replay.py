"""Compute a batch's schedule on this machine, and see how evenly it would load a GPU."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxattn.attention.problems import latent_problem, paged_problem
from jaxattn.backends.planning.schedule import PIECE_OVERHEAD, Job, Piece, Plan, Schedule
from jaxattn.backends.problem import Problem
from jaxattn.backends.protocol import TiledBackend
from jaxattn.backends.registry import GPU_BACKENDS
from jaxattn.backends.selection import choose, load
from jaxattn.backends.target import Gpu, Target
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.cache.latent_cache import LatentCache
from jaxattn.core.lengths import Lengths
from jaxattn.offline.devices import card


def balance(
    q: ArrayLike | tuple[ArrayLike, ArrayLike],
    cache: KVCache | LatentCache,
    batch: Batch,
    *,
    arch: str = "sm_90",
    backend: str = "triton",
    **options: Any,
) -> float:
    """The busiest SM's load over the mean, in the worst launch of this `paged_attention` or `mla_attention` call.

    Load is counted in blocks of keys, plus one for each piece of work. Where workers share an SM, the busiest are
    assumed to meet.

    Args:
        q: `[T, Hq, D]`, or `(q_latent, q_rope)` for a `LatentCache`. Each may be a `jax.ShapeDtypeStruct`.
        cache: The cache, whose arrays may be shapes too.
        batch: The batch, which must hold values.
        arch: One of `ARCHITECTURES`.
        backend: `"triton"` or `"mosaic"`.
        **options: Those of the call. `key_ranges` and `mask` must hold values.
    """
    num_sms, ratios = card(arch).gpu.num_sms, [1.0]
    for loads in launch_loads(problem_of(q, cache, batch, **options), arch, backend):
        if loads.any():
            ratios.append(np.sort(loads)[-len(loads) // num_sms :].mean() / loads.mean())
    return float(max(ratios))


def problem_of(q: Any, cache: KVCache | LatentCache, batch: Batch, **options: Any) -> Problem:
    if not isinstance(cache, LatentCache):
        return paged_problem(q, cache, batch, **options)
    if not isinstance(q, tuple) or len(q) != 2:
        raise TypeError(f"q must be a pair (q_latent, q_rope) for a LatentCache, got {type(q).__name__}")
    q_latent, q_rope = q
    return latent_problem(q_latent, q_rope, cache, batch, **options)


def launch_loads(problem: Problem, arch: str, backend: str) -> list[np.ndarray]:
    """Each worker's load, for each launch of an attention kernel."""
    if backend not in GPU_BACKENDS:
        raise ValueError(f"backend must be {' or '.join(map(repr, GPU_BACKENDS))}, got {backend!r}")
    described = card(arch)
    target = Target("gpu", described.name, described.gpu)
    chosen = load(choose(backend, target, problem).require(), target)
    assert isinstance(chosen, TiledBackend)
    if not problem.q.size or not problem.lengths.num_requests:
        return []
    jobs = [job for _, job in chosen.jobs(problem)]
    plan = plan_on_host(described.gpu, jobs, problem.lengths, problem.mask.ranges)
    return [worker_loads(schedule, job) for job, schedule in zip(jobs, plan.schedules, strict=True)]


def plan_on_host(gpu: Gpu, jobs: Sequence[Job], lengths: Lengths, ranges: jax.Array | None = None) -> Plan:
    """What the schedule's kernel gives, in the interpreter, which is quickest with large blocks."""
    from jaxattn.backends.interpret import triton as interpreter  # Triton is optional
    from jaxattn.backends.triton import scheduling

    launch = scheduling.schedule_launch(gpu, jobs, lengths, ranges, least_block=8192)
    return scheduling.read_plan(interpreter.run_on_host(launch))


def worker_loads(schedule: Schedule, job: Job) -> np.ndarray:
    pieces = Piece(*np.asarray(schedule.pieces, np.int64).T)
    blocks = -(-pieces.key_end // job.block_keys) - pieces.key_begin // job.block_keys
    return np.diff(np.cumsum(np.pad(blocks + PIECE_OVERHEAD, (1, 0)))[np.asarray(schedule.worker_starts)])
