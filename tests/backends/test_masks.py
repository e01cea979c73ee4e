"""Conformance: `key_ranges` and `mask`."""

import jax
import numpy as np
import pytest

import jaxattn as ja
from tests.cases import BF16, E4M3, Case, assert_close, bits, finest, least_dim, small

LENGTHS = [(1, 700), (3, 67), (0, 9), (70, 70), (1, 1), (37, 650), (5, 2)]
SLOPES = 2.0 ** -np.arange(1, 5)


def key_lens(case):
    """Of each row's request, and 0 for padding."""
    lens = np.repeat([keys for _, keys in case.lengths], [new for new, _ in case.lengths])
    return np.pad(lens, (0, len(case.q) - len(lens)))


def random_ranges(case):
    """In no order from row to row, and some of them empty."""
    ranges = np.sort(np.random.default_rng(1).integers(0, key_lens(case)[:, None] + 1, (len(case.q), 2)), axis=1)
    ranges[2::9, 1] = ranges[2::9, 0]
    return ranges


def random_mask(case, width):
    begin, end = random_ranges(case).T[..., None]
    keys = np.arange(width)
    return (np.random.default_rng(2).random((len(case.q), width)) < 0.4) & (keys >= begin) & (keys < end)


@pytest.mark.floor
def test_any_ranges(backend):
    case = Case(LENGTHS, tokens=120, **small(backend))
    case.check(backend, key_ranges=random_ranges(case))


@pytest.mark.parametrize("batch_invariant", [False, True], ids=["cut anywhere", "in parts"])
def test_chunks_and_spans(backend, batch_invariant):
    case = Case([(1, 1700), (2, 1301), (150, 700)], dtype=finest(backend), **small(backend))
    ranges = case.batch().key_ranges(len(case.q), chunk=1300, spans=[[], [], [(560, 690)]])
    case.check(backend, key_ranges=ranges, batch_invariant=batch_invariant)


@pytest.mark.parametrize("kv_dtype", [BF16, pytest.param(E4M3, marks=pytest.mark.long)], ids=str)
def test_ranges_with_the_other_options_and_without_a_cache(backend, kv_dtype):
    case = Case(LENGTHS, kv_dtype=kv_dtype, k_scale=0.25, v_scale=0.5, tokens=120, **small(backend))
    options = {"key_ranges": random_ranges(case), "soft_cap": 5.0, "alibi_slopes": SLOPES / 8, "sinks": SLOPES}
    case.verify(case.varlen(backend, **options), **options)


def test_bad_ranges_are_clamped_to_the_requests_own_keys(backend):
    case = Case([(1, 40), (1, 200), (6, 150), (30, 41)], tokens=40, **small(backend))
    extremes = [-(2**31), -5, 0, 17, 140, 10**6, 2**31 - 1]
    ranges = np.random.default_rng(0).choice(extremes, (40, 2))
    ranges[:2] = -(2**31), 2**31 - 1
    attend = jax.jit(lambda ranges: case.paged(backend, key_ranges=ranges, scale=-0.1))
    case.verify(attend(ranges), key_ranges=ranges, scale=-0.1)


def test_keys_outside_the_ranges_are_not_read(backend):
    """They are NaN, on both sides, and their pages may be gone."""
    case = Case([(1, 700), (37, 650)], **small(backend))
    ranges = np.array([[333, 410], *([301 + row, 517 - row] for row in range(36)), [0, 0]])
    for row, (_, key_len), (begin, end) in zip(case.table, case.lengths, [(333, 410), (301, 517)], strict=True):
        column, token = np.divmod(np.r_[:begin, end:key_len], 16)
        case.pool[0][:, row[column], token] = np.nan
        row[: begin // 16] = -1
    case.check(backend, key_ranges=ranges)


@pytest.mark.long
def test_batch_invariant_bits_under_ranges_do_not_depend_on_neighbours(backend):
    def run(neighbours):
        case = Case([(1, 1700), (40, 253), *neighbours], **small(backend))
        ranges = case.batch().key_ranges(len(case.q), chunk=1100, sliding_window=590)
        out, lse = case.paged(backend, key_ranges=ranges, batch_invariant=True)
        return bits((out[:41], lse[:41]))

    assert run([]) == run([(1, 3000), (45, 60)])


@pytest.mark.parametrize(
    ("layer", "rows"),
    [
        ({"chunk": 3}, "100000 110000 111000 000100 000110 000111"),
        ({"spans": [[(1, 4)]]}, "100000 111100 111100 111100 111110 111111"),
        ({"spans": [[(1, 4)]], "sliding_window": 2}, "100000 111100 011100 001100 000110 000011"),
        ({}, "100000 110000 111000 111100 111110 111111"),
    ],
    ids=["Llama 4", "Gemma 3 global", "Gemma sliding", "Gemma 4 global"],
)
def test_worked_examples_of_models(backend, layer, rows):
    """With q = 0 and one-hot values, a row's output is positive in the columns of the keys that it sees."""
    v = np.eye(6, least_dim(backend, 16), dtype=finest(backend))[:, None]
    ranges = ja.Batch.from_lengths([6], [6], [[0]]).key_ranges(6, **layer)
    out = ja.varlen_attention(0 * v, v, v, [0, 6], [0, 6], key_ranges=ranges, backend=backend)
    assert " ".join("".join(str(int(x > 0)) for x in row) for row in np.asarray(out)[:, 0, :6]) == rows


def test_worked_example_of_a_bias_and_a_range(backend):
    """Scores 0, 1, 2 over values 1, 2, 3, less half the distance, from key 1 on."""
    q = np.ones((1, 1, least_dim(backend, 16)), finest(backend))
    k = np.arange(3, dtype=q.dtype)[:, None, None] * q
    options = {"scale": 1 / q.size, "alibi_slopes": [0.5], "key_ranges": [[1, 3]], "backend": backend}
    out = ja.varlen_attention(q, k, k + 1, [0, 1], [0, 3], **options)
    np.testing.assert_allclose(out, 2.8176, atol=5e-5, rtol=1e-7 if q.itemsize == 4 else 2**-10)


@pytest.mark.floor
@pytest.mark.within_limits("mask")
@pytest.mark.parametrize("mask", ["booleans"])
def test_any_mask(backend, mask):
    case = Case(LENGTHS, tokens=120, **small(backend))
    case.check(backend, mask=random_mask(case, 701))


@pytest.mark.within_limits("mask")
@pytest.mark.parametrize("mask", ["packed"])
def test_a_packed_mask_without_a_cache_and_with_bits_past_the_keys(backend, mask):
    case = Case(LENGTHS, dtype=finest(backend), **small(backend))
    visible = random_mask(case, 776) | (np.arange(776) >= key_lens(case)[:, None])
    options = {"mask": np.packbits(visible, axis=1, bitorder="little"), "alibi_slopes": SLOPES}
    case.verify(case.varlen(backend, **options), **options)


@pytest.mark.within_limits("mask")
@pytest.mark.parametrize("mask", ["too narrow"])
def test_under_jit_keys_past_the_mask_are_not_seen(backend, mask):
    case = Case([(1, 200), (20, 90)], **small(backend))
    visible = np.ones((21, 32), bool)
    attend = jax.jit(lambda batch: ja.paged_attention(case.q, case.cache(), batch, mask=visible, backend=backend))
    assert_close(attend(case.batch()), case.expected(key_ranges=np.tile([0, 32], (21, 1)))[0], 1e-2)
