"""FlashAttention 3's descales: factors on q, k and v for each request and KV head."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxattn.core import checks, fp8, rules
from jaxattn.core.checks import Floats
from jaxattn.core.lengths import row_owners
from jaxattn.core.pool import FLOAT_DTYPES


class Descales(NamedTuple):
    """Each is float32 `[B, Hkv]`, or None for 1."""

    q: jax.Array | None
    k: jax.Array | None
    v: jax.Array | None

    @classmethod
    def parse(cls, num_requests: int, num_kv_heads: int, q: Floats | None, k: Floats | None, v: Floats | None) -> Self:
        shape = num_requests, num_kv_heads

        def one(name: str, value: Floats | None) -> jax.Array | None:
            if value is None:
                return None
            return jnp.broadcast_to(checks.floats(name, value, [shape, ()], positive=True), shape)

        return cls(one("q_descale", q), one("k_descale", k), one("v_descale", v))

    def attend(self, attention: Callable[..., Any], q: jax.Array, starts: jax.Array, **options: Any) -> Any:
        """`attention(q, **options)` on descaled values. `starts` are the requests' offsets in `q`."""
        for factor in self.q, self.k:
            if factor is not None:
                options["q_scale"] = factor if options.get("q_scale") is None else factor * options["q_scale"]
        if self.v is None:
            return attention(q, **options)
        dtype = options.get("out_dtype") or (jnp.bfloat16 if q.dtype == fp8.E4M3 else q.dtype)
        dtype = checks.dtype_among("out_dtype", dtype, FLOAT_DTYPES)
        return_lse = rules.flag("return_lse", options.get("return_lse", False))
        out, lse = attention(q, **options | {"out_dtype": jnp.float32, "return_lse": True})
        out = (out * per_row(self.v, starts, out.shape)).astype(dtype)
        return (out, lse) if return_lse else out


def per_row(descale: jax.Array, starts: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """`[T, H, 1]`, for an array of `shape` whose rows belong to requests by `starts`."""
    if not descale.size:
        return jnp.ones((*shape[:2], 1), jnp.float32)
    rows = descale[row_owners(starts, shape[0]).request]
    return jnp.repeat(rows, shape[1] // descale.shape[1], axis=1)[..., None]
