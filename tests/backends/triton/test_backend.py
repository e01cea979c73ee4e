"""What the conformance suite's small H100 does not reach: other GPUs' tiles and conversions, and many workers."""

import numpy as np
import pytest

import jaxattn as ja
from jaxattn.backends.target import Gpu
from tests.cases import BF16, E4M3, F32, Case


@pytest.mark.parametrize(
    ("gpu", "kv_dtype"), [(Gpu(80, 4), E4M3), (Gpu(89, 4), BF16), (Gpu(90, 132), BF16)], ids=["sm_80", "sm_89", "sm_90"]
)
@pytest.mark.long
def test_other_gpus(monkeypatch, gpu, kv_dtype):
    monkeypatch.setattr("jaxattn.backends.interpret.backends.GPU", gpu)
    case = Case([(1, 5000), (40, 1500), (2, 30)], heads=4, kv_heads=1, kv_dtype=kv_dtype, tokens=50)
    case.check("triton-interpret", sinks=np.arange(4.0))


@pytest.mark.floor
def test_ampere_reads_every_e4m3_byte_exactly(monkeypatch):
    monkeypatch.setattr("jaxattn.backends.interpret.backends.GPU", Gpu(80, 1))
    v = np.arange(256, dtype=np.uint8).view(E4M3).reshape(1, 1, 256)
    q = np.zeros(v.shape, F32)
    out = ja.varlen_attention(q, q.astype(E4M3), v, [0, 1], [0, 1], backend="triton-interpret")
    np.testing.assert_array_equal(out, v.astype(F32))
