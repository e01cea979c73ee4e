"""The standard workloads on which the kernels are compiled, replayed and timed."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxattn.attention.calls import paged_attention
from jaxattn.attention.cascade import cascade_attention
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache

_DISTINCT_PAGES = 509


@dataclasses.dataclass(frozen=True)
class Workload:
    """Causal attention for groups of `(count, query length, key length)` requests, on shuffled pages."""

    groups: tuple[tuple[int, int, int], ...]
    sliding_window: int | None = None
    fp8: bool = False
    dtype: DTypeLike = jnp.bfloat16
    num_heads: int = 32
    num_kv_heads: int = 8
    head_dim: int = 128
    page_size: int = 16
    shared_keys: int = 0  # a prefix that all the requests have in common, which is read by cascade attention
    tree: bool = False  # whether each request's new tokens form a binary tree

    @property
    def query_lens(self) -> np.ndarray:
        return np.array([length for count, length, _ in self.groups for _ in range(count)])

    @property
    def seq_lens(self) -> np.ndarray:
        return np.array([length for count, _, length in self.groups for _ in range(count)])

    @property
    def page_counts(self) -> np.ndarray:
        return -(-self.seq_lens // self.page_size)

    @property
    def _own_pages(self) -> np.ndarray:
        """Of the shared prefix, and then of each request."""
        shared = self.shared_keys // self.page_size
        return np.array([shared, *(self.page_counts - shared)])

    @property
    def cache_dtype(self) -> np.dtype:
        return jnp.dtype(jnp.float8_e4m3fn if self.fp8 else self.dtype)

    @property
    def options(self) -> dict[str, Any]:
        return {"sliding_window": self.sliding_window, **({"tree_mask": self._tree_mask} if self.tree else {})}

    @property
    def _tree_mask(self) -> np.ndarray:
        mask = np.eye(self.query_lens.max(), dtype=bool)
        for token in range(1, len(mask)):
            mask[token] |= mask[(token - 1) // 2]
        return np.concatenate([mask[:count] for count in self.query_lens])

    @property
    def kv_bytes(self) -> int:
        """The bytes of K and V that some query sees."""
        keys = np.minimum(self.seq_lens, self.query_lens - 1 + (self.sliding_window or self.seq_lens))
        return int(keys.sum()) * 2 * self.num_kv_heads * self.head_dim * self.cache_dtype.itemsize

    @property
    def flops(self) -> int:
        """The two matrix products, over the pairs of query and key that the mask keeps."""
        pairs = sum(
            count * int(np.minimum(np.arange(keys - queries, keys) + 1, self.sliding_window or keys).sum())
            for count, queries, keys in self.groups
        )
        return pairs * 4 * self.num_heads * self.head_dim

    def shrunk(self) -> Self:
        """Small enough for the interpreters."""
        groups = tuple((min(count, 2), min(queries, 9), min(keys, 157)) for count, queries, keys in self.groups)
        window, shared = self.sliding_window and 32, self.shared_keys and 128
        return self.with_one_kv_head(groups=groups, sliding_window=window, shared_keys=shared)

    def with_one_kv_head(self, **changes: Any) -> Self:
        return dataclasses.replace(self, num_heads=self.num_heads // self.num_kv_heads, num_kv_heads=1, **changes)

    def batch(self, max_pages: int | None = None) -> Batch:
        counts = self._own_pages
        prefix, *rest = np.split(np.random.default_rng(0).permutation(counts.sum()), counts.cumsum()[:-1])
        pages = [np.concatenate([prefix, own]) for own in rest]
        return Batch.from_lengths(self.query_lens, self.seq_lens, pages, max_pages=max_pages)

    def arguments(self, *, num_pages: int | None = None, max_pages: int | None = None) -> tuple[Any, KVCache, Batch]:
        """Random `(q, cache, batch)`. `num_pages` and `max_pages` enlarge the pool and the table."""
        q, cache = jax.jit(self._random, static_argnums=0)(num_pages)
        return q, cache, self.batch(max_pages)

    def shapes(self) -> tuple[Any, KVCache, Batch]:
        """`arguments()` without allocating the queries or the cache."""
        q, cache = jax.eval_shape(self._random)
        return q, cache, self.batch()

    def step(self, q: jax.Array, cache: KVCache, batch: Batch, *, backend: str = "auto") -> tuple[jax.Array, KVCache]:
        """What one layer does: write the new tokens, for which some of `q` stands in, and attend."""
        new = q[:, : self.num_kv_heads]
        cache = cache.write(new, new, batch.slots(len(q), self.page_size), backend=backend)
        return self.attend(q, cache, batch, backend=backend), cache

    def attend(self, q: jax.Array, cache: KVCache, batch: Batch, *, backend: str = "auto") -> jax.Array:
        if self.shared_keys:
            return cascade_attention(q, cache, batch, [0, batch.num_requests], backend=backend, **self.options)
        return paged_attention(q, cache, batch, backend=backend, **self.options)

    def _random(self, num_pages: int | None = None) -> tuple[jax.Array, KVCache]:
        q_key, kv_key = jax.random.split(jax.random.key(0))
        q = jax.random.normal(q_key, (int(self.query_lens.sum()), self.num_heads, self.head_dim), jnp.float32)
        # Random numbers are slow to make, so a large pool repeats them.
        pages = jnp.arange(num_pages or int(self._own_pages.sum()))
        shape = (min(len(pages), _DISTINCT_PAGES), 2, self.page_size, self.num_kv_heads, self.head_dim)
        distinct = jax.random.normal(kv_key, shape, jnp.float32).astype(self.cache_dtype)
        distinct = jax.lax.optimization_barrier(distinct.view(jnp.uint8) if self.fp8 else distinct)
        data = distinct[pages % _DISTINCT_PAGES]
        return q.astype(self.dtype), KVCache.wrap(data, dtype=self.cache_dtype)


GPU_WORKLOADS = {
    "decode": Workload(((64, 1, 4096),)),
    "long": Workload(((1, 1, 131072),)),
    "skewed": Workload(((1, 1, 32768), (127, 1, 256))),
    "prefill": Workload(((4, 4096, 4096),)),
    "chunk": Workload(((1, 512, 16384),)),
    "mixed": Workload(((1, 2048, 2048), (64, 1, 2048))),
    "verify": Workload(((32, 4, 4096),)),
    "fp8": Workload(((64, 1, 4096),), fp8=True),
    "window": Workload(((64, 1, 32768),), sliding_window=1024),
}

CASCADE = Workload(((32, 1, 8192 + 128),), shared_keys=8192)
TREES = {"tree": Workload(((32, 7, 4096),), tree=True), "large tree": Workload(((8, 63, 4096),), tree=True)}

CPU_WORKLOADS = {
    "decode": Workload(((16, 1, 2048),)),
    "skewed": Workload(((1, 1, 16384), (31, 1, 128))),
    "prefill": Workload(((1, 2048, 2048),)),
    "mixed": Workload(((1, 512, 512), (15, 1, 2048))),
    "fp8": Workload(((16, 1, 2048),), fp8=True),
    "window": Workload(((4, 1, 8192),), sliding_window=1024),
}
