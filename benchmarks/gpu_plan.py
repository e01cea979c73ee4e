"""What `benchmarks.gpu_check` runs, in which order, and for how long."""

import dataclasses
from collections.abc import Sequence

from jaxattn.tuning.process import GRACE

COMMAND_SECONDS = 580  # what is left of 10 minutes after Python has started


@dataclasses.dataclass(frozen=True)
class Task:
    """One process. Each backend gets its own, because a hang or a bad address ends all of a process's work on a GPU."""

    stage: str
    function: str  # in `benchmarks`, as "module.name"
    backend: str | None
    seconds: float
    needs_torch_on_gpu: bool = False


# The most valuable come first.
GROUPS = {
    "kernels": [
        Task("launch", "gpu_stages.launch", "triton", 90),  # it also reads JAX, Triton and Torch from a cold disk
        Task("mosaic_launch", "gpu_stages.launch", "mosaic", 35),
        Task("profiler", "gpu_stages.profiler", None, 20),
        Task("conformance", "gpu_tests.conformance", "triton", 105),
        Task("mosaic_conformance", "gpu_tests.conformance", "mosaic", 120),
        Task("timings", "gpu_stages.timings", "triton", 100),
        Task("timings", "gpu_stages.timings", "mosaic", 110),
    ],
    "flashinfer": [
        # The first builds FlashInfer's kernels, those for MLA too.
        Task("flashinfer_timings", "gpu_flashinfer.timings", "mosaic", 305, needs_torch_on_gpu=True),
        Task("flashinfer_timings", "gpu_flashinfer.timings", "triton", 75, needs_torch_on_gpu=True),
        Task("mla", "gpu_latent.timings", "mosaic", 30, needs_torch_on_gpu=True),
        Task("mla", "gpu_latent.timings", "triton", 28, needs_torch_on_gpu=True),
    ],
    "drafts": [
        Task("cascade", "gpu_drafts.cascade", "triton", 30),
        Task("cascade", "gpu_drafts.cascade", "mosaic", 30),
        Task("trees", "gpu_drafts.trees", "triton", 35),
        Task("trees", "gpu_drafts.trees", "mosaic", 35),
    ],
    "bridge": [
        Task("bridge", "gpu_tests.bridge", None, 70, needs_torch_on_gpu=True),
        Task("flashinfer_parity", "gpu_tests.flashinfer_parity", None, 90, needs_torch_on_gpu=True),
    ],
    "moe": [
        Task("moe_conformance", "gpu_tests.moe_conformance", "triton", 45),
        Task("moe", "gpu_moe.timings", "triton", 65, needs_torch_on_gpu=True),
        Task("moe_parity", "gpu_tests.moe_parity", None, 30, needs_torch_on_gpu=True),
    ],
    "quant": [
        Task("quant", "gpu_quant.quant", None, 45, needs_torch_on_gpu=True),
        Task("quant_flashinfer", "gpu_quant.quant_flashinfer", None, 45, needs_torch_on_gpu=True),
    ],
    "tune": [
        Task("check", "gpu_tune.check", "mosaic", 45),
        Task("check", "gpu_tune.check", "triton", 45),
        Task("sweep", "gpu_tune.sweep", "mosaic", 25),
        Task("sweep", "gpu_tune.sweep", "triton", 25),
    ],
}
TASKS = [task for group in GROUPS.values() for task in group]
STAGES = list(dict.fromkeys(task.stage for task in TASKS))


def of_groups(names: Sequence[str]) -> list[Task]:
    return TASKS if "all" in names else [task for name in names for task in GROUPS[name]]


def of_stages(names: Sequence[str]) -> list[Task]:
    return [task for name in names for task in TASKS if task.stage == name]


def deadlines(tasks: Sequence[Task]) -> list[float]:
    """The seconds from the start at which each task is interrupted, so what one leaves over passes to the next.

    Tasks that do not fill a command share the rest of it.
    """
    stretch = max(1.0, COMMAND_SECONDS / sum(task.seconds for task in tasks))
    found, end = [], 0.0
    for task in tasks:
        end += task.seconds * stretch
        found.append(end - GRACE)
    return found
