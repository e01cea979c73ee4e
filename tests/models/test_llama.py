import pytest

from jaxattn.models.config import Config
from tests.models.tiny import SIZES, assert_same_logits, edit_json, load, save_tiny

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": 7, "tie_word_embeddings": True}),
        ("qwen2", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}}),
        ("qwen3", {}),
    ],
)
def test_logits_match_transformers(tmp_path, model_type, config):
    save_tiny(tmp_path, model_type, **config)
    ours = load(tmp_path)
    assert_same_logits(ours if model_type == "llama" else ours.scanned(), tmp_path)


@pytest.mark.parametrize(("model_type", "config"), [("llama", {"mlp_bias": True}), ("qwen3", {})])
def test_a_looped_model_copies_no_weight_and_has_the_same_logits(tmp_path, model_type, config):
    save_tiny(tmp_path, model_type, **config)
    ours = load(tmp_path)
    assert ours.looped().layers is ours.layers and ours.looped().in_loop
    assert_same_logits(ours.looped(), tmp_path)


MIXED = ["full_attention", "sliding_attention"]
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("mistral", {"layer_types": MIXED, "sliding_window": 8}),
        pytest.param("ministral", {"layer_types": MIXED[::-1], "sliding_window": 8}, marks=pytest.mark.long),
        pytest.param(
            "qwen2",
            {"layer_types": None, "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
            marks=pytest.mark.long,
        ),
        pytest.param(
            "qwen3",
            {"layer_types": MIXED, "use_sliding_window": True, "sliding_window": 8, "rope_parameters": YARN},
            marks=pytest.mark.long,
        ),
    ],
)
def test_only_some_layers_have_a_window(tmp_path, model_type, changes):
    save_tiny(tmp_path, model_type)
    edit_json(tmp_path / "config.json", **changes)
    ours = load(tmp_path)
    assert len(ours.config.full_layers) == 1 and ours.config.sliding_window == 8
    assert_same_logits(ours.scanned().looped(), tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "unsupported architecture 'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
        ({"rope_scaling": {"type": "longrope"}}, "unsupported RoPE scaling 'longrope' in rope_scaling"),
        ({"hidden_act": "gelu"}, "unsupported hidden_act"),
        ({"quantization_config": {"bits": 4}}, "unsupported quantization_config"),
        ({"head_dim": 12}, "head_dim must be"),
    ],
)
def test_what_would_change_the_output_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        Config.from_json(SIZES | {"model_type": "llama"} | config)
