import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from jaxattn.core.hoist import hoisted

pytestmark = pytest.mark.floor


def loop(x):
    return jax.lax.scan(lambda total, _: (total + hoisted(jnp.sin, x), hoisted(jnp.cos, total)), x, length=3)


def test_only_invariant_work_leaves_the_loop():
    outside = [equation.primitive.name for equation in jax.make_jaxpr(loop)(1.0).eqns]
    assert outside == ["sin", "scan"], "JAX's tracers have changed: see jaxattn/backends/hoist.py"
    with jax.checking_leaks():
        total, cosines = jax.jit(loop)(1.0)
    np.testing.assert_allclose(total, 1 + 3 * np.sin(1), rtol=1e-6)
    np.testing.assert_allclose(cosines, np.cos(1 + np.arange(3) * np.sin(1)), atol=1e-6)


def test_work_does_not_cross_a_shard_map():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))

    @jax.jit
    def run(shared, sharded):
        specs = {"in_specs": PartitionSpec("x"), "out_specs": PartitionSpec("x")}
        return jax.shard_map(lambda y: y + hoisted(jnp.sin, shared), mesh=mesh, **specs)(sharded)

    np.testing.assert_allclose(run(1.0, jnp.arange(2.0)), np.arange(2) + np.sin(1), rtol=1e-6)
