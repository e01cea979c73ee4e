"""What every backend must compute. `--backends triton,mosaic` runs it on a GPU.

A test here passes only on the right answer. Parameters beyond a backend's limits are deselected by the `within_limits`
marker, and `test_declines.py` tests that the backend declines just those.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import jaxattn as ja
from tests import reference
from tests.cases import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    LAYOUTS,
    MOSAIC_HEAD_SIZES,
    Case,
    arrange,
    assert_close,
    bits,
    finest,
    is_mosaic,
    least_dim,
    small,
    untouched,
)

# Decode, multi-token decode, an empty request, prefill, a chunk, and more queries than keys.
MIXED = [(1, 700), (3, 67), (0, 9), (70, 70), (1, 1), (37, 650), (5, 2)]
SLOPES = 2.0 ** -np.arange(1, 5)
SINKS = np.array([0.5, -np.inf, 6.0, -3.0])

OPTIONS = {
    "plain": {},
    "not causal": {"causal": False},
    "sliding window": {"sliding_window": 20},
    "long window": {"sliding_window": 640},
    "two-sided window": {"causal": False, "window": (7, 3)},
    "right bound": {"causal": False, "window": (None, 2)},
    "soft cap": {"soft_cap": 1.5},
    "huge soft cap": {"soft_cap": 1e4},
    "slopes": {"alibi_slopes": SLOPES, "causal": False},
    "slopes per request": {"alibi_slopes": SLOPES / np.arange(1, 8)[:, None]},
    "a query scale per request and head": {"q_scale": np.linspace(0.3, 2, 14).reshape(7, 2)},
    "sinks": {"sinks": SINKS},
    "batch invariant": {"batch_invariant": True},
    "everything": {"sliding_window": 300, "soft_cap": 5.0, "alibi_slopes": SLOPES / 8, "sinks": SINKS, "q_scale": 0.7},
}


# The slowest tests come first, so that parallel workers finish together.
@st.composite
def random_calls(draw, mosaic):
    kv_heads, group = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 4, 7, 16]))
    dtype = draw(st.sampled_from([BF16, F16] if mosaic else [F32, BF16, F16]))
    layout, kv_axis = draw(st.sampled_from(LAYOUTS))
    distance = st.none() | st.integers(0, 200)
    case = Case(
        draw(st.lists(st.tuples(st.sampled_from([1, 1, 2, 5, 33, 0]), st.integers(0, 400)), min_size=1, max_size=5)),
        heads=kv_heads * group,
        kv_heads=kv_heads,
        dim=draw(st.sampled_from(MOSAIC_HEAD_SIZES)) if mosaic else 8 * draw(st.integers(2, 10)),
        page=draw(st.sampled_from([8, 16, 24, 64, 200] if mosaic else [1, 3, 8, 16, 64, 200])),
        dtype=dtype,
        kv_dtype=draw(st.sampled_from([dtype, dtype, E4M3, E5M2])),
        layout=layout,
        kv_axis=kv_axis,
        k_scale=draw(st.floats(0.25, 4)),
        v_scale=draw(st.floats(0.25, 4)),
        tokens=170,
        seed=draw(st.integers(0, 99)),
    )
    per_head = st.lists(st.floats(0, 0.5), min_size=case.heads, max_size=case.heads).map(np.array)
    optional = {
        "causal": st.booleans(),
        "window": st.tuples(distance, distance),
        "soft_cap": st.floats(0.5, 50),
        "alibi_slopes": per_head,
        "sinks": per_head,
        "batch_invariant": st.booleans(),
    }
    return case, draw(st.fixed_dictionaries({}, optional=optional)), draw(st.sampled_from([Case.paged, Case.varlen]))


@pytest.mark.long
@pytest.mark.parametrize("part", range(3))
def test_random_shapes_and_options(backend, part):
    @seed(part)
    @settings(max_examples=6)
    @given(random_calls(is_mosaic(backend)))
    def check(call):
        case, options, run = call
        case.verify(run(case, backend, **options), **options)

    check()


@pytest.mark.long
@settings(max_examples=25)
@given(lengths=st.lists(st.tuples(st.integers(0, 30), st.integers(0, 900)), min_size=4, max_size=4))
def test_random_lengths_in_one_shape(backend, lengths):
    Case(lengths, tokens=120, max_pages=57, num_pages=240, **small(backend)).check(backend, window=(500, None))


@pytest.mark.floor
def test_mixed_batch(backend):
    Case(MIXED, tokens=125).check(backend)


@pytest.mark.parametrize("name", OPTIONS)
def test_option(backend, name):
    Case(MIXED, dtype=finest(backend), **small(backend)).check(backend, **OPTIONS[name])


@pytest.mark.floor
@pytest.mark.parametrize("kv_dtype", [BF16, E4M3], ids=str)
def test_every_option_without_a_cache(backend, kv_dtype):
    case = Case(MIXED, kv_dtype=kv_dtype, k_scale=0.25, v_scale=0.5, tokens=120, **small(backend))
    case.verify(case.varlen(backend, **OPTIONS["everything"]), **OPTIONS["everything"])


@pytest.mark.parametrize("soft_cap", [1e-50, 1e39])
def test_a_soft_cap_beyond_float32(backend, soft_cap):
    Case([(1, 40), (20, 20)], dtype=finest(backend), **small(backend)).check(backend, soft_cap=soft_cap)


@pytest.mark.parametrize("scale", [0.3, 0.0, -0.3])
def test_any_scale(backend, scale):
    Case(MIXED, dtype=finest(backend), **small(backend)).check(backend, scale=scale)


@pytest.mark.long
@pytest.mark.within_limits("dtype", "kv_dtype")
@pytest.mark.parametrize(
    ("dtype", "kv_dtype"),
    [
        (F16, F16),
        (F32, BF16),
        (BF16, F32),
        (F16, BF16),
        (BF16, E5M2),
        (F16, E4M3),
        (F32, E4M3),
        (E4M3, E4M3),
        (E4M3, BF16),
        (E4M3, F16),
    ],
    ids=str,
)
def test_dtypes(backend, dtype, kv_dtype):
    Case([(1, 300), (20, 40)], dtype=dtype, kv_dtype=kv_dtype, **small(backend)).check(backend, q_scale=0.5)


@pytest.mark.within_limits("dtype")
@pytest.mark.parametrize(("dtype", "out_dtype"), [(F32, F16), (BF16, F16), (F16, BF16), (F16, F32)], ids=str)
def test_out_dtype(backend, dtype, out_dtype):
    Case([(1, 300), (20, 40)], dtype=dtype, **small(backend)).check(backend, out_dtype=out_dtype)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_bfloat16_queries_keep_their_range_beside_an_fp8_cache(backend, size):
    case = Case([(2, 40)], kv_dtype=E4M3, **small(backend))
    case.q[:] = case.requests[0][0][:] = (case.q.astype(F32) * size).astype(BF16)
    case.check(backend, scale=0.2 / size)


@pytest.mark.parametrize(("layout", "kv_axis"), LAYOUTS)
def test_stacked_layers_in_each_layout(backend, layout, kv_axis):
    Case([(1, 150), (3, 19)], layout=layout, kv_axis=kv_axis, num_layers=3, layer=1, **small(backend)).check(backend)


@pytest.mark.long
@pytest.mark.within_limits("page")
@pytest.mark.parametrize("page", [1, 5, 8, 40, 48, 131, 136, 512])
def test_page_size(backend, page):
    """Pages of 5 and 131 straddle the tiles of keys, and so do 40 and 136, which Mosaic takes."""
    Case([(1, 700), (2, 131), (2, page)], page=page, layout="HND", **small(backend)).check(backend)


def test_scan_over_layers_with_a_scale_each(backend):
    case = Case([(1, 40), (2, 2)], kv_dtype=E4M3, **small(backend))
    k, v = (np.concatenate([request[i] for request in case.requests]).astype(F32) for i in (1, 2))
    scales = np.array([0.25, 1.0, 2.0])  # powers of two, so that every layer stores the same numbers

    @jax.jit
    def run(cache, batch, everything):
        def layer(cache, index):
            slots = everything.slots(len(k), 16)
            cache = cache.write(k * cache.k_scale[index], v * cache.v_scale[index], slots, layer=index, backend=backend)
            options = {"scale": 0.2 / cache.k_scale[index], "layer": index, "backend": backend}
            return cache, ja.paged_attention(case.q, cache, batch, **options)

        return jax.lax.scan(layer, cache, jnp.arange(3))[1]

    cache = ja.KVCache.zeros(
        case.num_pages, 16, 2, case.dim, dtype=E4M3, num_layers=3, k_scale=scales, v_scale=scales[::-1]
    )
    outs = run(cache, case.batch(), ja.Batch.from_lengths([40, 2], [40, 2], case.table))
    for out, v_scale in zip(outs, scales[::-1], strict=True):
        assert_close(out, case.expected(scale=0.2)[0] * v_scale, 1e-2)


def test_the_reference_agrees_with_torch():
    q, k, v = (x.astype(np.float64) for x in Case([(9, 30)]).requests[0])
    distance = torch.arange(30) - torch.arange(21, 30)[:, None]
    slopes = torch.linspace(0.1, 0.8, 8, dtype=torch.float64)
    bias = (-slopes[:, None, None] * distance.abs()).masked_fill((distance > 0) | (distance <= -12), -torch.inf)
    heads_first = (torch.from_numpy(x).transpose(0, 1) for x in (q, k, v))
    want = torch.nn.functional.scaled_dot_product_attention(*heads_first, bias, enable_gqa=True).transpose(0, 1)
    assert_close(reference.attention(q, k, v, sliding_window=12, alibi_slopes=slopes.numpy())[0], want.numpy(), 1e-12)


@pytest.mark.parametrize(
    ("options", "out", "lse"),
    [
        ({}, 2.5752, 2.4076),
        ({"window": (1, None)}, 2.7311, 2.3133),
        ({"soft_cap": 2.0}, 2.4424, 2.0927),
        ({"alibi_slopes": [0.5]}, 2.7465, 2.2413),
        ({"soft_cap": 2.0, "alibi_slopes": [0.5]}, 2.6508, 1.8692),
        ({"sinks": [1.0]}, 2.0689, 2.6265),
    ],
)
def test_worked_example(backend, options, out, lse):
    """Logits 0, 1, 2 over values 1, 2, 3."""
    q = np.ones((1, 1, least_dim(backend, 16)), finest(backend))
    k = np.arange(3, dtype=q.dtype)[:, None, None] * q
    got = ja.varlen_attention(
        q, k, k + 1, [0, 1], [0, 3], scale=1 / q.size, return_lse=True, backend=backend, **options
    )
    np.testing.assert_allclose(got[0], out, atol=5e-5, rtol=1e-7 if q.dtype == F32 else 2**-10)
    np.testing.assert_allclose(got[1], lse, atol=5e-5)


@pytest.mark.parametrize("kv_dtype", [BF16, E4M3], ids=str)
def test_what_a_pool_held_before_changes_no_bit(backend, kv_dtype):
    results = []
    for fill in 0.0, np.nan, np.inf:
        case = Case([(1, 1), (13, 13), (1, 17), (2, 129)], kv_dtype=kv_dtype, fill=fill)
        k, v = (np.concatenate([request[i] for request in case.requests]).astype(BF16) for i in (1, 2))
        case.pool[:] = np.float32(fill).astype(kv_dtype)
        slots = ja.Batch.from_lengths([1, 13, 17, 129], [1, 13, 17, 129], case.table).slots(len(k), 16)
        cache = case.cache().write(k, v, slots, backend=backend)
        results.append(ja.paged_attention(case.q, cache, case.batch(), return_lse=True, backend=backend))
        case.verify(results[-1])
    assert bits(results[0]) == bits(results[1]) == bits(results[2])


def test_pages_behind_the_window_may_be_gone(backend):
    case = Case([(1, 700), (37, 650)], **small(backend))
    for row, (query_len, key_len) in zip(case.table, case.lengths, strict=True):
        column, token = np.divmod(np.arange(key_len - query_len - 19), 16)
        case.pool[0][:, row[column], token] = np.nan
        row[: column[-1]] = -1
    case.check(backend, sliding_window=20)


@pytest.mark.parametrize("batch_invariant", [False, True], ids=["split", "unsplit"])
def test_requests_without_keys(backend, batch_invariant):
    for key_lens in [5, 0, 300, 0], [0, 0, 0, 0]:
        Case([(1, n) for n in key_lens], max_pages=20, num_pages=24).check(backend, batch_invariant=batch_invariant)


def test_a_pool_of_one_page(backend):
    case = Case([(2, 8)], heads=1, kv_heads=1, dim=64, page=8, kv_axis=None)
    cache = ja.KVCache.wrap([x[case.table[0, :1]] for x in case.pool[0]])
    case.verify(ja.paged_attention(case.q, cache, ja.Batch([0, 2], [8], [[0]]), return_lse=True, backend=backend))
    np.testing.assert_array_equal(ja.paged_attention(case.q, cache, ja.Batch([0, 2], [8], [[1]]), backend=backend), 0)


def test_padding_rows_are_empty_even_with_sinks(backend):
    Case([(1, 20), (0, 4), (2, 9)], tokens=8).check(backend, sinks=np.arange(8.0))


def test_rows_before_the_first_request_are_padding(backend):
    case = Case([(2, 9), (1, 20)], tokens=60, **small(backend))
    batch = ja.Batch(case.starts[1:], [20], case.table[1:])
    want = case.expected()[0]
    want[:2] = 0
    assert_close(ja.paged_attention(case.q, case.cache(), batch, backend=backend), want, 1e-2)


@pytest.mark.parametrize(
    ("tokens", "requests", "pages", "width"), [(0, 1, 2, 1), (2, 0, 2, 1), (2, 1, 0, 1), (2, 1, 2, 0)]
)
def test_empty_shapes(backend, tokens, requests, pages, width):
    q = np.ones((tokens, 2, least_dim(backend, 16)), finest(backend))
    batch = ja.Batch([0, tokens][: requests + 1], [0] * requests, np.zeros((requests, width), int))
    cache = ja.KVCache.zeros(pages, 8, *q.shape[1:], dtype=q.dtype).write(q, q, batch.slots(tokens, 8), backend=backend)
    out, lse = ja.paged_attention(q, cache, batch, return_lse=True, backend=backend)
    np.testing.assert_array_equal(out, np.zeros_like(q))
    np.testing.assert_array_equal(lse, np.full((tokens, 2), -np.inf))


def test_the_empty_state_is_the_identity_of_merging(backend):
    full, empty = (Case([(1, n)], max_pages=2, num_pages=4).paged(backend) for n in (9, 0))
    assert bits(ja.merge_states(*full, *empty)) == bits(ja.merge_states(*empty, *full)) == bits(full)
    assert bits(ja.merge_states(*empty, *empty)) == bits(empty)


@pytest.mark.long
@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (40, 8), (24, 4), (71, 1), (3, 3)])
def test_group_size(backend, heads, kv_heads):
    Case([(1, 140), (3, 30), (19, 50)], heads=heads, kv_heads=kv_heads, dim=least_dim(backend, 16)).check(backend)


def test_a_prefill_in_a_batch_shaped_like_decode(backend):
    Case([(1, 30), (19, 200), *[(0, 0)] * 20], **small(backend)).check(backend)


@pytest.mark.long
@pytest.mark.within_limits("dim")
@pytest.mark.parametrize("dim", [64, 72, 80, 96, 112, 128, 192, 256])
def test_head_size_beside_a_head_of_nan(backend, dim):
    case = Case([(1, 140), (9, 30)], dim=dim)
    case.pool[..., 1, :] = np.nan
    out, _ = case.paged(backend)
    assert_close(out[:, :4], case.expected()[0][:, :4], 1e-2)


def test_window_counts_the_query_own_key(backend):
    v = np.arange(40, dtype=F32)[:, None, None] * np.ones((2, 128), F32)
    cache = ja.KVCache.zeros(3, 16, 2, 128).write(v, v, np.arange(40), backend=backend)
    q, batch = np.zeros((1, 8, 128), BF16), ja.Batch([0, 1], [40], [[0, 1, 2]])
    np.testing.assert_array_equal(ja.paged_attention(q, cache, batch, sliding_window=16, backend=backend), 31.5)


@pytest.mark.parametrize("kv_dtype", [BF16, E4M3], ids=str)
def test_scales_reach_decode_prefill_and_split(backend, kv_dtype):
    Case([(1, 9), (40, 40), (1, 1500)], kv_dtype=kv_dtype, k_scale=0.25, v_scale=0.5).check(backend, soft_cap=2.0)


def test_lse_is_a_natural_logarithm(backend):
    case = Case([(1, 8)])
    case.q[:] = 0
    np.testing.assert_allclose(case.paged(backend)[1], 2.0794415, rtol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("request_", [(1, 253), (253, 253), (2, 1700)], ids=str)
def test_batch_invariant_bits_do_not_depend_on_neighbours(backend, request_):
    def run(neighbours, **sizes):
        case = Case([request_, *neighbours], **small(backend), **sizes)
        out, lse = case.paged(backend, batch_invariant=True)
        case.verify((out, lse))
        results = [bits((out[: request_[0]], lse[: request_[0]]))]
        if neighbours:  # and once more, at the other end of the batch
            q = np.concatenate([case.q[request_[0] :], case.q[: request_[0]]])
            batch = ja.Batch.from_lengths(*np.array([*neighbours, request_]).T, np.roll(case.table, -1, axis=0))
            out, lse = ja.paged_attention(
                q, case.cache(), batch, batch_invariant=True, return_lse=True, backend=backend
            )
            results.append(bits((out[-request_[0] :], lse[-request_[0] :])))
        return results

    alone, *others = run([]) + run([(1, 3000), (45, 60)], max_pages=700)
    assert others == [alone, alone]


@pytest.mark.long
def test_one_compilation_serves_every_batch_of_a_shape(backend, compilations):
    @jax.jit
    def step(q, k, cache, batch, scale):
        cache = cache.write(k, k, batch.slots(len(q), 8), backend=backend)
        return ja.paged_attention(q, cache, batch, scale=scale, backend=backend)

    rng = np.random.default_rng(0)
    q, k = rng.standard_normal((2, 9, 1, least_dim(backend, 16))).astype(finest(backend))
    data = jnp.zeros((16, 2, 8, *q.shape[1:]), np.uint8)
    counts = []
    for _ in range(200):
        query_lens = rng.integers(1, 4, rng.integers(1, 4))
        seq_lens, table = query_lens + rng.integers(0, 29), rng.permutation(16).reshape(4, 4)[: len(query_lens)]
        batch = ja.Batch.from_lengths(query_lens, seq_lens, table, max_requests=4)
        cache = ja.KVCache.wrap(data, dtype=E4M3, k_scale=rng.uniform(0.5, 2), v_scale=rng.uniform(0.5, 2))
        assert np.isfinite(step(q, k, cache, batch, rng.uniform())).all()
        counts.append(len(compilations))
    assert counts[0] == counts[-1] > 0


def test_bad_metadata_does_no_damage_to_others(backend):
    case = Case([(1, 40), (20, 40), (1, 40), (1, 40), (1, 40)], **small(backend))
    case.table[1:3, :3] = [[-1, case.num_pages, 2**31 - 1], [-(2**31), 2**27, -5]]
    attend = jax.jit(lambda batch: ja.paged_attention(case.q, case.cache(), batch, backend=backend))
    want = case.expected()[0]
    want[1:] = 0  # pages outside the pool read as zeros
    out = attend(ja.Batch(case.starts, [40, 40, 40, -7, 2**31 - 1], case.table))
    assert_close(out[:-1], want[:-1], 1e-2)
    out = attend(ja.Batch([0, 1, 2**31 - 1, -4, 3, 99], [40] * 5, case.table))
    assert_close(out[:1], want[:1], 1e-2)


@pytest.mark.parametrize("options", [{}, {"sliding_window": 9}], ids=["plain", "window"])
def test_rows_past_q_and_keys_past_the_table_move_no_position(backend, options):
    """With q = 0, a row's LSE counts the keys that it sees."""
    case = Case([(6, 32), (1, 32), (20, 32), (1, 32)], **small(backend))
    q, capacity = jnp.zeros_like(case.q), case.table.shape[1] * 16
    table = np.tile(case.table[:, :1], case.table.shape[1])
    attend = jax.jit(lambda b: ja.paged_attention(q, case.cache(), b, return_lse=True, backend=backend, **options))
    for starts, lens in [
        ([0, 6, 7, 27, 33], [capacity + 2, 2**31 - 1, capacity + 12, 30]),
        ([0, 6, 2**31 - 1, 27, 28], [32, 32, 32, 32]),
        ([0, 6, 7, 0, -1], [3, 32, 32, 32]),
    ]:
        batch = ja.Batch(starts, lens, table)
        position, owned = np.asarray(batch.positions(len(q)), np.int64), np.arange(len(q)) < max(starts)
        first = np.maximum(position + 1 - options.get("sliding_window", 2**40), 0)
        seen = np.clip(np.minimum(position + 1, capacity) - first, 0, None) * owned
        np.testing.assert_array_equal(np.exp(attend(batch)[1][:, 0]).round(), seen)


