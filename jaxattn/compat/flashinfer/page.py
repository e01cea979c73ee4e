"""`flashinfer.page`: the writes to a paged cache, and the indices that they take."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.cache.paged import PooledCache
from jaxattn.compat.common import store, wrap
from jaxattn.compat.flashinfer.keys import with_token_axis
from jaxattn.compat.latent import wrap_latent
from jaxattn.core import checks
from jaxattn.core.lengths import Lengths
from jaxattn.core.pool import CACHE_DTYPES

__all__ = ["append_paged_kv_cache", "append_paged_mla_kv_cache", "get_batch_indices_positions", "get_seq_lens"]


def get_seq_lens(kv_indptr: Any, kv_last_page_len: Any, page_size: int) -> jax.Array:
    """Each request's number of keys, `[B]`.

    Args:
        kv_indptr: The offsets of the requests' page lists, `[B + 1]`.
        kv_last_page_len: How many tokens each request has in its last page, `[B]`.
        page_size: The number of tokens in a page, `P`.
    """
    starts, last = _offsets_and_lengths("kv_indptr", kv_indptr, "kv_last_page_len", kv_last_page_len)
    return jnp.maximum(jnp.diff(starts) - 1, 0) * checks.static_int("page_size", page_size, minimum=1) + last


def get_batch_indices_positions(
    append_indptr: Any, seq_lens: Any, nnz: int, batch_indices: Any = None, positions: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Each new token's request and position, as `append_paged_kv_cache` takes them.

    Args:
        append_indptr: The offsets of the requests' new tokens, `[B + 1]`.
        seq_lens: Each request's number of keys, the new ones included, `[B]`.
        nnz: The number of rows, `T`. One that no request owns gets request -1 and position 0.
        batch_indices: It cannot be filled in, and is not needed.
        positions: The same.

    Returns:
        `batch_indices` and `positions`, each `[T]`.
    """
    starts, lengths = _offsets_and_lengths("append_indptr", append_indptr, "seq_lens", seq_lens)
    rows = checks.static_int("nnz", nnz, minimum=0)
    (request, owned), position = Lengths(starts, lengths, None, num_tokens=rows, max_keys=0).positions()
    return jnp.where(owned, request, -1), position


def _offsets_and_lengths(name: str, starts: Any, other_name: str, lengths: Any) -> tuple[jax.Array, jax.Array]:
    starts, lengths = checks.indices(name, starts, 1), checks.indices(other_name, lengths, 1)
    if len(starts) != len(lengths) + 1:
        raise ValueError(
            f"{name} and {other_name} must have shapes [B + 1] and [B], got {starts.shape} and {lengths.shape}"
        )
    return starts, lengths


def append_paged_kv_cache(
    append_key: Any,
    append_value: Any,
    batch_indices: Any,
    positions: Any,
    paged_kv_cache: Any,
    kv_indices: Any,
    kv_indptr: Any,
    kv_last_page_len: Any,
    kv_layout: str = "NHD",
) -> Any:
    """Write new keys and values to a paged cache. Nothing is scaled.

    Args:
        append_key: The new keys, `[T, Hkv, D]`.
        append_value: The new values, `[T, Hkv, Dv]`.
        batch_indices: Each token's request, `[T]`, or -1 for a row of padding.
        positions: Each token's position in its request, `[T]`.
        paged_kv_cache: The paged cache.
        kv_indices: The requests' page lists, end to end. They must already have pages for the new tokens.
        kv_indptr: The offsets of those lists, `[B + 1]`.
        kv_last_page_len: It is accepted and unused.
        kv_layout: The layout of the cache, `"NHD"` or `"HND"`.

    Returns:
        The new `paged_kv_cache`.

    Raises:
        ValueError: A token has no page. Under `jax.jit` such a token is not written.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> new, kv = jnp.ones((1, 1, 16)), jnp.zeros((1, 2, 4, 1, 16))
        >>> kv = flashinfer.append_paged_kv_cache(new, new, [0], [2], kv, [0], [0, 1], [3])
        >>> kv[0, 0, :, 0, 0].tolist()
        [0.0, 0.0, 1.0, 0.0]
    """
    cache = wrap(with_token_axis(paged_kv_cache, kv_layout), kv_layout)
    slots = _slots(cache, batch_indices, positions, kv_indices, kv_indptr)
    data = store(cache, append_key, append_value, slots, paged_kv_cache)
    if isinstance(data, tuple):
        return tuple(new.reshape(old.shape) for new, old in zip(data, paged_kv_cache, strict=True))
    return data.reshape(paged_kv_cache.shape)


