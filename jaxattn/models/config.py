"""The architecture that a checkpoint's `config.json` describes."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from jaxattn.core.pool import check_head_dim

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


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
        kind = config.get("model_type")
        if kind not in MODEL_TYPES:
            raise ValueError(f"unsupported architecture {kind!r}; the supported ones are {', '.join(MODEL_TYPES)}")
        for name in config.get("architectures") or ():
            if not name.endswith("ForCausalLM"):
                raise ValueError(f"unsupported architecture {name}: it is not a causal language model")
        for key, supported in ("hidden_act", "silu"), ("quantization_config", None), ("partial_rotary_factor", 1.0):
            if config.get(key) not in (None, supported):
                raise ValueError(f"unsupported {key} in config.json: {config[key]!r}")
        try:
            return cls._parse(kind, config)
        except KeyError as error:
            raise ValueError(f"config.json lacks {error}") from None

    @classmethod
    def _parse(cls, kind: str, config: Mapping[str, Any]) -> Self:
        heads = config["num_attention_heads"]
        head_dim = config.get("head_dim") or (128 if kind == "qwen3" else config["hidden_size"] // heads)
        check_head_dim(head_dim)
        biased = {"q", "k", "v"} if kind == "qwen2" else set()
        if kind in ("llama", "qwen3") and config.get("attention_bias"):
            biased |= {"q", "k", "v", "o"}
        if kind == "llama" and config.get("mlp_bias"):
            biased |= {"gate", "up", "down"}
        if kind.startswith("qwen") and config.get("use_sliding_window"):
            raise ValueError("unsupported use_sliding_window in config.json: only some layers would have a window")
        return cls(
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            num_layers=config["num_hidden_layers"],
            num_heads=heads,
            num_kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=head_dim,
            max_length=config["max_position_embeddings"],
            norm_eps=config.get("rms_norm_eps", 1e-6),
            rope_frequencies=tuple(_rope_frequencies(config, head_dim).tolist()),
            sliding_window=config.get("sliding_window", 4096) if kind == "mistral" else None,
            tied_embeddings=config.get("tie_word_embeddings", False),
            biased=frozenset(biased),
            qk_norm=kind == "qwen3",
        )


def _rope_frequencies(config: Mapping[str, Any], head_dim: int) -> np.ndarray:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise ValueError(f"unsupported partial_rotary_factor in config.json: {rope['partial_rotary_factor']!r}")
    theta = rope.get("rope_theta") or config.get("rope_theta", 10000.0)
    # Rounded to float32 at the points where it was in training.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            return frequencies
        case "linear":
            return frequencies / rope["factor"]
        case "llama3":  # slow waves are stretched, fast ones kept, and those between blended
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
            return (1 - kept) * frequencies / rope["factor"] + kept * frequencies
        case other:
            raise ValueError(f"unsupported RoPE scaling {other!r}; the supported ones are linear and llama3")
