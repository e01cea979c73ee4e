"""The interpreter's own checks, and what it shows about the kernels' memory traffic."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton
import triton.language as tl

from jaxattn.backends.interpret import triton as interpreter
from jaxattn.backends.triton.launch import Launch
from jaxattn.offline.workloads import Workload
from tests.cases import BF16, bits
from tests.traffic import count_traffic, traffic_of


@triton.jit
def square_kernel(X, Out, shift, STEP: tl.constexpr):
    index = tl.program_id(0) * STEP + tl.arange(0, 16)
    x = tl.load(X + index + shift).to(tl.bfloat16)
    tl.store(Out + index, x * x)


def square(x, shift=0, step=16):
    outputs = {"Out": jax.ShapeDtypeStruct((48,), BF16)}
    launch = Launch(square_kernel, (2,), {"X": jnp.asarray(x)}, outputs, {"shift": np.int32(shift)}, {"STEP": step}, 4)
    return np.asarray(interpreter.run(launch)["Out"])


@pytest.mark.floor
def test_rounding_counting_and_unwritten_values():
    x = np.random.default_rng(0).standard_normal(32, np.float32)
    with count_traffic() as traffic:
        out = square(x)
    assert bits(out[:32]) == bits(x.astype(BF16) * x.astype(BF16))
    assert np.isnan(out[32:].astype(np.float32)).all()
    assert traffic == {("load", "X"): 128, ("store", "Out"): 64}


@pytest.mark.floor
@pytest.mark.parametrize(
    ("fault", "message"),
    [({"shift": 1}, r"loads X\[32\]"), ({"shift": -1}, r"loads X\[-1\]"), ({"step": 15}, r"race: 2 .* Out\[15\]")],
)
def test_faults_are_caught(fault, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        square(np.zeros(32, np.float32), **fault)


@triton.jit
def reverse_kernel(X, Scratch, Out, BARRIER: tl.constexpr, OTHER: tl.constexpr):
    mine = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(Scratch + mine, tl.load(X + mine))
    if BARRIER:
        tl.debug_barrier()
    tl.store(Out + mine, tl.load(Scratch + (0 if OTHER else tl.program_id(0) * 16) + 15 - tl.arange(0, 16)))


@pytest.mark.floor
def test_a_program_may_read_only_what_it_stored_itself_before_a_barrier():
    def reverse(barrier=True, other=False):
        x = np.arange(32, dtype=np.int32)
        outputs = dict.fromkeys(("Scratch", "Out"), jax.ShapeDtypeStruct(x.shape, x.dtype))
        launch = Launch(reverse_kernel, (2,), {"X": x}, outputs, {}, {"BARRIER": barrier, "OTHER": other}, 4)
        return interpreter.run_on_host(launch)["Out"].tolist()

    assert reverse() == [*range(15, -1, -1), *range(31, 15, -1)]
    for fault in {"barrier": False}, {"other": True}:
        with pytest.raises(RuntimeError, match="race: a program reads its output Scratch"):
            reverse(**fault)


SMALL = Workload((), num_heads=8, num_kv_heads=2, head_dim=32)


@pytest.mark.parametrize(
    "changes",
    [
        {"groups": ((5, 1, 300),)},
        {"groups": ((1, 1, 4001),)},
        {"groups": ((1, 1, 2000), (7, 1, 17))},
        {"groups": ((3, 4, 300),)},
        {"groups": ((3, 4, 300),), "num_kv_heads": 1},
        {"groups": ((5, 1, 300),), "fp8": True},
        {"groups": ((3, 1, 3001),), "sliding_window": 100},
    ],
    ids=["decode", "long", "skewed", "verify", "verify in groups of 8", "fp8", "window"],
)
def test_decode_requests_each_byte_that_it_needs_once(changes):
    workload = dataclasses.replace(SMALL, **changes)
    traffic = traffic_of(workload, "triton-interpret")
    assert traffic["load", "K"] + traffic["load", "V"] == workload.kv_bytes
