"""Quantise keys and values and scatter them into the pool."""

import jax

from jaxattn.backends.problem import Pages
from jaxattn.core import fp8, indexing
from jaxattn.core.pool import PoolData


@jax.jit
def write(pages: Pages, k: jax.Array, v: jax.Array, slots: jax.Array) -> PoolData:
    pool = pages.pool
    k, v = (
        fp8.encode(x, scale, pool.dtype) if pool.quantised else x.astype(pool.dtype)
        for x, scale in zip((k, v), pages.scales(), strict=True)
    )
    # If k and v were read from this pool, that must end before the first write, or XLA copies the pool.
    data, k, v = jax.lax.optimization_barrier((pages.data, k, v))
    return indexing.scatter_kv(pool, data, indexing.slot_index(pool, pages.layer_index, slots), k, v)
