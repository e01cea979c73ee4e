import pytest
import torch
import transformers

from examples import hand_over
from jaxattn.bridge.hf import PagedCache
from tests.bridge.capture import refused_first
from tests.bridge.hf_models import MODELS, assert_same_logits, tiny

TOKENS = torch.randint(3, 97, (2, 12), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(12) >= torch.tensor([[0], [4]])).long()


@pytest.mark.long
@pytest.mark.parametrize("model_type", MODELS)
def test_logits_match_eager_attention(model_type):
    want = tiny(model_type, "eager")(TOKENS, attention_mask=LEFT_PADDED).logits
    model = tiny(model_type, "jaxattn")
    cache = PagedCache(model, batch_size=2, max_length=12, page_size=4)
    chunks = [model(TOKENS[:, i : i + 6], LEFT_PADDED[:, : i + 6], cache=cache).logits for i in (0, 6)]
    assert_same_logits(torch.cat(chunks, dim=1), want, LEFT_PADDED)


@pytest.mark.long
def test_without_a_paged_cache_and_with_padding_on_the_right():
    eager, model = tiny("mistral", "eager"), tiny("mistral", "jaxattn")
    for mask in LEFT_PADDED, LEFT_PADDED.flip(1):
        want = eager(TOKENS, attention_mask=mask).logits
        assert_same_logits(model(TOKENS, attention_mask=mask, use_cache=False).logits, want, mask)
    settings = {"attention_mask": LEFT_PADDED, "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(TOKENS, **settings), eager.generate(TOKENS, **settings))


@pytest.mark.long
def test_generating_from_right_padding_and_under_autocast():
    eager, model = (tiny("mistral", name, sliding_window=None) for name in ("eager", "jaxattn"))
    settings = {"attention_mask": LEFT_PADDED.flip(1), "max_new_tokens": 3, "do_sample": False}
    want = eager.generate(TOKENS, **settings)
    assert torch.equal(model.generate(TOKENS, **settings), want)
    assert torch.equal(model.generate(TOKENS, cache=PagedCache(model, 2, 16), **settings), want)
    with torch.autocast("cpu", torch.bfloat16):
        got, want = (each(TOKENS).logits.float() for each in (model, eager))
    assert (got - want).norm() < 0.05 * want.norm()


def test_a_mask_that_no_layer_uses_is_not_refused():
    sizes = {
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    }
    got, want = (tiny("qwen2_moe", name, **sizes)(TOKENS).logits for name in ("jaxattn", "eager"))
    assert_same_logits(got, want, TOKENS)


def test_keys_that_are_changed_after_caching_are_refused():
    model = tiny("mistral", "jaxattn")
    cache = PagedCache(model, batch_size=2, max_length=12)
    cache.update = lambda *args, update=cache.update, **kwargs: [x * 2 for x in update(*args, **kwargs)]
    with pytest.raises(NotImplementedError, match="changes its keys"):
        model(TOKENS, cache=cache)


@pytest.mark.long
def test_beam_search_crop_and_reset():
    eager, model = tiny("mistral", "eager"), tiny("mistral", "jaxattn")
    settings = {"max_new_tokens": 6, "do_sample": False, "num_beams": 2, "num_return_sequences": 2}
    cache = PagedCache(model, batch_size=2, max_length=12, page_size=4)
    prompt = TOKENS[:1, :6]
    assert torch.equal(model.generate(prompt, cache=cache, **settings), eager.generate(prompt, **settings))
    cache.reset()
    model(TOKENS[:, :6], cache=cache)
    model(TOKENS[:, :6], cache=cache)
    cache.crop(-6)
    assert_same_logits(model(TOKENS[:, 6:], cache=cache).logits, eager(TOKENS).logits[:, 6:], TOKENS[:, 6:])


def test_what_would_change_the_output_is_refused():
    model = tiny("mistral", "jaxattn")
    cache = PagedCache(model, batch_size=2, max_length=12, page_size=4)
    for arguments, error, message in [
        ({"attention_mask": torch.zeros(2, 1, 12, 12), "cache": cache}, NotImplementedError, "2-D attention_mask"),
        ({"attention_mask": torch.full((2, 1, 12, 12), -0.5)}, NotImplementedError, "adds no bias"),
        ({"attention_mask": torch.zeros(2, 4, 12, 12)}, NotImplementedError, "one mask for all heads"),
        ({"attention_mask": torch.zeros(2, 1, 12, 11)}, NotImplementedError, "needs a mask of shape"),
        ({"attention_mask": LEFT_PADDED[:, :11]}, ValueError, "attention_mask must cover"),
        ({"output_attentions": True}, NotImplementedError, "output_attentions"),
        ({"cache": PagedCache(model, 3, 8, page_size=4)}, ValueError, "batch_size=3"),
        ({"cache": PagedCache(model, 2, 11, page_size=4)}, ValueError, "max_length is 11"),
    ]:
        with pytest.raises(error, match=message):
            model(TOKENS, **arguments)
    with pytest.raises(NotImplementedError, match="dropout"):
        tiny("mistral", "jaxattn", attention_dropout=0.1).train()(TOKENS)
    with pytest.raises(NotImplementedError, match="works on the attention mask itself"):
        tiny("bloom", "jaxattn")(TOKENS)
    with pytest.raises(NotImplementedError, match="'conv' layers"):
        PagedCache(tiny("lfm2", "jaxattn", layer_types=["full_attention", "conv"]), 2, 12)
    with pytest.raises(ValueError, match="head_dim must be a multiple of 8 from 16 to 512, got 520"):
        tiny("mistral", "jaxattn", head_dim=520)(TOKENS)
    model(TOKENS[:, :6], LEFT_PADDED[:, :6], cache=cache)
    with pytest.raises(ValueError, match="mask of the cached tokens"):
        model(TOKENS[:, 6:], cache=cache)
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="set_attn_implementation"):
        model(TOKENS[:, 6:], LEFT_PADDED, cache=cache)


@pytest.mark.model
def test_hand_over_on_a_real_model():
    tokenizer, model, llama = hand_over.load()
    inputs = hand_over.encode(tokenizer, ["Explain gravity.", "Write a short story about a red fox."]).to(model.device)
    assert not inputs.attention_mask.all()
    cache = PagedCache(model, batch_size=2, max_length=64)
    with cache.shared.torch() as kv:
        address = kv.data_ptr()
    got = hand_over.hand_over(model, llama, cache, inputs, count=6)
    with cache.shared.torch() as kv:
        assert kv.data_ptr() == address
    assert cache.get_seq_length() == got.shape[1] - 1

    model.set_attn_implementation("eager")
    assert torch.equal(got, model.generate(**inputs, max_new_tokens=13, do_sample=False, eos_token_id=None))


def test_a_capture_is_refused_first():
    model = tiny("mistral", "jaxattn")
    cache, beams = PagedCache(model, batch_size=2, max_length=12), torch.tensor([1, 0])
    heads = torch.zeros(2, 2, 1, 16)
    for call in (
        lambda: PagedCache(model, batch_size=2, max_length=12),
        cache.extend,
        lambda: cache.reorder_cache(beams),
        lambda: transformers.AttentionMaskInterface()["jaxattn"](2, 1, 1, 0, 0, torch.ones_like, device=model.device),
        lambda: transformers.AttentionInterface()["jaxattn"](model, heads, heads, heads, None),
    ):
        with refused_first():
            call()
    assert cache.get_seq_length() == 0
