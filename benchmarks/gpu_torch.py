"""The stages of `benchmarks.gpu_check` for the bridge, and for attention beside FlashInfer's."""

import dataclasses
import functools
import importlib.metadata
import os
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from xml.etree import ElementTree

import jax
import pytest
import torch

from benchmarks import chart
from benchmarks.gpu_stages import Run, compile_step, layers_step
from benchmarks.torch_baseline import check_agreement
from jaxattn.backends.target import current_target
from jaxattn.bridge import to_torch
from jaxattn.offline.workloads import GPU_WORKLOADS, Workload
from jaxattn.torch_backend import launch, reference, translate
from jaxattn.torch_backend.problem import Problem
from jaxattn.torch_common import arguments


def bridge(run: Run) -> None:
    files = [f"tests/bridge/test_{name}.py" for name in ("dlpack", "shared", "operators", "streams")]
    _tests(run, files, dry="test_both_directions", workers=0)  # alone on the GPU, so that a missing wait shows


def flashinfer_parity(run: Run) -> None:
    files = ["tests/test_parity.py", "tests/torch_backend/test_translate.py"]
    _tests(run, files, dry="test_merging_empty_states", workers=min(10, os.cpu_count() or 1))  # each builds kernels


def _tests(run: Run, files: list[str], dry: str, workers: int) -> None:
    """The tests marked `gpu`, none of which may skip. A dry run takes the CPU twins of those that match `dry`."""
    report = run.out / f"{run.stage}.xml"
    choice = ["-m", "not gpu", "-k", dry] if run.dry else ["-m", "gpu", "--backends", "triton", f"-n{workers}"]
    status = pytest.main([*files, *choice, "-v", "--tb=short", f"--junitxml={report}"])
    (suite,) = ElementTree.parse(report).getroot()
    counts = {key: int(suite.attrib[key]) for key in ("tests", "failures", "errors", "skipped")}
    run.record(**counts)
    sys.exit(int(status) or counts["skipped"] > 0)


def flashinfer_timings(run: Run) -> None:
    """One call's share of a step of many layers. Ours includes its schedule, and FlashInfer's leaves out its plan."""
    peer = "the Torch reference" if run.dry else f"FlashInfer {importlib.metadata.version('flashinfer-python')}"
    backends = run.backends("triton") if run.dry else run.backends("triton", "mosaic")
    if not backends:
        sys.exit(f"no GPU backend runs on {current_target().name}")
    workloads = {name: run.sized(GPU_WORKLOADS[name]) for name in (("fp8",) if run.dry else GPU_WORKLOADS)}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        programs = {
            (name, backend): pool.submit(compile_step, functools.partial(layers_step, each, backend, run.layers), each)
            for name, each in workloads.items()
            for backend in backends
        }
    ratios: dict[str, dict[str, float]] = {}
    for name, workload in workloads.items():
        given = jax.block_until_ready(workload.arguments())
        ours = {backend: functools.partial(programs[name, backend].result(), *given) for backend in backends}
        theirs = _peers(run, workload, *given)
        us = {key: value / run.layers for key, value in run.microseconds(ours | theirs).items()}
        best = min(theirs, key=us.__getitem__)
        ratios[name] = {backend: us[best] / us[backend] for backend in backends}
        for backend in backends:
            difference = check_agreement(ours[backend]()[-1], theirs[best]())
            times = {"layer_us": us[backend], "peer_us": {key: us[key] for key in theirs}}
            run.record(workload=name, backend=backend, **times, speed_up=ratios[name][backend], difference=difference)
        means = {backend: statistics.geometric_mean(row[backend] for row in ratios.values()) for backend in backends}
        title = "Dry run: these are not GPU timings" if run.dry else f"Speed over {peer} on {current_target().name}"
        drawing = chart.draw(title, peer, ratios | {"geometric mean": means})
        (run.out / "flashinfer.svg").write_text(drawing, encoding="utf-8")  # now, in case time runs out
    for backend, mean in means.items():
        slowest = min(row[backend] for row in ratios.values())
        run.record(
            backend=backend, peer=peer, geometric_mean=mean, slowest=slowest, aim_met=mean >= 1.1 and slowest >= 1
        )


def _peers(run: Run, workload: Workload, q: Any, cache: Any, batch: Any) -> dict[str, Callable[[], torch.Tensor]]:
    """A step of `run.layers` calls on the same memory, by each of FlashInfer's kernels that could be the fastest."""
    storage = arguments.storage(to_torch(cache.data), "NHD", 1, cache.dtype, 1.0, 1.0, None)
    starts, lens, table = map(to_torch, jax.tree.leaves(batch))
    problem = Problem.parse(to_torch(q), storage, (starts, lens, table), **workload.options)
    call = translate.Attention(problem).call
    assert call is not None
    if run.dry:
        return {"reference": lambda: [reference.attend(problem)[0] for _ in range(run.layers)][-1]}
    calls = {call.function.name: call}
    if call.function is translate.DECODE:
        calls["without tensor cores"] = dataclasses.replace(
            call, arguments=call.arguments | {"use_tensor_cores": False}
        )
    return {name: _captured(launch.prepare(each, problem.q.device), run.layers) for name, each in calls.items()}


def _captured(call: Callable[[], torch.Tensor], count: int) -> Callable[[], torch.Tensor]:
    """As an engine would run it, so that Python's overhead does not count against FlashInfer."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(count):
            out = call()

    def replay(planned: object = call) -> torch.Tensor:  # the graph reads the plan's buffers, so they must stay alive
        graph.replay()
        return out

    return replay
