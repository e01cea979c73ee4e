"""The attention of particular models, compiled for an H100 and replayed over its SMs."""

import functools

import pytest

from benchmarks.workloads import chunks_alone
from jaxattn import offline
from jaxattn.offline.replay import launch_loads, problem_of
from jaxattn.offline.workloads import MODEL_WORKLOADS

on_both_backends = pytest.mark.parametrize("kernels", ["triton", "mosaic"])
ATTENTION = {"triton": "attention", "mosaic": "mosaic"}  # how the names of the attention kernels begin


@pytest.mark.machine_code
@on_both_backends
@pytest.mark.parametrize("name", ["mla-16", pytest.param("mla-128", marks=pytest.mark.floor)])
def test_mla_decode_has_tensor_cores_no_spills_and_no_copy_of_the_cache(name, kernels):
    workload = MODEL_WORKLOADS[name]
    q, cache, batch = workload.shapes()
    report = offline.report(functools.partial(workload.step, backend=kernels), q, cache, batch, donate_argnums=1)
    attention = [kernel for kernel in report.kernels if kernel.name.startswith(ATTENTION[kernels])]
    assert attention and all(kernel.tensor_core_instructions for kernel in attention)
    assert [(kernel.spill_bytes, kernel.warnings) for kernel in report.kernels] == [(0, ())] * len(report.kernels)
    assert report.aliased_bytes >= workload.kv_bytes and report.uncaptured == ()
    assert report.temp_bytes < workload.kv_bytes / 8


@pytest.mark.machine_code
@on_both_backends
@pytest.mark.parametrize("name", ["mla-prefill", "unabsorbed", "local-prefill"])
def test_the_prefills_main_loops_have_tensor_cores_and_no_spills(name, kernels):
    """Triton's wide tile with ranges keeps one address in local memory, outside its main loop."""
    workload = MODEL_WORKLOADS[name]
    report = offline.report(functools.partial(workload.attend, backend=kernels), *workload.shapes())
    narrow, wide = [kernel for kernel in report.kernels if kernel.name.startswith(ATTENTION[kernels])]
    assert narrow.main_loop and wide.main_loop and not wide.main_loop.keys() & {"LDL", "STL"}
    assert narrow.spill_bytes == 0 and wide.spill_bytes <= (8 if (name, kernels) == ("local-prefill", "triton") else 0)


@on_both_backends
@pytest.mark.parametrize("name", MODEL_WORKLOADS)
def test_no_sm_has_a_tenth_more_than_the_mean(name, kernels):
    workload = MODEL_WORKLOADS[name]
    assert 1 <= offline.balance(*workload.shapes(), backend=kernels, **workload.options) <= 1.10


@on_both_backends
@pytest.mark.parametrize("name", ["local-decode", "local-prefill"])
def test_chunks_are_scheduled_as_if_each_were_a_request(name, kernels):
    def load(workload):
        problem = problem_of(*workload.shapes(), **workload.options)
        return sum(loads.sum() for loads in launch_loads(problem, "sm_90", kernels))

    workload = MODEL_WORKLOADS[name]
    assert load(workload) == pytest.approx(load(chunks_alone(workload)), rel=0.01)


def test_the_replay_of_a_latent_cache_wants_both_queries():
    (q_latent, _), cache, batch = MODEL_WORKLOADS["mla-16"].shapes()
    with pytest.raises(TypeError, match=r"q must be a pair \(q_latent, q_rope\)"):
        offline.balance(q_latent, cache, batch, scale=1.0)
