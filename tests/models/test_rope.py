import json

import numpy as np
import pytest
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from jaxattn.models.config import Config
from tests.models.tiny import SIZES

ORIGINAL = "original_max_position_embeddings"
YARN = {"type": "yarn", "factor": 4.0, ORIGINAL: 128}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_theta": 500.0, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
        {"rope_theta": 500.0, "rope_parameters": {"rope_type": "default"}},
        {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": {"rope_theta": 100.0}},
        {"rope_scaling": {"type": "linear", "rope_type": "default", "factor": 2.0}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": LLAMA3, ORIGINAL: 256},
        {"rope_scaling": YARN},
        {"rope_scaling": YARN, ORIGINAL: 256},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_scaling": YARN | {"attention_factor": 0.8, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}},
        {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    ],
)
def test_waves_match_transformers(tmp_path, fields):
    stated = SIZES | {"model_type": "llama"} | fields
    (tmp_path / "config.json").write_text(json.dumps(stated))
    theirs, ours = LlamaRotaryEmbedding(transformers.AutoConfig.from_pretrained(tmp_path)), Config.from_json(stated)
    np.testing.assert_allclose(ours.rope_frequencies, theirs.inv_freq.numpy(), rtol=1e-6)
    assert ours.rope_magnitude == pytest.approx(theirs.attention_scaling)


@pytest.mark.parametrize(("kind", "length"), [("yarn", 2048), ("dynamic", 512)])
def test_yarn_lengthens_the_context_and_dynamic_scaling_is_never_reached(kind, length):
    scaling = {"type": kind, "factor": 4.0}
    assert Config.from_json(SIZES | {"model_type": "llama", "rope_scaling": scaling}).max_length == length
