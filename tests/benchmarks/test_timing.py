"""Cold caches and device time, with a stand-in for CUPTI under JAX's own profiler."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.mosaic.gpu import profiler

from benchmarks.gpu_run import speed_up
from benchmarks.workloads import CASCADE, TREES
from jaxattn.offline.workloads import GPU_WORKLOADS, Workload
from jaxattn.tuning.layers import Layers, copies_needed
from jaxattn.tuning.timing import TimedStep, Timing, measure

pytestmark = pytest.mark.floor
L2_BYTES = 50 * 2**20


@pytest.fixture
def launches(monkeypatch):
    """What CUPTI would have seen since it was started: each kernel's name and milliseconds."""
    seen = []

    def stop(finalize):
        assert not finalize
        return list(seen)

    extension = types.SimpleNamespace(_cupti_init=seen.clear, _cupti_get_timings=stop)
    monkeypatch.setattr(profiler, "mosaic_gpu_lib", types.SimpleNamespace(_mosaic_gpu_ext=extension))
    return seen


def step_of(launches, kernels):
    """As with Torch's, its kernels have run only once its own `wait` has returned."""
    return TimedStep(lambda: kernels, 2, launches.extend)


def test_device_time_is_a_layers_share_of_each_kernel(launches):
    steps = {
        "ours": step_of(launches, [("schedule", 0.004), ("attend", 0.1), ("attend", 0.12)]),
        "theirs": step_of(launches, [("decode", 0.2)] * 2),
    }
    times = measure(steps, 3, profile=True)
    assert times["ours"].kernels == pytest.approx({"schedule": 2, "attend": 110})
    assert (times["ours"].us, times["theirs"].us) == pytest.approx((112, 200)) and times["ours"].clock == "device"


def test_if_the_profiler_misses_one_side_neither_uses_it(launches):
    steps = {"ours": step_of(launches, [("attend", 0.1)] * 2), "theirs": step_of(launches, [("decode", 0.2)])}
    with pytest.warns(RuntimeWarning, match="saw 1 kernels in a step of 2 layers"):
        times = measure(steps, 3, profile=True)
    assert [(each.clock, each.us) for each in times.values()] == [("wall", each.elapsed_us) for each in times.values()]


def test_a_speed_up_is_over_the_best_rival_by_the_clock_that_favours_it():
    ours, slow = Timing(100, {"a": 80}), Timing(300, {"b": 300})
    assert speed_up(ours, [slow, Timing(110, {"overlapping": 160})]) == 1.1
    assert speed_up(ours, [slow, Timing(200, {"with long gaps": 96})]) == 1.2
    assert speed_up(ours, [Timing(110)]) == 1.1


@pytest.mark.parametrize("workload", [*GPU_WORKLOADS.values(), *TREES.values(), CASCADE])
def test_a_workload_reads_several_times_l2_before_it_reads_anything_again(workload):
    repeated_keys = (workload.page_counts.sum() - workload.num_pages) * workload.page_size
    kv_bytes = workload.kv_bytes - repeated_keys * 2 * 8 * 128 * 2
    copies = Layers(workload, 32).num_copies
    assert 32 % copies == 0 and copies * (kv_bytes + workload.query_lens.sum() * 32 * 128 * 2) > 5 * L2_BYTES
    assert copies == 1 or copies * kv_bytes < 2**30


def test_the_smallest_quantised_weights_get_a_copy_for_each_layer():
    assert copies_needed(4096 * 4096 // 2, 32) == 32 and copies_needed(4096 * 4096, 32) == 16


def test_layers_read_separate_copies_in_turn():
    layers = Layers(dataclasses.replace(Workload(((1, 1, 9),)).shrunk(), head_dim=16), 4)
    copies, batch = layers.arguments()
    assert len({x.unsafe_buffer_pointer() for q, cache in copies for x in (q, cache.data)}) == 8
    numbered = [(jnp.full_like(q, number), cache) for number, (q, cache) in enumerate(copies)]
    outs = layers.compile(lambda q, cache, batch: q[0, 0, 0])(numbered, batch)
    assert jax.device_get(outs) == [0, 1, 2, 3]
