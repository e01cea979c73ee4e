"""Where a FlashAttention call's queries and keys are."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.cache.kv_cache import KVCache
from jaxattn.compat.common import wrap
from jaxattn.core import checks, fp8
from jaxattn.core.lengths import ordered, row_owners
from jaxattn.core.pool import CACHE_DTYPES

_MAX_HEAD_SIZE = 512
_MAX_ROPE_SIZE = 128


@dataclasses.dataclass(frozen=True)
class TokenRows:
    """Queries, or new keys or values, as `[T, H, D]`, with the rows that each request has and how many it uses."""

    rows: jax.Array
    starts: jax.Array  # int32 [B + 1]
    used: jax.Array | None  # int32 [B]
    axes: tuple[int, ...]  # as they were given: (T,) or (B, L)

    @classmethod
    def parse(cls, name: str, x: Any, offsets_name: str, starts: Any, used: Any = None) -> Self:
        if starts is None:
            x = checks.tensor(f"{name}, without {offsets_name},", x, "B, L, H, D", CACHE_DTYPES)
            starts = np.arange(len(x) + 1) * x.shape[1]
        else:
            x = checks.tensor(f"{name}, with {offsets_name},", x, "T, H, D", CACHE_DTYPES)
        starts = checks.indices(offsets_name, starts, 1)
        used = None if used is None else per_request(f"seqused_{name}", used, len(starts) - 1)
        return cls(x.reshape(-1, *x.shape[-2:]), starts, used, x.shape[:-2])

    @property
    def num_requests(self) -> int:
        return len(self.starts) - 1

    def requests(self) -> jax.Array:
        """Each row's request."""
        return row_owners(self.starts, len(self.rows)).request

    def bounds(self) -> tuple[jax.Array, jax.Array]:
        """Each request's first row, and the one after the last that it uses."""
        starts = ordered(self.starts)
        if self.used is None:
            return starts[:-1], starts[1:]
        return starts[:-1], starts[:-1] + jnp.clip(self.used, 0, jnp.diff(starts))


@dataclasses.dataclass(frozen=True)
class KeysInPages:
    """Request `b` has the keys from `leftpad[b]` up to `lengths[b]` of its pages."""

    cache: KVCache
    table: jax.Array
    lengths: jax.Array
    leftpad: jax.Array | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.cache.dtype

    @property
    def head_size(self) -> int:
        return self.cache.head_dim

    @property
    def capacity(self) -> int:
        """The most keys that a request can have."""
        return self.table.shape[1] * self.cache.page_size

    def bounds(self) -> tuple[jax.Array, jax.Array]:
        """Each request's first key, and the one after its last."""
        stop = jnp.clip(self.lengths, 0, self.capacity)
        return jnp.zeros_like(stop) if self.leftpad is None else jnp.clip(self.leftpad, 0, stop), stop


@dataclasses.dataclass(frozen=True)
class KeysEndToEnd:
    """Request `b` has the keys from `starts[b]`: `used[b]` of them, or else all up to the next request's."""

    k: jax.Array
    v: jax.Array
    starts: jax.Array
    used: jax.Array | None

    @property
    def dtype(self) -> np.dtype:
        return self.k.dtype

    @property
    def head_size(self) -> int:
        return self.k.shape[-1]

    @property
    def capacity(self) -> int:
        return len(self.k)

    def bounds(self) -> tuple[jax.Array, jax.Array]:
        first = jnp.clip(self.starts[:-1], 0, self.capacity)
        stop = self.starts[1:] if self.used is None else first + self.used
        return first, jnp.clip(stop, first, self.capacity)


def with_legal_head_sizes(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`k` and `v` with head sizes that the kernels take. One whose own is not such a size is copied."""
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q must have the keys' head_dim of {k.shape[-1]}, got shape {q.shape}")
    widest = max(k.shape[-1], v.shape[-1])
    if widest > _MAX_HEAD_SIZE:
        raise NotImplementedError(f"jaxattn implements head sizes up to {_MAX_HEAD_SIZE}, got {widest}")
    k, v = (widened(x, max(16, -(-x.shape[-1] // 8) * 8)) for x in (k, v))
    return k, v


def widened(x: jax.Array, head_size: int) -> jax.Array:
    """Zeros at the end of each head change no score."""
    missing = head_size - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x


def parse_cache(q: jax.Array, k: Any, v: Any, names: tuple[str, str]) -> KVCache:
    k = checks.tensor(names[0], k, "pages, P, Hkv, D", CACHE_DTYPES)
    v = checks.tensor(names[1], v, "pages, P, Hkv, Dv", CACHE_DTYPES)
    return wrap(with_legal_head_sizes(q, k, v), "NHD")


def parse_qv(name: str, qv: Any, q: Any, keys: KeysInPages | KeysEndToEnd, value_size: int) -> jax.Array | None:
    """The queries' part that meets the values, as `[T, Hq, latent_dim]`. The cache then is one of latents."""
    if qv is None:
        return None
    qv = checks.tensor(name, qv, "T, Hq, Dv" if q.ndim == 3 else "B, Lq, Hq, Dv", [q.dtype])
    if qv.shape != (*q.shape[:-1], value_size):
        raise ValueError(f"{name} must have q's shape and v's head size, {(*q.shape[:-1], value_size)}; got {qv.shape}")
    if not isinstance(keys, KeysInPages) or keys.cache.num_kv_heads != 1 or keys.head_size > _MAX_ROPE_SIZE:
        raise NotImplementedError(
            f"jaxattn implements {name} for latent attention: paged or batched keys, with one head of up to "
            f"{_MAX_ROPE_SIZE} columns. For any other, join {name} to q, and v to k"
        )
    if q.dtype in fp8.FORMATS or keys.dtype in fp8.FORMATS:
        raise NotImplementedError(f"FlashAttention does not define {name} for fp8; use mla_attention for that")
    return widened(qv.reshape(-1, *qv.shape[-2:]), keys.cache.v_head_dim)


def parse_table(given: Any, num_requests: int) -> jax.Array:
    table = checks.indices("block_table", given, 2)
    if len(table) != num_requests:
        raise ValueError(
            f"block_table must have a row for each of the {num_requests} requests, got shape {table.shape}"
        )
    return table


def per_request(name: str, value: Any, num_requests: int) -> jax.Array:
    """int32 `[B]`."""
    array = checks.indices(name, value, 1)
    if len(array) != num_requests:
        raise ValueError(f"{name} must have an entry for each of the {num_requests} requests, got shape {array.shape}")
    return array
