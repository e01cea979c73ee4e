"""The workloads that only benchmarks and tests run: shared prefixes, draft trees, and sizes that suit a CPU."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from jaxattn.backends.registry import BackendName
from jaxattn.offline.workloads import LatentWorkload, Workload


@dataclasses.dataclass(frozen=True, kw_only=True)
class CascadeWorkload(Workload):
    """The requests have their first `shared_keys` keys in common, and cascade attention reads them."""

    shared_keys: int

    @property
    def shared_pages(self) -> int:
        return self.shared_keys // self.page_size

    @property
    def num_pages(self) -> int:
        return self.shared_pages + int((self.page_counts - self.shared_pages).sum())

    def page_lists(self) -> list[np.ndarray]:
        shuffled = np.random.default_rng(0).permutation(self.num_pages)
        prefix, rest = np.split(shuffled, [self.shared_pages])
        ends = np.cumsum(self.page_counts - self.shared_pages)
        return [np.concatenate([prefix, own]) for own in np.split(rest, ends[:-1])]

    def shrunk(self) -> Self:
        return dataclasses.replace(super().shrunk(), shared_keys=128)

    def attend(self, q: jax.Array, cache: ja.KVCache, batch: ja.Batch, *, backend: BackendName = "auto") -> jax.Array:
        return ja.cascade_attention(q, cache, batch, [0, batch.num_requests], backend=backend, **self.options)


@dataclasses.dataclass(frozen=True)
class TreeWorkload(Workload):
    """Each request's new tokens form a binary tree."""

    @property
    def options(self) -> dict[str, Any]:
        mask = np.eye(self.query_lens.max(), dtype=bool)
        for token in range(1, len(mask)):
            mask[token] |= mask[(token - 1) // 2]
        return super().options | {"tree_mask": np.concatenate([mask[:count] for count in self.query_lens])}


CASCADE = CascadeWorkload(((32, 1, 8192 + 128),), shared_keys=8192)
TREES = {"tree": TreeWorkload(((32, 7, 4096),)), "large tree": TreeWorkload(((8, 63, 4096),))}

CPU_WORKLOADS = {
    "decode": Workload(((16, 1, 2048),)),
    "skewed": Workload(((1, 1, 16384), (31, 1, 128))),
    "prefill": Workload(((1, 2048, 2048),)),
    "mixed": Workload(((1, 512, 512), (15, 1, 2048))),
    "fp8": Workload(((16, 1, 2048),), fp8=True),
    "window": Workload(((4, 1, 8192),), sliding_window=1024),
}
CPU_LATENT_WORKLOADS = {f"{heads} heads": LatentWorkload(((16, 1, 2048),), num_heads=heads) for heads in (16, 128)}
CPU_CHUNKED_WORKLOADS = {
    "decode": Workload(((4, 1, 32768),), chunk=1024),
    "prefill": Workload(((1, 1024, 32768),), chunk=1024),
}


def flops(workload: Workload) -> int:
    """Of the two matrix products, over the pairs of query and key that the mask keeps."""
    pairs = 0
    for count, queries, keys in workload.groups:
        positions = np.arange(keys - queries, keys)
        pairs += count * int((positions + 1 - workload.first_keys(positions)).sum())
    return pairs * 2 * workload.num_heads * (workload.head_dim + workload.value_dim)


def chunks_alone(workload: Workload) -> Workload:
    """The same pairs of query and key without `key_ranges`: each chunk that has queries becomes a causal request."""
    assert workload.chunk is not None
    groups = []
    for count, queries, keys in workload.groups:
        first_query = keys - queries
        for begin in range(first_query - first_query % workload.chunk, keys, workload.chunk):
            end = min(begin + workload.chunk, keys)
            groups.append((count, end - max(begin, first_query), end - begin))
    return dataclasses.replace(workload, groups=tuple(groups), chunk=None)


def with_wide_table(workload: Workload, max_pages: int) -> tuple[jax.Array, ja.KVCache, ja.Batch]:
    """The workload's arguments, with a block table of `max_pages` columns."""
    q, cache, _ = workload.arguments()
    batch = ja.Batch.from_lengths(workload.query_lens, workload.seq_lens, workload.page_lists(), max_pages=max_pages)
    return q, cache, batch


def with_large_pool(workload: Workload, times: int) -> tuple[jax.Array, ja.KVCache, ja.Batch]:
    """The workload's arguments, with its pool repeated `times` times. The batch uses only the first."""
    q, cache, batch = workload.arguments()
    (pool,) = jax.tree.leaves(cache.data)
    return q, ja.KVCache.wrap(jnp.concatenate([pool] * times), dtype=cache.dtype), batch
