import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import jaxattn as ja
from jaxattn.serving import Attention, Bucket, Step
from tests import reference
from tests.cases import E4M3, F32, assert_close, bits

call = jax.jit(Attention.__call__, static_argnames="save_kv_cache")
Q, K, V = (np.random.default_rng(i).standard_normal((9, heads, 16), F32) for i, heads in enumerate((4, 2, 2)))
PAGES, ROWS = [[7, 2], [5]], (slice(0, 6), slice(6, 9))
WHOLE = Step.from_lengths([6, 3], [6, 3], PAGES, 4)


def new_cache(pages=8, **options):
    return ja.KVCache.zeros(pages, 4, 2, 16, **{"dtype": F32} | options)


def expected(q=Q, k=K, v=V, **options):
    return np.concatenate([reference.attention(q[rows], k[rows], v[rows], **options)[0] for rows in ROWS])


@pytest.mark.long
def test_chunks_a_profile_run_and_an_unsaved_step_equal_a_whole_prefill():
    options = {"sliding_window": 4, "soft_cap": 3.0, "scale": 0.4, "alibi_slopes": np.ones(4) / 8, "sinks": np.ones(4)}
    layer, want = Attention(**options), expected(**options)
    cache, padded = new_cache(), Bucket(9, 2, 2)
    for lengths, rows in (([4, 1], [4, 1]), [0, 1, 2, 3, 6]), (([2, 2], [6, 3]), [4, 5, 7, 8]):
        step = Step.from_lengths(*lengths, PAGES, 4, buckets=padded)
        cache, out = call(layer, cache, step, *(x[np.resize(rows, 9)] for x in (Q, K, V)))
        assert_close(out[: len(rows)], want[rows], 1e-5)
    same, out = call(layer, cache, WHOLE, Q, 0 * K, 0 * V, save_kv_cache=False)
    assert bits(same.data) == bits(cache.data)
    assert_close(out, want, 1e-5)
    _, flat = call(
        layer, new_cache(0), Step.from_lengths([6, 3], [6, 3], None, 4), *(x.reshape(9, -1) for x in (Q, K, V))
    )
    assert_close(flat.reshape(9, 4, 16), want, 1e-5)


def test_a_layer_takes_a_tree():
    alone = np.concatenate([np.eye(6, dtype=bool), np.eye(3, 6, dtype=bool)])
    _, out = call(Attention(), new_cache(), WHOLE, Q, K, V, tree_mask=alone)
    assert_close(out, V.repeat(2, axis=1), 1e-5)
    with pytest.raises(NotImplementedError, match="a tree needs"):
        Attention()(None, WHOLE, Q, K, V, tree_mask=alone)


def test_an_fp8_layers_profile_run_needs_no_cache():
    rounded = (Q * 2).astype(E4M3).astype(F32) / 2
    assert_close(call(Attention(q_scale=0.5), None, WHOLE, Q, K, V)[1], expected(rounded), 1e-5)


@pytest.mark.long
def test_the_engines_paddings_and_a_shortened_table_change_no_real_row():
    layer = Attention(sliding_window=2)
    cache, _ = call(layer, new_cache(), WHOLE, Q, K, V)
    new = [x[[5, 8]] for x in (Q, K, V)]
    # vLLM pads with length 1 or 0 and slot -1, and SGLang with its scratch slot. A window needs only the last pages.
    for lengths, table, slot in (
        ([6, 1], PAGES, -1),
        ([6, 0], PAGES, -1),
        ([6, 1], [[7, 2], [0]], 0),
        ([2, 1], [[2, 0], [5]], -1),
    ):
        step = Step(ja.Batch.from_lengths([1, 1], lengths, table), np.array([9, slot]), np.zeros(2, int))
        after, out = call(layer, cache, step, *new)
        assert_close(out[:1], expected(sliding_window=2)[5:6], 1e-5)
        assert bits(after.data[1:]) == bits(cache.data[1:])


def test_a_windowed_layer_uses_the_second_pool():
    step = Step.from_lengths([6, 3], [6, 3], PAGES, 4, window_pages=[[1, 0], [2]])
    cache, out = call(Attention(sliding_window=3, window_pool=True), new_cache(3), step, Q, K, V)
    assert_close(out, expected(sliding_window=3), 1e-5)
    np.testing.assert_array_equal(cache.read([4, 1, 8])[0], K[[0, 5, 6]])


def test_a_windowed_encoder_only_layer_looks_left():
    cache, out = call(Attention("encoder_only", sliding_window=2), None, WHOLE, Q, K, V)
    assert_close(out, expected(causal=False, window=(1, 0)), 1e-5)
    assert cache is None


