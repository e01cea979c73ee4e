"""Where "auto" runs the native kernel, and where it must keep to plain JAX."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn as ja
from jaxattn.backends.cpu import build
from tests.cases import Case, arrange
from tests.transformations import ATTENTION, TRANSFORMATIONS, pick, stacked

pytestmark = pytest.mark.floor

CASE = Case([(1, 40), (3, 20)], dim=16)


def attend(q, data, batch, sharding=None):
    return ja.paged_attention(q, ja.KVCache.wrap(data, sharding=sharding), batch, return_lse=True)


def arguments(mesh=None):
    data = arrange(CASE.pool[0], "NHD", 1)
    return CASE.q, jax.device_put(data, mesh and NamedSharding(mesh, P(None, None, None, "x"))), CASE.batch()


@pytest.fixture
def mesh():
    return Mesh(jax.devices()[:2], ("x",))


def test_a_jitted_call_runs_the_kernel():
    lowered = jax.jit(attend).lower(*arguments())
    assert build.TARGET in lowered.as_text()
    CASE.verify(lowered.compile()(*arguments()))


def test_with_jit_disabled():
    with jax.disable_jit():
        CASE.check("auto")


@pytest.mark.parametrize("sharded", [False, True], ids=["one device", "sharded"])
def test_an_export_needs_no_kernel(mesh, sharded):
    given = arguments(mesh if sharded else None)
    fn = jax.jit(functools.partial(attend, sharding=ja.CacheSharding(mesh, heads="x") if sharded else None))
    assert build.TARGET in fn.lower(*given).as_text()  # which the export must not reuse
    exported = jax.export.export(fn)(*given)
    assert build.TARGET not in exported.mlir_module()
    CASE.verify(exported.call(*given))


def test_keys_that_xla_divides_are_not_gathered_for_the_kernel(mesh):
    q, data, batch = arguments(mesh)
    compiled = jax.jit(attend).lower(q, data, batch).compile()
    assert build.TARGET not in compiled.as_text()
    CASE.verify(compiled(q, data, batch))
    CASE.verify(attend(q, data, batch))
    said = []
    jax.jit(lambda data: said.append(ja.explain(q, ja.KVCache.wrap(data), batch))).lower(data)
    assert said[0].startswith("backend: xla") and "not cpu: the keys are on several devices" in said[0]


@pytest.mark.parametrize("name", ["auto", "cpu"])
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.long
def test_inside_each_transformation(transformation, name):
    calls = [ATTENTION["mixed"](name, which) for which in (0, 1)]
    lowered = jax.jit(functools.partial(TRANSFORMATIONS[transformation], calls[0].fn)).lower(stacked(calls), 1)
    assert build.TARGET in lowered.as_text()
    results = jax.device_get(lowered.compile()(stacked(calls), np.int32(1)))
    for index, call in enumerate(calls):
        call.verify(pick(results, index))
