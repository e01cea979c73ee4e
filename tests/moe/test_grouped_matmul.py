"""`moe.grouped_matmul` on every backend, against float64 and `lax.ragged_dot`."""

import functools

import jax
import numpy as np
import pytest

from jaxattn import moe
from tests.moe.cases import BF16, F16, F32, check_grouped

pytestmark = pytest.mark.experts


@pytest.mark.floor
def test_the_worked_example(backend):
    x, w = np.arange(1, 11, dtype=F32).reshape(5, 2), np.array([1, 10, 100], F32)[:, None, None] * np.eye(2, dtype=F32)
    got = moe.grouped_matmul(x, w, [1, 0, 3], backend=backend)
    assert got.tolist() == [[1, 2], [300, 400], [500, 600], [700, 800], [0, 0]]
    assert got.tolist() == jax.lax.ragged_dot(x, w, np.array([1, 0, 3], np.int32)).tolist()


@pytest.mark.parametrize(
    ("kind", "dtype", "transposed", "out_dtype"),
    [
        (BF16, BF16, False, None),
        (F16, F16, False, F32),
        (F32, F32, False, BF16),
        (BF16, BF16, True, F32),
        ("fp8 per tensor", BF16, True, F32),
        ("fp8 blocks", BF16, True, F32),
        ("mxfp4 128x4", BF16, True, F32),
    ],
    ids=str,
)
def test_uneven_groups(backend, kind, dtype, transposed, out_dtype):
    shape = {"rows": 170, "width": 150, "depth": 1088 if transposed else 277}
    check_grouped(backend, kind, dtype, [0, 1, 131, 0, 2, 17, 0], **shape, transposed=transposed, out_dtype=out_dtype)


def test_traced_sizes_that_are_negative_or_too_large_do_no_damage(backend):
    x, w = np.ones((6, 16), F32), np.arange(1, 5, dtype=F32)[:, None, None] * np.ones((16, 1), F32)
    run = jax.jit(functools.partial(moe.grouped_matmul, backend=backend))
    assert run(x, w, np.array([2, -5, 2**31 - 1, 2**31 - 1], np.int32)).ravel().tolist() == [16, 16, 48, 48, 48, 48]
    assert not run(x, w, np.zeros(4, np.int32)).any()