@pytest.mark.parametrize("pages", [8, 0], ids=["paged", "profile run"])
@pytest.mark.long
def test_fp8_with_scales_and_descales(pages):
    descales = 2.0 ** np.random.default_rng(0).integers(-2, 3, (3, 2, 2))
    stored = []
    for x, descale, scale in zip((Q, K, V), descales, (0.3, 0.7, 1.3), strict=True):
        factor = descale[[0] * 6 + [1] * 3].repeat(x.shape[1] // 2, axis=1)[..., None]
        stored.append(reference.quantise((x / factor).astype(F32), scale, E4M3).astype(np.float64) * factor * scale)
    named = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    _, out = call(
        Attention(q_scale=0.3), new_cache(pages, dtype=E4M3, k_scale=0.7, v_scale=1.3), WHOLE, Q, K, V, **named
    )
    assert out.dtype == F32
    assert_close(out, expected(*stored), 1e-2)  # fp8 products are taken in 16 bits


def test_inside_a_flax_module():
    class Block(nnx.Module):
        def __init__(self):
            self.attention, self.cache = nnx.data(Attention(sinks=np.ones(4, F32))), nnx.Cache(new_cache())

        def __call__(self, step, *qkv):
            cache, out = self.attention(self.cache.get_value(), step, *qkv)
            self.cache.set_value(cache)
            return out

    block = Block()
    assert_close(nnx.jit(Block.__call__)(block, WHOLE, Q, K, V), expected(sinks=np.ones(4)), 1e-5)
    np.testing.assert_array_equal(block.cache.get_value().read([28])[0], K[:1])


@pytest.mark.parametrize(
    ("layer", "step", "arguments", "message"),
    [
        (Attention("cross"), WHOLE, (Q, K, V), "needs a step with encoder_lens"),
        (Attention("cross"), Step.from_lengths([9], [9], None, 4, encoder_lens=[9]), (Q, K, V), "has no pages"),
        (Attention("encoder_only"), WHOLE, (Q,), "needs k and v"),
        (Attention(), WHOLE, (Q[:8], K, V), "q must have the step's 9 rows"),
        (Attention(q_scale=2.0), WHOLE, (Q, K, V), "for an fp8 cache"),
        (Attention(), Step.from_lengths([9], [9], [[1]], 16), (Q, K, V), "for pages of 16 tokens"),
        (Attention(sliding_window=2, window_pool=True), WHOLE, (Q, K, V), "no second pool"),
    ],
)
def test_refusals(layer, step, arguments, message):
    with pytest.raises(ValueError, match=message):
        layer(new_cache(), step, *arguments)


@torch.no_grad()
@pytest.mark.long
def test_whispers_encoder_and_cross_attention_through_prefill_and_decode():
    whisper = transformers.WhisperModel.from_pretrained("openai/whisper-tiny", attn_implementation="eager")
    encoder, cross = whisper.encoder.layers[1].self_attn, whisper.decoder.layers[1].encoder_attn
    torch.manual_seed(0)
    audio, text = [torch.randn(n, 384) for n in (150, 37)], [torch.randn(n, 384) for n in (6, 3)]
    cache, bucket = ja.KVCache.zeros(14, 16, 6, 64, dtype=F32), Bucket(5, 2, 0, 150, 10)

    def ours(module, kind, step, queries, sources=None):
        nonlocal cache
        size = len(step.encoder.slots)
        q = np.pad(module.q_proj(queries), ((0, (size if kind == "encoder" else 5) - len(queries)), (0, 0)))
        kv = (
            []
            if sources is None
            else [np.pad(p(sources), ((0, size - len(sources)), (0, 0))) for p in (module.k_proj, module.v_proj)]
        )
        cache, out = call(Attention(kind), cache, step, q, *kv)
        return module.out_proj(torch.tensor(np.asarray(out[: len(queries)])))

    # The first request is prefilled, then decodes beside the second one's prefill, and then both decode.
    got, seen = [[], []], [0, 0]
    for counts, arriving in ([4], 0), ([1, 2], 1), ([1, 1], None):
        lengths = [done + count for done, count in zip(seen, counts, strict=False)]
        sources = {"encoder_lens": [150, 37][: len(counts)], "encoder_pages": [range(3, 13), [1, 13, 0]][: len(counts)]}
        step, source = Step.from_lengths(counts, lengths, None, 16, buckets=bucket, **sources), None
        if arriving is not None:
            source = audio[arriving]
            torch.testing.assert_close(
                ours(encoder, "encoder", step, source, source), encoder(source[None])[0][0], atol=1e-4, rtol=1e-4
            )
        queries = torch.cat([x[done:length] for x, done, length in zip(text, seen, lengths, strict=False)])
        for rows, out in zip(got, ours(cross, "cross", step, queries, source).split(counts), strict=False):
            rows.append(out)
        seen[: len(lengths)] = lengths
    for rows, x, source in zip(got, text, audio, strict=True):
        torch.testing.assert_close(
            torch.cat(rows), cross(x[None], key_value_states=source[None])[0][0], atol=1e-4, rtol=1e-4
        )
