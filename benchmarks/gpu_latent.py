"""The stage of `benchmarks.gpu_check` that times MLA decode, beside FlashInfer's MLA wrapper and FlashMLA's rates."""

import functools
import importlib.metadata
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import jax
import numpy as np
import torch

import jaxattn as ja
from benchmarks.gpu_run import Run, fields_of, speed_up
from benchmarks.gpu_stages import as_a_graph, compiled_in_batches, wait_for_torch
from benchmarks.torch_baseline import check_agreement
from benchmarks.workloads import flops
from jaxattn.backends.target import current_target
from jaxattn.bridge import to_torch
from jaxattn.offline.workloads import MODEL_WORKLOADS, Workload
from jaxattn.tuning.layers import Layers
from jaxattn.tuning.timing import TimedStep, Timing

# What FlashMLA publishes for an H800. Memory limits the first workload, and the tensor cores the second.
AIMS = {"mla-16": ("tb_per_s", 3.0), "mla-128": ("tflop_per_s", 660.0)}
_ROUTES = ("fa3", "fa2")
_WORKSPACE_BYTES = 128 * 2**20


def timings(run: Run) -> None:
    """One call's share of a step of many layers. Ours includes its schedule, and FlashInfer's leaves out its plan."""
    names = ["mla-16"] if run.dry else list(AIMS)
    for name, layers, program in compiled_in_batches(run, names):
        with run.attempt(name):
            _compare(run, name, layers, program.result())


def build(pool: Executor) -> None:
    """Have FlashInfer build its kernels, which it keeps. An error is left for `timings` to meet again."""
    for route in _ROUTES:
        pool.submit(_planned, route, MODEL_WORKLOADS["mla-16"].shrunk())


def rates(workload: Workload, timing: Timing) -> dict[str, float]:
    """The bytes are those of the cache alone, without the queries and the output."""
    return {"tb_per_s": workload.kv_bytes / timing.us / 1e6, "tflop_per_s": flops(workload) / timing.us / 1e6}


def plan_arguments(workload: Workload) -> dict[str, Any]:
    """For `BatchMLAPagedAttentionWrapper.plan`. Decode needs no mask."""
    from flashinfer.mla import MLAPlanMetadata

    tables = (
        np.cumsum([0, *workload.query_lens]),
        np.cumsum([0, *workload.page_counts]),
        np.concatenate(workload.page_lists()),
        workload.seq_lens,
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return {
        "metadata": MLAPlanMetadata.csr(*(torch.tensor(x, dtype=torch.int32, device=device) for x in tables)),
        "num_heads": workload.num_heads,
        "head_dim_ckv": workload.value_dim,
        "head_dim_kpe": workload.head_dim - workload.value_dim,
        "page_size": workload.page_size,
        "causal": False,
        "sm_scale": workload.options["scale"],
        "q_data_type": torch.bfloat16,
        "kv_data_type": torch.bfloat16,
        "query_layout": "split",
        "kv_cache_layout": "packed",
    }


def run_arguments(q: tuple[jax.Array, jax.Array], cache: ja.LatentCache) -> dict[str, Any]:
    """For the wrapper's `run`, on the same memory."""
    (pool,) = jax.tree.leaves(cache.data)
    return {"query": tuple(map(to_torch, q)), "kv_cache": to_torch(pool)}


def stand_in(plan: dict[str, Any], *, query: Any, kv_cache: torch.Tensor, out: torch.Tensor) -> None:
    """What the wrapper computes from these arguments, in plain Torch."""
    tables = plan["metadata"]
    for request, q in enumerate(torch.cat(query, dim=-1).float()):
        pages = tables.kv_indices[tables.kv_indptr[request] : tables.kv_indptr[request + 1]]
        keys = kv_cache[pages].flatten(0, 1)[: tables.kv_len_arr[request]].float()
        out[request] = (q @ keys.T * plan["sm_scale"]).softmax(-1) @ keys[:, : plan["head_dim_ckv"]]


def _compare(run: Run, name: str, layers: Layers, program: jax.stages.Compiled) -> None:
    workload = layers.workload
    copies, batch = layers.arguments()
    ours = TimedStep(functools.partial(program, copies, batch), layers.count)
    inputs = [run_arguments(q, cache) for q, cache in copies]
    outs = [torch.empty_like(inputs[0]["query"][0]) for _ in range(layers.count)]
    got = jax.device_get(ours.run()[-1])
    stand_in(plan_arguments(workload), **inputs[-1], out=outs[-1])
    difference = check_agreement(got, outs[-1])

    theirs, refused = {}, {}
    for route in _ROUTES[:1] if run.dry else _ROUTES:
        try:
            step = _peer(run, route, workload, inputs, outs)
            outs[-1].fill_(torch.nan)
            check_agreement(got, step.run()[-1], "FlashInfer")
            theirs[route] = step
        except Exception as error:  # such as FA3 on a GPU other than a Hopper
            refused[route] = f"{type(error).__name__}: {error}"[-2000:]
    times = run.measure({"ours": ours} | theirs)
    timing = times.pop("ours")
    rate, aim = AIMS[name]
    found = rates(workload, timing)
    run.record(
        workload=name,
        peer="plain Torch" if run.dry else f"FlashInfer {importlib.metadata.version('flashinfer-python')}",
        device=current_target().name,
        **fields_of(timing),
        **found,
        aim={rate: aim},
        aim_met=None if run.small else found[rate] >= aim,
        difference_from_torch=difference,
        speed_up=speed_up(timing, list(times.values())) if times else None,
        peers={route: fields_of(each) | rates(workload, each) for route, each in times.items()},
        refused=refused,
    )
    if not theirs:
        raise AssertionError(f"none of FlashInfer's routes ran and gave our result: {refused}")


def _peer(
    run: Run, route: str, workload: Workload, inputs: Sequence[dict[str, Any]], outs: list[torch.Tensor]
) -> TimedStep:
    launch = functools.partial(stand_in, plan_arguments(workload)) if run.dry else _planned(route, workload)

    def step() -> list[torch.Tensor]:
        for arguments, out in zip(itertools.cycle(inputs), outs):
            launch(**arguments, out=out)
        return outs

    return TimedStep(step, len(outs), wait_for_torch) if run.dry else as_a_graph(step, len(outs))


def _planned(route: str, workload: Workload) -> Callable[..., Any]:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
    wrapper = BatchMLAPagedAttentionWrapper(workspace, backend=route)
    wrapper.plan(**plan_arguments(workload))
    torch.cuda.synchronize()  # the plan travels from pinned memory that is freed with the wrapper
    return wrapper.run
