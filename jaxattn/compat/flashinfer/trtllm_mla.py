"""FlashInfer's TRT-LLM call for multi-head latent attention."""

from typing import Any

import jax
import numpy as np

from jaxattn.cache.batch import Batch
from jaxattn.compat.common import check_among, only_defaults, output_dtype
from jaxattn.compat.flashinfer.mla_attend import at_least_16_bits, attend_mla, check_sizes, factor
from jaxattn.compat.flashinfer.results import check_lse, in_base_2
from jaxattn.core import checks, fp8, rules
from jaxattn.core.pool import CACHE_DTYPES, QUERY_DTYPES


@only_defaults(
    "sparse_mla_top_k sparse_mla_top_k_lens uses_shared_paged_kv_idx enable_dcp cp_world cp_rank "
    "causal_seqlens_kv_global"
)
def trtllm_batch_decode_with_kv_cache_mla(
    query: Any,
    kv_cache: Any,
    workspace_buffer: Any,
    qk_nope_head_dim: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: Any,
    seq_lens: Any,
    max_seq_len: int,
    sparse_mla_top_k: int = 0,
    out: Any = None,
    bmm1_scale: Any = 1.0,
    bmm2_scale: Any = 1.0,
    sinks: Any = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    is_var_seq: bool = True,
    uses_shared_paged_kv_idx: bool = True,
    lse: Any = None,
    return_lse: bool = False,
    cute_dsl_impl: str = "auto",
    kv_scale_format: str = "auto",
    cum_seq_lens_q: Any = None,
    max_q_len: int | None = None,
    multi_ctas_kv_counter_buffer: Any = None,
    sparse_mla_top_k_lens: Any = None,
    enable_dcp: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    causal_seqlens_kv_global: Any = None,
    use_fp16_softmax: bool | None = None,
    return_lse_base: str | None = None,
    batch_invariant: bool = False,
) -> Any:
    """Causal, absorbed latent attention for the last few tokens of each request.

    These are accepted and not needed: `workspace_buffer`, `qk_nope_head_dim`, `max_seq_len`, `max_q_len`,
    `enable_pdl`, `is_var_seq`, `cute_dsl_impl`, `kv_scale_format`, `multi_ctas_kv_counter_buffer`, `use_fp16_softmax`
    and `skip_softmax_threshold_scale_factor`, since no key is skipped. Any other argument that is not listed below is
    refused unless it is at its default.

    Args:
        query: The queries, `[B, Lq, Hq, C + R]`, or `[T, Hq, C + R]` with `cum_seq_lens_q`.
        kv_cache: `[pages, P, C + R]` or `[pages, 1, P, C + R]`. As uint8 it holds float8_e4m3fn.
        kv_lora_rank: The size of a latent, `C`.
        qk_rope_head_dim: The size of a rotary key, `R`.
        block_tables: Each request's pages, `[B, max_pages]`.
        seq_lens: Each request's number of keys, `[B]`.
        out: An array shaped like the output, which gives only its dtype. The default is the queries', or bfloat16 for
            fp8 queries.
        bmm1_scale: The scalar that multiplies the scores. It is the whole scale.
        bmm2_scale: The scalar that multiplies the stored values.
        sinks: A logit for each head, `[Hq]`, or a list of that one array.
        backend: It matters only for the default of `return_lse_base`.
        lse: An array shaped like the LSE or like the output's first axes, which gives only the LSE's shape.
        return_lse: Whether to return the LSE too.
        cum_seq_lens_q: The offsets of the requests' queries, `[B + 1]`.
        return_lse_base: `"base2"` or `"basee"`. As in FlashInfer, the default is base 2, but natural with
            `backend="cute-dsl"`, or with `"auto"` and `cum_seq_lens_q`.
        batch_invariant: Whether a request's bits must not depend on the rest of its batch.

    Returns:
        The output, shaped like the queries but for a last axis of `C`, or `(out, lse)` with an LSE of `[T, Hq]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> q, kv = jnp.zeros((1, 2, 16, 576), jnp.bfloat16), jnp.ones((1, 32, 576), jnp.bfloat16)
        >>> attend = flashinfer.trtllm_batch_decode_with_kv_cache_mla
        >>> attend(q, kv, None, 128, 512, 64, [[0]], [5], 5, bmm1_scale=192**-0.5).shape
        (1, 2, 16, 512)
    """
    check_among("backend", backend, ("auto", "xqa", "cake", "trtllm-gen", "cudnn", "cute-dsl", "sparse"))
    check_among("cute_dsl_impl", cute_dsl_impl, ("auto", "modular", "monolithic"))
    check_among("kv_scale_format", kv_scale_format, ("auto", "pow2_fp32", "arbitrary_fp32"))
    check_among("return_lse_base", return_lse_base, (None, "base2", "basee"))
    check_lse(lse, return_lse)
    check_sizes("kv_lora_rank", kv_lora_rank, "qk_rope_head_dim", qk_rope_head_dim)
    latent_dim, data = kv_lora_rank, _parse_cache(kv_cache, kv_lora_rank + qk_rope_head_dim)
    ragged = cum_seq_lens_q is not None
    query = checks.tensor("query", query, "T, Hq, C + R" if ragged else "B, Lq, Hq, C + R", QUERY_DTYPES)
    if query.shape[-1] != data.shape[-1]:
        raise ValueError(f"query must have kv_cache's {data.shape[-1]} columns, got shape {query.shape}")
    lengths, table = checks.indices("seq_lens", seq_lens, 1), checks.indices("block_tables", block_tables, 2)
    starts = (
        checks.indices("cum_seq_lens_q", cum_seq_lens_q, 1) if ragged else np.arange(len(query) + 1) * query.shape[1]
    )
    if not len(starts) - 1 == len(lengths) == len(table):
        raise ValueError(
            f"seq_lens and block_tables must have an entry for each of the {len(starts) - 1} requests of "
            f"{'cum_seq_lens_q' if ragged else 'query'}, got {len(lengths)} and {len(table)}"
        )
    dtype = output_dtype(query, latent_dim, out)
    dtype = at_least_16_bits(query.dtype) if dtype is None else dtype
    if isinstance(sinks, list | tuple) and len(sinks) == 1 and np.ndim(sinks[0]) == 1:
        sinks = sinks[0]
    rows = query.reshape(-1, *query.shape[-2:])
    if lse is not None and lse.shape not in (rows.shape[:-1], query.shape[:-1]):
        raise ValueError(f"lse must have shape {rows.shape[:-1]} or {query.shape[:-1]}, got {lse.shape}")

    result = attend_mla(
        (rows[..., :latent_dim], rows[..., latent_dim:]),
        data,
        Batch(starts, lengths, table),
        kv_dtype=fp8.E4M3 if data.dtype == np.uint8 else data.dtype,
        score_scale=checks.floats("bmm1_scale", bmm1_scale, [()]),
        value_scale=factor("bmm2_scale", bmm2_scale),
        sinks=None if sinks is None else checks.floats("sinks", sinks, [rows.shape[1:2]], logits=True),
        out_dtype=dtype,
        return_lse=rules.flag("return_lse", return_lse),
        batch_invariant=rules.flag("batch_invariant", batch_invariant),
    )
    shape = (*query.shape[:-1], latent_dim)
    if not return_lse:
        return result.reshape(shape)
    if return_lse_base is None:
        return_lse_base = "basee" if backend == "cute-dsl" or (backend == "auto" and ragged) else "base2"
    output, found_lse = result if return_lse_base == "basee" else in_base_2(result)
    return output.reshape(shape), found_lse if lse is None else found_lse.reshape(lse.shape)


def _parse_cache(kv_cache: Any, width: int) -> jax.Array:
    axes = "pages, 1, P, C + R" if np.ndim(kv_cache) == 4 else "pages, P, C + R"
    data = checks.tensor("kv_cache", kv_cache, axes, [*CACHE_DTYPES, np.dtype(np.uint8)])
    if data.dtype == np.uint8 and data.shape[-1] > width:
        raise NotImplementedError(
            f"jaxattn does not implement a kv_cache whose rows of {data.shape[-1]} bytes hold their own scales; "
            f"store {width} fp8 values for each token, and put their one scale into bmm1_scale and bmm2_scale"
        )
    if data.shape[-1] != width or data.shape[1:-2] not in ((), (1,)):
        raise ValueError(
            f"kv_cache must have shape [{axes}], where kv_lora_rank + qk_rope_head_dim is {width}; got {data.shape}"
        )
    return data
