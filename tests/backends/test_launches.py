"""What XLA makes of our launches, compiled for an H100: how many there are, and that it fuses nothing into them."""

import dataclasses
import functools
import re
from unittest import mock

import jax
import numpy as np
import pytest

import jaxattn as ja
from jaxattn import offline
from jaxattn.offline.workloads import GPU_WORKLOADS
from tests.transformations import ATTENTION, KERNELS, TRANSFORMATIONS, stacked

pytestmark = [pytest.mark.machine_code, pytest.mark.floor, pytest.mark.usefixtures("without_listings")]

OUR_CALL = re.compile(r'custom_call_target="(?:triton_kernel_call_ffi|mosaic_gpu_v2)".*')


def compile_layers(workload, backend, count):
    def step(cache, batch, q, k, v):
        slots = batch.slots(len(q), cache.page_size)
        for layer in range(count):
            cache = cache.write(k, v, slots, layer=layer, backend=backend)
            q = ja.paged_attention(q, cache, batch, layer=layer, backend=backend)
        return cache, q

    q, one_layer, batch = workload.shapes()
    cache = jax.eval_shape(lambda: ja.KVCache.zeros(one_layer.num_pages, 16, 8, 128, num_layers=3))
    k = jax.ShapeDtypeStruct((len(q), 8, 128), q.dtype)
    return offline.report(step, cache, batch, q, k, k, donate_argnums=0)


MANY = dataclasses.replace(GPU_WORKLOADS["mixed"], groups=((1, 512, 512), (8191, 1, 200)))


@pytest.mark.parametrize("kernels", ["triton", "mosaic"])
@pytest.mark.parametrize(
    ("workload", "first", "further"),
    [(GPU_WORKLOADS["decode"], 6, 3), (GPU_WORKLOADS["mixed"], 8, 4), (MANY, 8, 4)],
    ids=["decode", "mixed", "8192 requests"],
)
def test_a_layer_is_a_few_launches(kernels, workload, first, further):
    one, three = (compile_layers(workload, kernels, count) for count in (1, 3))
    assert len(OUR_CALL.findall(one.hlo)) < one.launches <= first
    assert 0 < three.launches - one.launches <= 2 * further
    assert three.uncaptured == () and not any(kernel.spill_bytes for kernel in three.kernels)


def aliased_calls(kernel, backend, transformations):
    """Our aliased calls in the compiled program, as two lists: those inside a fusion, and the others."""
    calls = [KERNELS[kernel](backend, which) for which in (0, 1)]

    def program(copies, one):
        return [
            TRANSFORMATIONS[name](calls[0].fn, copy, one) for name, copy in zip(transformations, copies, strict=True)
        ]

    hlo = offline.report(program, [stacked(calls)] * len(transformations), np.int32(1)).hlo
    fused, inside, outside = set(re.findall(r" fusion\(.*?calls=(%[\w.-]+)", hlo)), [], []
    for name, body in re.findall(r"(?ms)^(?:ENTRY )?(%[\w.-]+) (.*?)^\}", hlo):
        aliased = [call for call in OUR_CALL.findall(body) if "output_to_operand_aliasing" in call]
        (inside if name in fused else outside).extend(aliased)
    return inside, outside


@pytest.mark.parametrize(
    ("kernel", "kernels"),
    [*((name, "triton") for name in ("write", *ATTENTION)), *((name, "mosaic") for name in ATTENTION)],
)
def test_no_aliased_call_is_inside_a_slice_fusion(kernel, kernels):
    """JAX 0.11.2 would run such a call without its aliasing: see `backends/fence.py`."""
    inside, outside = aliased_calls(kernel, kernels, list(TRANSFORMATIONS))
    assert not inside and len(outside) >= len(TRANSFORMATIONS)


def test_that_check_fails_without_the_fence():
    jax.clear_caches()
    with mock.patch("jaxattn.backends.triton.cuda.fence", lambda arrays: arrays):
        inside, _ = aliased_calls("write", "triton", ["scan", "static_slices"])
    jax.clear_caches()
    assert inside


@pytest.mark.parametrize("kernels", ["triton", "mosaic"])
def test_decode_reads_a_slice_of_a_pool_where_it_lies(kernels):
    def attend(q, pools, batch):
        return ja.paged_attention(q, ja.KVCache.wrap(pools[1]), batch, backend=kernels)

    q, pools = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((2, 8, 64), (3, 10_000, 2, 16, 2, 64)))
    assert offline.report(attend, q, pools, ja.Batch([0, 1, 2], [1, 1], [[0], [1]])).temp_bytes < 2**22


def test_the_manuals_scan_is_captured_as_the_manual_says():
    def step(cache, batch, q, k):
        def layer(cache, index):
            cache = cache.write(k, k, slots, layer=index)
            return cache, ja.paged_attention(q, cache, batch, layer=index)

        slots = batch.slots(len(q), cache.page_size)
        return jax.lax.scan(layer, cache, np.arange(cache.num_layers))

    cache = jax.eval_shape(lambda: ja.KVCache.zeros(10_000, 16, 2, 64, num_layers=3))
    q, k = (jax.ShapeDtypeStruct((2, heads, 64), "bfloat16") for heads in (8, 2))
    report = functools.partial(offline.report, step, cache, ja.Batch([0, 1, 2], [1, 1], [[7], [5]]), q, k)
    loops = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,WHILE"}
    unrolled = loops | {"xla_gpu_command_buffer_unroll_loops": True}
    # The one kernel is the loop's condition.
    for options, uncaptured in ({}, ("While", "CustomKernel")), (loops, ("While", "CustomKernel")), (unrolled, ()):
        assert report(donate_argnums=0, compiler_options=options).uncaptured == uncaptured
