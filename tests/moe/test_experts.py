"""`moe.experts` on every backend, against float64 on the dequantised weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxattn import moe
from tests.cases import bits
from tests.moe.cases import BF16, F16, F32, FP4, FP8, Layer, random_picks

pytestmark = pytest.mark.experts

GPT_OSS = {"order": "gate_up_interleaved", "alpha": 1.702, "beta": 1.0, "limit": 1.5}


@pytest.mark.floor
def test_the_worked_example_and_each_ranks_part(backend):
    x, w_out = np.array([[1, 2]], BF16), np.array([[[1], [2]], [[-1], [1]]], BF16)
    w_in = np.array([[[1, 0], [0, 1]], [[0, 2], [1, 0]]], BF16)
    run = functools.partial(moe.experts, ids=[[0, 1]], weights=[[0.75, 0.25]], order="up_gate", backend=backend)
    close = functools.partial(np.testing.assert_allclose, atol=2**-7)
    close(run(x, w_in, w_out).astype(F32), [[0.5898, 3.375]])
    close(run(x, w_in[:1], w_out[:1]).astype(F32), [[1.3203, 2.6406]])
    close(run(x, w_in[1:], w_out[1:], first_expert=1).astype(F32), [[-0.7305, 0.7305]])


@pytest.mark.parametrize(("kind", "dtype"), [(BF16, BF16), (F16, F16), (F32, F32), (BF16, F32)], ids=str)
def test_plain_weights_of_awkward_sizes(backend, kind, dtype):
    Layer(kind, dtype, hidden=139, inner=67).check(backend)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*((kind, BF16) for kind in (*FP8, *FP4)), ("fp8 blocks", F16), ("nvfp4", F16), ("nvfp4", F32), ("mxfp4", F32)],
    ids=str,
)
def test_quantised_weights(backend, kind, dtype):
    Layer(kind, dtype, hidden=288, inner=144 if kind == "nvfp4" else 160).check(backend)


@pytest.mark.floor
def test_gpt_oss_in_mxfp4(backend):
    """It has several steps, so that one's weights are decoded while another's are multiplied."""
    Layer("mxfp4", hidden=288, biases=True, options=GPT_OSS).check(backend)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "geglu", "order": "up_gate"},
        {"activation": "geglu_tanh", "order": "up_gate_interleaved"},
        {"activation": "relu2", "weigh_input": True},
        {"alpha": np.linspace(0.5, 2, 5), "beta": np.linspace(-1, 1, 5), "limit": np.linspace(0.3, 2, 5)},
    ],
    ids=lambda options: options.get("activation", "swiglu"),
)
def test_activations(backend, options):
    Layer(F32, F32, biases=True, options=options).check(backend)


@pytest.mark.parametrize(("kind", "run"), [("fp8 per row", 32), ("fp8 blocks", 16), ("nvfp4 128x4", 32)])
def test_shuffled_weights(backend, kind, run):
    Layer(kind, hidden=160, inner=96, biases=True, shuffle=run, options={"order": "up_gate_interleaved"}).check(backend)


@pytest.mark.parametrize("kind", [BF16, "fp8 blocks", "nvfp4", "mxfp4"], ids=str)
def test_all_tokens_on_one_expert(backend, kind):
    """There are enough for the largest tiles, and for several of them."""
    Layer(kind, count=3, hidden=160, picks=random_picks(300, [1], 1)).check(backend)


@pytest.mark.floor
def test_an_id_outside_the_experts_adds_nothing_even_with_nan_in_its_row_and_weight(backend):
    ids = np.array(
        [[0, 2], [-1, -1], [5, 2], [-(2**31), 2**31 - 1], [3, 3], [-2, 0], [6, -1], [0, 2], [3, -1]], np.int32
    )
    inside = (ids >= 0) & (ids < 5)
    layer = Layer(picks=(ids, np.where(inside, 0.5, np.nan).astype(F32)), biases=True)
    layer.x[~inside.any(1)] = np.nan
    layer.weights = jnp.asarray(layer.weights)
    layer.check(backend)
    assert not moe.experts(*layer.arguments[:3], np.full_like(ids, -1), layer.weights, backend=backend).any()


@pytest.mark.parametrize("options", [{"activation": "relu2"}, GPT_OSS], ids=["relu2", "clamped"])
def test_nan_in_a_token_reaches_its_own_result_and_no_other(backend, options):
    layer = Layer(options=options)
    clean = layer.run(backend)
    layer.x[4, 7] = np.nan
    got = layer.run(backend)
    assert np.isnan(got[4]).all()
    assert bits(np.delete(got, 4, 0)) == bits(np.delete(clean, 4, 0))


def test_routing_is_data_and_a_tokens_bits_do_not_depend_on_the_others(backend, compilations):
    layer = Layer(F32, F32, picks=random_picks(40, 5, 2))
    run = jax.jit(functools.partial(moe.experts, backend=backend))
    first = run(*layer.arguments)
    compilations.clear()
    assert bits(run(*layer.arguments)) == bits(first)
    layer.ids[:-1] = layer.ids[-1]
    second = run(*layer.arguments)
    assert not compilations
    assert bits(np.asarray(second)[-1]) == bits(np.asarray(first)[-1])
    layer.verify(second)


def test_more_picks_than_one_step_of_the_sort(backend):
    ids, weights = random_picks(65, 70, 64)  # most belong to other ranks
    Layer(count=3, hidden=16, inner=16, picks=(ids - 1, weights)).check(backend)


def test_a_wider_result_and_a_traced_first_expert(backend):
    layer = Layer()
    run = functools.partial(moe.experts, *layer.arguments[:3], out_dtype=F32, backend=backend)
    got = jax.jit(lambda first: run(layer.ids + 7, layer.weights, first_expert=first))(7)
    assert got.dtype == F32 and (got != got.astype(BF16)).any()
    layer.verify(got)


@pytest.mark.floor
@pytest.mark.parametrize("transformation", ["vmap", "scan"])
def test_a_stack_of_layers(backend, transformation):
    layers = [Layer("nvfp4", picks=random_picks(9, among, 2)) for among in ([0, 1, 4], [1, 2])]
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *(layer.arguments for layer in layers))

    def run(arguments):
        return moe.experts(*arguments, backend=backend)

    results = jax.jit(jax.vmap(run))(stacked) if transformation == "vmap" else jax.lax.map(run, stacked)
    for layer, got in zip(layers, results, strict=True):
        layer.verify(got)


def test_padding_stays_padding_whatever_a_traced_first_expert_is(backend):
    x, w_in, w_out, ids, weights = Layer().arguments
    run = functools.partial(moe.experts, x, w_in, w_out, np.full_like(ids, -1), weights, backend=backend)
    assert not jax.jit(lambda first: run(first_expert=first))(-1).any()


def test_a_result_may_be_past_float16_until_it_is_weighed(backend):
    x, w_in, w_out = np.ones((1, 1), F16), np.full((1, 2, 1), 100, F16), np.full((1, 1, 1), 10, F16)
    assert moe.experts(x, w_in, w_out, [[0]], [[0.1]], backend=backend).tolist() == [[10_000]]


def test_no_tokens_and_no_picks(backend):
    x, w_in, w_out, ids, weights = Layer().arguments
    assert moe.experts(x[:0], w_in, w_out, ids[:0], weights[:0], backend=backend).shape == (0, 64)
    assert bits(moe.experts(x, w_in, w_out, ids[:, :0], weights[:, :0], backend=backend)) == bits(np.zeros_like(x))


@pytest.mark.long
@settings(max_examples=6)
@given(
    kind=st.sampled_from([BF16, *FP8, *FP4]),
    count=st.integers(1, 9),
    sizes=st.tuples(st.integers(1, 6), st.integers(1, 5)),
    tokens=st.integers(1, 70),
    top_k=st.integers(1, 3),
)
def test_random_layers(backend, kind, count, sizes, tokens, top_k):
    ids, weights = random_picks(tokens, count + 2, top_k)
    Layer(kind, count=count, hidden=32 * sizes[0], inner=32 * sizes[1], picks=(ids - 1, weights)).check(backend)
