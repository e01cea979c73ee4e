"""The kernels as machine code, and the arguments with which jaxlib would launch them."""

import dataclasses
import functools
import re
from unittest import mock

import jax
import numpy as np
import pytest
from jaxlib import gpu_triton

import jaxattn as ja
from jaxattn import offline
from jaxattn.backends.triton import cuda
from jaxattn.offline.machine_code import assemble
from jaxattn.offline.workloads import GPU_WORKLOADS
from tests.cases import BF16, F32

pytestmark = pytest.mark.machine_code

MIXED = GPU_WORKLOADS["mixed"]
floor = functools.partial(pytest.param, marks=pytest.mark.floor)


def launches(arch, step, *shapes):
    """What tracing a step launches, as (launch, binary, jaxlib's parameters)."""
    seen = []
    real_run, real_call = cuda.run, gpu_triton.TritonKernelCall

    def run(launch, gpu):
        with mock.patch.object(gpu_triton, "TritonKernelCall", side_effect=real_call) as call:
            results = real_run(launch, gpu)
        seen.append((launch, cuda.compile_launch(launch, gpu), call.call_args.args[-1]))
        return results

    jax.clear_caches()
    with jax.default_device(offline.describe_gpu(arch)), mock.patch.object(cuda, "run", run):
        jax.eval_shape(step, *shapes)
    assert seen
    return seen


@pytest.mark.parametrize("arch", [floor("sm_80"), "sm_89", floor("sm_90"), "sm_100", "sm_120"])
def test_workloads_compile_without_spills_to_tensor_cores_and_wide_loads(arch):
    binaries = {binary for w in GPU_WORKLOADS.values() for _, binary, _ in launches(arch, w.step, *w.shapes())}
    paged = max(binary.shared_bytes for binary in binaries)
    q, k, starts = np.zeros((256, 32, 128), BF16), np.zeros((256, 8, 128), BF16), np.zeros(3, np.int32)
    binaries |= {binary for _, binary, _ in launches(arch, ja.varlen_attention, q, k, k, starts, starts)}
    assert max(binary.shared_bytes for binary in binaries) == paged, "unpaged keys got a deeper pipeline"
    assert {binary.name for binary in binaries} == {
        f"{job}_kernel" for job in ("write", "schedule", "attention", "merge")
    }
    for binary in binaries:
        kernel = assemble(binary.name, binary.ptx, binary.num_warps, binary.shared_bytes)
        assert (kernel.spill_bytes, kernel.warnings) == (0, ()), kernel
        assert kernel.wide_loads or binary.name == "schedule_kernel", kernel  # which moves only a few integers
        if binary.name == "attention_kernel":
            assert kernel.tensor_core_instructions and kernel.main_loop["LDGSTS"], kernel
            assert "LDG" not in kernel.main_loop, "a load in the main loop is not pipelined"


@pytest.mark.floor
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90"])
def test_the_ptx_is_old_enough_for_the_ptxas_of_cuda_12_4(arch):
    """jaxlib prefers a ptxas on the PATH to its wheel's, and that refuses PTX of a later version than its own."""
    for _, binary, _ in launches(arch, MIXED.step, *MIXED.shapes()):
        assert tuple(map(int, re.search(r"\.version (\d+)\.(\d+)", binary.ptx).groups())) <= (8, 4)


@pytest.mark.floor
def test_jaxlib_passes_the_parameters_that_the_ptx_declares():
    for launch, binary, parameters in launches("sm_90", MIXED.step, *MIXED.shapes()):
        entry = re.search(r"\.entry \w+\((.*?)\)", binary.ptx, re.DOTALL)[1]
        declared = [int(bits) for bits in re.findall(r"\.param \.[ubs](\d+)", entry)]
        passed = [64] * len(launch.pointers) + [8 * x.itemsize for x in launch.scalars.values()]
        assert len(parameters) == len(passed)
        assert declared == [*passed, 64, 64], "Triton's calling convention has changed"
        # jaxlib takes its pointers from the operands and then the results.
        assert [*launch.operands, *launch.results][: len(launch.pointers)] == list(launch.pointers)


@pytest.mark.parametrize(
    ("arch", "changes"),
    [
        floor("sm_89", {"head_dim": 256, "dtype": F32, "num_heads": 512}),
        ("sm_80", {"head_dim": 72, "page_size": 3, "fp8": True, "dtype": np.float16}),
    ],
)
def test_unusual_shapes_with_every_option_compile_and_fit(arch, changes):
    workload = dataclasses.replace(MIXED, **changes)
    per_head = np.ones(workload.num_heads)
    options = {"soft_cap": 30.0, "window": (99, 9), "alibi_slopes": per_head, "sinks": per_head, "return_lse": True}
    with mock.patch.object(type(workload), "options", options | {"q_scale": 2.0, "causal": False}):
        for _, binary, _ in launches(arch, workload.step, *workload.shapes()):
            assert assemble(binary.name, binary.ptx, binary.num_warps, binary.shared_bytes).registers <= 255
