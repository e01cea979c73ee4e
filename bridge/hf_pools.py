"""Allocate the pools that a `transformers` model needs: one for each shape of layer."""

import dataclasses
from typing import Any

import numpy as np
from transformers import cache_utils

from jaxattn.cache import KVCache, LatentCache

_STORED = ("full_attention", "sliding_attention", "chunked_attention")
_UNSTORED = "dummy"  # it reads another layer's keys, or has no attention


@dataclasses.dataclass(frozen=True)
class LayerShape:
    """What a layer hands its cache. A latent layer's two widths are those of its latent and its rotary key."""

    heads: int
    widths: tuple[int, int]
    is_latent: bool


def layer_shapes(model: Any, config: Any) -> list[LayerShape | None]:
    """One for each layer of the decoder, or None for a layer that stores nothing."""
    kinds, _ = cache_utils.get_layer_types_and_kwargs(config)
    others = sorted(set(kinds) - {*_STORED, _UNSTORED})
    if model.config.is_encoder_decoder or getattr(config, "cross_attention_layers", None):
        others.append("cross_attention")
    if others or kinds[0] == _UNSTORED:
        raise NotImplementedError(
            f"a PagedCache holds only the keys of self-attention, and this model has {(others or kinds)[0]!r} layers; "
            "use its default cache"
        )
    caches_latents = any(hasattr(module, "expand_kv") for module in model.modules())
    return [
        None if kind == _UNSTORED else _shape(config.per_layer_config[index], caches_latents)
        for index, kind in enumerate(kinds)
    ]


def _shape(config: Any, is_latent: bool) -> LayerShape:
    if is_latent:
        return LayerShape(1, (config.kv_lora_rank, config.qk_rope_head_dim), is_latent=True)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return LayerShape(heads, (head_dim, getattr(config, "v_head_dim", None) or head_dim), is_latent=False)


def allocate(
    shapes: list[LayerShape | None], num_pages: int, page_size: int, dtype: np.dtype, k_scale: Any, v_scale: Any
) -> dict[tuple[int, ...], KVCache | LatentCache]:
    """Stacked caches, each under the indices of the model's layers that it holds."""
    pools: dict[tuple[int, ...], KVCache | LatentCache] = {}
    for shape in dict.fromkeys(shape for shape in shapes if shape):
        layers = tuple(index for index, each in enumerate(shapes) if each == shape)
        scales = {"k_scale": k_scale, "v_scale": v_scale}
        if len(layers) != len(shapes):
            scales = {name: _scales_of(name, scale, layers, len(shapes)) for name, scale in scales.items()}
        common: dict[str, Any] = {"dtype": dtype, "num_layers": len(layers)}
        first, second = shape.widths
        if shape.is_latent:
            if np.any(np.asarray(v_scale) != 1):
                raise ValueError(f"a latent cache has one scale, k_scale, so v_scale must be 1; got {v_scale!r}")
            common |= {"latent_dim": first, "rope_dim": second, "scale": scales["k_scale"]}
            pools[layers] = LatentCache.zeros(num_pages, page_size, **common)
        else:
            common |= scales | {"v_head_dim": second, "kv_axis": 1 if first == second else None}
            pools[layers] = KVCache.zeros(num_pages, page_size, shape.heads, first, **common)
    return pools


def _scales_of(name: str, scale: Any, layers: tuple[int, ...], num_layers: int) -> np.ndarray:
    values = np.asarray(scale)
    if values.shape not in ((), (num_layers,)):
        raise ValueError(f"{name} must be a scalar or have shape [{num_layers}], got {values.shape}")
    return values[list(layers)] if values.ndim else values
