"""The native backend behind the protocol."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.backends.cpu import build
from jaxattn.backends.problem import Pages, Problem, Result
from jaxattn.backends.target import Target
from jaxattn.backends.xla import write
from jaxattn.core import fp8
from jaxattn.core.checks import numpy_rules
from jaxattn.core.hoist import hoisted
from jaxattn.core.lengths import Lengths
from jaxattn.core.placement import per_device
from jaxattn.core.pool import Half, PoolData

FORMATS = (*map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)), fp8.E4M3, fp8.E5M2)  # as `Format` in formats.h


@dataclasses.dataclass(frozen=True)
class CpuBackend:
    """It takes every call. Its plan is the clamped lengths, and it writes as XLA does."""

    @classmethod
    def for_target(cls, target: Target) -> Self:
        return cls()

    def decline(self, problem: Problem) -> None:
        return None

    def plan(self, problem: Problem) -> jax.Array:
        return hoisted(_requests, problem.lengths)

    def attend(self, plan: jax.Array, problem: Problem) -> Result:
        out, lse = _attend(plan, problem)
        return out, lse if problem.options.return_lse else None

    def write(self, pages: Pages, k: jax.Array, v: jax.Array, slots: jax.Array) -> PoolData:
        return write.write(pages, k, v, slots)


@jax.jit
@numpy_rules
def _requests(lengths: Lengths) -> jax.Array:
    """int32 `[B, 4]`: a `Request` of call.h for each."""
    return jnp.column_stack([*lengths.spans(), lengths.contexts()]).astype(jnp.int32)


@jax.jit
@per_device
@numpy_rules
def _attend(requests: jax.Array, problem: Problem) -> tuple[jax.Array, jax.Array]:
    q, pages, pool, mask, options = problem.whole_q, problem.pages, problem.pages.pool, problem.mask, problem.options
    # A latent and its rope are one key. If they lie apart, the kernel is told where the rope is, and joins them.
    split_keys = pool.latent and pool.kv_axis is None
    keys = (pool.halves[1] if split_keys else pool.k)._replace(width=pool.head_dim)
    k_scale, v_scale = pages.scales()
    scale = options.scale * k_scale
    if options.q_scale is not None:
        scale *= options.q_scale
    slopes = options.alibi_slopes
    if slopes is not None:
        slopes = jnp.broadcast_to(slopes, (len(requests), q.shape[1]))

    operands = (
        q,
        keys.array_in(pages.data),
        pages.v_array,
        jnp.asarray(pages.layer_index, jnp.int32),
        problem.lengths.key_start_loc if problem.block_table is None else problem.block_table,
        requests,
        mask.tree,
        mask.ranges,
        mask.bits,
        jnp.broadcast_to(scale, (len(requests), pool.num_kv_heads)),
        v_scale,
        slopes,
        options.sinks,
    )
    results = jax.ShapeDtypeStruct(problem.out_shape, options.out_dtype), jax.ShapeDtypeStruct(q.shape[:2], jnp.float32)
    out, lse = jax.ffi.ffi_call(build.TARGET, results, vmap_method="sequential")(
        *(np.zeros(0, np.float32) if x is None else x for x in operands),
        formats=np.array([FORMATS.index(dtype) for dtype in (q.dtype, pool.dtype, options.out_dtype)], np.int64),
        k_geometry=_geometry(keys),
        v_geometry=_geometry(pool.v),
        latent=pool.latent,
        split_keys=split_keys,
        num_layers=np.int64(pool.size("layer")),
        num_pages=np.int64(pool.num_pages),
        page_size=np.int64(pool.page_size),
        window=np.array([-1 if side is None else side for side in (mask.left, mask.right)], np.int64),
        soft_cap=np.float32(options.soft_cap or 0),
    )
    return out, lse


def _geometry(half: Half) -> np.ndarray:
    strides = half.layer_stride, half.page_stride, half.token_stride, half.head_stride
    return np.array([half.offset, *strides, half.width], np.int64)
