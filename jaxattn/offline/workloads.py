"""The workloads on which the kernels are compiled, replayed and timed."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxattn.attention.calls import paged_attention
from jaxattn.attention.latent import mla_attention
from jaxattn.backends.registry import BackendName
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.cache.latent_cache import LatentCache

_DISTINCT_PAGES = 509


@dataclasses.dataclass(frozen=True)
class Workload:
    """Causal attention for groups of `(count, query length, key length)` requests, on shuffled pages.

    A subclass may have another kind of queries and of cache, so their types are left open.
    """

    groups: tuple[tuple[int, int, int], ...]
    sliding_window: int | None = None
    fp8: bool = False
    dtype: DTypeLike = jnp.bfloat16
    num_heads: int = 32
    num_kv_heads: int = 8
    head_dim: int = 128
    page_size: int = 16
    v_head_dim: int | None = None  # if it is not `head_dim`; K and V are then separate arrays
    chunk: int | None = None  # a token sees only its own chunk, through `key_ranges`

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
    def value_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    @property
    def options(self) -> dict[str, Any]:
        if self.chunk is None:
            return {"sliding_window": self.sliding_window}
        return {"key_ranges": self._key_ranges(self.batch())}

    @property
    def bytes_per_key(self) -> int:
        return self.num_kv_heads * (self.head_dim + self.value_dim) * self.cache_dtype.itemsize

    @property
    def kv_bytes(self) -> int:
        """The bytes of K and V that some query sees."""
        keys = self.seq_lens - self.first_keys(self.seq_lens - self.query_lens)
        return int(keys.sum()) * self.bytes_per_key

    def first_keys(self, positions: np.ndarray) -> np.ndarray:
        """The first key that a token at each of these positions sees."""
        first = np.zeros_like(positions) if self.chunk is None else positions - positions % self.chunk
        return first if self.sliding_window is None else np.maximum(first, positions + 1 - self.sliding_window)

    def shrunk(self) -> Self:
        """Small enough for the interpreters."""
        groups = tuple((min(count, 2), min(queries, 9), min(keys, 157)) for count, queries, keys in self.groups)
        return self.with_one_kv_head(groups=groups, sliding_window=self.sliding_window and 32, chunk=self.chunk and 50)

    def with_one_kv_head(self, **changes: Any) -> Self:
        return dataclasses.replace(self, num_heads=self.num_heads // self.num_kv_heads, num_kv_heads=1, **changes)

    def page_lists(self) -> list[np.ndarray]:
        """Each request's pages."""
        shuffled = np.random.default_rng(0).permutation(self.num_pages)
        return np.split(shuffled, self.page_counts.cumsum()[:-1])

    def batch(self) -> Batch:
        return Batch.from_lengths(self.query_lens, self.seq_lens, self.page_lists())

    def arguments(self) -> tuple[Any, Any, Batch]:
        """Random `(q, cache, batch)`."""
        q, cache = jax.jit(self._random)()
        return q, cache, self.batch()

    def shapes(self) -> tuple[Any, Any, Batch]:
        """`arguments()` without allocating the queries or the cache."""
        q, cache = jax.eval_shape(self._random)
        return q, cache, self.batch()

    def step(self, q: Any, cache: Any, batch: Batch, *, backend: BackendName = "auto") -> tuple[jax.Array, Any]:
        """What one layer does: write the new tokens, for which some of `q` stands in, and attend."""
        k, v = self.new_tokens(q)
        cache = cache.write(k, v, batch.slots(len(k), self.page_size), backend=backend)
        return self.attend(q, cache, batch, backend=backend), cache

    def new_tokens(self, q: Any) -> tuple[jax.Array, jax.Array]:
        """Parts of `q` in the shapes that the cache's `write` takes."""
        k = q[:, : self.num_kv_heads]
        return k, k[..., : self.value_dim]

    def attend(self, q: Any, cache: Any, batch: Batch, *, backend: BackendName = "auto") -> jax.Array:
        options = self.options
        if self.chunk is not None:  # a model computes them in each step, so they must not be constants
            options = options | {"key_ranges": self._key_ranges(batch)}
        return self.call(q, cache, batch, backend=backend, **options)

    def call(self, q: Any, cache: Any, batch: Batch, **options: Any) -> Any:
        """The public call for this kind of cache, with none of the workload's own options."""
        return paged_attention(q, cache, batch, **options)

    def _key_ranges(self, batch: Batch) -> jax.Array:
        return batch.key_ranges(int(self.query_lens.sum()), sliding_window=self.sliding_window, chunk=self.chunk)

    def _random(self) -> tuple[Any, Any]:
        q, data = self._random_arrays((2, self.page_size, self.num_kv_heads, self.head_dim))
        halves = data if self.v_head_dim is None else (data[:, 0], data[:, 1, ..., : self.v_head_dim])
        return q, KVCache.wrap(halves, dtype=self.cache_dtype)

    def _random_arrays(self, page_shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
        """The queries, and a pool as it is stored."""
        q_key, kv_key = jax.random.split(jax.random.key(0))
        q = jax.random.normal(q_key, (int(self.query_lens.sum()), self.num_heads, self.head_dim), jnp.float32)
        # Random numbers are slow to make, so a large pool repeats them.
        pages = jnp.arange(self.num_pages)
        shape = (min(len(pages), _DISTINCT_PAGES), *page_shape)
        distinct = jax.random.normal(kv_key, shape, jnp.float32).astype(self.cache_dtype)
        distinct = jax.lax.optimization_barrier(distinct.view(jnp.uint8) if self.fp8 else distinct)
        return q.astype(self.dtype), distinct[pages % _DISTINCT_PAGES]


@dataclasses.dataclass(frozen=True)
class LatentWorkload(Workload):
    """Absorbed MLA, with DeepSeek's sizes. The queries are a pair `(q_latent, q_rope)`."""

    num_heads: int = 16
    num_kv_heads: int = 1
    head_dim: int = 512 + 64
    v_head_dim: int | None = 512

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {"scale": 192**-0.5}

    @property
    def bytes_per_key(self) -> int:
        """A value is a part of its key."""
        return self.head_dim * self.cache_dtype.itemsize

    def new_tokens(self, q: Any) -> tuple[jax.Array, jax.Array]:
        q_latent, q_rope = q
        return q_latent[:, 0], q_rope[:, 0]

    def call(self, q: Any, cache: Any, batch: Batch, **options: Any) -> Any:
        q_latent, q_rope = q
        return mla_attention(q_latent, q_rope, cache, batch, **options)

    def _random(self) -> tuple[Any, Any]:
        q, data = self._random_arrays((self.page_size, self.head_dim))
        cache = LatentCache.wrap(data, latent_dim=self.value_dim, dtype=self.cache_dtype)
        return (q[..., : self.value_dim], q[..., self.value_dim :]), cache


# The standard workloads, over which means are taken.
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

# The attention of particular models.
MODEL_WORKLOADS = {
    "mla-16": LatentWorkload(((64, 1, 4096),), num_heads=16),
    "mla-128": LatentWorkload(((64, 1, 4096),), num_heads=128),
    "mla-prefill": LatentWorkload(((1, 512, 16384),), num_heads=16),
    "unabsorbed": Workload(((4, 4096, 4096),), num_heads=16, num_kv_heads=16, head_dim=192, v_head_dim=128),
    "local-decode": Workload(((64, 1, 32768),), chunk=1024),
    "local-prefill": Workload(((1, 32768, 32768),), chunk=1024),
}
ALL_WORKLOADS = GPU_WORKLOADS | MODEL_WORKLOADS
