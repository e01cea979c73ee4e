"""FlashInfer's samplers and renormalisers against float64, and as vLLM and SGLang call them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxattn.compat import flashinfer
from jaxattn.compat.flashinfer import sampling
from tests.distributions import filtered, follows

LOGITS = np.float32([np.random.default_rng(row).permutation([*np.linspace(-1, 2, 11), -np.inf]) for row in range(3)])
PROBS = special.softmax(LOGITS, axis=1)
K, P, MIN_P = np.array([5, 1 << 30, 3]), np.float32([0.7, 0.85, 1]), np.float32([0.3, 0, 0.6])
ROWS = np.arange(12_000) % 3
KEY = np.array([0, 7], np.uint32)


def exact(joint=False, **settings):
    per_row = {name: np.broadcast_to(values, 3) for name, values in settings.items()}
    return np.array([filtered(LOGITS[i], **{k: v[i] for k, v in per_row.items()}, joint=joint) for i in range(3)])


def assert_follow(tokens, want):
    assert tokens.dtype == np.int32 and tokens.shape == ROWS.shape
    assert [follows(np.asarray(tokens)[row::3], want[row]) for row in range(3)] == [True] * 3


def test_the_module_has_the_packages_calls_and_flashinfers_aliases():
    aliases = {"top_k_renorm_prob", "top_p_renorm_prob"}
    assert all(getattr(sampling, name) is getattr(sampling, f"{name}s") for name in aliases)
    assert all(getattr(sampling, name) is getattr(flashinfer, name) for name in set(sampling.__all__) - aliases)


BOTH = {"top_k": K, "top_p": P}
SAMPLERS = [
    ("sampling_from_probs", {}),
    ("sampling_from_logits", {}),
    ("top_k_sampling_from_probs", {"top_k": 4}),
    ("top_p_sampling_from_probs", {"top_p": P}),
    ("min_p_sampling_from_probs", {"min_p": MIN_P}),
    ("top_k_top_p_sampling_from_probs", BOTH),
    ("top_k_top_p_sampling_from_probs", BOTH | {"joint": True}),
    ("top_k_top_p_sampling_from_logits", BOTH),
    ("top_k_top_p_sampling_from_logits", BOTH | {"joint": True}),
]


@pytest.mark.long
@pytest.mark.parametrize(("name", "settings"), SAMPLERS)
def test_frequencies_are_those_of_the_exact_distribution(name, settings):
    keywords = {name: value for name, value in settings.items() if name != "joint"}
    if "joint" in settings:
        keywords["filter_apply_order"] = "joint"
    tokens = getattr(sampling, name)(LOGITS if "logits" in name else PROBS, **keywords, indices=ROWS, generator=KEY)
    assert_follow(tokens, exact(**settings))
    if "top_k_top_p" in name:
        assert not follows(tokens[::3], exact(**BOTH, joint="joint" not in settings)[0])


@pytest.fixture
def seed_numpy():
    state = np.random.get_state()
    np.random.seed(0)
    yield
    np.random.set_state(state)


@pytest.mark.long
def test_vllms_calls(seed_numpy):
    logits, probs, k, p = LOGITS[ROWS], PROBS[ROWS], np.minimum(K, 12)[ROWS], P[ROWS]
    assert_follow(flashinfer.sampling.top_p_sampling_from_probs(probs, p, deterministic=True), exact(top_p=P))
    assert_follow(flashinfer.sampling.top_k_sampling_from_probs(probs, k, deterministic=True), exact(top_k=K))
    assert_follow(flashinfer.sampling.top_k_top_p_sampling_from_logits(logits, k, p, deterministic=True), exact(**BOTH))


@pytest.mark.long
def test_sglangs_calls(seed_numpy):
    temperatures, k, p = np.float32([1.2, 0.7, 1]), K[ROWS], P[ROWS]
    probs = sampling.softmax(logits=LOGITS[ROWS], temperature=temperatures[ROWS])
    joint = sampling.top_k_top_p_sampling_from_probs(probs, k, p, filter_apply_order="joint")
    assert_follow(joint, exact(**BOTH, temperature=temperatures, joint=True))
    probs = sampling.top_k_renorm_probs(sampling.top_p_renorm_probs(probs, p, is_deterministic=True), k)
    with_min_p = sampling.min_p_sampling_from_probs(probs, MIN_P[ROWS])
    assert_follow(with_min_p, exact(**BOTH, temperature=temperatures, min_p=MIN_P, joint=True))


@pytest.mark.long
def test_a_call_without_a_key_follows_numpys_seed_and_cannot_be_traced(seed_numpy):
    def draw():
        return sampling.top_p_sampling_from_probs(PROBS, P, ROWS)

    first, second = draw(), draw()
    assert_follow(first, exact(top_p=P))
    np.random.seed(0)
    assert first.tolist() == draw().tolist() != second.tolist()
    with pytest.raises(ValueError, match="would draw the same numbers in every call"):
        jax.jit(draw)()


@pytest.mark.long
def test_the_size_of_the_batch_does_not_move_the_edge_of_the_nucleus():
    """Each `top_p` is within a few roundings of the mass of a row's likeliest tokens."""
    probs = special.softmax(3 * np.random.default_rng(0).standard_normal((40, 1000)), axis=1).repeat(8, axis=0)
    edges, rows = np.float32(np.sort(probs)[:, -4:].sum(axis=1)), np.arange(len(probs))
    top_p = edges + np.float32(rows % 8 - 4) * np.spacing(edges)
    alone = [sampling.top_p_renorm_probs(probs[i, None], top_p[i]) for i in rows]
    np.testing.assert_array_equal(sampling.top_p_renorm_probs(probs, top_p), np.concatenate(alone))


