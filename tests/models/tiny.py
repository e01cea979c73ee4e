"""Tiny random models from `transformers`."""

import torch
import transformers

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