def test_a_tree_with_alibi_reads_no_row_past_q(backend):
    case = Case([(8, 24)], **small(backend))
    slopes = np.linspace(0.1, 0.4, case.q.shape[1], dtype=np.float32)
    options = {"tree_mask": np.tri(4, 8, dtype=bool), "alibi_slopes": slopes, "backend": backend}
    attend = jax.jit(lambda batch: ja.paged_attention(case.q[:4], case.cache(), batch, **options))
    assert_close(attend(ja.Batch([0, 8], [24], case.table)), case.expected(alibi_slopes=slopes)[0][:4], 1e-2)


def test_a_layer_that_does_not_exist_is_neither_read_nor_written(backend):
    case = Case([(1, 9)], num_layers=2, layer=1, **small(backend))

    @jax.jit
    def run(cache, layer):
        cache = cache.write(case.q[:, :2], case.q[:, :2], [0], layer=layer, backend=backend)
        return cache.data, ja.paged_attention(case.q, cache, case.batch(), layer=layer, backend=backend)

    for layer in -1, 2:
        data, out = run(case.cache(), layer)
        assert bits(data) == bits(case.cache().data)
        np.testing.assert_array_equal(out, 0)


@pytest.mark.long
@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize("kv_dtype", [E4M3, BF16], ids=str)
def test_offsets_past_32_bits(backend, kv_dtype):
    case = Case([(3, 64)], kv_heads=8, kv_dtype=kv_dtype)
    table = [[0, 131071, 131072, 131079]]

    @jax.jit
    def run(q, k, v, batch, slots):
        cache = untouched(ja.KVCache.zeros(131080, 16, 8, 128, dtype=kv_dtype)).write(k, v, slots, backend=backend)
        return ja.paged_attention(q, cache, batch, return_lse=True, backend=backend), cache.data[131079, 1, 15]

    q, k, v = (x.astype(BF16) for x in case.requests[0])
    result, last = run(q, k, v, ja.Batch([0, 3], [64], table), ja.Batch([0, 64], [64], table).slots(64, 16))
    case.verify(result)
    assert bits(last) == bits(case.requests[0][2][-1])


