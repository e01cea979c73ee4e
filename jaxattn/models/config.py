"""The architecture that a checkpoint's `config.json` describes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from jaxattn.core.rules import check_width
from jaxattn.models.caveats import warn
from jaxattn.models.fields import OPTIONS, SIZES, check_fields, check_new_fields
from jaxattn.models.rope import Rope

_FULL, _SLIDING = "full_attention", "sliding_attention"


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
    sliding_window: int | None  # None if no layer has one
    tied_embeddings: bool
    biased: frozenset[str]  # the projections that have a bias
    qk_norm: bool
    rope_magnitude: float = 1.0
    full_layers: frozenset[int] = frozenset()  # those that see every key, though others have the window

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        """Anything that would change the model's output is either honoured or refused."""
        check_fields(config)
        parsed = _parse(config)
        # Not every config class has a default for it.
        head_dim = getattr(parsed, "head_dim", None) or parsed.hidden_size // parsed.num_attention_heads
        check_width("head_dim", head_dim)
        rope = Rope.from_json(config, head_dim)
        window, full_layers = _windows(parsed)
        _warn_of_unused_windows(config, parsed)
        return cls(
            vocab_size=parsed.vocab_size,
            hidden_size=parsed.hidden_size,
            intermediate_size=parsed.intermediate_size,
            num_layers=parsed.num_hidden_layers,
            num_heads=parsed.num_attention_heads,
            num_kv_heads=parsed.num_key_value_heads,
            head_dim=head_dim,
            max_length=rope.max_length,
            norm_eps=parsed.rms_norm_eps,
            rope_frequencies=rope.frequencies,
            sliding_window=window,
            tied_embeddings=parsed.tie_word_embeddings,
            biased=_biased_projections(parsed),
            qk_norm=parsed.model_type == "qwen3",
            rope_magnitude=rope.magnitude,
            full_layers=full_layers,
        )


def _parse(config: Mapping[str, Any]) -> Any:
    """The config class of transformers for this architecture, which checks types and knows the defaults.

    It is given only the fields that we use, so that an odd setting for training does not stop a model from running.
    """
    import transformers  # late, so that the model and the engine can be imported without it

    kind = config["model_type"]
    if kind == "mistral" and "layer_types" in config:  # as AutoConfig.from_pretrained does
        kind = "ministral"
    fields = {key: config[key] for key in (*SIZES, *OPTIONS) if config.get(key) is not None}
    if "sliding_window" in config:  # here a null means no window
        fields["sliding_window"] = config["sliding_window"]
    heads, hidden_size = config["num_attention_heads"], config["hidden_size"]
    fields["num_key_value_heads"] = kv_heads = config.get("num_key_value_heads") or heads  # not a 7B model's, again
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads in config.json must divide the {heads} heads, got {kv_heads}")
    # LlamaConfig is only built if the heads divide hidden_size, which a model with its own head_dim does not need.
    fields["hidden_size"] = hidden_size - hidden_size % heads
    try:
        parsed = transformers.AutoConfig.for_model(kind, **fields)
    except Exception as error:  # its validators share no narrower class
        raise ValueError(f"config.json is not valid: {error}") from None
    parsed.hidden_size = hidden_size
    check_new_fields(config, parsed)
    return parsed


def _windows(parsed: Any) -> tuple[int | None, frozenset[int]]:
    """The sliding window, and the layers that go without it."""
    if parsed.model_type == "llama":
        return None, frozenset()
    window = parsed.sliding_window
    if window is not None and window < 1:
        raise ValueError(f"sliding_window in config.json must be a whole number from 1, got {window}")
    types = getattr(parsed, "layer_types", None) or [_SLIDING if window else _FULL]
    if others := set(types) - {_FULL, _SLIDING}:
        raise ValueError(f"unsupported {min(others)!r} in layer_types; the supported ones are {_FULL} and {_SLIDING}")
    if _SLIDING not in types:
        return None, frozenset()
    if window is None:
        raise ValueError(f"layer_types in config.json has {_SLIDING}, but this {parsed.model_type} model has no window")
    return window, frozenset(index for index, kind in enumerate(types) if kind == _FULL)


def _warn_of_unused_windows(config: Mapping[str, Any], parsed: Any) -> None:
    """The cache of transformers drops keys by these fields, even for an architecture whose attention ignores them."""
    if set(getattr(parsed, "layer_types", None) or ()) == {_FULL}:
        return
    for key in ["attention_chunk_size", "sliding_window"] if parsed.model_type == "llama" else ["attention_chunk_size"]:
        if isinstance(size := config.get(key), int) and size < parsed.max_position_embeddings:
            warn(
                f"{key} in config.json is not applied, because the {parsed.model_type} architecture has none; "
                f"past {size} tokens, transformers may give other results"
            )


def _biased_projections(parsed: Any) -> frozenset[str]:
    biased = {"q", "k", "v"} if parsed.model_type == "qwen2" else set()
    if parsed.model_type in ("llama", "qwen3") and parsed.attention_bias:
        biased |= {"q", "k", "v", "o"}
    if parsed.model_type == "llama" and parsed.mlp_bias:
        biased |= {"gate", "up", "down"}
    return frozenset(biased)
