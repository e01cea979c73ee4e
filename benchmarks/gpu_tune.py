"""The stages of `benchmarks.gpu_check` that do what `jaxattn tune` does. Nothing is stored."""

import multiprocessing
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

from benchmarks.gpu_run import Run
from jaxattn.tuning import child
from jaxattn.tuning.check import CHECKS


def check(run: Run) -> None:
    """Each check gets a process, since most of its time goes to tracing, which threads cannot share."""
    names = list(CHECKS)[:1] if run.small else list(CHECKS)
    pool: Executor = ThreadPoolExecutor()
    if not run.dry:
        pool = ProcessPoolExecutor(len(names), multiprocessing.get_context("spawn"))
    with pool:
        child.run_checks(run.backend, names, pool, run.record, small=run.small)


def sweep(run: Run) -> None:
    child.run_sweep(run.backend, 128, run.record, small=run.small, profile=run.profile)
