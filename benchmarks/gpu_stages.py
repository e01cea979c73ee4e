"""The stages of `benchmarks.gpu_check`. Each function runs in a process of its own."""

import dataclasses
import functools
import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import jax
import numpy as np
import torch

import jaxattn as ja
from benchmarks.gpu_check import record
from benchmarks.timing import interleaved
from benchmarks.torch_baseline import check_agreement, gather_and_sdpa
from jaxattn.attention import paged_problem
from jaxattn.backends.target import current_target
from jaxattn.backends.triton.backend import TritonBackend
from jaxattn.backends.triton.tiles import Tile
from jaxattn.offline.workloads import GPU_WORKLOADS, Workload

# Rivals of the default tiles: rows, keys, warps, stages, workers per SM.
SWEEPS = {
    ("decode", "narrow"): [
        (16, 64, 4, 7, 2),
        (16, 64, 4, 5, 3),
        (16, 32, 4, 7, 4),
        (16, 128, 8, 5, 1),
        (16, 32, 2, 5, 4),
    ],
    ("prefill", "wide"): [(128, 64, 8, 5, 1), (128, 64, 8, 7, 1), (64, 64, 4, 5, 2), (128, 128, 8, 3, 1)],
    ("fp8", "narrow"): [(16, 32, 4, 7, 4), (16, 128, 8, 5, 1), (16, 32, 2, 7, 4), (64, 64, 4, 5, 2)],
    ("skewed", "narrow"): [(16, 64, 4, 5, 3), (16, 32, 4, 7, 4)],
}


