"""Multi-head latent attention, in its absorbed form."""

from typing import Any, Literal, Unpack, overload

import jax
from jax.typing import ArrayLike

from jaxattn.attention.calls import LatentKeywords
from jaxattn.attention.problems import check_indices, latent_problem
from jaxattn.backends import dispatch
from jaxattn.backends.registry import BackendName
from jaxattn.cache import Batch, LatentCache
from jaxattn.core.checks import Floats


@overload
def mla_attention(
    q_latent: ArrayLike,
    q_rope: ArrayLike,
    cache: LatentCache,
    batch: Batch,
    *,
    scale: Floats,
    return_lse: Literal[False] = False,
    **options: Unpack[LatentKeywords],
) -> jax.Array: ...
@overload
def mla_attention(
    q_latent: ArrayLike,
    q_rope: ArrayLike,
    cache: LatentCache,
    batch: Batch,
    *,
    scale: Floats,
    return_lse: Literal[True],
    **options: Unpack[LatentKeywords],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def mla_attention(
    q_latent: ArrayLike,
    q_rope: ArrayLike,
    cache: LatentCache,
    batch: Batch,
    *,
    scale: Floats,
    return_lse: bool,
    **options: Unpack[LatentKeywords],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
def mla_attention(
    q_latent: ArrayLike,
    q_rope: ArrayLike,
    cache: LatentCache,
    batch: Batch,
    *,
    scale: Floats,
    backend: BackendName = "auto",
    **options: Any,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`paged_attention` for DeepSeek's multi-head latent attention: prefill, decode, or any mix of them.

    A score is `scale * (q_latent . latent + q_rope . rope)`, and the values are the latents themselves. The caller
    applies the up-projections: the keys' to the query before, and the values' to the result afterwards.

    Args:
        q_latent: `[T, Hq, C]`: each head's query without its rotary part, times that head's key up-projection.
        q_rope: `[T, Hq, R]`, after RoPE, in the dtype of `q_latent`.
        cache: The latents and the rotary keys, the new tokens' included.
        batch: Which query rows and which pages belong to each request.
        scale: The model's own, which follows from the heads before absorption: `192 ** -0.5` for DeepSeek, times
            YaRN's correction. It has no default, because `(C + R) ** -0.5` would be wrong.
        backend: As in `paged_attention`.
        **options: The others of `paged_attention`, such as `layer`, `return_lse` and `key_ranges`. `Hkv` is 1.

    Returns:
        `out` of shape `[T, Hq, C]`, or `(out, lse)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> latent = jnp.arange(3.0)[:, None] * jnp.ones((3, 512))
        >>> cache = LatentCache.zeros(4, 8).write(latent, jnp.ones((3, 64)), slots=[16, 17, 18])
        >>> batch = Batch.from_lengths(query_lens=[1], seq_lens=[3], block_table=[[2]])
        >>> out = mla_attention(jnp.zeros((1, 16, 512)), jnp.zeros((1, 16, 64)), cache, batch, scale=192**-0.5)
        >>> out.shape, float(out[0, 0, 0])
        ((1, 16, 512), 1.0)
    """
    problem = latent_problem(q_latent, q_rope, cache, batch, scale=scale, **options)
    check_indices(problem, cache, batch)
    return dispatch.attend(backend, problem)
