"""How many bytes and how much matrix work the kernels ask for, counted as they run in the interpreter."""

import dataclasses

import numpy as np
import pytest

from benchmarks.workloads import flops
from jaxattn.backends.target import Gpu
from jaxattn.offline.workloads import Workload
from tests.cases import BF16, E5M2, F32, Case
from tests.traffic import traffic_of

pytestmark = pytest.mark.mosaic

SMALL = Workload((), num_heads=8, num_kv_heads=2, head_dim=64)


@pytest.mark.parametrize(
    "changes",
    [
        {"groups": ((5, 1, 300),)},
        {"groups": ((1, 1, 4001),)},
        {"groups": ((1, 1, 2000), (7, 1, 17))},
        {"groups": ((3, 4, 300),)},
        {"groups": ((3, 4, 300),), "num_kv_heads": 1},
        {"groups": ((5, 1, 300),), "fp8": True},
        {"groups": ((3, 1, 3001),), "sliding_window": 1024},
    ],
    ids=["decode", "long", "skewed", "verify", "verify in groups of 8", "fp8", "window"],
)
def test_decode_requests_each_page_that_it_needs_once(changes):
    workload = dataclasses.replace(SMALL, **changes)
    behind = (workload.seq_lens - (workload.sliding_window or workload.seq_lens)) // 16
    page_bytes = 2 * 16 * workload.num_kv_heads * 64 * workload.cache_dtype.itemsize
    requested = traffic_of(workload, "mosaic-interpret")["load", "k"]
    assert requested == (workload.page_counts - behind).sum() * page_bytes
    assert requested <= 1.05 * workload.kv_bytes


def test_causal_prefill_at_4096_wastes_under_a_tenth_of_its_matrix_work():
    workload = dataclasses.replace(SMALL, groups=((1, 4096, 4096),), num_heads=4, num_kv_heads=1)
    assert 1 <= traffic_of(workload, "mosaic-interpret")["multiply", "wgmma"] / flops(workload) <= 1.10


def test_prefill_skips_the_blocks_behind_a_window():
    workload = dataclasses.replace(SMALL, groups=((1, 64, 8192),), sliding_window=1024)
    assert traffic_of(workload, "mosaic-interpret")["multiply", "wgmma"] / flops(workload) <= 1 + 128 / 1024


def test_decode_multiplies_eight_rows_and_not_sixty_four():
    workload = dataclasses.replace(SMALL, groups=((2, 1, 1024),))
    assert traffic_of(workload, "mosaic-interpret")["multiply", "wgmma"] / flops(workload) == 8 / 4


@pytest.mark.parametrize(("dim", "kv_dtype"), [(64, BF16), (256, E5M2)], ids=str)
def test_a_whole_h100_with_a_group_that_fills_no_tile(monkeypatch, dim, kv_dtype):
    monkeypatch.setattr("jaxattn.backends.interpret.backends.GPU", Gpu(90, 132))
    case = Case([(1, 5000), (40, 1500), (2, 30)], heads=7, kv_heads=1, dim=dim, kv_dtype=kv_dtype, tokens=50)
    case.check("mosaic-interpret", sinks=np.arange(7.0), out_dtype=F32)
