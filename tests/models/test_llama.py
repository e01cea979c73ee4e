import jax
import numpy as np
import pytest
import torch

import jaxattn as ja
from jaxattn.models.config import Config
from jaxattn.models.llama import Llama
from tests.models.tiny import SIZES, load, save_tiny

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
    theirs, ours = save_tiny(tmp_path, model_type, **config), load(tmp_path)
    tokens = np.random.default_rng(0).integers(97, size=24)
    want = theirs(torch.tensor(tokens)[None]).logits[0, -1].detach().numpy()
    model = ours if model_type == "llama" else ours.scanned()
    _, logits = jax.jit(Llama.__call__)(model, ours.new_cache(2, 16), ja.Batch([0, 24], [24], [[1, 0]]), tokens)
    np.testing.assert_allclose(logits[0], want, atol=2e-5 * np.abs(want).max())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "unsupported architecture 'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
        ({"rope_scaling": {"type": "yarn"}}, "unsupported RoPE scaling 'yarn'"),
        ({"hidden_act": "gelu"}, "unsupported hidden_act"),
        ({"quantization_config": {"bits": 4}}, "unsupported quantization_config"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "unsupported use_sliding_window"),
        ({"head_dim": 12}, "head_dim must be"),
    ],
)
def test_what_would_change_the_output_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        Config.from_json(SIZES | {"model_type": "llama"} | config)
