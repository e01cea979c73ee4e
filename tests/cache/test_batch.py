import functools
import tracemalloc

import jax
import numpy as np
import pytest

import jaxattn as ja

pytestmark = pytest.mark.floor

TABLE, LENS, STARTS = [[7, 2], [5, 9], [-1, -1], [1, -1]], [6, 8, 0, 1], [0, 3, 4, 4, 5]
CSR = [0, 2, 4, 4, 5], [7, 2, 5, 9, 1, 0, 0, 0], [2, 4, 0, 1]


def lists(tree):
    return [leaf.tolist() for leaf in jax.tree.leaves(tree)]


def test_positions_and_slots():
    batch = ja.Batch(STARTS, LENS, TABLE)
    assert batch.positions(7).tolist() == [3, 4, 5, 7, 0, 0, 0]
    assert batch.slots(7, 4).tolist() == [31, 8, 9, 39, 4, -1, -1]


def test_tokens_without_a_page_get_no_slot():
    batch = ja.Batch([1, 3, 4, 5, 6], [1, 9, 1, 1], [[3, 3], [3, 3], [-1, 0], [2**30, 0]])
    assert batch.slots(6, 4).tolist() == [-1, -1, 12, -1, -1, -1]


SHORT_LISTS = {
    "lists": lambda: ja.Batch.from_lengths([1, 1], [6, 5], [[0, 1], [2]]),
    "traced lists": lambda: jax.jit(lambda pages: ja.Batch.from_lengths([1, 1], [6, 5], pages))([[0, 1], [2]]),
    "csr": lambda: jax.jit(lambda last: ja.Batch.from_csr([0, 1, 2], [0, 2, 3], [0, 1, 2], last, 4))(np.array([2, 5])),
}


@pytest.mark.parametrize("name", SHORT_LISTS)
def test_a_short_list_of_pages_is_not_made_up_with_another_requests(name):
    batch = SHORT_LISTS[name]()
    assert batch.slots(2, 4).tolist() == [5, -1]
    with pytest.raises(ValueError, match=r"request 1: block_table\[1, 1\] is -1, but its 5 keys need a page there"):
        batch.validate(ja.KVCache.zeros(3, 4, 1, 16))


def test_nor_is_a_table_that_is_widened():
    assert ja.Batch.from_lengths([1], [5], np.array([[2]], np.uint8), max_pages=2).slots(1, 4).tolist() == [-1]


def test_a_bad_length_does_not_move_the_other_lists_of_a_csr():
    indptr, indices, last_page_len = ja.Batch([0, 1, 2, 3], [-9, 99, 5], [[1, 2], [3, 4], [5, 6]]).to_csr(4)
    assert lists((indptr, indices, last_page_len)) == [[0, 0, 2, 4], [3, 4, 5, 6, 0, 0], [0, 4, 1]]


def test_one_long_list_of_pages_is_not_paid_for_in_every_row():
    """Padding each list in Python would take 8 bytes an entry, and as many again to convert them."""
    pages = [list(range(127, 8127)), *([page] for page in range(127))]
    tracemalloc.start()
    batch = ja.Batch.from_lengths([1] * 128, [8000] + [1] * 127, pages)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2.5 * batch.block_table.nbytes
    assert batch.slots(128, 1).tolist() == [8126, *range(127)]


def test_the_last_slot_of_the_largest_pool():
    assert ja.Batch([0, 1], [1], [[2**31 - 2]]).slots(1, 1).tolist() == [2**31 - 2]


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_constructors(jit):
    batch = ja.Batch(STARTS, np.array(LENS, np.int64), TABLE)
    assert lists(jit(lambda batch: batch.to_csr(4))(batch)) == list(CSR)
    from_csr = jit(lambda *csr: ja.Batch.from_csr(STARTS, *csr, 4, max_pages=2))
    assert lists(from_csr(*map(np.array, CSR))) == lists(batch)
    from_lengths = jit(lambda *x: ja.Batch.from_lengths(*x, max_requests=3, max_pages=3))
    padded = [[0, 3, 4, 4], [6, 3, 0], [[7, 2, -1], [5, -1, -1], [-1, -1, -1]]]
    assert lists(from_lengths([3, 1], [6, 3], [[7, 2], [5]])) == padded


def test_a_slice_of_csr_need_not_start_at_zero():
    assert lists(ja.Batch.from_csr([0, 1, 2], CSR[0][1:4], CSR[1], CSR[2][1:3], 4))[1:] == [[8, 0], [[5, 9], [-1, -1]]]


def test_a_batch_keeps_its_values_when_the_host_buffer_is_reused():
    table = np.zeros((1, 4096), np.int32)
    batch = ja.Batch([0, 1], [1], table)
    table[:] = 7
    assert not batch.block_table.any()


def test_a_batch_of_shapes_compiles_ahead_of_time():
    batch = ja.Batch(*(jax.ShapeDtypeStruct(shape, np.int32) for shape in ((5,), (4,), (4, 2))))
    slots = jax.jit(lambda batch: batch.slots(3, 4)).lower(batch).compile()
    assert slots(ja.Batch(STARTS, LENS, TABLE)).tolist() == [31, 8, 9]


