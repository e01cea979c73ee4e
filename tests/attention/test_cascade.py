import jax
import numpy as np
import pytest

import jaxattn as ja
from benchmarks.workloads import CASCADE
from tests.cases import Case, assert_close, small
from tests.traffic import count_traffic
from tests.trees import path_by_path, random_trees


def share(case, leader, request, pages):
    case.table[request, :pages] = case.table[leader, :pages]
    for half in 1, 2:
        case.requests[request][half][: pages * 16] = case.requests[leader][half][: pages * 16]


@pytest.mark.long
def test_groups_of_every_kind_equal_plain_attention(backend):
    # No group; a shared prefix with padding inside; one that ends where a request is still writing; nothing in common.
    lengths = [(1, 40), (1, 300), (0, 0), (3, 290), (1, 200), (20, 50), (1, 60), (1, 33), (2, 40), (1, 9)]
    case, groups = Case(lengths, tokens=34, **small(backend)), np.array([1, 5, 7, 7, 9])
    for leader, request, pages in (1, 3, 17), (1, 4, 11), (5, 6, 3):
        share(case, leader, request, pages)
    options = {"sinks": np.arange(4.0), "soft_cap": 3.0}

    @jax.jit
    def attend(q, cache, batch, groups):
        return ja.cascade_attention(q, cache, batch, groups, return_lse=True, backend=backend, **options)

    case.verify(attend(case.q, case.cache(), case.batch(), groups), **options)
    if backend in ("cpu", "xla"):  # offsets that go down are only a poor grouping
        case.verify(attend(case.q, case.cache(), case.batch(), np.array([1, 5, 7, 0, -1])), **options)


def test_with_trees():
    case = Case([(5, 70), (4, 60)], dim=16)
    share(case, 0, 1, 3)
    mask, paths = random_trees(case, 5)
    out = ja.cascade_attention(case.q, case.cache(), case.batch(), [0, 2], tree_mask=mask)
    assert_close(out, path_by_path(case, paths)[0], 1e-2)


@pytest.mark.long
def test_32_requests_read_a_prefix_of_8192_once():
    workload = CASCADE.with_one_kv_head(head_dim=16)
    q, cache, batch = workload.arguments()
    with count_traffic() as traffic:
        out = workload.attend(q, cache, batch, backend="triton-interpret").block_until_ready()
    assert traffic["load", "K"] + traffic["load", "V"] == (8192 + 32 * 128) * 2 * 16 * 2 <= 0.15 * workload.kv_bytes
    assert_close(out, np.asarray(ja.paged_attention(q, cache, batch, out_dtype="f4"), np.float64), 1e-2)


@pytest.mark.long
def test_memory_is_linear_in_the_number_of_requests():
    """A bit for each pair of a request and a group would take 1 KiB a request."""
    requests = 16384
    rows = np.arange(requests + 1, dtype=np.int32)
    batch = ja.Batch(rows, np.full(requests, 40), np.zeros((requests, 4), np.int32))
    arguments = np.zeros((requests, 1, 16), np.float32), ja.KVCache.zeros(4, 16, 1, 16), batch, rows[::2]
    memory = jax.jit(ja.cascade_attention).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 512 * requests


@pytest.mark.long
def test_a_length_beyond_the_table_gives_what_plain_attention_gives():
    cache = ja.KVCache.wrap(jax.random.normal(jax.random.key(0), (4, 2, 4, 1, 16)))
    q, batch = np.ones((3, 1, 16), np.float32), ja.Batch([0, 1, 3], [7, 13], [[0, 1], [0, 2]])
    got, want = jax.jit(lambda b: (ja.cascade_attention(q, cache, b, [0, 2]), ja.paged_attention(q, cache, b)))(batch)
    np.testing.assert_allclose(got, want, atol=1e-6)


def test_refusals():
    case = Case([(1, 9), (1, 9)], dim=16)
    arguments = case.q, case.cache(), case.batch()
    for options in {"sliding_window": 3}, {"alibi_slopes": np.ones(8)}, {"batch_invariant": True}:
        with pytest.raises(NotImplementedError, match="use paged_attention"):
            ja.cascade_attention(*arguments, [0, 2], **options)
    with pytest.raises(ValueError, match="group_start_loc reaches 3"):
        ja.cascade_attention(*arguments, [0, 3])
