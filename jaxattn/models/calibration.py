"""Fit an fp8 cache to a model, from its weights alone.

A projection's input has been normalised, so the size of each of its outputs follows from the weights and the bias. A
scale can bring keys and values into the format's range. It cannot add precision, since fp8 rounds every number by the
same few percent: a key near 200 moves by up to 8 at any scale. That loss can only be reported.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxattn.models.caveats import warn
from jaxattn.models.config import Config
from jaxattn.models.llama import Layer, Llama

_PEAK = 8  # how many times its root mean square a channel is taken to reach
_SCORE_ERROR = 0.35  # an error in an attention score that changes its key's weight by a factor of 1.4


def calibrated(model: Llama, dtype: DTypeLike) -> Llama:
    """The model with scales for a cache of this fp8 dtype. It must be unrolled, and not yet divided among devices."""
    assert isinstance(model.layers, list)
    sizes = np.array([_sizes(model.config, layer) for layer in model.layers])
    keys, values, scores = sizes.T
    info = jnp.finfo(dtype)
    errors = scores * float(info.eps) / 5  # the root mean square of a relative rounding error is about a fifth of eps
    if errors.max() > _SCORE_ERROR:
        worst = errors.argmax()
        warn(
            f"--kv-dtype {info.dtype} is too coarse for this model at any scale, so expect other tokens: "
            f"layer {worst} has keys of about {keys[worst]:.0f}, and rounding them moves its attention scores by about "
            f"{errors[worst]:.1f}"
        )
    k_scales, v_scales = (tuple(_scale(float(size), dtype) for size in each) for each in (keys, values))
    return dataclasses.replace(model, kv_scales=(k_scales, v_scales))


def _scale(size: float, dtype: DTypeLike) -> float:
    """1 if numbers of this size fit the format. Otherwise a power of two, which itself rounds nothing."""
    info = jnp.finfo(dtype)
    smallest, largest = float(info.smallest_normal) * _PEAK, float(info.max) / _PEAK
    if smallest <= size <= largest or not 0 < size < math.inf:
        return 1.0
    return 2.0 ** math.ceil(math.log2(2 * size / largest))  # with room to spare, since the size is an estimate


@functools.partial(jax.jit, static_argnums=0)
def _sizes(config: Config, layer: Layer) -> jax.Array:
    """Root mean squares: of the largest channel of keys, the largest of values, and the largest head's scores."""
    weights = layer["qkv"].astype(jnp.float32) * layer["attention_norm"][:, None]
    squares = jnp.sum(weights**2, axis=0) + jnp.asarray(layer.get("qkv_bias", 0), jnp.float32) ** 2
    heads = config.num_heads
    q, k, v = jnp.split(squares.reshape(-1, config.head_dim), [heads, heads + config.num_kv_heads])
    if config.qk_norm:
        q = q / q.mean(-1, keepdims=True) * layer["q_norm"].astype(jnp.float32) ** 2
        k = k / k.mean(-1, keepdims=True) * layer["k_norm"].astype(jnp.float32) ** 2
    q, k = q * config.rope_magnitude**2, k * config.rope_magnitude**2

    def rotated(x: jax.Array) -> jax.Array:
        """RoPE mixes each channel with the one half a head away."""
        return (x + jnp.roll(x, config.head_dim // 2, axis=-1)) / 2

    scores = jnp.mean(rotated(q) * jnp.repeat(rotated(k), heads // config.num_kv_heads, axis=0), axis=-1)
    return jnp.sqrt(jnp.stack([k.max(), v.max(), scores.max()]))