@pytest.mark.long
def test_renormalisers_against_float64():
    close = functools.partial(np.testing.assert_allclose, rtol=1e-6)
    close(sampling.top_k_renorm_probs(PROBS, K), exact(top_k=K))
    for scale in 1, 1e-12, 1e6:
        close(sampling.top_p_renorm_probs(scale * PROBS, P), exact(top_p=P))
    close(sampling.softmax(LOGITS, [0.5, 0, 2]), exact(temperature=[0.5, 0, 2]))
    np.testing.assert_array_equal(sampling.top_k_mask_logits(LOGITS, K), np.where(exact(top_k=K), LOGITS, -np.inf))
    np.testing.assert_array_equal(sampling.top_k_mask_logits(LOGITS, -1), LOGITS)
    for mask in sampling.top_k_mask_logits, jax.jit(sampling.top_k_mask_logits):
        assert np.isfinite(mask(LOGITS, np.array([0, -1, 2]))).sum(axis=1).tolist() == [1, 11, 2]

    rows = jnp.array([[0.5, 0.25, 0.125, 0.125], [0, 0, 0, 0], [0.5, np.nan, 0.5, 0], [1, -1, 1, 0]], jnp.bfloat16)
    by_k, by_p = sampling.top_k_renorm_probs(rows, 3), sampling.top_p_renorm_probs(rows, 0.75)
    assert (by_k.dtype, by_p.dtype) == (jnp.bfloat16, np.float32)
    close(np.float32(by_k), [[0.5, 0.25, 0.125, 0.125], [0] * 4, [np.nan] * 4, [np.nan] * 4])
    close(by_p, [[2 / 3, 1 / 3, 0, 0], [0] * 4, [np.nan] * 4, [np.nan] * 4])
    keywords = [{}, {"batch_invariant": True}, {"out_dtype": "float16"}, {"out": np.zeros((4, 4), np.float16)}]
    assert [sampling.softmax(rows, **each).dtype for each in keywords] == ["float32", "bfloat16", "float16", "float16"]
    ties = np.float32([[0.25, -0.0, 0.5, 0.25]])
    close(sampling.top_k_renorm_probs(ties, 2), ties)
    close(sampling.top_p_renorm_probs(ties, 0.6), ties)
    assert np.isnan(jax.jit(sampling.top_k_mask_logits)(LOGITS, np.array([1, -2, 0]))).all(1).tolist() == [0, 1, 0]
    with pytest.raises(NotImplementedError, match="softmax is forward only"):
        jax.grad(lambda logits: sampling.softmax(logits)[0, 0])(LOGITS)


