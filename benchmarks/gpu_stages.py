"""The stages of `benchmarks.gpu_check` that launch our attention, and time it beside Torch's."""

import functools
import importlib.metadata
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.gpu_run import Run, fields_of, speed_up
from benchmarks.torch_baseline import check_agreement, gather_and_sdpa
from benchmarks.workloads import flops
from jaxattn.backends.target import current_target
from jaxattn.offline.workloads import ALL_WORKLOADS, GPU_WORKLOADS, Workload
from jaxattn.tuning.layers import Layers
from jaxattn.tuning.timing import TimedStep, kernel_times

_COMPILED_TOGETHER = 3


def launch(run: Run) -> None:
    """Each kernel starts at all, and gives the answer that Torch gives on the CPU."""
    versions = {name: importlib.metadata.version(name) for name in ("jax", "triton", "torch")}
    run.record(device=current_target().name, platform=jax.devices()[0].client.platform_version, **versions)
    for groups in ((2, 1, 1000),), ((2, 1, 1000), (1, 100, 300)):  # decode alone, and then with prefill
        workload = run.sized(Workload(groups))
        q, cache, batch = workload.arguments()
        out, cache = jax.jit(functools.partial(workload.step, backend=run.backend), donate_argnums=1)(q, cache, batch)
        np.testing.assert_array_equal(cache.read(batch.slots(len(q), cache.page_size))[1], q[:, : cache.num_kv_heads])
        difference = check_agreement(out, gather_and_sdpa(workload, *_on_the_cpu((q, cache, batch)))())
        run.record(groups=groups, difference_from_torch=difference)


def profiler(run: Run) -> None:
    """The profiler sees JAX's kernels and Torch's, in CUDA graphs. A crash here costs no other result."""
    x = torch.ones(2**20, device="cuda")
    in_jax = jax.jit(lambda x: functools.reduce(lambda x, _: jax.lax.optimization_barrier(jnp.sin(x)), range(8), x))
    steps = {
        "jax": TimedStep(functools.partial(in_jax, jnp.ones(2**20)), 8),
        "torch": as_a_graph(lambda: [x.sin() for _ in range(8)], 8),
    }
    for name, step in [*steps.items(), *steps.items()]:
        run.record(framework=name, kernels=kernel_times(step))


def timings(run: Run) -> None:
    """One call's share of a step of many layers, schedule included."""
    with run.attempt("the copy"):
        block = jax.random.bits(jax.random.key(0), (2**8 if run.small else 2**28,))
        timing = run.measure({"copy": TimedStep(functools.partial(jax.jit(jnp.invert), block), 1)})["copy"]
        run.record(copy_gb_per_s=2 * block.nbytes / timing.us / 1e3, clock=timing.clock)
        del block
    names = ["mixed", "fp8"] if run.dry else list(GPU_WORKLOADS)
    for name, layers, program in compiled_in_batches(run, names):
        with run.attempt(name):
            _time(run, name, layers, program.result())


def _time(run: Run, name: str, layers: Layers, program: jax.stages.Compiled) -> None:
    workload = layers.workload
    copies, batch = layers.arguments()
    ours = TimedStep(functools.partial(program, copies, batch), layers.count)
    timing = run.measure({name: ours})[name]
    rates = {"kv_gb_per_s": workload.kv_bytes / timing.us / 1e3, "tflop_per_s": flops(workload) / timing.us / 1e6}
    if run.emulated:
        copies, batch = _on_the_cpu((copies, batch))
    baselines = [gather_and_sdpa(workload, q, cache, batch) for q, cache in copies]
    difference = None
    try:
        difference = check_agreement(ours.run()[-1], baselines[0]())
    finally:  # even a wrong kernel's time is worth knowing
        found = fields_of(timing) | rates | {"difference_from_torch": difference, "kernels": timing.kernels}
        run.record(workload=name, verified=difference is not None, **found)
    theirs = run.measure({name: TimedStep(lambda: [each() for each in baselines], len(baselines), wait_for_torch)})[
        name
    ]
    run.record(workload=name, torch=fields_of(theirs), speed_up=speed_up(timing, [theirs]))


def compiled_in_batches(run: Run, names: Sequence[str]) -> Iterator[tuple[str, Layers, Future[jax.stages.Compiled]]]:
    """A few workloads compile together, and none while the caller is timing."""
    for some in itertools.batched(names, _COMPILED_TOGETHER):
        ready = []
        with ThreadPoolExecutor() as pool:
            for name in some:
                layers = Layers(run.sized(ALL_WORKLOADS[name]), run.layers)
                attend = functools.partial(layers.workload.attend, backend=run.backend)
                ready.append((name, layers, pool.submit(layers.compile, attend)))
        yield from ready


def wait_for_torch(outs: list[torch.Tensor]) -> None:
    if outs[-1].is_cuda:
        torch.cuda.synchronize()


def as_a_graph(step: Callable[[], list[torch.Tensor]], layers: int) -> TimedStep:
    """As an engine would run it, so that Python's overhead does not count against a peer."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # FlashInfer builds its kernels now, and keeps a workspace for each stream
        step()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outs = step()

    def replay(captured: object = step) -> list[torch.Tensor]:  # the graph reads buffers that `step` keeps alive
        graph.replay()
        return outs

    return TimedStep(replay, layers, wait_for_torch)


def _on_the_cpu(arrays: Any) -> Any:
    return jax.device_put(jax.device_get(arrays), jax.devices("cpu")[0])
