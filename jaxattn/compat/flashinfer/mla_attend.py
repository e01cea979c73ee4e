"""What FlashInfer's MLA calls share: scales for each part of a key, and outputs that may be fp8."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.cache.batch import Batch
from jaxattn.compat.common import query_scale
from jaxattn.compat.flashinfer.results import narrow
from jaxattn.compat.latent import attend_latent
from jaxattn.core import checks, fp8, rules
from jaxattn.core.metadata import check_batch

type QueryParts = tuple[jax.Array, jax.Array]  # [T, Hq, latent] and [T, Hq, rope]


def factor(name: str, value: Any) -> Any:
    """A positive scalar, where None is 1."""
    return 1.0 if value is None else checks.floats(name, value, [()], positive=True)


def check_sizes(latent_name: str, latent_dim: int, rope_name: str, rope_dim: int) -> None:
    rules.check_width(latent_name, checks.static_int(latent_name, latent_dim, minimum=0))
    if checks.static_int(rope_name, rope_dim, minimum=0) == 0:
        raise NotImplementedError(
            f"jaxattn does not implement latents without a rotary part, so {rope_name} cannot be 0"
        )
    rules.check_width(rope_name, rope_dim, least=8, most=128)


def at_least_16_bits(q_dtype: np.dtype) -> np.dtype:
    return jnp.dtype(jnp.bfloat16) if q_dtype in fp8.FORMATS else q_dtype


def with_rope_factor(queries: QueryParts, ratio: Any) -> tuple[QueryParts, Any]:
    """Multiply the rotary part by `ratio`. Returns the queries, and what their scores must be multiplied by."""
    if not checks.is_traced(ratio) and ratio == 1:
        return queries, 1.0
    dtype = at_least_16_bits(queries[0].dtype)
    # Both parts are divided by a power of two, so that neither leaves its range and the latent's is not rounded.
    divisor = jnp.ldexp(jnp.float32(1), jnp.maximum(jnp.frexp(ratio)[1], 0))
    latent, rope = (x.astype(jnp.float32) / divisor for x in queries)
    return (latent.astype(dtype), (rope * ratio).astype(dtype)), divisor


def attend_mla(
    queries: QueryParts,
    data: Any,
    batch: Batch,
    *,
    score_scale: Any,
    value_scale: Any,
    out_dtype: np.dtype,
    return_lse: bool,
    **options: Any,
) -> Any:
    """The output, or `(out, lse)` with a natural LSE. The scales multiply the products with the stored numbers."""
    shape = jax.tree.leaves(data)[0].shape
    if not checks.is_traced(batch):
        arrays = map(np.asarray, (batch.query_start_loc, batch.seq_lens, batch.block_table))
        check_batch(*arrays, num_pages=shape[0], page_size=shape[-2], num_tokens=len(queries[0]), left=None)
    # The cache's one scale is the values', so it is taken out of the scores again.
    options |= {"kv_scale": value_scale, "scale": score_scale / value_scale, "q_scale": query_scale(queries[0])}
    if out_dtype not in fp8.FORMATS:
        return attend_latent(queries, data, batch, out_dtype=out_dtype, return_lse=return_lse, **options)
    out, lse = attend_latent(queries, data, batch, out_dtype=jnp.float32, return_lse=True, **options)
    return (narrow(out, out_dtype), lse) if return_lse else narrow(out, out_dtype)