@pytest.mark.long
def test_keys_seeds_and_offsets():
    def draw(**randomness):
        return tuple(sampling.sampling_from_probs(np.ones((16, 50), np.float32), **randomness).tolist())

    assert draw(generator=jax.random.key(7)) == draw(generator=jax.random.PRNGKey(7))
    assert draw(seed=5) == draw(seed=[5], offset=[0]) == draw(seed=[5] * 16, offset=0, generator=KEY)
    pairs = [(5, 0), (6, 0), (5, 4), (5 + 2**32, 0), (5, 2**32), (2**64 - 1, 0), (2**32 - 1, 0)]
    streams = [draw(seed=seed, offset=offset) for seed, offset in pairs]
    assert len(set(streams)) == len(pairs) and all(len(set(stream)) > 8 for stream in streams)
    traced = jax.jit(lambda seed: sampling.sampling_from_probs(jnp.ones((16, 50)), seed=seed, offset=0))
    assert tuple(traced(-1).tolist()) == streams[5]

    seeds = np.arange(16)
    forwards = draw(seed=seeds, offset=3, batch_invariant=True)
    assert draw(seed=seeds[::-1], offset=3, batch_invariant=True) == forwards[::-1] and len(set(forwards)) > 8
    keys = jax.random.split(jax.random.key(0), 16)
    assert draw(generator=keys[::-1], batch_invariant=True) == draw(generator=keys, batch_invariant=True)[::-1]


@pytest.mark.long
def test_log_probabilities_with_a_temperature_for_each_draw():
    rows, temperatures = ROWS[:60], np.linspace(0.5, 2, 60)
    keywords = {"seed": np.arange(60), "batch_invariant": True, "temperature": temperatures, "return_logprob": True}
    tokens, whole, kept = sampling.top_k_top_p_sampling_from_logits(
        LOGITS, K, P, rows, **keywords, return_kept_logprob=True
    )
    other_tokens, unfiltered = sampling.sampling_from_logits(LOGITS, rows, **keywords)
    for i, (row, temperature) in enumerate(zip(rows, temperatures, strict=True)):
        before, after = filtered(LOGITS[row], temperature), filtered(LOGITS[row], temperature, K[row], P[row])
        want = np.log([before[tokens[i]], after[tokens[i]], before[other_tokens[i]]])
        np.testing.assert_allclose([whole[i], kept[i], unfiltered[i]], want, atol=1e-6)


@pytest.mark.long
def test_unusable_rows_are_flagged_or_get_no_token():
    probs = np.float32([[0, 1], [np.nan, 1], [0, 0], [-1, 2], [np.inf, 1], [0, 1]])
    draw = functools.partial(sampling.top_p_sampling_from_probs, seed=np.arange(8))
    arguments = probs, np.float32([1, 1, 1, 1, 1, 1.5]), np.array([0, 1, 2, 3, 4, 5, 6, -6])
    assert jax.jit(draw)(*arguments).tolist() == [1] + [-1] * 7
    for invariant, filler in (False, 0), (True, -1):
        tokens, valid = jax.jit(functools.partial(draw, return_valid=True, batch_invariant=invariant))(*arguments)
        assert tokens.tolist() == [1] + [filler] * 7 and valid.tolist() == [True] + [False] * 7
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="probs contains NaN, in row 1"):
        jax.jit(functools.partial(draw, check_nan=True))(*arguments).block_until_ready()


@pytest.mark.long
def test_tokens_are_as_wide_as_the_indices_where_jax_allows_it():
    with jax.enable_x64():
        for dtype in np.int32, np.int64:
            tokens = sampling.sampling_from_probs(np.eye(3), jnp.array([2, 0], dtype), seed=1)
            assert tokens.tolist() == [2, 0] and tokens.dtype == dtype


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"generator": None, "offset": 4}, ValueError, "pass both seed and offset"),
        ({"generator": 0}, TypeError, "generator must be a key .* got int"),
        ({"seed": 1}, ValueError, "pass both seed and offset"),
        ({"seed": [1, 2], "offset": 0}, ValueError, "seed must be one value, or one for each of the 3 draws"),
        ({"seed": 1, "offset": 0.5}, TypeError, "offset must hold integers"),
        ({"batch_invariant": True}, ValueError, "a key for each of the 3 draws"),
        ({"filter_apply_order": "top_p_first"}, ValueError, "filter_apply_order must be"),
        ({"indices": [0, 3]}, ValueError, "indices must be from 0 to 2, got 3 at entry 1"),
        ({"top_p": [1, 1, 0]}, ValueError, "top_p must be .* in row 2"),
        ({"out": np.zeros(2, int)}, ValueError, r"out must .* shape \(3,\)"),
        ({"probs": PROBS[0]}, ValueError, r"probs must have shape \[n, vocab\]"),
        ({"probs": PROBS * np.nan, "check_nan": True}, ValueError, "probs contains NaN, in row 0"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        sampling.top_k_top_p_sampling_from_probs(**{"probs": PROBS, "generator": KEY, **BOTH, **change})
