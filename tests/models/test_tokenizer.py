"""Tokens and text must be those of tokenizer.json as it is, whatever the files beside it say."""

import json
import shutil

import pytest
import tokenizers
from tokenizers import decoders, normalizers, processors

from jaxattn.cli.commands import DEFAULT_MODEL
from jaxattn.models.checkpoint import Checkpoint
from jaxattn.models.config import MODEL_TYPES
from jaxattn.models.tokenizer import Tokenizer

TEXTS = ["Hi", "  two spaces , it 's .\n\tx ", "<s>a</s> b<|im_end|> [PAD] <new>", "Ko\u0308ln 12345 🙂", "a " * 40, ""]
TEMPLATE = "{{ bos_token }}[{{ messages[0].role }}] {{ messages[0].content }}{{ '[bot]' if add_generation_prompt }}"
# Each of these changes the tokens or the text of an AutoTokenizer.
MEDDLING = {
    "tokenizer_class": "LlamaTokenizer",
    "add_bos_token": True,
    "add_eos_token": True,
    "add_prefix_space": True,
    "split_special_tokens": True,
    "clean_up_tokenization_spaces": True,
    "bos_token": {"__type": "AddedToken", "content": "<s>"},
    "eos_token": "</s>",
    "pad_token": "<new>",
    "model_max_length": 4,
}


def byte_level():
    """As in SmolLM2 and Qwen: nothing is put in front."""
    return tokenizers.Tokenizer.from_file(str(Checkpoint(DEFAULT_MODEL).require("tokenizer.json")))


def sentencepiece():
    """As in Llama 2 and Mistral: a BOS and a space are put in front, and unknown characters become bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], unk_token="<unk>", byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def save(folder, plain, model_type="llama", **settings):
    plain.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer(Checkpoint(str(folder)))


def assert_same(ours, plain):
    assert ours.vocabulary == plain.get_vocab()
    for text in TEXTS:
        ids = plain.encode(text).ids
        assert ours.encode(text) == ids
        assert ours.decode(ids) == plain.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_tokenizer_json_alone(tmp_path, make, model_type):
    plain = make()
    assert_same(save(tmp_path, plain, model_type), plain)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_settings_give_a_chat_its_text_and_change_no_token(tmp_path, make):
    plain = make()
    ours = save(tmp_path, plain, chat_template=TEMPLATE, **MEDDLING)
    for text in TEXTS:
        assert ours.encode(text, chat=True) == plain.encode(f"<s>[user] {text}[bot]", add_special_tokens=False).ids
    assert_same(ours, plain)


def test_a_prompt_is_neither_cut_nor_padded(tmp_path):
    for_training = sentencepiece()
    for_training.enable_truncation(4)
    for_training.enable_padding(length=64, pad_token="[PAD]")
    assert_same(save(tmp_path, for_training), sentencepiece())


def test_the_default_models_chat_from_the_hub_and_from_a_folder(tmp_path):
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    text = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    plain = byte_level()
    for file in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(Checkpoint(DEFAULT_MODEL).require(file), tmp_path)
    for name in DEFAULT_MODEL, str(tmp_path):
        ours = Tokenizer(Checkpoint(name))
        assert ours.encode("Hi", chat=True) == plain.encode(text).ids
        assert_same(ours, plain)


def test_a_template_file_wins_over_the_default_of_several_in_the_settings(tmp_path):
    several = [{"name": "tool_use", "template": "tool"}, {"name": "default", "template": "a"}]
    ours = save(tmp_path, sentencepiece(), chat_template=several)
    assert ours.decode(ours.encode("Hi", chat=True)) == "a"
    (tmp_path / "chat_template.jinja").write_text("b")
    assert ours.decode(Tokenizer(Checkpoint(str(tmp_path))).encode("Hi", chat=True)) == "b"


def test_a_checkpoints_own_code_is_not_run(tmp_path):
    (tmp_path / "custom.py").write_text("raise SystemExit('the code of the checkpoint ran')")
    custom = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", "custom.Custom"]}}
    ours = save(tmp_path, sentencepiece(), chat_template="a", trust_remote_code=True, **custom)
    assert ours.decode(ours.encode("Hi", chat=True)) == "a"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chat_template": ""}, "has no chat template"),
        ({"chat_template": [{"name": "tool_use", "template": "a"}]}, "has no chat template"),
        ({"chat_template": "{% if %}"}, "chat template of .* failed"),
        ({"chat_template": "{{ 1 + 'a' }}"}, "chat template of .* failed"),
        ({"chat_template": "{{ raise_exception('no users') }}"}, "failed: no users"),
        ({"chat_template": "{{ messages.pop() }}"}, "failed: .* unsafe"),
        ({"chat_template": "a", "bos_token": 1}, "settings in .* are damaged"),
    ],
)
def test_bad_settings_stop_only_a_chat(tmp_path, settings, message):
    ours = save(tmp_path, sentencepiece(), **settings)
    assert ours.decode(ours.encode("a b")) == "a b"
    with pytest.raises(ValueError, match=message):
        ours.encode("a b", chat=True)
