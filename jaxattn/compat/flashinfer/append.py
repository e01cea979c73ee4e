"""FlashInfer's write to a paged cache."""

from typing import Any

import jax.numpy as jnp

from jaxattn.compat.common import store, wrap
from jaxattn.core import checks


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
        append_value: The new values, `[T, Hkv, D]`.
        batch_indices: Each token's request, `[T]`.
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
    cache = wrap(paged_kv_cache, kv_layout)
    request = checks.indices("batch_indices", batch_indices, 1)
    position = checks.indices("positions", positions, 1)
    pages = checks.indices("kv_indices", kv_indices, 1)
    starts = checks.indices("kv_indptr", kv_indptr, 1)
    column, token = jnp.divmod(position, cache.page_size)
    page = pages.at[starts[request] + column].get(mode="fill", fill_value=-1)
    listed = (request >= 0) & (request < len(starts) - 1) & (column >= 0) & (column < jnp.diff(starts)[request])
    listed &= (page >= 0) & (page < cache.num_pages)
    if not checks.is_traced(listed) and not listed.all():
        raise ValueError(f"token {int(listed.argmin())} has no page of the cache in kv_indices")
    return store(cache, append_key, append_value, jnp.where(listed, page * cache.page_size + token, -1), paged_kv_cache)
