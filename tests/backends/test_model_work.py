"""What MLA, chunks and heads of 192 ask of a GPU, counted as the kernels run in the interpreters."""

import dataclasses

import pytest

from benchmarks.workloads import chunks_alone, flops
from jaxattn.offline.workloads import MODEL_WORKLOADS, Workload
from tests.traffic import total, traffic_of

INTERPRETERS = [
    pytest.param("triton-interpret", marks=pytest.mark.long),
    pytest.param("mosaic-interpret", marks=pytest.mark.mosaic),
]
KEYS_AND_VALUES = ("K", "KTail", "V", "VTail", "k", "v")  # the kernels' arguments


def cache_bytes(traffic):
    return sum(traffic["load", name] for name in KEYS_AND_VALUES)


@pytest.mark.parametrize("kernels", INTERPRETERS)
def test_mla_decode_of_16_heads_reads_each_key_once_and_little_else(kernels):
    """With about as many requests for each SM as the full workload has on an H100."""
    workload = dataclasses.replace(MODEL_WORKLOADS["mla-16"], groups=((2, 1, 4096),))
    traffic = traffic_of(workload, kernels)
    assert cache_bytes(traffic) == workload.kv_bytes
    assert total(traffic, "load") <= 1.05 * workload.kv_bytes


@pytest.mark.parametrize("queries", [1, 64], ids=["decode", "prefill"])
@pytest.mark.parametrize("kernels", INTERPRETERS)
def test_a_chunk_of_1024_in_32768_keys_costs_what_it_would_alone(kernels, queries):
    workload = Workload(((1, queries, 32768),), num_heads=2, num_kv_heads=1, head_dim=64, chunk=1024)
    chunked, alone = traffic_of(workload, kernels), traffic_of(chunks_alone(workload), kernels)
    assert cache_bytes(chunked) == cache_bytes(alone) == workload.kv_bytes
    assert total(chunked, "multiply") == total(alone, "multiply") > 0


@pytest.mark.parametrize("queries", [1, 8], ids=["narrow tile", "wide tile"])
@pytest.mark.parametrize("kernels", INTERPRETERS)
def test_keys_of_192_are_not_padded_to_256(kernels, queries):
    """The rows and the keys fill their tiles, so only padded columns could add work."""
    workload = Workload(((1, queries, 256),), num_heads=16, num_kv_heads=1, head_dim=192, v_head_dim=128)
    traffic = traffic_of(workload, kernels)
    assert total(traffic, "multiply") == queries * flops(dataclasses.replace(workload, groups=((1, 1, 256),)))
    assert cache_bytes(traffic) == workload.kv_bytes
