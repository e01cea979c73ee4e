"""Every kernel inside each of JAX's transformations. Only the real launch can show what XLA fuses into it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn as ja
from tests.cases import BF16, Case, assert_close, bits
from tests.transformations import ATTENTION, KERNELS, TRANSFORMATIONS, TRITON_ONLY, pick, stacked

pytestmark = [pytest.mark.on_gpu, pytest.mark.floor, pytest.mark.usefixtures("gpu")]

# With donation XLA may reuse an argument's memory for a result, which changes what is aliased.
FORMS = [*((name, False) for name in TRANSFORMATIONS), ("scan", True), ("static_slices", True)]
every_form = pytest.mark.parametrize(
    ("transformation", "donate"), FORMS, ids=[f"{name}, donated" if donate else name for name, donate in FORMS]
)


def content(tree):
    return bits(tuple(jax.tree.leaves(tree)))


def check(kernel, backend, transformation, donate):
    calls = [KERNELS[kernel](backend, which) for which in (0, 1)]
    given = stacked(calls)
    run = jax.jit(functools.partial(TRANSFORMATIONS[transformation], calls[0].fn), donate_argnums=0 if donate else ())
    for _ in range(2):  # the second run replays a CUDA graph, on other buffers
        arguments = jax.device_put(given)
        results = jax.device_get(run(arguments, 1))
        for index, call in enumerate(calls):
            call.verify(pick(results, index))
        assert donate or content(arguments) == content(given), "an argument was overwritten"


@every_form
@pytest.mark.parametrize("kernel", ATTENTION)
@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
def test_attention(backend, kernel, transformation, donate):
    check(kernel, backend, transformation, donate)


@every_form
@pytest.mark.parametrize("kernel", TRITON_ONLY)
@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
def test_writes_and_products(kernel, transformation, donate):
    check(kernel, "triton", transformation, donate)


@pytest.mark.parametrize("donate", [False, True], ids=["kept", "donated"])
def test_a_scan_that_carries_the_cache(backend, donate):
    case = Case([(1, 1), (18, 18)], heads=4, dim=64, num_layers=3)
    k, v = (np.concatenate([request[i] for request in case.requests]) for i in (1, 2))
    case.pool[:] = np.nan
    factors = np.array([1, 2, -4], BF16)

    def step(cache, batch):
        def layer(cache, each):
            index, v = each
            cache = cache.write(k, v, slots, layer=index, backend=backend)
            return cache, ja.paged_attention(case.q, cache, batch, layer=index, backend=backend)

        slots = batch.slots(len(k), cache.page_size)
        return jax.lax.scan(layer, cache, (jnp.arange(3), factors[:, None, None, None] * v))

    before = case.cache()
    address = before.data.unsafe_buffer_pointer()
    after, outs = jax.jit(step, donate_argnums=0 if donate else ())(before, case.batch())
    for out, factor in zip(np.asarray(outs), factors, strict=True):
        assert_close(out, case.expected()[0] * float(factor), 1e-2)
    np.testing.assert_array_equal(after.read(case.batch().slots(len(k), 16), layer=2)[1], factors[2] * v)
    assert after.data.unsafe_buffer_pointer() == address if donate else bits(before.data) == bits(case.cache().data)
