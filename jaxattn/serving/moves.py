"""Carry out a page pool's moves on real caches."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxattn.cache.kv_cache import KVCache, swap_pages
from jaxattn.serving.pages import Move

_PAIRS = 8  # at a time, so that one compilation serves every move of a kind


def move_pages[C](cache: C, host: C | None, moves: Iterable[Move]) -> tuple[C, C | None]:
    """Returns `(cache, host)`, and invalidates the old ones, whose memory it reuses. Call it outside `jax.jit`.

    `cache` is a `KVCache` or a pytree of them that share page numbers. `host` is the same on the CPU, or None.
    """
    for kind, pairs in moves:
        if host is None and kind != "copy":
            raise ValueError(f"a move of kind {kind!r} needs a host cache")
        padded = np.full((max(-(-len(pairs) // _PAIRS), 1) * _PAIRS, 2), -1, np.int32)
        padded[: len(pairs)] = np.reshape(pairs, (-1, 2))
        for chunk in padded.reshape(-1, _PAIRS, 2):
            if kind == "out":
                host = _swap(cache, host, chunk)
            else:
                cache = _swap(host if kind == "in" else cache, cache, chunk)
    return cache, host


def _swap(source: Any, target: Any, pairs: np.ndarray) -> Any:
    def swap(src: KVCache, dst: KVCache) -> KVCache:
        return swap_pages(src, dst, pairs, donate=True)

    return jax.tree.map(swap, source, target, is_leaf=lambda x: isinstance(x, KVCache))
