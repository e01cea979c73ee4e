"""The rivals beside which MLA is timed compute what we do, and the rates count the right work."""

import dataclasses
import inspect

import jax
import pytest
import torch

from benchmarks import gpu_latent
from benchmarks.torch_baseline import latent_decode
from benchmarks.workloads import chunks_alone, flops
from jaxattn.offline.workloads import MODEL_WORKLOADS, LatentWorkload, Workload
from jaxattn.tuning.timing import Timing
from tests import peers  # noqa: F401  (it keeps FlashInfer from downloading)
from tests.cases import BF16, F32, TOLERANCE, assert_close
from tests.torch_cases import array

SMALL = LatentWorkload(((3, 1, 37),), num_heads=4)


def ours(workload, *arguments):
    return jax.device_get(workload.attend(*arguments, backend="xla")).astype(float)


def test_each_form_of_the_torch_baseline_gives_our_result():
    workload = dataclasses.replace(SMALL, dtype=F32)
    arguments = workload.arguments()
    want = ours(workload, *arguments)
    for form in latent_decode(workload, *arguments).values():
        assert_close(array(form()), want, TOLERANCE[F32])


@pytest.mark.floor
@pytest.mark.long
def test_flashinfers_arguments_fit_its_wrapper_and_give_our_result():
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    q, cache, batch = SMALL.arguments()
    plan, run = gpu_latent.plan_arguments(SMALL), gpu_latent.run_arguments(q, cache)
    out = torch.full_like(run["query"][0], torch.nan)
    inspect.signature(BatchMLAPagedAttentionWrapper.plan).bind(None, **plan)
    inspect.signature(BatchMLAPagedAttentionWrapper.run).bind(None, **run, out=out)
    gpu_latent.stand_in(plan, **run, out=out)
    assert_close(array(out), ours(SMALL, q, cache, batch), TOLERANCE[BF16])


def test_the_rates_count_1152_bytes_for_a_key_and_2176_flops_for_a_head_and_a_key():
    keys, one_second = 64 * 4096, Timing(elapsed_us=1e6)
    rates = gpu_latent.rates(MODEL_WORKLOADS["mla-128"], one_second)
    assert rates == pytest.approx({"tb_per_s": keys * 1152 / 1e12, "tflop_per_s": keys * 128 * 2176 / 1e12})


def test_chunks_alone_are_the_same_work():
    workload = Workload(((2, 4, 6), (1, 1, 9)), chunk=4)
    alone = chunks_alone(workload)
    assert alone.groups == ((2, 2, 4), (2, 2, 2), (1, 1, 1))
    assert (flops(alone), alone.kv_bytes) == (flops(workload), workload.kv_bytes)