@pytest.mark.floor
@pytest.mark.parametrize(("layout", "kv_axis"), LAYOUTS)
@pytest.mark.parametrize("kv_dtype", [BF16, E5M2], ids=str)
def test_write_changes_its_slots_and_nothing_else(backend, layout, kv_axis, kv_dtype):
    sizes = {"heads": 3, "kv_heads": 3, "dim": 24, "page": 5, "num_layers": 2}
    case = Case([(1, 20)], kv_dtype=kv_dtype, layout=layout, kv_axis=kv_axis, k_scale=0.3, v_scale=1.7, **sizes)
    slots = np.array([7, -1, 0, 29, 30, 2**31 - 1, -30, -(2**31)])
    new = np.random.default_rng(1).standard_normal((2, 8, 3, 24), F32)
    write = jax.jit(lambda cache, slots: cache.write(*new, slots, layer=1, backend=backend).data)
    assert bits(write(case.cache(), np.full(8, -1))) == bits(case.cache().data)
    got = write(case.cache(), slots)
    for half, scale in enumerate((0.3, 1.7)):
        stored = new[half].astype(BF16) if kv_dtype == BF16 else reference.quantise(new[half], scale, kv_dtype)
        case.pool[1, half, [1, 0, 5], [2, 0, 4]] = stored[[0, 2, 3]]
    assert bits(got) == bits(arrange(case.pool, layout, kv_axis))


