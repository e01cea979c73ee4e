"""`sample`, against float64, the processors of `transformers`, and the tokens of the first release."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import special

from jaxattn import offline
from jaxattn.serving import filters, sample
from jaxattn.serving.sampling_settings import read_settings
from tests.distributions import filtered, follows

OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
ROW = np.array([0.3, 2.0, -np.inf, 1.1, -0.4, 1.7, 0.8, -1.0, 0.0, 1.4, -0.7, 0.55], np.float32)
MIXED = [
    {},
    {"temperature": 0},
    {"temperature": 0, "top_k": 3, "top_p": 0.4},
    {"temperature": 0.7, "top_k": -1},
    {"temperature": 2.0, "top_k": 1 << 30},
    {"top_k": 4},
    {"top_p": 0.8},
    {"min_p": 0.25},
    {"temperature": 1.5, "top_k": 5, "top_p": 0.7},
    {"temperature": 0.8, "top_k": 9, "top_p": 0.9, "min_p": 0.15},
]
DRAWS = 10_000
N = DRAWS * len(MIXED)


def columns(settings):
    return {name: np.array([each.get(name, off) for each in settings], type(off)) for name, off in OFF.items()}


@jax.jit
def traced(logits, seeds, positions, settings):
    return sample(logits, seeds, positions, **settings, return_logprobs=True, logprobs_mode="processed")


def draw_mixed(row, settings=MIXED):
    """Tokens and log-probabilities, `[settings, draws]`. Ten settings share one program."""
    arrays = {name: np.tile(column, DRAWS) for name, column in columns(settings).items()}
    results = traced(np.tile(np.float32(row), (N, 1)), np.arange(N) % 7, np.arange(N), arrays)
    return [np.asarray(each).reshape(DRAWS, -1).T for each in results]


@pytest.fixture(scope="module")
def mixed():
    return draw_mixed(ROW)


def test_mixed_rows_follow_their_own_distributions_and_report_them(mixed):
    for settings, tokens, logprobs in zip(MIXED, *mixed, strict=True):
        want = filtered(ROW, **settings)
        assert follows(tokens, want), settings
        np.testing.assert_allclose(logprobs, np.log(want[tokens]), atol=1e-6)


@pytest.mark.parametrize("wrong", [{"temperature": 1.0}, {"top_k": 3}, {"top_p": 0.8}, {"joint": True}])
def test_the_frequencies_would_show_a_wrong_filter(mixed, wrong):
    tokens, _ = mixed
    assert not follows(tokens[8], filtered(ROW, **MIXED[8] | wrong))


@pytest.mark.long
def test_ties_infinities_and_extreme_settings():
    row = [-np.inf, 1, 1, 0.0, -0.0, -1, -1, *[-np.inf] * 5]
    cases = [
        ({"temperature": 0}, {1}),
        ({"temperature": 1e-37}, {1, 2}),
        ({"temperature": 3e38}, {1, 2, 3, 4, 5, 6}),
        ({"temperature": 3e38, "top_k": 2}, {1, 2}),
        ({"top_k": 1}, {1, 2}),
        ({"top_k": 3}, {1, 2, 3, 4}),
        ({"top_k": 9}, {1, 2, 3, 4, 5, 6}),
        ({"top_p": 1e-37}, {1, 2}),
        ({"top_p": 0.7}, {1, 2, 3, 4}),
        ({"min_p": 1.0}, {1, 2}),
    ]
    tokens, logprobs = draw_mixed(row, [settings for settings, _ in cases])
    assert [set(each.tolist()) for each in tokens] == [kept for _, kept in cases]
    assert np.isfinite(logprobs).all()


@pytest.mark.long
def test_a_bad_traced_setting_spoils_only_its_row_and_compiles_nothing(compilations):
    good, _ = draw_mixed(ROW)
    compilations.clear()
    bad = [{"temperature": value} for value in (-1, np.nan, np.inf)] + [{"top_p": value} for value in (0, 1.5, np.nan)]
    bad += [{"top_k": -2}, {"min_p": -0.1}, {"temperature": 0, "min_p": 1.1}]
    tokens, logprobs = draw_mixed(ROW, [*bad, MIXED[-1]])
    assert (tokens[:-1] == -1).all() and np.isnan(logprobs[:-1]).all()
    np.testing.assert_array_equal(tokens[-1], good[-1])
    assert not compilations


@pytest.mark.long
@pytest.mark.parametrize("row", [[np.nan, *ROW[1:]], [*ROW[1:], np.inf], [-np.inf] * len(ROW)])
def test_an_unusable_row_gets_no_token(row):
    tokens, logprobs = draw_mixed(row)
    assert (tokens == -1).all() and np.isnan(logprobs).all()


@pytest.mark.long
@pytest.mark.parametrize("temperature", [0, 1])
def test_one_nan_in_a_large_vocabulary_is_seen(temperature):
    logits = np.ones((2, 32_000), np.float32)
    logits[1, 5] = np.nan
    assert (sample(logits, [0, 0], [0, 0], temperature=temperature) == -1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"temperature": [1, -0.5]}, ValueError, "temperature must be 0, .* got -0.5 in row 1"),
        ({"temperature": np.nan}, ValueError, "temperature must be .* got nan$"),
        ({"top_k": np.array([-2, 3])}, ValueError, "top_k must be .* got -2 in row 0"),
        ({"top_k": 2.5}, TypeError, "top_k must hold integers"),
        ({"top_p": [0.5, 0]}, ValueError, "top_p must be above 0 .* in row 1"),
        ({"top_p": "0.5"}, TypeError, "top_p must hold real numbers"),
        ({"min_p": [None, 2]}, ValueError, "min_p must be between 0 and 1; got 2 in row 1"),
        ({"min_p": [0.1]}, ValueError, r"min_p must be a scalar or have shape \(2,\).* got shape \(1,\)"),
        ({"min_p": [0.1, [0.2]]}, ValueError, "min_p must be a scalar or have shape"),
        ({"logprobs_mode": "sampled"}, ValueError, "logprobs_mode must be 'raw' or 'processed'"),
        ({"return_logprobs": 5}, TypeError, "return_logprobs must be True or False"),
    ],
)
def test_bad_settings_are_named(settings, error, message):
    with pytest.raises(error, match=message):
        sample(np.zeros((2, 4), np.float32), [0, 0], [0, 0], **settings)


def test_settings_that_are_known_to_be_off_cost_nothing():
    def program(**settings):
        return str(jax.make_jaxpr(lambda logits: sample(logits, [0], [0], **settings))(ROW[None]))

    plain = program()
    assert "random_bits" in plain and not any(word in plain for word in ("scan[", "while["))
    assert plain.count("cond[") == plain.count("platform_index["), "only the choice of platform may branch"
    assert program(temperature=None, top_p=None) == program(top_k=-1, min_p=0) == program(top_k=2**40) == plain
    assert not any(word in program(temperature=0, top_k=3, top_p=0.5) for word in ("random_bits", "cond[", " exp "))
    assert program(temperature=jnp.float32(0)) == program(temperature=0)
    assert " sort[" not in program(top_k=3, top_p=0.5, min_p=0.1)


WAVES = (3 * np.sin(np.arange(8 * 300, dtype=np.float64) ** 2)).reshape(8, 300).astype(np.float32)
SEEDS, POSITIONS = np.array([0, 1, 7, 7, -5, 2**31 - 1, 123456, 42]), np.array([0, 0, 3, 4, 9, 100, 70000, 1])
RELEASED = [
    ("float32", 1.0, 1.0, [137, 181, 255, 288, 171, 182, 33, 171]),
    ("float32", 0.7, 0.9, [137, 181, 255, 288, 171, 299, 64, 171]),
    ("float32", 1.5, 0.3, [225, 181, 255, 55, 99, 299, 64, 171]),
    ("float32", 0, 1.0, [113, 13, 35, 96, 1, 1, 130, 51]),
    ("bfloat16", 1.0, 1.0, [137, 181, 255, 288, 171, 182, 33, 171]),
    ("bfloat16", 0.7, 0.9, [33, 181, 255, 288, 171, 299, 64, 171]),
    ("bfloat16", 1.5, 0.3, [225, 181, 255, 55, 99, 299, 64, 171]),
    ("bfloat16", 0, 1.0, [11, 13, 35, 29, 1, 1, 130, 7]),
]


@pytest.mark.parametrize(
    ("dtype", "temperature", "top_p", "want"),
    [pytest.param(*case, marks=() if case[:2] == ("float32", 0.7) else pytest.mark.long) for case in RELEASED],
)
def test_seeds_give_the_tokens_of_release_0_1_0(dtype, temperature, top_p, want):
    logits = jnp.asarray(WAVES, dtype)
    constants = jax.jit(functools.partial(sample, temperature=temperature, top_p=top_p))
    assert constants(logits, SEEDS, POSITIONS).tolist() == want
    assert sample(logits, SEEDS, POSITIONS, temperature=[temperature] * 8, top_p=[top_p] * 8).tolist() == want


@pytest.mark.long
def test_a_request_alone_with_scalars_gets_the_same_bits_as_in_a_batch():
    settings = MIXED[2:]
    tokens, logprobs = traced(WAVES, SEEDS, POSITIONS, columns(settings))
    for row, scalars in enumerate(settings):
        alone = jax.jit(functools.partial(sample, **scalars, return_logprobs=True, logprobs_mode="processed"))
        token, logprob = alone(WAVES[row, None], SEEDS[row, None], POSITIONS[row, None])
        assert (token.item(), logprob.item()) == (tokens[row].item(), logprobs[row].item())


@pytest.mark.long
def test_lists_and_arrays_share_one_program_outside_jit(compilations):
    sample(WAVES[:2], [0, 1], [0, 0], temperature=[0, 0.5], top_k=[3, None], top_p=[None, 0.5], min_p=[0.1, 0])
    compilations.clear()
    off = sample(WAVES[:2], [0, 1], [0, 0], temperature=np.ones(2), top_k=(2**40, -1), top_p=[1, 1], min_p=[0, None])
    assert not compilations
    assert off.tolist() == RELEASED[0][3][:2]


@pytest.mark.long
def test_kept_tokens_and_log_probabilities_are_those_of_transformers():
    import torch
    import transformers

    rng = np.random.default_rng(1)
    logits = np.float32(rng.standard_normal((60, 5000)) * rng.uniform(1, 5, (60, 1)))
    logits[:, ::7] = -np.inf
    choices = {"temperature": [0.3, 1, 1.7], "top_k": [1, 40, 900, 5000], "top_p": [0.2, 0.9, 1], "min_p": [0, 0.02]}
    settings = {name: rng.choice(values, 60) for name, values in choices.items()}
    warpers = [getattr(transformers, f"{name}LogitsWarper") for name in ("Temperature", "TopK", "TopP", "MinP")]
    processed = torch.tensor(logits, dtype=torch.float64)
    for row in range(60):
        for warper, values in zip(warpers, settings.values(), strict=True):
            processed[row] = warper(values[row].item())(None, processed[row, None])

    scores = jax.jit(filters.filtered_scores)(logits, read_settings(logits.shape, settings))
    np.testing.assert_array_equal(np.isfinite(scores), processed.isfinite())
    rows = np.arange(60)
    for mode, theirs in ({}, torch.tensor(logits).double()), ({"logprobs_mode": "processed"}, processed):
        tokens, logprobs = sample(logits, rows, rows, **settings, return_logprobs=True, **mode)
        np.testing.assert_array_equal(tokens, sample(logits, rows, rows, **settings))
        np.testing.assert_allclose(logprobs, theirs.log_softmax(1).numpy()[rows, tokens], atol=2e-6)


@pytest.mark.long
def test_greedy_log_probabilities_at_a_real_vocabulary():
    logits = jnp.asarray(4 * np.random.default_rng(2).standard_normal((2, 262_144)), jnp.bfloat16)
    tokens, logprobs = sample(logits, [0, 0], [0, 0], temperature=0, return_logprobs=True)
    want = special.log_softmax(np.float64(logits), axis=1)
    assert tokens.tolist() == want.argmax(axis=1).tolist() and logprobs.dtype == np.float32
    np.testing.assert_allclose(logprobs, want.max(axis=1), atol=1e-6)


@pytest.mark.long
def test_a_loss_may_use_the_tokens_but_not_the_log_probabilities():
    tokens = functools.partial(sample, seeds=SEEDS, positions=POSITIONS, temperature=0.7, top_p=0.9)
    gradient = jax.grad(lambda logits: logits[np.arange(8), tokens(logits)].sum())(WAVES)
    assert gradient.argmax(axis=1).tolist() == RELEASED[1][3]
    with pytest.raises(NotImplementedError, match="forward only"):
        jax.grad(lambda logits: tokens(logits, return_logprobs=True)[1].sum())(WAVES)


@pytest.mark.long
@pytest.mark.parametrize("way", ["rows", "vocab", "explicit", "shard_map", "strict"])
def test_sharding_and_strict_modes_give_the_same_tokens(way):
    arguments = WAVES, SEEDS, POSITIONS, columns(MIXED[2:])
    want, _ = traced(*arguments)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit if way == "explicit" else AxisType.Auto,))
    if way == "strict":
        with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            got, _ = traced(*arguments)
    elif way == "shard_map":
        got, _ = jax.jit(jax.shard_map(traced, mesh=mesh, in_specs=P("x"), out_specs=P("x")))(*arguments)
    else:
        logits = jax.device_put(WAVES, NamedSharding(mesh, P(None, "x") if way == "vocab" else P("x")))
        with jax.set_mesh(mesh):
            got, _ = traced(logits, *arguments[1:])
    assert got.tolist() == want.tolist() and got.dtype == np.int32


@pytest.mark.machine_code
def test_it_compiles_for_an_h100_in_a_few_copies_of_the_logits():
    logits, rows = jax.ShapeDtypeStruct((10, 151_936), jnp.bfloat16), np.arange(10, dtype=np.int32)
    report = offline.report(traced, logits, rows, rows, jax.tree.map(jnp.asarray, columns(MIXED)))
    assert 0 < report.temp_bytes < 6 * 4 * logits.size
