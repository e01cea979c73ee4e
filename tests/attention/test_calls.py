"""The public calls' arguments, and how they combine with JAX's transformations."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from tests.cases import E4M3, F32, TOLERANCE, Case, assert_close, finest, least_dim

pytestmark = pytest.mark.floor

CASE = Case([(2, 9), (1, 20)], heads=4, dim=16, dtype=F32)


@pytest.fixture
def case(backend):
    return Case(CASE.lengths, heads=4, dim=least_dim(backend, 16), dtype=finest(backend))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": CASE.q[0]}, ValueError, r"q must have shape \[T, Hq, D\], got \(4, 16\)"),
        ({"q": CASE.q[:, :3]}, ValueError, "multiple of the 2 KV heads, got 3"),
        ({"q": CASE.q[..., :8]}, ValueError, "head_dim of 16"),
        ({"q": CASE.q.astype(np.float64)}, TypeError, "q.dtype must be one of .* got float64"),
        ({"q": CASE.q.astype(E4M3)}, ValueError, "q_scale is required"),
        ({"cache": CASE.pool}, TypeError, "cache must be a KVCache"),
        ({"batch": CASE.table}, TypeError, "batch must be a Batch"),
        ({"sliding_window": 4, "window": (3, 0)}, ValueError, "not both"),
        ({"sliding_window": 0}, ValueError, "sliding_window must be at least 1, got 0"),
        ({"sliding_window": 2.5}, TypeError, "sliding_window must be an int"),
        ({"window": (-1, -1)}, ValueError, "None for no bound"),
        ({"window": 4}, TypeError, "window must be a pair"),
        ({"soft_cap": -1.0}, ValueError, "soft_cap must be positive"),
        ({"soft_cap": "30"}, TypeError, "soft_cap"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"scale": -np.inf}, ValueError, "scale must be finite"),
        ({"alibi_slopes": np.ones(2)}, ValueError, r"alibi_slopes must have shape \(4,\) or \(2, 4\), got \(2,\)"),
        ({"sinks": np.ones((2, 4))}, ValueError, "sinks must have shape"),
        ({"causal": "no"}, TypeError, "causal must be True or False"),
        ({"out_dtype": jnp.int32}, TypeError, "out_dtype"),
        ({"backend": "cudnn"}, ValueError, "backend must be 'auto' or one of"),
    ],
)
@pytest.mark.parametrize("call", [ja.paged_attention, ja.explain])
def test_bad_input(call, changes, error, message):
    with pytest.raises(error, match=message):
        call(**{"q": CASE.q, "cache": CASE.cache(), "batch": CASE.batch()} | changes)


def test_a_traced_window_says_what_to_do():
    with pytest.raises(TypeError, match="sliding_window is traced"):
        jax.jit(lambda n: CASE.paged("xla", sliding_window=n))(4)


def test_gradients_are_refused(backend, case):
    cache, batch, q, k = case.cache(), case.batch(), jnp.asarray(case.q), jnp.asarray(case.q[:, :2])
    for fn in (
        lambda x: ja.paged_attention(q * x, cache, batch, backend=backend),
        lambda x: ja.paged_attention(q, cache, batch, scale=x, backend=backend),
        jax.jit(lambda x: ja.varlen_attention(q, k * x, k, [0, 3], [0, 3], backend=backend)),
        lambda x: cache.write(k * x, k, [0, 1, 2], backend=backend).data,
        lambda x: ja.merge_states(k * x, k[..., 0], k, k[..., 0])[0],
    ):
        with pytest.raises(NotImplementedError, match="forward only"):
            jax.grad(lambda x, fn=fn: fn(x).sum())(1.0)


def test_vmap(backend, case):
    attend = jax.vmap(lambda scale: case.paged(backend, scale=scale)[0])
    for out, scale in zip(attend(jnp.array([0.5, 0.25])), (0.5, 0.25), strict=True):
        assert_close(out, case.expected(scale=scale)[0], TOLERANCE[case.dtype])


@pytest.mark.long
def test_with_64_bit_types_and_strict_promotion(backend):
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        case = Case([(1, 700), (9, 40)], heads=4, dim=least_dim(backend, 16), kv_dtype=E4M3)
        case.check(backend, window=(2**31 - 2, 2**40), alibi_slopes=np.ones(4) / 64, batch_invariant=True)
        slots = ja.Batch.from_csr(case.starts, *case.batch().to_csr(16), 16).slots(10, 16)
        zeros = np.zeros((10, 2, case.dim), F32)
        k, _ = case.cache().write(zeros, case.q[:, :2], slots, backend=backend).read(slots)
        assert slots.dtype == jnp.int32 and not k.any()


@pytest.mark.long
def test_with_jit_disabled():
    with jax.disable_jit():
        Case([(1, 9)], dim=16).check("xla")


def test_importing_loads_neither_torch_nor_triton_and_jax_starts_without_a_driver(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", raising=False)
    code = "import sys, jaxattn; jaxattn.KVCache.zeros(1, 1, 1, 16); print({'torch', 'triton'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout == "set()\n" and "Traceback" not in done.stderr
