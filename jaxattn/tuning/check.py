"""Compare a GPU backend with `xla`, on calls that between them reach every part of its kernels."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.attention.calls import varlen_attention
from jaxattn.backends.problem import Result
from jaxattn.backends.registry import PORTABLE
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.cache.latent_cache import LatentCache
from jaxattn.cache.paged import PooledCache
from jaxattn.offline.workloads import LatentWorkload, Workload

HEAD_SIZES = (64, 128, 256)  # those that can be tuned
_TOLERANCE = 2e-2  # for each token: twice what either backend is allowed in bfloat16
_LSE_TOLERANCE = 1e-3
_REPEATS = 20

# Decode, multi-token decode, prefill, a chunk and a long context. No length fills its last page.
RAGGED = Workload(((5, 1, 701), (2, 3, 67), (1, 301, 301), (1, 137, 2651), (1, 1, 9001)))


class WrongResult(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Check:
    workload: Workload
    every_option: bool = False
    paged: bool = True
    rearrange: Callable[[Any], PooledCache] | None = None  # gives the cache in another layout
    spans: bool = False  # the end of each request is an image, whose tokens see each other

    def run(self, backend: str, *, small: bool) -> None:
        """Raises `WrongResult`. A race would show as bits that change from one run to the next."""
        check = dataclasses.replace(self, workload=self.workload.shrunk()) if small else self
        arguments = poisoned(check.workload)
        attend = jax.jit(functools.partial(check._attend, backend))
        got = attend(*arguments)
        compare(got, jax.jit(functools.partial(check._attend, PORTABLE.name))(*arguments))
        for _ in range(1 if small else _REPEATS):
            if not all(map(np.array_equal, got, attend(*arguments))):
                raise WrongResult("two runs gave different bits")

    def _attend(self, backend: str, q: Any, cache: Any, batch: Batch) -> tuple[jax.Array, jax.Array]:
        options: dict[str, Any] = self.workload.options | {"backend": backend, "return_lse": True}
        if self.every_option:
            per_head = jnp.linspace(0.001, 0.02, self.workload.num_heads)
            options |= {"sliding_window": 500, "soft_cap": 20.0, "alibi_slopes": per_head, "sinks": per_head * 200}
        if self.spans:
            ends, lengths = self.workload.seq_lens, self.workload.query_lens
            images = np.column_stack([ends - lengths // 2, ends])[:, None]
            options["key_ranges"] = batch.key_ranges(int(lengths.sum()), chunk=self.workload.chunk, spans=images)
        if not self.paged:
            lengths = self.workload.seq_lens
            whole = Batch(np.cumsum([0, *lengths]), batch.seq_lens, batch.block_table)
            k, v = (x.astype(cache.dtype) for x in cache.read(whole.slots(int(lengths.sum()), cache.page_size)))
            return varlen_attention(q, k, v, batch.query_start_loc, whole.query_start_loc, **options)
        if self.rearrange:
            cache = self.rearrange(cache)
        return self.workload.call(q, cache, batch, layer=1 if cache.num_layers else None, **options)


def _stacked(cache: KVCache) -> KVCache:
    """The second of two layers, in separate HND arrays for K and V."""
    halves = [jnp.stack([x[::-1], x]).swapaxes(2, 3) for x in _halves(cache)]
    return KVCache.wrap(halves, layout="HND", dtype=cache.dtype)


def _stacked_latents(cache: LatentCache) -> LatentCache:
    """The second of two layers, in separate arrays for the latents and the rotary keys."""
    halves = jnp.split(jnp.asarray(cache.data), [cache.latent_dim], axis=-1)
    return LatentCache.wrap([jnp.stack([x[::-1], x]) for x in halves], dtype=cache.dtype)


def _side_by_side(layout: str, cache: KVCache) -> KVCache:
    data = jnp.concatenate(_halves(cache), axis=-1)
    data = data.swapaxes(1, 2) if layout == "HND" else data
    return KVCache.wrap(data, layout=layout, kv_axis=-1, v_head_dim=cache.v_head_dim, dtype=cache.dtype)


def _halves(cache: KVCache) -> tuple[jax.Array, ...]:
    return cache.data if isinstance(cache.data, tuple) else jnp.unstack(cache.data, axis=1)


_like = functools.partial(dataclasses.replace, RAGGED)
_unabsorbed = functools.partial(_like, head_dim=192, v_head_dim=128, num_heads=8)
CHECKS = {
    "mixed batch": Check(RAGGED),
    "every option, in groups of 7": Check(_like(num_heads=28, num_kv_heads=4, page_size=48), every_option=True),
    "fp8, stacked layers": Check(_like(fp8=True), rearrange=_stacked),
    "float16, head size 64": Check(
        _like(dtype=jnp.float16, head_dim=64, num_heads=24, page_size=8), rearrange=_stacked
    ),
    "head size 256, fp8": Check(_like(head_dim=256, num_heads=16, fp8=True, page_size=64)),
    "no cache": Check(RAGGED, every_option=True, paged=False),
    "draft tokens": Check(_like(groups=((9, 6, 1001),))),
    "one KV head for 71": Check(_like(head_dim=64, num_heads=71, num_kv_heads=1)),
    "chunks and spans, K beside V": Check(
        _like(chunk=250), rearrange=functools.partial(_side_by_side, "NHD"), spans=True
    ),
    "192/128, fp8, K beside V": Check(_unabsorbed(fp8=True), rearrange=functools.partial(_side_by_side, "HND")),
    "192/128, no cache": Check(_unabsorbed(), paged=False),
    "MLA, 16 heads": Check(LatentWorkload(RAGGED.groups)),
    "MLA, 128 heads, fp8": Check(LatentWorkload(RAGGED.groups, num_heads=128, fp8=True, page_size=64)),
    "MLA, draft tokens in chunks, stacked layers": Check(
        LatentWorkload(((9, 2, 1001),), dtype=jnp.float16, fp8=True, chunk=600), rearrange=_stacked_latents
    ),
}


def poisoned(workload: Workload) -> tuple[Any, Any, Batch]:
    """The workload's arguments, with NaN in the rest of each request's last page."""
    q, cache, batch = workload.arguments()
    filled = workload.page_counts * workload.page_size
    count = int((filled - workload.seq_lens).sum())
    slots = Batch(np.cumsum([0, *(filled - workload.seq_lens)]), filled, batch.block_table).slots(
        count, cache.page_size
    )
    k, v = (jnp.full((count, *x.shape[1:]), jnp.nan, x.dtype) for x in jax.eval_shape(workload.new_tokens, q))
    return q, cache.write(k, v, slots, backend=PORTABLE.name), batch


def compare(got: Result, want: Result) -> None:
    out, lse, want_out, want_lse = (np.asarray(x, np.float32) for x in (*got, *want))
    error = np.max(np.linalg.norm(out - want_out, axis=(1, 2)) / np.linalg.norm(want_out, axis=(1, 2)))
    lse_error = np.max(np.abs(lse - want_lse))
    if not (error <= _TOLERANCE and lse_error <= _LSE_TOLERANCE):
        raise WrongResult(f"it differs from xla by {error:.2g} in a token, and by {lse_error:.2g} in an LSE")
