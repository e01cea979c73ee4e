"""Attention's matrix products, summed in float32, in the form that the machine runs fastest."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import lax

_MANY_ROWS = 64  # widening the keys pays for 128 rows, and not for a decode's 4


def dot(subscripts: str, rows: jax.Array, other: jax.Array) -> jax.Array:
    """`einsum`, where `rows` is `[heads, rows, n]`."""
    direct = functools.partial(
        jnp.einsum, subscripts, preferred_element_type=jnp.float32, precision=lax.Precision.HIGHEST
    )

    def widened(*operands: jax.Array) -> jax.Array:
        return direct(*(x.astype(jnp.float32) for x in operands))

    if rows.dtype == jnp.bfloat16 and rows.shape[1] >= _MANY_ROWS and cpu_emulates_bfloat16():
        return lax.platform_dependent(rows, other, cpu=widened, default=direct)
    return direct(rows, other)


@functools.cache
def cpu_emulates_bfloat16() -> bool:
    """Whether this is known to be an x86 CPU without bfloat16 products."""
    try:
        flags = re.search(r"^flags\s*:.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        return False
    return flags is not None and "_bf16" not in flags[0]