@dataclasses.dataclass(frozen=True)
class Run:
    out: Path
    stage: str
    dry: bool

    @property
    def backend(self) -> str:
        return "triton-interpret" if self.dry else "triton"

    @property
    def layers(self) -> int:
        return 2 if self.dry else 32

    def record(self, **result: Any) -> None:
        record(self.out, self.stage, dry_run=self.dry, **result)

    def sized(self, workload: Workload) -> Workload:
        if not self.dry:
            return workload
        groups = tuple((min(n, 2), min(lq, 8), min(lk, 96)) for n, lq, lk in workload.groups)
        window = workload.sliding_window and 32
        return Workload(groups, window, workload.fp8, num_heads=4, num_kv_heads=1, head_dim=16)

    def microseconds(self, calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
        """Per call. Several are queued before each wait, so that the GPU does not idle between launches."""
        repeats, rounds = (1, 1) if self.dry else (4, 5)

        def repeated(call: Callable[[], Any]) -> None:
            for _ in range(repeats):
                result = call()
            if isinstance(result, torch.Tensor) and result.is_cuda:
                torch.cuda.synchronize()
            jax.block_until_ready(result)

        seconds = interleaved({name: functools.partial(repeated, call) for name, call in calls.items()}, rounds)
        return {name: value / repeats * 1e6 for name, value in seconds.items()}


def launch(run: Run) -> None:
    """Each kernel starts at all, and gives Torch's answer."""
    target = current_target()
    versions = {name: importlib.metadata.version(name) for name in ("jax", "triton", "torch")}
    run.record(device=target.name, platform=jax.devices()[0].client.platform_version, **versions)
    if target.gpu is None and not run.dry:
        sys.exit(f"JAX sees no NVIDIA GPU, only {target.name}; --dry-run needs none")
    workload = run.sized(Workload(((2, 1, 1000), (1, 100, 300))))
    q, cache, batch = workload.arguments()
    out, cache = jax.jit(functools.partial(workload.step, backend=run.backend), donate_argnums=1)(q, cache, batch)
    np.testing.assert_array_equal(cache.read(batch.slots(len(q), cache.page_size))[1], q[:, : cache.num_kv_heads])
    run.record(difference_from_torch=check_agreement(out, gather_and_sdpa(workload, q, cache, batch)()))


def conformance(run: Run) -> None:
    report, workers = run.out / "conformance.xml", max(2, min(14, (os.cpu_count() or 1) - 2))
    command = [sys.executable, "-m", "pytest", "tests/test_conformance.py", "--backends", run.backend, "-v"]
    command += ["--tb=short", f"-n{workers}", "--dist=loadgroup", f"--junitxml={report}"]
    done = subprocess.run(command + ["-k", "mixed_batch or fp8_worked"] * run.dry)
    (suite,) = ElementTree.parse(report).getroot()
    run.record(**{name: int(suite.attrib[name]) for name in ("tests", "failures", "errors", "skipped")})
    sys.exit(done.returncode)


def _repeat(attend: Callable[[jax.Array], jax.Array], count: int, q: jax.Array) -> list[jax.Array]:
    """`count` calls in a row, as a model's layers make. The barriers keep XLA from merging them."""
    outs: list[jax.Array] = []
    for _ in range(count):
        q, outs = jax.lax.optimization_barrier((q, [*outs, attend(q)]))
    return outs


def _step(workload: Workload, backend: str, count: int, q: jax.Array, cache: ja.KVCache, batch: ja.Batch) -> list:
    return _repeat(lambda q: ja.paged_attention(q, cache, batch, backend=backend, **workload.options), count, q)


def _compile(step: Callable[..., list], workload: Workload) -> Any:
    return jax.jit(step).lower(*workload.shapes()).compile()


def timings(run: Run) -> None:
    """`layer_us` is one call's share of a step of many layers, schedule included. `alone_us` is a step of one."""
    block = torch.empty(2**10 if run.dry else 2**30, dtype=torch.uint8, device="cpu" if run.dry else "cuda")
    copy_us = run.microseconds({"copy": functools.partial(torch.empty_like(block).copy_, block)})["copy"]
    run.record(copy_gb_per_s=2 * block.nbytes / copy_us / 1e3)

    workloads = {name: run.sized(workload) for name, workload in GPU_WORKLOADS.items()}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        programs = {
            name: [pool.submit(_compile, functools.partial(_step, w, run.backend, n), w) for n in (1, run.layers)]
            for name, w in workloads.items()
        }
    for name, workload in workloads.items():
        arguments = jax.block_until_ready(workload.arguments())
        one, many = (functools.partial(program.result(), *arguments) for program in programs[name])
        baseline = gather_and_sdpa(workload, *arguments)
        difference = check_agreement(many()[-1], baseline())
        us = run.microseconds({"one": one, "many": many, "torch": baseline})
        layer_us = us["many"] / run.layers
        run.record(
            workload=name,
            layer_us=layer_us,
            alone_us=us["one"],
            torch_us=us["torch"],
            speed_up=us["torch"] / layer_us,
            kv_gb_per_s=workload.kv_bytes / layer_us / 1e3,
            tflop_per_s=workload.flops / layer_us / 1e6,
            difference_from_torch=difference,
        )


def _step_on(backend: TritonBackend, workload: Workload, count: int, *arguments: Any) -> list:
    problem = paged_problem(*arguments, **workload.options)
    plan = backend.plan(problem)
    return _repeat(lambda q: backend.attend(plan, dataclasses.replace(problem, q=q))[0], count, problem.q)


def sweep(run: Run) -> None:
    """Each rival tile beside the default, timed as `layer_us` is."""
    gpu = current_target().gpu
    default = TritonBackend(gpu) if gpu else TritonBackend.interpreted()
    programs: dict[str, dict[Tile | None, Future]] = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for (name, kind), rivals in SWEEPS.items():
            workload, programs[name] = run.sized(GPU_WORKLOADS[name]), {}
            for tile in None, *(Tile(*values) for values in rivals[: 1 if run.dry else None]):
                changes: dict[str, Any] = {kind: tile}
                step = functools.partial(_step_on, dataclasses.replace(default, **changes), workload, run.layers)
                programs[name][tile] = pool.submit(_compile, step, workload)
    for name, by_tile in programs.items():
        workload = run.sized(GPU_WORKLOADS[name])
        arguments = jax.block_until_ready(workload.arguments())
        want, usual = gather_and_sdpa(workload, *arguments)(), functools.partial(by_tile.pop(None).result(), *arguments)
        for tile, program in by_tile.items():
            if isinstance(program.exception(), NotImplementedError):  # it does not fit this GPU
                run.record(workload=name, tile=str(tile), declined=str(program.exception()))
                continue
            call = functools.partial(program.result(), *arguments)
            check_agreement(call()[-1], want)
            us = run.microseconds({"default": usual, "tile": call})
            run.record(
                workload=name, tile=str(tile), layer_us=us["tile"] / run.layers, speed_up=us["default"] / us["tile"]
            )
