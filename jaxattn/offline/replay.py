"""Compute a batch's schedule on this machine, and see how evenly it would load a GPU."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxattn.attention import paged_problem
from jaxattn.backends.schedule import PIECE_OVERHEAD, Job, Piece, Schedule
from jaxattn.batch import Batch
from jaxattn.cache import KVCache
from jaxattn.offline.devices import card


def balance(q: ArrayLike, cache: KVCache, batch: Batch, *, arch: str = "sm_90", **options: Any) -> float:
    """The busiest SM's load over the mean, in the worst launch of this `paged_attention` call on the Triton kernels.

    Load is counted in blocks of keys, plus one for each piece of work. Where workers share an SM, the busiest are
    assumed to meet. `batch` must hold values; `q` and the cache may be `jax.ShapeDtypeStruct`s.
    """
    from jaxattn.backends.triton.backend import TritonBackend  # Triton is optional

    backend, problem = TritonBackend(card(arch).gpu), paged_problem(q, cache, batch, **options)
    ratios = [1.0]
    for (tile, job), schedule in zip(backend.jobs(problem), backend.plan(problem).schedules, strict=True):
        loads = np.sort(worker_loads(schedule, job))
        if loads.any():
            ratios.append(loads[-tile.workers_per_sm :].mean() / loads.mean())
    return float(max(ratios))


def worker_loads(schedule: Schedule, job: Job) -> np.ndarray:
    pieces = Piece(*np.asarray(schedule.pieces, np.int64).T)
    blocks = -(-pieces.key_end // job.block_keys) - pieces.key_begin // job.block_keys
    return np.diff(np.cumsum(np.pad(blocks + PIECE_OVERHEAD, (1, 0)))[np.asarray(schedule.worker_starts)])
