"""Both forms of the XLA backend's products, whichever this CPU would take."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest

from jaxattn.backends.xla import products
from tests.cases import BF16


@pytest.mark.floor
@pytest.mark.parametrize("emulated", [False, True])
def test_only_a_cpu_without_bfloat16_widens_and_the_product_is_the_same(emulated):
    q, k = np.random.default_rng(0).standard_normal((2, 2, 64, 32)).astype(BF16)
    with mock.patch.object(products, "cpu_emulates_bfloat16", return_value=emulated):
        traced = jax.jit(functools.partial(products.dot, "hqd,hkd->hqk")).trace(q, k)
    np.testing.assert_allclose(traced.lower().compile()(q, k), q.astype(float) @ k.astype(float).mT, atol=1e-5)
    for platform in "cpu", "cuda":
        widens = "tensor<2x64x32xf32>" in traced.lower(lowering_platforms=(platform,)).as_text()
        assert widens == (emulated and platform == "cpu")
