"""Where a call's keys and values are: in pages, or end to end."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.attention.calls import paged_attention, varlen_attention
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.core import checks, rules
from jaxattn.core.pool import CACHE_DTYPES
from jaxattn.core.ragged import offsets


class RaggedKeys(NamedTuple):
    k: jax.Array  # [total_keys, Hkv, D]
    v: jax.Array  # [total_keys, Hkv, Dv]
    query_starts: jax.Array
    key_starts: jax.Array
    k_scale: Any
    v_scale: Any

    @classmethod
    def parse(cls, k: Any, v: Any, layout: str, query_starts: Any, key_starts: Any, k_scale: Any, v_scale: Any) -> Self:
        """Without `key_starts`, all the keys are one request's. A scale may be None."""
        rules.check_layout(layout, kv_axis=1)
        axes = "total_keys, Hkv, D" if layout == "NHD" else "Hkv, total_keys, D"
        k, v = checks.tensor("k", k, axes, CACHE_DTYPES), checks.tensor("v", v, axes, CACHE_DTYPES)
        if layout == "HND":
            k, v = k.swapaxes(0, 1), v.swapaxes(0, 1)
        return cls(
            k,
            v,
            checks.indices("qo_indptr", query_starts, 1),
            checks.indices("kv_indptr", [0, len(k)] if key_starts is None else key_starts, 1),
            1.0 if k_scale is None else k_scale,
            1.0 if v_scale is None else v_scale,
        )

    @property
    def num_kv_heads(self) -> int:
        return self.k.shape[1]

    @property
    def capacity(self) -> int:
        """The most keys that a request can have."""
        return len(self.k)

    def attend(self, q: jax.Array, **options: Any) -> Any:
        scales = {"k_scale": self.k_scale, "v_scale": self.v_scale}
        return varlen_attention(q, self.k, self.v, self.query_starts, self.key_starts, **scales, **options)

    @property
    def lengths(self) -> jax.Array:
        return jnp.diff(self.key_starts)


class PagedKeys(NamedTuple):
    cache: KVCache
    batch: Batch
    max_keys: int | None  # of all requests together, where that is known to be less than the table holds

    @property
    def num_kv_heads(self) -> int:
        return self.cache.num_kv_heads

    @property
    def capacity(self) -> int:
        return self.batch.max_pages * self.cache.page_size

    @property
    def query_starts(self) -> jax.Array:
        return self.batch.query_start_loc

    @property
    def lengths(self) -> jax.Array:
        return self.batch.seq_lens

    def attend(self, q: jax.Array, **options: Any) -> Any:
        return paged_attention(q, self.cache, self.batch, **options)

    def gather(self) -> RaggedKeys:
        """A copy of the batch's own keys and values, as they are stored."""
        cache, batch = self.cache, self.batch
        key_starts, slots = key_slots(batch, cache.page_size, self.max_keys)
        k, v = dataclasses.replace(cache, k_scale=jnp.float32(1), v_scale=jnp.float32(1)).read(slots)
        return RaggedKeys(k, v, batch.query_start_loc, key_starts, cache.k_scale, cache.v_scale)


def key_slots(batch: Batch, page_size: int, max_keys: int | None) -> tuple[jax.Array, jax.Array]:
    """The offsets and the slots of the requests' keys, end to end. Spare rows have slot -1."""
    size = batch.block_table.size * page_size if max_keys is None else max_keys
    key_starts = offsets(batch.seq_lens)
    return key_starts, Batch(key_starts, batch.seq_lens, batch.block_table).slots(size, page_size)


def row_positions(starts: jax.Array, lengths: jax.Array, rows: int) -> jax.Array:
    """Each row's position, if the rows that a request owns are the last of its `lengths` tokens."""
    return Batch(starts, lengths, np.zeros((len(lengths), 0), np.int32)).positions(rows)


def with_token_axis(data: Any, layout: str) -> Any:
    """A paged cache may leave out the token axis if its pages hold one token."""
    axis = -3 if layout == "NHD" else -2
    if isinstance(data, tuple | list):
        return tuple(jnp.expand_dims(x, axis) if getattr(x, "ndim", None) == 3 else x for x in data)
    return jnp.expand_dims(data, axis) if getattr(data, "ndim", None) == 4 else data