def written_bytes(values, scale, dtype, backend):
    x = np.pad(np.asarray(values, F32), (0, -len(values) % 256)).reshape(-1, 1, 256)
    cache = ja.KVCache.zeros(len(x), 1, 1, 256, dtype=dtype, kv_axis=None, k_scale=scale)
    return np.asarray(cache.write(x, x, np.arange(len(x)), backend=backend).data[0]).ravel()[: len(values)]


def test_fp8_worked_examples(backend):
    assert written_bytes([1, 0.3, -100, 300], 0.5, E4M3, backend).tobytes().hex() == "4032f47e"
    saturating = torch.tensor([448.0, 464, 465, 1000, -1000])
    want = saturating.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).tolist()
    assert written_bytes(saturating.tolist(), 1.0, E4M3, backend).tolist() == want == [0x7E] * 4 + [0xFE]
    assert written_bytes([1e5, np.inf, -np.inf, np.nan], 1.0, E5M2, backend).tolist() == [0x7B, 0x7B, 0xFB, 0x7F]


@pytest.mark.floor
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_fp8_rounding_at_and_beside_every_tie(backend, dtype, scale):
    codes = np.arange(0x7C if dtype == E5M2 else 0x7F, dtype=np.uint8).view(dtype).astype(F32)
    values = np.concatenate([codes, (codes[1:] + codes[:-1]) / 2]) * np.float32(scale)
    values = np.concatenate([values, np.nextafter(values[1:], 0), np.nextafter(values[1:], np.inf)])
    values = np.concatenate([values, -values])
    want = reference.quantise(values, scale, dtype).view(np.uint8)
    np.testing.assert_array_equal(written_bytes(values, scale, dtype, backend), want)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_every_fp8_byte_is_read_exactly(backend, dtype):
    v = np.arange(256, dtype=np.uint8).view(dtype).reshape(1, 1, 256)
    q = np.zeros(v.shape, finest(backend))
    out = ja.varlen_attention(q, q.astype(dtype), v, [0, 1], [0, 1], backend=backend)
    np.testing.assert_array_equal(out, v.astype(F32))
