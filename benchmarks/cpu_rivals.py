"""Time one workload on jaxattn, Torch and OpenVINO, beside the machine's limits, in one interleaved run."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
import torch

import jaxattn as ja
from benchmarks import cpu_limits, openvino_baseline
from benchmarks.cpu_targets import COMPUTE_BOUND, Times
from benchmarks.cpu_timing import Call, cold_medians, fastest
from benchmarks.torch_baseline import check_agreement, gather_and_sdpa
from benchmarks.workloads import CPU_WORKLOADS, flops
from jaxattn.offline.workloads import Workload


def ours(workload: Workload, *arguments: object, backend: ja.BackendName = "auto") -> Callable[[], jax.Array]:
    attend = jax.jit(functools.partial(workload.attend, backend=backend))
    return lambda: attend(*arguments).block_until_ready()


def measure(name: str, dtype: str, rounds: int | None) -> tuple[Times, list[str]]:
    """The times, and notes on the forms in which the rivals were fastest."""
    workload = dataclasses.replace(CPU_WORKLOADS[name], dtype=dtype)
    q, cache, batch = workload.arguments()
    default, xla = ours(workload, q, cache, batch), ours(workload, q, cache, batch, backend="xla")
    baseline = gather_and_sdpa(workload, q, cache, batch)
    output, expected = default(), baseline()
    check_agreement(output, expected)
    check_agreement(xla(), expected)
    calls: dict[str, Call] = {"default": default, "xla": xla, "torch": baseline}
    notes = []

    if openvino_baseline.version() and not workload.fp8:
        peers = openvino_baseline.paged_attention(workload, q, cache)
        form = fastest(peers, trials=1 if name in COMPUTE_BOUND else 3)
        check_agreement(output, torch.from_numpy(peers[form]().astype(np.float32)).to(expected.dtype), "OpenVINO")
        calls["peer"] = peers[form]
        notes.append(f"OpenVINO with {form}")

    reads = cpu_limits.reads(cpu_limits.needed_bytes(workload))
    calls["read"] = reads[fastest(reads, trials=3)]

    if name in COMPUTE_BOUND:
        products = cpu_limits.matrix_products(dtype)
        product = fastest(products, trials=2)
        calls["matrix"] = products[product]
        calls["matrix"]()

    seconds = cold_medians(calls, rounds)
    if name in COMPUTE_BOUND:
        rate = cpu_limits.MATRIX_FLOPS / seconds["matrix"]
        seconds["matrix"] = flops(workload) / rate
        notes.append(f"XLA multiplies {product} at {rate / 1e9:.0f} GFLOP/s")
    return Times(name, dtype, **seconds), notes
