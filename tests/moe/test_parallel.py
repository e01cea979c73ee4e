"""Experts divided among 8 simulated devices give what one device gives."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxattn import moe
from jaxattn.backends.cpu import build
from tests.moe.cases import BF16, F32, Layer, random_picks


def mesh_of(axis_type=AxisType.Auto):
    return jax.make_mesh((2, 4), ("node", "gpu"), axis_types=(axis_type,) * 2)


def placed(layer, sharding):
    by_expert, by_token = (NamedSharding(sharding.mesh, P(axes)) for axes in (sharding.experts, sharding.tokens))
    return jax.device_put(layer.arguments, (by_token, by_expert, by_expert, by_token, by_token))


@pytest.mark.parametrize(
    ("experts", "tokens", "axis_type", "backend_name"),
    [
        (("node", "gpu"), ("node", "gpu"), AxisType.Auto, "auto"),
        (("node", "gpu"), ("gpu", "node"), AxisType.Explicit, "xla"),
        (("node", "gpu"), None, AxisType.Explicit, "auto"),
        (("gpu", "node"), "gpu", AxisType.Auto, "auto"),
        ("gpu", "node", AxisType.Auto, "auto"),
        pytest.param("gpu", "gpu", AxisType.Auto, "triton-interpret", marks=pytest.mark.long),
    ],
    ids=str,
)
def test_each_way_of_dividing(experts, tokens, axis_type, backend_name):
    ids, weights = random_picks(24, 13, 4)  # the last devices get no token
    options = {"alpha": np.linspace(1, 2, 16), "limit": 2.0}
    layer = Layer("nvfp4", F32, count=16, picks=(ids - 1, weights), biases=True, options=options)
    sharding = moe.ExpertSharding(mesh_of(axis_type), experts=experts, tokens=tokens)
    run = jax.jit(functools.partial(moe.experts, **layer.keywords, sharding=sharding, backend=backend_name))
    got = run(*placed(layer, sharding))
    assert got.sharding.is_equivalent_to(NamedSharding(sharding.mesh, P(tokens)), 2)
    layer.verify(got)
    alone = layer.run(backend_name)
    np.testing.assert_allclose(got, alone, atol=3e-7 * np.abs(alone).max())  # the picks are added in another order


@pytest.mark.floor
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_routing_and_experts_in_bfloat16_keep_the_native_kernel(axis_type):
    layer = Layer(BF16, count=8, picks=random_picks(16, 8, 2))
    sharding = moe.ExpertSharding(mesh_of(axis_type), experts=("node", "gpu"), tokens=("node", "gpu"))

    def block(x, w_in, w_out, sharding=None):
        picks = moe.route(x[:, :8], 2, scoring="sigmoid", groups=4, top_groups=2)
        return moe.experts(x, w_in, w_out, *picks, sharding=sharding)

    arguments = placed(layer, sharding)[:3]
    program = jax.jit(functools.partial(block, sharding=sharding)).lower(*arguments).compile()
    assert build.GROUPED_TARGET in program.as_text()
    got, alone = np.asarray(program(*arguments), F32), np.asarray(block(*layer.arguments[:3]), F32)
    # The devices' parts are float32, so only a sum that is nearly a tie can round to another bfloat16.
    assert np.mean(got == alone) > 0.99
    np.testing.assert_allclose(got, alone, rtol=2**-7)


def test_inside_a_shard_map_of_ones_own():
    layer, mesh = Layer(F32, F32, count=8, picks=random_picks(5, 8, 3)), mesh_of()

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("gpu"), P("gpu"), P(), P()), out_specs=P())
    def run(*arguments):
        return jax.lax.psum(moe.experts(*arguments, first_expert=2 * jax.lax.axis_index("gpu")), "gpu")

    layer.verify(run(*layer.arguments))


def test_what_does_not_divide_or_would_be_gathered_is_refused():
    mesh, layer = mesh_of(), Layer(count=4)
    with pytest.raises(ValueError, match="divides the experts among 8 devices, but w_in has 4"):
        layer.run("auto", sharding=moe.ExpertSharding(mesh, experts=("node", "gpu")))
    with pytest.raises(ValueError, match="divides the tokens among 2 devices, but x has 9"):
        layer.run("auto", sharding=moe.ExpertSharding(mesh, experts="gpu", tokens="node"))
    with pytest.raises(ValueError, match=r"experts must be distinct axes of \('node', 'gpu'\), got \('ep',\)"):
        moe.ExpertSharding(mesh, experts="ep")
    with pytest.raises(ValueError, match="w_in is divided among devices, and would be gathered; pass sharding"):
        moe.experts(*placed(layer, moe.ExpertSharding(mesh, experts="gpu")))
