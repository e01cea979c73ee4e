"""Compare a GPU backend with `xla`, on calls that between them reach every part of its kernels."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.attention.calls import paged_attention, varlen_attention
from jaxattn.backends.problem import Result
from jaxattn.backends.registry import PORTABLE
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.offline.workloads import Workload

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
    stacked: bool = False  # one of two layers, in separate HND arrays for K and V
    paged: bool = True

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

    def _attend(self, backend: str, q: jax.Array, cache: KVCache, batch: Batch) -> tuple[jax.Array, jax.Array]:
        options: dict[str, Any] = {"backend": backend, "return_lse": True}
        if self.every_option:
            per_head = jnp.linspace(0.001, 0.02, q.shape[1])
            options |= {"sliding_window": 500, "soft_cap": 20.0, "alibi_slopes": per_head, "sinks": per_head * 200}
        if not self.paged:
            lengths = self.workload.seq_lens
            whole = Batch(np.cumsum([0, *lengths]), batch.seq_lens, batch.block_table)
            k, v = (x.astype(cache.dtype) for x in cache.read(whole.slots(int(lengths.sum()), cache.page_size)))
            return varlen_attention(q, k, v, batch.query_start_loc, whole.query_start_loc, **options)
        if self.stacked:
            halves = jnp.unstack(jnp.asarray(cache.data).swapaxes(2, 3), axis=1)
            cache = KVCache.wrap([jnp.stack([x[::-1], x]) for x in halves], layout="HND", dtype=cache.dtype)
            options["layer"] = 1
        return paged_attention(q, cache, batch, **options)


_like = functools.partial(dataclasses.replace, RAGGED)
CHECKS = {
    "mixed batch": Check(RAGGED),
    "every option, in groups of 7": Check(_like(num_heads=28, num_kv_heads=4, page_size=48), every_option=True),
    "fp8, stacked layers": Check(_like(fp8=True), stacked=True),
    "float16, head size 64": Check(_like(dtype=jnp.float16, head_dim=64, num_heads=24, page_size=8), stacked=True),
    "head size 256, fp8": Check(_like(head_dim=256, num_heads=16, fp8=True, page_size=64)),
    "no cache": Check(RAGGED, every_option=True, paged=False),
    "draft tokens": Check(_like(groups=((9, 6, 1001),))),
    "one KV head for 71": Check(_like(head_dim=64, num_heads=71, num_kv_heads=1)),
}


def poisoned(workload: Workload) -> tuple[jax.Array, KVCache, Batch]:
    """The workload's arguments, with NaN in the rest of each request's last page."""
    q, cache, batch = workload.arguments()
    filled = workload.page_counts * workload.page_size
    count = int((filled - workload.seq_lens).sum())
    slots = Batch(np.cumsum([0, *(filled - workload.seq_lens)]), filled, batch.block_table).slots(
        count, cache.page_size
    )
    nan = jnp.full((count, workload.num_kv_heads, workload.head_dim), jnp.nan, q.dtype)
    return q, cache.write(nan, nan, slots, backend=PORTABLE.name), batch


def compare(got: Result, want: Result) -> None:
    out, lse, want_out, want_lse = (np.asarray(x, np.float32) for x in (*got, *want))
    error = np.max(np.linalg.norm(out - want_out, axis=(1, 2)) / np.linalg.norm(want_out, axis=(1, 2)))
    lse_error = np.max(np.abs(lse - want_lse))
    if not (error <= _TOLERANCE and lse_error <= _LSE_TOLERANCE):
        raise WrongResult(f"it differs from xla by {error:.2g} in a token, and by {lse_error:.2g} in an LSE")
