"""The architecture that a checkpoint's `config.json` describes."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from jaxattn.core.pool import check_head_dim

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")

# For a missing size, transformers would take that of a 7B model, so these must be stated.
_SIZES = (
    "num_attention_heads",
    "hidden_size",
    "vocab_size",
    "intermediate_size",
    "num_hidden_layers",
    "max_position_embeddings",
)
# These have defaults, which also stand in for a null.
_OPTIONS = ("head_dim", "rms_norm_eps", "rope_theta", "tie_word_embeddings", "attention_bias", "mlp_bias")
# The supported kinds of RoPE, and what each must state.
_ROPE_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("original_max_position_embeddings", "low_freq_factor", "high_freq_factor", "factor"),
}


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_length: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]
    sliding_window: int | None
    tied_embeddings: bool
    biased: frozenset[str]  # the projections that have a bias
    qk_norm: bool

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        """Anything that would change the model's output is either honoured or refused."""
        _check_supported(config)
        _check_complete(config)
        parsed = _parse(config)
        # Qwen2Config has no default for it.
        head_dim = getattr(parsed, "head_dim", parsed.hidden_size // parsed.num_attention_heads)
        check_head_dim(head_dim)
        return cls(
            vocab_size=parsed.vocab_size,
            hidden_size=parsed.hidden_size,
            intermediate_size=parsed.intermediate_size,
            num_layers=parsed.num_hidden_layers,
            num_heads=parsed.num_attention_heads,
            num_kv_heads=parsed.num_key_value_heads,
            head_dim=head_dim,
            max_length=parsed.max_position_embeddings,
            norm_eps=parsed.rms_norm_eps,
            rope_frequencies=tuple(_rope_frequencies(parsed.rope_parameters, head_dim).tolist()),
            sliding_window=parsed.sliding_window if parsed.model_type == "mistral" else None,
            tied_embeddings=parsed.tie_word_embeddings,
            biased=_biased_projections(parsed),
            qk_norm=parsed.model_type == "qwen3",
        )


def _check_supported(config: Mapping[str, Any]) -> None:
    kind = config.get("model_type")
    if kind not in MODEL_TYPES:
        raise ValueError(f"unsupported architecture {kind!r}; the supported ones are {', '.join(MODEL_TYPES)}")
    for name in config.get("architectures") or ():
        if not name.endswith("ForCausalLM"):
            raise ValueError(f"unsupported architecture {name}: it is not a causal language model")
    for key, supported in ("hidden_act", "silu"), ("quantization_config", None), ("partial_rotary_factor", 1.0):
        if config.get(key) not in (None, supported):
            raise ValueError(f"unsupported {key} in config.json: {config[key]!r}")
    if kind.startswith("qwen") and config.get("use_sliding_window"):
        raise ValueError("unsupported use_sliding_window in config.json: only some layers would have a window")
    rope = _stated_rope(config)
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise ValueError(f"unsupported partial_rotary_factor in config.json: {rope['partial_rotary_factor']!r}")
    if rope["rope_type"] not in _ROPE_PARAMETERS:
        raise ValueError(f"unsupported RoPE scaling {rope['rope_type']!r}; the supported ones are linear and llama3")


def _check_complete(config: Mapping[str, Any]) -> None:
    for key in _SIZES:
        if key not in config:
            raise ValueError(f"config.json lacks {key!r}")
        if not isinstance(config[key], int) or config[key] < 1:
            raise ValueError(f"{key} in config.json must be a whole number from 1, got {config[key]!r}")
    rope = _stated_rope(config)
    for key in _ROPE_PARAMETERS[rope["rope_type"]]:
        if key not in rope:
            raise ValueError(f"config.json lacks {key!r}")


def _stated_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """The RoPE parameters that the file itself gives, and their type."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    stated = {key: value for key, value in rope.items() if value is not None}
    return stated | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}


def _parse(config: Mapping[str, Any]) -> Any:
    """The config class of transformers for this architecture, which checks types and knows the defaults.

    It is given only the fields that we use, so that an odd setting for training does not stop a model from running.
    """
    import transformers  # late, so that the model and the engine can be imported without it

    fields = {key: config[key] for key in (*_SIZES, *_OPTIONS) if config.get(key) is not None}
    fields["rope_parameters"] = _stated_rope(config)
    if "sliding_window" in config:  # here a null means no window
        fields["sliding_window"] = config["sliding_window"]
    heads, hidden_size = config["num_attention_heads"], config["hidden_size"]
    fields["num_key_value_heads"] = config.get("num_key_value_heads") or heads  # not a 7B model's, again
    # LlamaConfig is only built if the heads divide hidden_size, which a model with its own head_dim does not need.
    fields["hidden_size"] = hidden_size - hidden_size % heads
    try:
        parsed = transformers.AutoConfig.for_model(config["model_type"], **fields)
    except Exception as error:  # its validators share no narrower class
        raise ValueError(f"config.json is not valid: {error}") from None
    parsed.hidden_size = hidden_size
    return parsed


def _biased_projections(parsed: Any) -> frozenset[str]:
    biased = {"q", "k", "v"} if parsed.model_type == "qwen2" else set()
    if parsed.model_type in ("llama", "qwen3") and parsed.attention_bias:
        biased |= {"q", "k", "v", "o"}
    if parsed.model_type == "llama" and parsed.mlp_bias:
        biased |= {"gate", "up", "down"}
    return frozenset(biased)


def _rope_frequencies(rope: Mapping[str, Any], head_dim: int) -> np.ndarray:
    # Rounded to float32 at the points where it was in training.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    frequencies = 1 / (rope["rope_theta"] ** exponents.astype(np.float64)).astype(np.float32)
    if rope["rope_type"] == "linear":
        return frequencies / rope["factor"]
    if rope["rope_type"] == "llama3":  # slow waves are stretched, fast ones kept, and those between blended
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return (1 - kept) * frequencies / rope["factor"] + kept * frequencies
    return frequencies
