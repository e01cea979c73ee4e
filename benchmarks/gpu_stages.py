"""The stages of `benchmarks.gpu_check`. Each function runs in a process of its own."""

import dataclasses
import functools
import importlib.metadata
import itertools
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import jax
import numpy as np
import torch

import jaxattn as ja
from benchmarks.gpu_check import record
from benchmarks.torch_baseline import check_agreement, gather_and_sdpa
from jaxattn.backends.selection import refusal
from jaxattn.backends.target import current_target
from jaxattn.offline.workloads import GPU_WORKLOADS, Workload
from jaxattn.tuning import child
from jaxattn.tuning.timing import interleaved, repeat


@dataclasses.dataclass(frozen=True)
class Run:
    out: Path
    stage: str
    dry: bool
    without_mosaic: bool

    def backends(self, *names: str) -> list[str]:
        """Those of `names` that this GPU can run, or their interpreters. The others are recorded as left out."""
        chosen = []
        for name in (name + "-interpret" * self.dry for name in names):
            reason = refusal(name, current_target())
            if reason or (self.without_mosaic and name.startswith("mosaic")):
                self.record(backend=name, left_out=reason or "it did not launch, or was not wanted")
            else:
                chosen.append(name)
        return chosen

    @property
    def layers(self) -> int:
        return 2 if self.dry else 32

    def record(self, **result: Any) -> None:
        record(self.out, self.stage, dry_run=self.dry, **result)

    def sized(self, workload: Workload) -> Workload:
        return workload.shrunk() if self.dry else workload

    def microseconds(self, calls: dict[Any, Callable[[], Any]]) -> dict[Any, float]:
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
    _launch(run, "triton" + "-interpret" * run.dry)


def mosaic_launch(run: Run) -> None:
    for backend in run.backends("mosaic"):
        _launch(run, backend)


def _launch(run: Run, backend: str) -> None:
    for groups in ((2, 1, 1000),), ((2, 1, 1000), (1, 100, 300)):  # decode alone, and then with prefill
        workload = run.sized(Workload(groups))
        q, cache, batch = workload.arguments()
        out, cache = jax.jit(functools.partial(workload.step, backend=backend), donate_argnums=1)(q, cache, batch)
        np.testing.assert_array_equal(cache.read(batch.slots(len(q), cache.page_size))[1], q[:, : cache.num_kv_heads])
        difference = check_agreement(out, gather_and_sdpa(workload, q, cache, batch)())
        run.record(backend=backend, groups=groups, difference_from_torch=difference)


def conformance(run: Run, name: str = "triton") -> None:
    report, workers = run.out / f"conformance-{name}.xml", max(2, min(14, (os.cpu_count() or 1) - 2))
    for backend in run.backends(name):
        command = [sys.executable, "-m", "pytest", "tests/test_conformance.py", "--backends", backend, "-v"]
        command += ["--tb=short", f"-n{workers}", "--dist=loadgroup", f"--junitxml={report}"]
        done = subprocess.run(command + ["-k", "mixed_batch or fp8_worked"] * run.dry)
        (suite,) = ElementTree.parse(report).getroot()
        run.record(
            backend=backend, **{key: int(suite.attrib[key]) for key in ("tests", "failures", "errors", "skipped")}
        )
        sys.exit(done.returncode)


def mosaic_conformance(run: Run) -> None:
    conformance(run, "mosaic")


def layers_step(workload: Workload, backend: str, count: int, q: jax.Array, cache: ja.KVCache, batch: ja.Batch) -> list:
    return repeat(lambda q: ja.paged_attention(q, cache, batch, backend=backend, **workload.options), count, q)


def compile_step(step: Callable[..., list], workload: Workload) -> Any:
    return jax.jit(step).lower(*workload.shapes()).compile()


def timings(run: Run) -> None:
    """`layer_us` is one call's share of a step of many layers, schedule included. `alone_us` is a step of one."""
    block = torch.empty(2**10 if run.dry else 2**30, dtype=torch.uint8, device="cpu" if run.dry else "cuda")
    copy_us = run.microseconds({"copy": functools.partial(torch.empty_like(block).copy_, block)})["copy"]
    run.record(copy_gb_per_s=2 * block.nbytes / copy_us / 1e3)

    backends, chosen = run.backends("triton", "mosaic"), ("mixed", "fp8") if run.dry else GPU_WORKLOADS
    workloads = {name: run.sized(GPU_WORKLOADS[name]) for name in chosen}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        programs = {
            (name, backend, count): pool.submit(
                compile_step, functools.partial(layers_step, workload, backend, count), workload
            )
            for (name, workload), backend, count in itertools.product(workloads.items(), backends, (1, run.layers))
        }
    for name, workload in workloads.items():
        arguments = jax.block_until_ready(workload.arguments())
        calls: dict[Any, Callable[[], Any]] = {
            key[1:]: functools.partial(program.result(), *arguments)
            for key, program in programs.items()
            if key[0] == name
        }
        baseline = gather_and_sdpa(workload, *arguments)
        us = run.microseconds(calls | {"torch": baseline})
        for backend in backends:
            layer_us = us[backend, run.layers] / run.layers
            run.record(
                workload=name,
                backend=backend,
                layer_us=layer_us,
                alone_us=us[backend, 1],
                torch_us=us["torch"],
                speed_up=us["torch"] / layer_us,
                kv_gb_per_s=workload.kv_bytes / layer_us / 1e3,
                tflop_per_s=workload.flops / layer_us / 1e6,
                difference_from_torch=check_agreement(calls[backend, run.layers]()[-1], baseline()),
            )


def check(run: Run) -> None:
    """What `jaxattn tune` checks. Nothing is stored."""
    for backend in run.backends("mosaic", "triton"):
        child.main("check", backend, [], functools.partial(run.record, backend=backend))


def sweep(run: Run) -> None:
    """The tiles that `jaxattn tune` tries."""
    for backend in run.backends("mosaic", "triton"):
        child.main("sweep", backend, [128], functools.partial(run.record, backend=backend))
