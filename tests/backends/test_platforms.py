"""Calls that are compiled for another platform than JAX's default device, and exported functions."""

import functools
import warnings

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxattn as ja
from jaxattn import offline, quant, serving
from jaxattn.compat import flashinfer
from tests.cases import BF16, E4M3, F32, Case, assert_close
from tests.quant.formats import assert_product, f64, normal
from tests.transformations import KERNELS, Call

pytestmark = pytest.mark.floor

KERNEL_CALLS = [jax.export.DisabledSafetyCheck.custom_call("triton_kernel_call_ffi")]


def fp8_product(backend, which):
    a, b = normal(1, 5, 32, dtype=E4M3), normal(1, 9, 32, dtype=E4M3)
    fn = functools.partial(quant.bmm_fp8, A_scale=1.0, B_scale=1.0, dtype=F32, backend=backend)
    return Call(fn, (a, b.mT), functools.partial(assert_product, a=f64(a), b=f64(b), dtype=F32))


CALLS = KERNELS | {"fp8": fp8_product}
every_call = pytest.mark.parametrize("name", [name for name in CALLS if name != "decode"])


def on_host(tree):
    return jax.device_put(tree, jax.devices("cpu")[0])


def run_on_host(call, device):
    arguments = on_host(call.arguments)
    with jax.default_device(device):
        traced = jax.jit(call.fn).trace(*arguments)
    return traced.lower().compile()(*arguments)


@pytest.mark.machine_code
@every_call
def test_what_was_traced_for_a_gpu_runs_on_the_host(name):
    call = CALLS[name]("auto", 0)
    call.verify(run_on_host(call, offline.describe_gpu()))


@pytest.mark.on_gpu
@pytest.mark.parametrize("name", ["write", "mixed", "blockscale"])
def test_one_jitted_function_serves_the_gpu_and_the_host(gpu, name):
    call = CALLS[name]("auto", 0)
    jitted = jax.jit(call.fn)
    for device in gpu, jax.devices("cpu")[0]:
        arguments = jax.device_put(call.arguments, device)
        assert ("triton_kernel_call" in jitted.lower(*arguments).as_text()) == (device == gpu)
        call.verify(jitted(*arguments))


@pytest.mark.on_gpu
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.disable_jit()], ids=["eager", "jit", "jit disabled"])
def test_a_cache_on_the_gpu_is_scheduled_there_when_the_default_device_is_the_host(gpu, wrap):
    case = Case([(1, 40), (18, 30)], dim=64)
    cache = jax.device_put(case.cache(), gpu)
    with jax.default_device(jax.devices("cpu")[0]):
        case.verify(wrap(lambda batch: ja.paged_attention(case.q, cache, batch, return_lse=True))(case.batch()))


@pytest.mark.machine_code
@pytest.mark.parametrize(("name", "backend_name"), [("write", "triton"), ("decode", "mosaic"), ("fp4", "triton")])
def test_a_named_gpu_backend_refuses_the_host(name, backend_name):
    with pytest.raises(NotImplementedError, match=f"'{backend_name}' was chosen for .* compiled for cpu; use \"auto\""):
        run_on_host(CALLS[name](backend_name, 0), offline.describe_gpu())


@every_call
def test_exporting_for_a_gpu_from_a_cpu_says_how_to_get_the_kernels(name):
    call = CALLS[name]("auto", 0)
    with pytest.warns(RuntimeWarning, match="traced for cpu.*jax.default_device.*describe_gpu"):
        jax.export.export(jax.jit(call.fn), platforms=["cuda"])(*call.arguments)


def test_asking_for_xla_or_exporting_for_a_cpu_needs_no_warning():
    with warnings.catch_warnings(action="error"):
        for backend, platform in ("xla", "cuda"), ("auto", "cpu"):
            call = CALLS["write"](backend, 0)
            assert jax.export.export(jax.jit(call.fn), platforms=[platform])(*call.arguments).platforms == (platform,)


def step(cache, batch, q):
    return cache, ja.paged_attention(q, cache, batch)


def stored(fn, *arguments, **options):
    return jax.export.deserialize(jax.export.export(jax.jit(fn), **options)(*arguments).serialize())


@pytest.mark.machine_code
def test_one_export_holds_the_kernels_for_a_gpu_and_runs_on_a_cpu():
    case = Case([(1, 40), (18, 30)], dim=64)
    arguments = case.q, case.cache(), case.batch()
    shapes = jax.eval_shape(lambda *x: x, *arguments)
    with jax.default_device(offline.describe_gpu()):
        loaded = stored(ja.paged_attention, *shapes, platforms=["cuda", "cpu"], disabled_checks=KERNEL_CALLS)
    assert loaded.mlir_module().count("@triton_kernel_call_ffi") == 4
    assert_close(loaded.call(*arguments), case.expected()[0], 1e-2)


@pytest.mark.on_gpu
def test_a_stored_function_runs_its_kernels(gpu):
    case = Case([(1, 40), (18, 30)], dim=64)
    arguments = case.cache(), case.batch(), case.q
    loaded = stored(step, *arguments, disabled_checks=KERNEL_CALLS)
    assert "@triton_kernel_call_ffi" in loaded.mlir_module()
    assert_close(loaded.call(*arguments)[1], case.expected()[0], 1e-2)


def test_a_stored_function_takes_and_returns_a_cache():
    case = Case([(1, 40), (3, 30)], dim=16, kv_dtype=E4M3, layout="HND", kv_axis=None, k_scale=0.5)
    arguments = case.cache(), case.batch(), case.q
    cache, out = stored(step, *arguments).call(*arguments)
    assert (cache.layout, cache.kv_axis, cache.dtype, cache.k_scale) == ("HND", None, E4M3, 0.5)
    assert_close(out, case.expected()[0], 1e-2)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_every_pytree_is_stored_with_its_static_fields(kind):
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind, kind))
    whole = serving.Step.from_lengths([3, 1], [3, 5], [[0], [1, 2]], 4)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(None, "HND")
    wrapper.plan([0, 1], [0], [3], 4, 2, 16, 4, q_data_type=BF16, logits_soft_cap=3.0)
    trees = (
        ja.KVCache.zeros(4, 4, 1, 16, sharding=ja.CacheSharding(mesh, heads="x", context=("y",))),
        serving.Parts(whole, None),
        serving.Encoder(whole.batch, whole.slots),
        serving.Attention(sliding_window=np.int64(4), soft_cap=2.5, sinks=np.ones(4, F32)),
        serving.InputBuffers(2, 4),
        wrapper,
    )
    assert stored(lambda trees: trees, trees).out_tree == jax.tree.structure(trees)
