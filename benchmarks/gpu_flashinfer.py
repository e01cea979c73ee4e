"""The stage of `benchmarks.gpu_check` that times our attention beside FlashInfer's."""

import dataclasses
import functools
import importlib.metadata
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import torch

import jaxattn as ja
from benchmarks import gpu_latent
from benchmarks.flashinfer_routes import Part, routes, step_of
from benchmarks.gpu_run import Run, fields_of, speed_up
from benchmarks.gpu_stages import as_a_graph, compiled_in_batches, wait_for_torch
from benchmarks.torch_baseline import check_agreement
from jaxattn.backends.target import current_target
from jaxattn.bridge import to_torch
from jaxattn.offline.workloads import GPU_WORKLOADS, Workload
from jaxattn.torch_backend import launch, reference
from jaxattn.torch_backend.problem import TorchProblem
from jaxattn.torch_common import arguments
from jaxattn.tuning.layers import Layers
from jaxattn.tuning.timing import TimedStep

# FlashInfer builds other kernels for an fp8 cache and for a window, so those workloads wait until the rest are timed.
_LATER = [name for name, workload in GPU_WORKLOADS.items() if workload.fp8 or workload.sliding_window]
_FIRST = [name for name in GPU_WORKLOADS if name not in _LATER]


def timings(run: Run) -> None:
    """One call's share of a step of many layers. Ours includes its schedule, and FlashInfer's leaves out its plan."""
    peer = "the Torch reference" if run.dry else f"FlashInfer {importlib.metadata.version('flashinfer-python')}"
    ratios, complete = {}, True
    # Each round has the workloads to time, and those whose kernels are built first.
    rounds: list[tuple[list[str], list[str]]]
    rounds = [(["fp8"], [])] if run.dry else [(_FIRST, ["decode"]), (_LATER, _LATER)]
    for names, builders in rounds:
        with ThreadPoolExecutor() as pool:
            _build([GPU_WORKLOADS[name] for name in builders], pool)
            if names is _FIRST:  # the cores are idle otherwise, and the stage for MLA then has nothing to wait for
                gpu_latent.build(pool)
        for name, layers, program in compiled_in_batches(run, names):
            with run.attempt(name):
                ratios[name], every_route = _compare(run, name, peer, layers, program.result())
                complete = complete and every_route
    if not run.failures:
        mean, slowest = statistics.geometric_mean(ratios.values()), min(ratios.values())
        # A route that did not run might have been the fastest.
        aim_met = mean >= 1.1 and slowest >= 1 if complete and not run.dry else None
        run.record(peer=peer, geometric_mean=mean, slowest=slowest, aim_met=aim_met)


def problem_of(workload: Workload, q: jax.Array, cache: ja.KVCache, batch: ja.Batch) -> TorchProblem:
    """On the same memory."""
    (pool,) = jax.tree.leaves(cache.data)
    storage = arguments.storage(to_torch(pool), "NHD", 1, cache.dtype, 1.0, 1.0, None)
    starts, lens, table = map(to_torch, (batch.query_start_loc, batch.seq_lens, batch.block_table))
    return TorchProblem.parse(to_torch(q), storage, (starts, lens, table), **workload.options)


def _build(workloads: Sequence[Workload], pool: Executor) -> None:
    """Plan each route of these decode workloads at once, so that nvcc has every core. Prefill uses the same modules.

    An error is left for the timing of that route to meet again, and to record.
    """
    for workload in workloads:
        small = dataclasses.replace(workload, groups=((2, 1, 64),))
        problem = problem_of(small, *small.arguments())
        for (part,) in routes(problem).values():
            pool.submit(launch.prepare, part.call, problem.q.device)


def _compare(run: Run, name: str, peer: str, layers: Layers, program: jax.stages.Compiled) -> tuple[float, bool]:
    """Returns our speed over FlashInfer's best, and whether all of its routes ran."""
    copies, batch = layers.arguments()
    ours = TimedStep(functools.partial(program, copies, batch), layers.count)
    got = jax.device_get(ours.run()[-1])
    problems = [problem_of(layers.workload, q, cache, batch) for q, cache in copies]
    outs = [torch.empty_like(problems[0].q) for _ in range(layers.count)]
    theirs, differences, refused = {}, {}, {}
    for label, route in routes(problems[0]).items():
        try:
            step = _peer(run, route, problems, outs)
            outs[-1].fill_(torch.nan)
            differences[label] = check_agreement(got, step.run()[-1])
            theirs[label] = step
        except Exception as error:  # such as FA3 on a GPU other than a Hopper
            refused[label] = f"{type(error).__name__}: {error}"[-2000:]
    if not theirs:
        raise AssertionError(f"none of FlashInfer's routes ran and gave our result: {refused}")
    times = run.measure({"ours": ours} | theirs)
    timing = times.pop("ours")
    ratio = speed_up(timing, list(times.values()))
    peers = {label: fields_of(each) | {"difference": differences[label]} for label, each in times.items()}
    labels = {"workload": name, "peer": peer, "device": current_target().name}  # for `benchmarks.chart`
    run.record(**labels, **fields_of(timing), speed_up=ratio, peers=peers, refused=refused)
    return ratio, not refused


def _peer(run: Run, route: list[Part], problems: list[TorchProblem], outs: list[torch.Tensor]) -> TimedStep:
    if run.dry:
        return TimedStep(
            step_of(route, lambda call: _reference(problems[0]), problems, outs), len(outs), wait_for_torch
        )
    prepare = functools.partial(launch.prepare, device=outs[0].device)
    return as_a_graph(step_of(route, prepare, problems, outs), len(outs))


def _reference(problem: TorchProblem) -> Callable[..., Any]:
    """Takes the place of FlashInfer's kernels for a whole batch."""
    return lambda out, **inputs: out.copy_(reference.attend(problem)[0])
