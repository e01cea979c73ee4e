"""The calls that the Mosaic kernels take."""

import jax.numpy as jnp

from jaxattn.backends.problem import Problem

HEAD_SIZES = (64, 128, 256)
_MAX_POOL_ROWS = 2**30  # a TMA's coordinates have 32 bits, and the loader points past the end of the pool


def decline(problem: Problem) -> str | None:
    pool = problem.pages.pool
    if problem.dot_dtype == jnp.float32:
        return f"it multiplies in bfloat16 or float16, and {problem.q.dtype} queries on {pool.dtype} keys need float32"
    if pool.head_dim not in HEAD_SIZES:
        return f"its head sizes are 64, 128 and 256, and this one is {pool.head_dim}"
    if problem.block_table is not None and pool.page_size % 8:
        return f"its page sizes are multiples of 8, and this one is {pool.page_size}"
    if pool.num_slots * pool.num_kv_heads * pool.size("layer") * 2 >= _MAX_POOL_ROWS:
        return "it addresses fewer than 2**30 keys and values, counted over all heads and layers"
    return None
