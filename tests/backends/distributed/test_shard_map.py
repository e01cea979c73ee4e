"""The calls inside a caller's own `shard_map`, which checks which values differ between devices."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn as ja
from jaxattn import offline, quant
from tests import reference
from tests.cases import BF16, E4M3, F32, TOLERANCE, Case, assert_close, finest, least_dim
from tests.quant.formats import assert_product, f64, normal

pytestmark = pytest.mark.floor

HEADS, CACHE_HEADS = P(None, "x"), P(None, None, None, "x")


@pytest.fixture
def case(backend):
    return Case([(2, 9), (1, 20)], heads=4, dim=least_dim(backend, 16), dtype=finest(backend))


def mapped(fn, in_specs, out_specs, devices=None):
    return jax.shard_map(fn, mesh=Mesh(devices or jax.devices()[:2], ("x",)), in_specs=in_specs, out_specs=out_specs)


def layers(backend, q, data, batch, k, slots):
    """A loop carries the cache and the output, so the calls must leave their types as they were."""

    def layer(state, _):
        cache = state[0].write(k, k, slots, backend=backend)
        return (cache, ja.paged_attention(q, cache, batch, backend=backend)), None

    (cache, out), _ = jax.lax.scan(layer, (ja.KVCache.wrap(data), q), length=2)
    return out, cache.data


def over_heads(backend, devices=None):
    in_specs = HEADS, CACHE_HEADS, P(), HEADS, P()
    return mapped(functools.partial(layers, backend), in_specs, (HEADS, CACHE_HEADS), devices)


def test_heads_in_a_loop_over_layers(backend, case):
    k = case.q[:1, 1:3]
    out, data = jax.jit(over_heads(backend))(case.q, case.cache().data, case.batch(), k, np.array([5]))
    assert_close(out, case.expected()[0], TOLERANCE[case.dtype])
    np.testing.assert_array_equal(data[0, :, 5], [k[0], k[0]])


@pytest.mark.parametrize("transform", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_the_same_queries_over_each_devices_keys(backend, case, transform):
    def attend(q, k, starts):
        return ja.varlen_attention(q, k, k, np.array([0, 3]), starts, backend=backend)

    k, starts = dataclasses.replace(case, lengths=[(1, 32)]).requests[0][1], np.array([0, 9, 2, 16])
    out = transform(mapped(attend, (P(), P("x"), P("x")), P("x")))(case.q, k, starts)
    want = [reference.attention(f64(case.q), f64(keys), f64(keys))[0] for keys in (k[:9], k[18:])]
    assert_close(out, np.concatenate(want), TOLERANCE[case.dtype])


def test_one_devices_result_cannot_pass_for_all(backend, case):
    def attend(q, data):
        return ja.paged_attention(q, ja.KVCache.wrap(data), case.batch(), backend=backend)

    with pytest.raises(ValueError, match="out_specs"):
        jax.eval_shape(mapped(attend, (HEADS, CACHE_HEADS), P()), case.q, case.cache().data)


@pytest.mark.parametrize("route", ["xla", "triton-interpret"])
def test_a_quantised_product_over_columns(route):
    a, b, scales = normal(3, 128, dtype=E4M3), normal(256, 128, dtype=E4M3), np.array([[0.5], [2]], F32)

    def multiply(b, scales):
        return quant.fp8_blockscale_gemm(a, b, jnp.ones((3, 1)), scales, out_dtype=BF16, backend=route)

    assert_product(mapped(multiply, P("x"), HEADS)(b, scales), f64(a), f64(b) * scales.repeat(128, 0), BF16)
    with pytest.raises(ValueError, match="out_specs"):
        jax.eval_shape(mapped(multiply, P("x"), P()), b, scales)


@pytest.mark.machine_code
@pytest.mark.parametrize("kernels", ["triton", "mosaic"])
def test_the_gpu_kernels_compile_and_update_the_cache_in_place(kernels):
    devices = list(offline.describe_gpus(2))

    def shape(sizes, dtype, spec):
        return jax.ShapeDtypeStruct(sizes, dtype, sharding=NamedSharding(Mesh(devices, ("x",)), spec))

    q, data = shape((2, 2, 64), BF16, HEADS), shape((2**14, 2, 16, 2, 64), BF16, CACHE_HEADS)
    batch = jax.tree.map(lambda x: shape(x.shape, x.dtype, P()), ja.Batch([0, 1, 2], [1, 1], [[0], [1]]))
    with jax.default_device(devices[0]):
        step = jax.jit(over_heads(kernels, devices), donate_argnums=1)
        memory = step.lower(q, data, batch, q, shape((2,), np.int32, P())).compile().memory_analysis()
    assert memory.alias_size_in_bytes == data.size and memory.temp_size_in_bytes < data.size // 8
