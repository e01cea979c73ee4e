"""The standard workloads on which the kernels are compiled, replayed and timed."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxattn.attention.calls import paged_attention
from jaxattn.backends.registry import BackendName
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
    def num_pages(self) -> int:
        return int(self.page_counts.sum())

    @property
    def cache_dtype(self) -> np.dtype:
        return jnp.dtype(jnp.float8_e4m3fn if self.fp8 else self.dtype)

    @property
    def options(self) -> dict[str, Any]:
        return {"sliding_window": self.sliding_window}

    @property
    def kv_bytes(self) -> int:
        """The bytes of K and V that some query sees."""
        keys = np.minimum(self.seq_lens, self.query_lens - 1 + (self.sliding_window or self.seq_lens))
        return int(keys.sum()) * 2 * self.num_kv_heads * self.head_dim * self.cache_dtype.itemsize

    def shrunk(self) -> Self:
        """Small enough for the interpreters."""
        groups = tuple((min(count, 2), min(queries, 9), min(keys, 157)) for count, queries, keys in self.groups)
        return self.with_one_kv_head(groups=groups, sliding_window=self.sliding_window and 32)

    def with_one_kv_head(self, **changes: Any) -> Self:
        return dataclasses.replace(self, num_heads=self.num_heads // self.num_kv_heads, num_kv_heads=1, **changes)

    def page_lists(self) -> list[np.ndarray]:
        """Each request's pages."""
        shuffled = np.random.default_rng(0).permutation(self.num_pages)
        return np.split(shuffled, self.page_counts.cumsum()[:-1])

    def batch(self) -> Batch:
        return Batch.from_lengths(self.query_lens, self.seq_lens, self.page_lists())

    def arguments(self) -> tuple[Any, KVCache, Batch]:
        """Random `(q, cache, batch)`."""
        q, cache = jax.jit(self._random)()
        return q, cache, self.batch()

    def shapes(self) -> tuple[Any, KVCache, Batch]:
        """`arguments()` without allocating the queries or the cache."""
        q, cache = jax.eval_shape(self._random)
        return q, cache, self.batch()

    def step(
        self, q: jax.Array, cache: KVCache, batch: Batch, *, backend: BackendName = "auto"
    ) -> tuple[jax.Array, KVCache]:
        """What one layer does: write the new tokens, for which some of `q` stands in, and attend."""
        new = q[:, : self.num_kv_heads]
        cache = cache.write(new, new, batch.slots(len(q), self.page_size), backend=backend)
        return self.attend(q, cache, batch, backend=backend), cache

    def attend(self, q: jax.Array, cache: KVCache, batch: Batch, *, backend: BackendName = "auto") -> jax.Array:
        return paged_attention(q, cache, batch, backend=backend, **self.options)

    def _random(self) -> tuple[jax.Array, KVCache]:
        q_key, kv_key = jax.random.split(jax.random.key(0))
        q = jax.random.normal(q_key, (int(self.query_lens.sum()), self.num_heads, self.head_dim), jnp.float32)
        # Random numbers are slow to make, so a large pool repeats them.
        pages = jnp.arange(self.num_pages)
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