BAD_BATCHES = [
    ([0, 2, 1], [1, 1], [[0], [1]], "request 1: query_start_loc goes down from 2 to 1"),
    ([-1, 0, 1], [1, 1], [[0], [1]], "request 0: query_start_loc starts at -1"),
    ([0, 1, 3], [1, 2], [[0], [1]], "request 1: query_start_loc reaches 3, but there are 2 rows"),
    ([0, 1, 2], [1, 5], [[0], [1]], "request 1: seq_lens is 5, but must be from 0 to 4"),
    ([0, 1, 2], [-1, 1], [[0], [1]], "request 0: seq_lens is -1"),
    ([0, 1, 2], [1, 1], [[0], [10]], r"request 1: block_table\[1, 0\] is 10, but the cache has pages 0 to 9"),
    ([0, 1, 2], [1, 1], [[-1], [1]], r"request 0: block_table\[0, 0\] is -1"),
]


def test_validate_and_run_time_checks_name_the_request_and_the_value(monkeypatch):
    monkeypatch.setenv("JAXATTN_CHECK", "1")
    cache, q = ja.KVCache.zeros(10, 4, 1, 16), np.zeros((2, 1, 16), np.float32)
    ja.Batch([0, 1, 2], [4, 0], [[9], [-5]]).validate(cache)
    attend = jax.jit(lambda batch: ja.paged_attention(q, cache, batch))
    for *arrays, message in BAD_BATCHES:
        with pytest.raises(ValueError, match=message):
            ja.Batch(*arrays).validate(cache, num_tokens=2)
        with pytest.raises(ValueError, match=message):
            ja.paged_attention(q, cache, ja.Batch(*arrays))
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            attend(ja.Batch(*arrays)).block_until_ready()
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"slots\[1\] is 40"):
        jax.block_until_ready(jax.jit(lambda slots: cache.write(q, q, slots))(np.array([0, 40])))
    with pytest.raises(ValueError, match="request 0: key_start_loc reaches 3"):
        ja.varlen_attention(q, q, q, [0, 2], [0, 3])

    trimmed = ja.Batch([0, 2], [8], [[-1, 3]])  # position 6 sees back to 4 in a window of 3, and to 3 in one of 4
    for check in functools.partial(trimmed.validate, cache), functools.partial(ja.paged_attention, q, cache, trimmed):
        check(sliding_window=3)
        with pytest.raises(ValueError, match=r"block_table\[0, 0\] is -1"):
            check(sliding_window=4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ja.Batch([0, 1], [1, 1], [[0]]), ValueError, r"got \(2,\), \(2,\) and \(1, 1\)"),
        (lambda: ja.Batch([0, 1], [1.5], [[0]]), TypeError, "seq_lens must hold integers"),
        (lambda: ja.Batch([0, 1], [1], [0]), ValueError, "block_table must have 2 dimensions"),
        (lambda: ja.Batch([0, 1, 2], [1, 1], [[0], [1, 2]]), ValueError, "block_table must be a rectangular"),
        (lambda: ja.Batch([0, 1], [1], np.array([[2**32]])), ValueError, "block_table holds 4294967296"),
        (lambda: ja.Batch.from_lengths([-1], [1], [[0]]), ValueError, "request 0: query_lens is -1"),
        (lambda: ja.Batch.from_lengths([1], [1, 1], [[0]]), ValueError, "one entry per request"),
        (lambda: ja.Batch.from_lengths([1], [1], [[0, 1]], max_pages=1), ValueError, "max_pages must be at least 2"),
        (lambda: ja.Batch.from_csr(STARTS, *CSR, 4, max_pages=1), ValueError, "max_pages must be at least 2"),
        (lambda: ja.Batch.from_csr(STARTS, *CSR, 2), ValueError, "request 1: last_page_len is 4"),
        (lambda: jax.jit(lambda b: b.validate(None))(ja.Batch(STARTS, LENS, TABLE)), TypeError, "JAXATTN_CHECK=1"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("requests", [40, 3000, 20_000], ids=["all pairs", "by platform", "always searched"])
def test_slots_and_positions_at_every_size_of_batch(requests):
    rng = np.random.default_rng(0)
    query_lens, contexts = rng.integers(0, 4, requests), rng.integers(0, 5, requests)
    table = rng.permutation(2 * requests).reshape(requests, 2)
    batch = ja.Batch.from_lengths(query_lens, contexts + query_lens, table)
    owners = np.repeat(np.arange(requests), query_lens)
    positions = np.concatenate([context + np.arange(n) for context, n in zip(contexts, query_lens, strict=True)])
    slots = table[owners, positions // 4] * 4 + positions % 4
    np.testing.assert_array_equal(batch.positions(len(owners) + 2), [*positions, 0, 0])
    np.testing.assert_array_equal(batch.slots(len(owners) + 2, 4), [*slots, -1, -1])
