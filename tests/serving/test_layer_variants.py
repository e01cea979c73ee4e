"""The layer with masks, narrower values and latents."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn as ja
from jaxattn.serving import Attention, Bucket, Move, Step, move_pages
from tests import reference
from tests.cases import E4M3, F32, assert_close, bits

call = jax.jit(Attention.__call__, static_argnames=("save_kv_cache", "return_lse"))
random = functools.partial(np.random.default_rng(0).standard_normal, dtype=F32)
Q, K, V = random((9, 4, 24)), random((9, 2, 24)), random((9, 2, 16))
Q_LATENT, Q_ROPE, LATENT, ROPE = random((9, 4, 16)), random((9, 4, 8)), random((9, 16)), random((9, 8))
MLA = (Q_LATENT, Q_ROPE), LATENT, ROPE
PAGES, ROWS = [[7, 2], [5]], (slice(0, 6), slice(6, 9))
WHOLE, PROFILE = (Step.from_lengths([6, 3], [6, 3], pages, 4) for pages in (PAGES, None))


def kv_cache(pages=8):
    return ja.KVCache.zeros(pages, 4, 2, 24, v_head_dim=16, kv_axis=-1, dtype=F32)


def latent_cache(pages=8, **options):
    return ja.LatentCache.zeros(pages, 4, latent_dim=16, rope_dim=8, **{"dtype": F32} | options)


def expected(q=Q, k=K, v=V, scale=None, **by_row):
    results = [
        reference.attention(q[rows], k[rows], v[rows], scale=scale, **{name: x[rows] for name, x in by_row.items()})
        for rows in ROWS
    ]
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


def expected_latent(queries, latent, rope, **by_row):
    keys = np.concatenate([latent, rope], axis=1)[:, None]
    return expected(np.concatenate(queries, axis=2), keys, latent[:, None], scale=0.3, **by_row)


def visible(rows):
    return np.array([[digit == "1" for digit in row] for row in rows.split()])


@pytest.mark.parametrize("pages", [8, 0], ids=["paged", "profile run"])
def test_a_packed_mask_on_flat_inputs_with_narrower_values(pages):
    mask = np.packbits(random((9, 128)) > 0, axis=1, bitorder="little")
    step = Step.from_lengths([6, 3], [6, 3], PAGES if pages else None, 4, buckets=Bucket(9, 2, 32))
    _, out = call(Attention(), kv_cache(pages), step, *(x.reshape(9, -1) for x in (Q, K, V)), mask=mask)
    assert out.shape == (9, 4 * 16)
    assert_close(out.reshape(9, 4, 16), expected(mask=mask)[0], 1e-5)


def test_a_chunked_layer_in_a_profile_run_counts_from_the_new_tokens():
    step = Step.from_lengths([6, 3], [7, 5], None, 4)
    mask = visible("100000 110000 111000 000100 000110 000111 100000 110000 111000")
    assert_close(call(Attention(chunk=3), None, step, Q, K, V)[1], expected(mask=mask)[0], 1e-5)


@pytest.mark.long
def test_spans_with_a_window_in_the_second_pool():
    step = Step.from_lengths([6, 3], [6, 3], PAGES, 4, window_pages=[[1, 0], [2]])
    layer, spans = Attention(sliding_window=2, window_pool=True), np.array([[[1, 4]], [[0, 0]]])
    mask = visible("100000 111100 011100 001100 000110 000011 100000 110000 011000")
    assert_close(call(layer, kv_cache(3), step, Q, K, V, spans=spans)[1], expected(mask=mask)[0], 1e-5)


def test_latent_attention_in_two_steps_with_chunks_and_layers():
    layer, cache = Attention(scale=0.3, chunk=3), latent_cache(num_layers=2)
    mask = visible("100000 110000 111000 000100 000110 000111 100000 110000 111000")
    want, want_lse = expected_latent(*MLA, mask=mask)
    for lengths, rows in (([4, 1], [4, 1]), [0, 1, 2, 3, 6]), (([2, 2], [6, 3]), [4, 5, 7, 8]):
        step = Step.from_lengths(*lengths, PAGES, 4, buckets=Bucket(5, 2, 2))
        new = jax.tree.map(functools.partial(np.take, indices=np.resize(rows, 5), axis=0), MLA)
        cache, (out, lse) = call(layer, cache, step, *new, layer=1, return_lse=True)
        assert_close(out[: len(rows)], want[rows], 1e-5)
        np.testing.assert_allclose(lse[: len(rows)], want_lse[rows], atol=1e-5)
    assert not cache.data[0].any()


def test_a_latent_profile_run_with_flat_queries_and_no_cache():
    queries = Q_LATENT.reshape(9, -1), Q_ROPE.reshape(9, -1)
    cache, out = call(Attention(scale=0.3), None, PROFILE, queries, LATENT, ROPE[:, None])
    assert cache is None
    assert out.shape == (9, 4 * 16)
    assert_close(out.reshape(9, 4, 16), expected_latent(*MLA)[0], 1e-5)


@pytest.mark.long
@pytest.mark.parametrize("pages", [8, 0], ids=["paged", "profile run"])
def test_fp8_latents_and_queries(pages):
    def stored(x, scale):
        return reference.quantise(x, scale, E4M3).astype(np.float64) * scale

    cache = latent_cache(pages, dtype=E4M3, num_layers=2, scale=[9.0, 0.7])
    _, out = call(Attention(scale=0.3, q_scale=0.4), cache, WHOLE if pages else PROFILE, *MLA, layer=1)
    want, _ = expected_latent((stored(Q_LATENT, 0.4), stored(Q_ROPE, 0.4)), stored(LATENT, 0.7), stored(ROPE, 0.7))
    assert out.dtype == F32
    assert_close(out, want, 1e-2)  # fp8 products are taken in 16 bits


@pytest.mark.long
@pytest.mark.parametrize("pages", [8, 0], ids=["paged", "profile run"])
def test_latent_attention_with_sharded_query_heads(pages):
    mesh = jax.make_mesh((2,), ("heads",), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        cache = latent_cache(pages, sharding=ja.CacheSharding(mesh, heads="heads"))
        queries = jax.device_put(MLA[0], NamedSharding(mesh, P(None, "heads")))
        _, out = call(Attention(scale=0.3), cache, WHOLE if pages else PROFILE, queries, LATENT, ROPE)
    assert out.sharding.shard_shape(out.shape) == (9, 2, 16)
    assert_close(out, expected_latent(*MLA)[0], 1e-5)


def test_moves_copy_and_swap_latent_pages():
    data = random((3, 4, 24))
    moves = [Move("copy", [(0, 1)]), Move("out", [(1, 2)]), Move("in", [(2, 2)])]
    cache, host = move_pages({"mla": ja.LatentCache.wrap(data, latent_dim=16)}, {"mla": latent_cache(3)}, moves)
    assert bits(cache["mla"].data) == bits(data[[0, 0, 0]])
    assert bits(host["mla"].data[2]) == bits(data[0])


@pytest.mark.parametrize(
    ("layer", "cache", "arguments", "options", "message"),
    [
        (Attention(), latent_cache, MLA, {}, "scale is required"),
        (Attention(scale=1), latent_cache, (Q, LATENT, ROPE), {}, "q must be the pair"),
        (Attention(scale=1), kv_cache, MLA, {}, "cache must be a LatentCache"),
        (Attention(scale=1), latent_cache, (MLA[0], ROPE, LATENT), {}, "of 16 and 8 columns; got 8 and 16"),
        (Attention(scale=1), latent_cache, (MLA[0], V, ROPE), {}, r"k must be \[T, width\]"),
        (Attention(scale=1), lambda: latent_cache(dtype=E4M3), MLA, {"v_descale": 2.0}, "takes no q_descale"),
        (Attention(), lambda: np.zeros(3), (Q, K, V), {}, "cache must be a KVCache or a LatentCache"),
        (Attention(), lambda: kv_cache(0), (Q, K, K), {}, "v must have the cache's v_head_dim of 16"),
        (Attention(chunk=2), kv_cache, (Q, K, V), {"mask": np.ones((9, 8), bool)}, "mask cannot be given with"),
        (Attention(causal=False), kv_cache, (Q, K, V), {"spans": [[], []]}, "spans is for a causal decoder"),
        (Attention(sliding_window=2), kv_cache, (Q, K, V), {"key_ranges": np.ones((9, 2), int)}, "sliding_window"),
    ],
)
def test_refusals(layer, cache, arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: layer(cache(), WHOLE, *arguments, **options))


@pytest.mark.parametrize("settings", [{"chunk": 0}, {"chunk": 4, "kind": "cross"}, {"chunk": 4, "window": (1, 0)}])
def test_a_bad_chunk_is_refused(settings):
    with pytest.raises(ValueError, match="chunk"):
        Attention(**settings)


def test_a_function_that_was_stored_before_layers_had_a_chunk_still_loads():
    layer = Attention(scale=np.float32(2))
    stored = bytes(jax.export.export(jax.jit(lambda layer: layer.scale))(layer).serialize())
    assert stored.count(b"null, null, null, null]") == 1
    older = stored.replace(b"null, null, null, null]", b"null, null, null]      ")
    assert jax.export.deserialize(bytearray(older)).call(layer) == 2
