"""`moe.route` on every backend, against the worked examples and float64."""

import numpy as np
import pytest

from jaxattn import moe
from tests.moe.cases import BF16, F16, F32
from tests.quant.formats import f64

pytestmark = pytest.mark.experts

LOGITS = np.array([[2, -1, 1, 0.5, 0, -2, 1.5, -3]], F32)
BIASED = {"scoring": "sigmoid", "bias": 0.3 * np.eye(8)[3], "scale": 2.5}
# By the names of FlashInfer's methods.
EXAMPLES = {
    "Default": ({"normalize": False}, [0, 6], [0.4153, 0.2519]),
    "Renormalize": ({}, [0, 6], [0.6225, 0.3775]),
    "DeepSeekV3": (BIASED | {"groups": 4, "top_groups": 2}, [3, 0], [1.0352, 1.4648]),
    "Llama4": ({"scoring": "sigmoid", "normalize": False}, [0], [0.8808]),
    "TopK": ({"scoring": "none", "normalize": False}, [0, 6], [2, 1.5]),
    "SigmoidRenorm": ({"scoring": "sigmoid"}, [0, 6], [0.5186, 0.4814]),
    "MiniMax2": (BIASED, [3, 0], [1.0352, 1.4648]),
    "Sigmoid": ({"scoring": "sigmoid", "normalize": False}, [0, 6], [0.8808, 0.8176]),
    "LogitBiasSigmoidRenorm": (BIASED | {"bias_on": "logits"}, [0, 6], [1.2965, 1.2035]),
    "LogitBiasSigmoid": (BIASED | {"bias_on": "logits", "normalize": False}, [0, 6], [2.2020, 2.0439]),
}


def reference(logits, top_k, *, scoring="softmax", bias=0, bias_on="scores", groups=1, top_groups=1, scale=1):
    logits = f64(logits)
    powers = np.exp(logits)
    scores = powers / (powers.sum(1, keepdims=True) if scoring == "softmax" else 1 + powers)
    runs = ((scores if bias_on == "scores" else logits) + f64(bias)).reshape(len(logits), groups, -1)
    worst = np.argsort(-np.sort(runs)[..., -2:].sum(2), kind="stable")[:, top_groups:]
    np.put_along_axis(runs, worst[..., None], -np.inf, axis=1)
    ids = np.argsort(-runs.reshape(logits.shape), kind="stable")[:, :top_k]
    weights = np.take_along_axis(scores, ids, 1)
    return ids, scale * weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize("method", EXAMPLES)
def test_the_worked_examples(backend, method):
    options, want_ids, want_weights = EXAMPLES[method]
    ids, weights = moe.route(LOGITS, len(want_ids), **options, backend=backend)
    assert (ids.dtype, weights.dtype, ids.tolist()) == (np.int32, F32, [want_ids])
    np.testing.assert_allclose(weights, [want_weights], atol=1e-4)


def check(backend, count, top_k, dtype, options):
    rng = np.random.default_rng(count)
    logits = (2 * rng.standard_normal((13, count))).astype(dtype)
    if "scale" in options:
        options = options | {"bias": rng.uniform(-1, 0.3, count).astype(F32)}
    ids, weights = moe.route(logits, top_k, **options, backend=backend)
    want_ids, want_weights = reference(logits, top_k, **options)
    np.testing.assert_array_equal(ids, want_ids)
    np.testing.assert_allclose(weights, want_weights, rtol=1e-5)


@pytest.mark.floor
def test_groups_whose_sizes_are_not_powers_of_two(backend):
    check(backend, 60, 7, F32, {"scoring": "sigmoid", "groups": 5, "top_groups": 2, "scale": 2.5})


@pytest.mark.parametrize(
    ("count", "top_k", "dtype", "options"),
    [
        (128, 8, BF16, {}),
        (256, 8, F32, {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}),
        (384, 6, F16, {"scoring": "sigmoid", "bias_on": "logits", "scale": 0.5}),
        (12, 6, F32, {"groups": 6, "top_groups": 3, "scale": 1.0}),
        (1, 1, F32, {}),
    ],
)
def test_random_logits(backend, count, top_k, dtype, options):
    check(backend, count, top_k, dtype, options)


def test_ties_infinities_and_nan(backend):
    inf, nan = np.inf, np.nan
    rows = [[-0.0, 0, -0.0, 0, -1], [-inf, -inf, 3, -inf, -inf], [1, -nan, 2, 0, 0], [30, 50, 40, 60, 0], [-200] * 5]
    ids, weights = moe.route(np.array(rows, F32), 3, scoring="sigmoid", backend=backend)
    assert ids.tolist() == [[0, 1, 2], [2, 0, 1], [1, 2, 0], [3, 1, 2], [0, 1, 2]]
    np.testing.assert_allclose(weights, [[1 / 3] * 3, [1, 0, 0], [nan] * 3, [1 / 3] * 3, [0] * 3], rtol=1e-6)


def test_no_tokens(backend):
    ids, weights = moe.route(LOGITS[:0], 2, backend=backend)
    assert ids.shape == weights.shape == (0, 2)
