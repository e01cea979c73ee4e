"""Tiny random models from `transformers`."""

import json

import jax
import numpy as np
import torch
import transformers

import jaxattn as ja
from jaxattn.models.checkpoint import Checkpoint
from jaxattn.models.config import Config
from jaxattn.models.llama import Llama

SIZES = {
    "vocab_size": 97,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
TOKENS = np.random.default_rng(0).integers(97, size=64)


def save_tiny(folder, model_type="llama", **config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **SIZES | config)
    )
    for weight in model.parameters():  # norms start at 1 and biases at 0, which would hide their absence
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="30KB")
    return model.eval()


def load(folder, dtype="float32"):
    checkpoint = Checkpoint(str(folder))
    return Llama.load(Config.from_json(checkpoint.json("config.json")), checkpoint.tensors(), dtype)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def logits(model, kv_dtype=None):
    """After each of `TOKENS`."""
    cache, batch = model.new_cache(4, 16, kv_dtype), ja.Batch([0, 64], [64], [[1, 0, 3, 2]])
    return np.asarray(jax.jit(Llama.__call__)(model, cache, batch, TOKENS, np.arange(64))[1])


def their_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor(TOKENS)[None]).logits[0].detach().numpy()


def assert_same_logits(model, folder):
    want = their_logits(folder)
    np.testing.assert_allclose(logits(model), want, atol=2e-5 * np.abs(want).max())
