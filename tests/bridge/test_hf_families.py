"""DeepSeek V3, Gemma 3, Gemma 4 and Llama 4, against eager attention. Twelve tokens pass a window and a chunk."""

import jax
import pytest
import torch
import transformers

import jaxattn as ja
from jaxattn.bridge.hf import PagedCache
from tests.bridge.hf_models import FAMILIES, assert_same_logits, eager_and_ours, generated, with_images

pytestmark = pytest.mark.long

TOKENS = torch.randint(3, 97, (2, 12), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(12) >= torch.tensor([[0], [3]])).long()
SEQUENCES = [TOKENS[0, :7], TOKENS[0, 7:8], TOKENS[1]]


def paged(model, batch_size):
    return PagedCache(model, batch_size, max_length=24, page_size=4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forward_pass_with_images_and_padding(family):
    eager, model = eager_and_ours(family)
    inputs = with_images(family, TOKENS)
    for mask in LEFT_PADDED, LEFT_PADDED.flip(1):
        want = eager(**inputs, attention_mask=mask).logits
        assert_same_logits(model(**inputs, attention_mask=mask).logits, want, mask)
        assert_same_logits(model(**inputs, attention_mask=mask, cache=paged(model, 2)).logits, want, mask)


@pytest.mark.parametrize("family", FAMILIES)
def test_generating_with_images_and_padding(family):
    eager, model = eager_and_ours(family)
    inputs = with_images(family, TOKENS) | {"attention_mask": LEFT_PADDED}
    want = generated(eager, **inputs)
    for settings in {}, {"cache": paged(model, 2)}, {"cache_implementation": "static"}:
        assert_same_logits(generated(model, **inputs, **settings), want)


@pytest.mark.parametrize("family", ["gemma3", "llama4"])
def test_the_first_window_or_chunk_ends_during_generation(family):
    eager, model = eager_and_ours(family)
    inputs = {"input_ids": TOKENS[:, 2:4], "attention_mask": LEFT_PADDED[:, 2:4], "max_new_tokens": 7}
    want = generated(eager, **inputs)
    for settings in {}, {"cache": paged(model, 2)}:
        assert_same_logits(generated(model, **inputs, **settings), want)


def test_packed_sequences_with_images():
    eager, model = eager_and_ours("gemma3")
    inputs = with_images("gemma3", TOKENS)
    want = eager(**inputs).logits.flatten(0, 1)[None]
    inputs |= {name: inputs[name].view(1, 24) for name in ("input_ids", "token_type_ids")}
    bounds = torch.tensor([0, 12, 24])
    inputs |= {"position_ids": torch.arange(24)[None] % 12, "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    for settings in {"attention_mask": torch.ones(1, 24)}, {"cache": paged(model, 1)}:
        assert_same_logits(model(**inputs, **settings).logits, want)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_sequences_do_not_see_each_other(family):
    eager, model = eager_and_ours(family)
    want = torch.cat([eager(input_ids=tokens[None]).logits for tokens in SEQUENCES], dim=1)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = collate([{"input_ids": tokens} for tokens in SEQUENCES])
    del inputs["labels"]
    by_positions = {name: inputs[name] for name in ("input_ids", "position_ids")}
    assert_same_logits(model(**by_positions, use_cache=False).logits, want)
    for settings in {"use_cache": False}, {"use_cache": True}, {"cache": paged(model, 1)}:
        assert_same_logits(model(**inputs, **settings).logits, want)

    want = generated(eager, input_ids=SEQUENCES[-1][None])
    assert_same_logits(generated(model, **inputs), want)
    assert_same_logits(generated(model, **inputs, cache=paged(model, 1)), want)


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4"])
def test_a_prefill_in_chunks_and_then_new_beams(family):
    eager, model = eager_and_ours(family)
    cache, swap = paged(model, 2), torch.tensor([1, 0])
    model(input_ids=TOKENS[swap, :7], attention_mask=LEFT_PADDED[swap, :7], cache=cache)
    cache.reorder_cache(swap)
    cache.crop(-1)
    got = model(input_ids=TOKENS[:, 6:], attention_mask=LEFT_PADDED, cache=cache).logits
    assert_same_logits(got, eager(input_ids=TOKENS, attention_mask=LEFT_PADDED).logits[:, 6:])


def test_jax_reads_the_latents_that_transformers_would_cache():
    eager, model = eager_and_ours("deepseek_v3")
    cache, want = paged(model, 2), eager(TOKENS, use_cache=True).cache.layers[1]
    model(TOKENS, cache=cache)

    def read(pool):
        assert isinstance(pool, ja.LatentCache)
        return pool, pool.read(list(range(12)), layer=1)

    latent, rope = jax.device_get(cache.shared.step(read))
    assert_same_logits(torch.tensor(latent), want.keys[0, 0])
    assert_same_logits(torch.tensor(rope), want.values[0, 0])


def test_an_up_projection_is_absorbed_whatever_its_module_and_refused_if_it_is_not_linear(monkeypatch):
    eager, model = eager_and_ours("deepseek_v3")
    layer = model.model.layers[0].self_attn
    monkeypatch.setattr(layer, "kv_b_proj", torch.nn.Sequential(layer.kv_b_proj))
    assert_same_logits(generated(model, input_ids=TOKENS, cache=paged(model, 2)), generated(eager, input_ids=TOKENS))
    layer.kv_b_proj.append(torch.nn.ReLU())
    with pytest.raises(NotImplementedError, match="not DeepSeek's"):
        model(TOKENS, cache=paged(model, 2))
    with pytest.raises(NotImplementedError, match="2-D attention_mask"):
        model(TOKENS, attention_mask=torch.zeros(2, 1, 12, 12), cache=paged(model, 2))
    with pytest.raises(ValueError, match="v_scale must be 1"):
        PagedCache(model, 1, 8, v_scale=2.0)


def test_layers_of_one_shape_share_a_pool_and_those_that_reuse_keys_have_none():
    _, model = eager_and_ours("gemma4")
    cache = PagedCache(model, 1, 8, page_size=4, k_scale=[2.0, 3.0, 1.0, 1.0])
    with cache.shared.torch() as pools:
        shapes = {layers: tuple(pool.shape) for layers, pool in pools.items()}
    assert shapes == {(0,): (1, 2, 2, 4, 2, 16), (1,): (1, 2, 2, 4, 1, 512)}
    assert cache.shared.keywords()[1,]["k_scale"].tolist() == [3.0]
    with pytest.raises(ValueError, match=r"k_scale must be a scalar or have shape \[4\]"):
        PagedCache(model, 1, 8, k_scale=[1.0, 1.0])
    with pytest.raises(NotImplementedError, match="return_shared_kv_states"):
        model(input_ids=TOKENS[:1, :4], cache=cache, return_shared_kv_states=True)
