"""What becomes of each field of `config.json`: it is read, refused, reported, or known to change nothing.

A model means what it means in `transformers`. A field that `transformers` never reads changes nothing there, and so is
in none of these tables. `tests/models/test_fields.py` watches it generate, and fails if it reads any other. The
settings for generation are in `generation.py`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxattn.models.caveats import warn

MODEL_TYPES = ("llama", "mistral", "ministral", "qwen2", "qwen3")

# For a missing size, transformers would take that of a 7B model, so these must be stated.
SIZES = (
    "num_attention_heads",
    "hidden_size",
    "vocab_size",
    "intermediate_size",
    "num_hidden_layers",
    "max_position_embeddings",
)
# These have defaults, which also stand in for a null.
OPTIONS = (
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
    "tie_word_embeddings",
    "attention_bias",
    "mlp_bias",
    "use_sliding_window",
    "max_window_layers",
    "layer_types",
)
# These are read or checked one by one.
SPECIAL = (
    "model_type",
    "architectures",
    "auto_map",
    "sliding_window",
    "attention_chunk_size",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "partial_rotary_factor",
    "original_max_position_embeddings",
    "eos_token_id",
)
# The values that we implement, besides null. Any other is refused.
FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "quantization_config": (),
    "per_layer_config": ({},),
    "kv_sharing_modes": ([],),
    # These send transformers to other files.
    "configuration_files": ([],),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}
HARMLESS = (
    # For training.
    "attention_dropout",
    "gradient_checkpointing",
    "initializer_range",
    "pad_token_id",
    "pretraining_tp",
    # How the same function is computed, and what else is returned.
    "chunk_size_feed_forward",
    "distributed_config",
    "dtype",
    "fusion_config",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "use_cache",
    # Looked for in every config, and used only by other kinds of model.
    "decoder",
    "generator",
    "id2label",
    "label2id",
    "mlp_layer_types",
    "mtp_layer_types",
    "num_heads",
    "num_labels",
    "problem_type",
    "text_config",
    "vision_aspect_ratio",
    "vision_feature_layer",
    "vision_feature_select_strategy",
    # Records. The tokenizer decides how a prompt begins.
    "bos_token_id",
    "name_or_path",
    "transformers_version",
)
KNOWN = frozenset((*SIZES, *OPTIONS, *SPECIAL, *FIXED, *HARMLESS))


def check_fields(config: Mapping[str, Any]) -> None:
    """Refuse what we do not implement, and what is missing."""
    kind = config.get("model_type")
    if kind not in MODEL_TYPES:
        supported = ", ".join(MODEL_TYPES)
        raise ValueError(f"unsupported architecture {kind!r} as model_type; the supported ones are {supported}")
    names = config.get("architectures") or []
    for name in names if isinstance(names, list) else [names]:
        if not str(name).endswith("ForCausalLM"):
            raise ValueError(f"unsupported architecture {name} in architectures: it is not a causal language model")
    for key, supported_values in FIXED.items():
        if config.get(key) not in (None, *supported_values):
            raise ValueError(f"unsupported {key} in config.json: {config[key]!r}")
    for key in SIZES:
        if key not in config:
            raise ValueError(f"config.json lacks {key!r}")
        _check_count(key, config[key])
    if config.get("num_key_value_heads"):
        _check_count("num_key_value_heads", config["num_key_value_heads"])
    auto_map = config.get("auto_map")
    if isinstance(auto_map, dict) and "AutoModelForCausalLM" in auto_map:
        warn(f"the code that auto_map in config.json names is not run; the model is taken for a plain {kind}")


def check_new_fields(config: Mapping[str, Any], defaults: Any) -> None:
    """Refuse a field that a later `transformers` has added to this architecture, unless it has its default."""
    for field in dataclasses.fields(defaults):
        if field.name not in KNOWN and config.get(field.name) not in (None, getattr(defaults, field.name)):
            raise ValueError(f"unsupported {field.name} in config.json: {config[field.name]!r}")


def _check_count(key: str, value: Any) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{key} in config.json must be a whole number from 1, got {value!r}")
