"""Carry out a page pool's moves on real caches."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxattn.cache.kv_cache import KVCache, swap_pages
from jaxattn.serving.pages import Move

_PAIRS = 8  # at a time, so that one compilation serves every move of a kind


def move_pages[C](cache: C, host: C | None, moves: Iterable[Move]) -> tuple[C, C | None]:
    """Carry out a pool's moves, in order. Call it outside `jax.jit`.

    Args:
        cache: A `KVCache`, or a pytree of them that share page numbers.
        host: The same on the CPU, or None if nothing is swapped.
        moves: What `PagePool.take_moves` returned.

    Returns:
        The new `(cache, host)`. They reuse the memory of the old ones, which become invalid.

    Examples:
        >>> import jax.numpy as jnp, jaxattn as ja
        >>> from jaxattn.serving import Move, move_pages
        >>> ones = jnp.ones((1, 1, 16))
        >>> cache = ja.KVCache.zeros(2, 4, 1, 16).write(ones, ones, [0])
        >>> cache, _ = move_pages(cache, None, [Move("copy", [(0, 1)])])
        >>> keys, values = cache.read([4])  # the first slot of page 1
        >>> float(keys[0, 0, 0])
        1.0
    """
    for kind, pairs in moves:
        if host is None and kind != "copy":
            raise ValueError(f"a move of kind {kind!r} needs a host cache")
        num_chunks = max(-(-len(pairs) // _PAIRS), 1)
        padded = np.full((num_chunks * _PAIRS, 2), -1, np.int32)
        padded[: len(pairs)] = np.reshape(pairs, (-1, 2))
        for chunk in padded.reshape(-1, _PAIRS, 2):
            if kind == "out":
                host = _swap(cache, host, chunk)
            elif kind == "in":
                cache = _swap(host, cache, chunk)
            else:
                cache = _swap(cache, cache, chunk)
    return cache, host


def _swap(source: Any, target: Any, pairs: np.ndarray) -> Any:
    def swap(src: KVCache, dst: KVCache) -> KVCache:
        return swap_pages(src, dst, pairs, donate=True)

    return jax.tree.map(swap, source, target, is_leaf=lambda x: isinstance(x, KVCache))