def append_paged_mla_kv_cache(
    append_ckv: Any,
    append_kpe: Any,
    batch_indices: Any,
    positions: Any,
    ckv_cache: Any,
    kpe_cache: Any,
    kv_indices: Any,
    kv_indptr: Any,
    kv_last_page_len: Any,
) -> tuple[jax.Array, jax.Array]:
    """`append_paged_kv_cache` for latent attention. The arguments that are not listed here are as they are there.

    Args:
        append_ckv: The new latents, `[T, C]`.
        append_kpe: The new rotary keys, `[T, R]`.
        ckv_cache: The paged latents, `[pages, P, C]`.
        kpe_cache: The paged rotary keys, `[pages, P, R]`.

    Returns:
        The new `(ckv_cache, kpe_cache)`.

    Examples:
        >>> from jaxattn.compat import flashinfer
        >>> new, empty = (jnp.ones((1, 512)), jnp.ones((1, 64))), (jnp.zeros((1, 4, 512)), jnp.zeros((1, 4, 64)))
        >>> ckv, kpe = flashinfer.append_paged_mla_kv_cache(*new, [0], [2], *empty, [0], [0, 1], [3])
        >>> kpe[0, :, 0].tolist()
        [0.0, 0.0, 1.0, 0.0]
    """
    latents = checks.tensor("ckv_cache", ckv_cache, "pages, P, C", CACHE_DTYPES)
    rope = checks.tensor("kpe_cache", kpe_cache, "pages, P, R", [latents.dtype])
    if rope.shape[:2] != latents.shape[:2]:
        raise ValueError(f"kpe_cache must have the pages of ckv_cache, {latents.shape[:2]}; got shape {rope.shape}")
    cache = wrap_latent((latents, rope), latents.shape[2])
    slots = _slots(cache, batch_indices, positions, kv_indices, kv_indptr)
    for name, new, width in ("append_ckv", append_ckv, cache.latent_dim), ("append_kpe", append_kpe, cache.rope_dim):
        if checks.tensor(name, new, f"T, {width}", CACHE_DTYPES).shape != (len(slots), width):
            raise ValueError(f"{name} must have shape [len(positions), {width}] = {len(slots), width}, got {new.shape}")
    return store(cache, append_ckv, append_kpe, slots, latents)


def _slots(cache: PooledCache, batch_indices: Any, positions: Any, kv_indices: Any, kv_indptr: Any) -> jax.Array:
    request = checks.indices("batch_indices", batch_indices, 1)
    position = checks.indices("positions", positions, 1)
    pages = checks.indices("kv_indices", kv_indices, 1)
    starts = checks.indices("kv_indptr", kv_indptr, 1)
    column, token = jnp.divmod(position, cache.page_size)
    page = pages.at[starts[request] + column].get(mode="fill", fill_value=-1)
    listed = (request >= 0) & (request < len(starts) - 1) & (column >= 0) & (column < jnp.diff(starts)[request])
    listed &= (page >= 0) & (page < cache.num_pages)
    lost = ~listed & (request != -1)
    if not checks.is_traced(lost) and lost.any():
        raise ValueError(f"token {int(lost.argmax())} has no page of the cache in kv_indices")
    return jnp.where(listed, page * cache.page_size + token, -1)
