"""`Batch.key_ranges`, and what the calls refuse of `key_ranges` and `mask`."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxattn as ja
from tests.cases import F32

BATCH = ja.Batch.from_lengths([2, 1], [6, 3], [[0], [1]])
RANGES, MASK = [[0, 5], [2, 6], [0, 3]], np.ones((3, 8), bool)


def attend(batch=BATCH, **options):
    return ja.paged_attention(np.zeros((3, 1, 16), F32), ja.KVCache.zeros(2, 8, 1, 16, dtype=F32), batch, **options)


@pytest.mark.parametrize(("window", "chunk"), [(None, None), (3, None), (None, 5), (4, 7)])
@settings(max_examples=25)
@given(edges=st.lists(st.integers(0, 20), min_size=4, max_size=4).map(sorted), new=st.integers(0, 22))
def test_ranges_are_the_rule_stated_key_by_key(window, chunk, edges, new):
    spans = [edges[:2], edges[2:]]
    batch = ja.Batch.from_lengths([1, new], [2, 20], [[0], [1]])
    ranges = np.asarray(batch.key_ranges(24, sliding_window=window, chunk=chunk, spans=[[], spans]))
    key, position = np.arange(20), np.arange(20 - new, 20)[:, None]
    want = key <= position
    for begin, end in spans:
        want |= (begin <= position) & (position < end) & (begin <= key) & (key < end)
    want &= key > position - (window or 99)
    want &= key // (chunk or 99) == position // (chunk or 99)
    begins, ends = ranges[1 : 1 + new].T[..., None]
    np.testing.assert_array_equal((begins <= key) & (key < ends), want)
    assert ranges[0].tolist() == [0, 2] and not ranges[1 + new :].any()


def test_run_time_checks_name_a_bad_range_and_spare_the_pages_before_the_ranges(monkeypatch):
    monkeypatch.setenv("JAXATTN_CHECK", "1")
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"request 1: key_ranges\[2\] is \[0, 4\]"):
        jax.jit(lambda ranges: attend(key_ranges=ranges))(np.array([*RANGES[:2], [0, 4]])).block_until_ready()
    trimmed = ja.Batch([0, 3], [12], [[-1, 1]])
    attend(trimmed, key_ranges=[[8, 10]] * 3)
    with pytest.raises(ValueError, match=r"block_table\[0, 0\] is -1"):
        attend(trimmed, key_ranges=[[7, 10]] * 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: BATCH.key_ranges(3, chunk=0), ValueError, "chunk must be at least 1, got 0"),
        (lambda: BATCH.key_ranges(3, spans=[[(0, 2)]]), ValueError, r"spans must have shape \[2, n, 2\]"),
        (lambda: BATCH.key_ranges(3, spans=[[], [(2, 1)]]), ValueError, r"request 1: spans has \[2, 1\]"),
        (lambda: BATCH.key_ranges(3, spans=[[(4, 7)], []]), ValueError, "request 0: the step ends at 6 keys, inside"),
        (lambda: attend(key_ranges=RANGES[:2]), ValueError, r"key_ranges must have shape \[3, 2\], got \(2, 2\)"),
        (lambda: attend(key_ranges=np.array(RANGES, F32)), TypeError, "key_ranges must hold integers"),
        (lambda: attend(key_ranges=RANGES, sliding_window=2), ValueError, "key_ranges.*sliding_window"),
        (lambda: attend(key_ranges=RANGES, mask=MASK), ValueError, "key_ranges.*mask"),
        (lambda: attend(mask=MASK, tree_mask=MASK), ValueError, "mask.*tree_mask"),
        (lambda: attend(mask=MASK[:2]), ValueError, r"mask must have shape \[3, max_keys\]"),
        (lambda: attend(mask=MASK[:, :5]), ValueError, "request 0 has 6 keys, but mask covers only 5"),
        (lambda: attend(mask=MASK.astype(F32)), TypeError, "mask"),
        (lambda: attend(mask=np.ones((3, 9), np.uint8)), ValueError, "8 keys in a byte"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_changing_lengths_ranges_and_scales_compile_nothing(compilations):
    """With q = 0 and latent `j` holding `j`, a row gives the middle of its range."""
    latent = np.arange(40, dtype=F32)[:, None].repeat(16, axis=1)
    cache = ja.LatentCache.zeros(5, 8, latent_dim=16, rope_dim=8, dtype=F32).write(latent, latent[:, :8], range(40))
    q = np.zeros((2, 1, 16), F32), np.zeros((2, 1, 8), F32)
    for length in range(1, 41):
        count = 1 + length % 2
        batch = ja.Batch.from_lengths([1] * count, [length] * count, [range(5)] * count, max_requests=2)
        out = ja.mla_attention(*q, cache, batch, scale=1 / length, key_ranges=batch.key_ranges(2, chunk=16))
        middle = ((length - 1) // 16 * 16 + length - 1) / 2
        np.testing.assert_allclose(np.asarray(out)[:, 0, 0], [middle, middle * (count - 1)], rtol=1e-6)
        assert length == 1 or not compilations
        compilations.clear()
