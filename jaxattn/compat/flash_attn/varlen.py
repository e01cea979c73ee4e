"""`flash_attn_varlen_func` and `flash_attn_func`: attention that writes nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.compat.common import only_defaults
from jaxattn.compat.flash_attn.attend import attend
from jaxattn.compat.flash_attn.inputs import (
    KeysEndToEnd,
    KeysInPages,
    TokenRows,
    parse_cache,
    parse_qv,
    parse_table,
    per_request,
    with_legal_head_sizes,
)
from jaxattn.compat.flash_attn.settings import FlashSettings, either
from jaxattn.core import checks
from jaxattn.core.pool import CACHE_DTYPES
from jaxattn.core.ragged import offsets


@only_defaults(
    "dropout_p return_attn_probs mask_mod block_sparse_tensors aux_tensors aux_tensor_leading_dims "
    "gather_kv_indices gather_kv_valid_length cp_world_size cp_rank cp_tot_seqused_k"
)
def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    max_seqlen_q: int,
    cu_seqlens_q: Any,
    max_seqlen_k: int,
    cu_seqlens_k: Any = None,
    seqused_k: Any = None,
    q_v: Any = None,
    dropout_p: float = 0.0,
    softmax_scale: Any = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
    return_softmax_lse: bool = False,
    out: Any = None,
    scheduler_metadata: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    num_splits: int = 0,
    fa_version: int = 2,
    s_aux: Any = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Any = None,
    *,
    output_scale: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_tensor_leading_dims: Any = None,
    dynamic_causal: Any = None,
    gather_kv_indices: Any = None,
    gather_kv_valid_length: Any = None,
    seqused_q: Any = None,
    page_table: Any = None,
    qv: Any = None,
    attention_chunk: int | None = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    sinks: Any = None,
    ver: int | None = None,
) -> Any:
    """Attention for requests of different lengths, whose keys lie end to end or in pages.

    `max_seqlen_q`, `max_seqlen_k`, `deterministic`, `scheduler_metadata`, `pack_gqa` and `sm_margin` are accepted and
    not needed. Any other argument that is not listed below is refused unless it is at its default.

    Args:
        q: The queries, `[T, Hq, D]`, or `[B, Lq, Hq, D]` if `cu_seqlens_q` is None.
        k: The keys: `[keys, Hkv, D]`, or paged if there is a `block_table`, or else `[B, Lk, Hkv, D]`.
        v: The values, shaped like `k`, though they may have a head size of their own.
        cu_seqlens_q: The offsets of the requests' queries, `[B + 1]`.
        cu_seqlens_k: The offsets of their keys, `[B + 1]`.
        seqused_k: Each request's number of keys, `[B]`. With `cu_seqlens_k`, it uses that many from its offset.
        q_v: For latent attention: a further part of the queries, `[T, Hq, Dv]`, whose products with the values join
            the scores. The keys must be paged or batched, have one head of up to 128 columns, and not be fp8.
        softmax_scale: The scalar that multiplies the scores. The default is `D ** -0.5`, or with `q_v`,
            `(D + Dv) ** -0.5`.
        causal: Whether a token sees only the keys up to its own.
        window_size: How many keys a token sees on each side of its own position, as `(left, right)`, with -1 for all.
        softcap: Scores become `softcap * tanh(score / softcap)`. 0 is off.
        alibi_slopes: ALiBi's slopes, `[Hq]` or `[B, Hq]`.
        block_table: Each request's pages, `[B, max_pages]`.
        return_softmax_lse: Whether to return the LSE too.
        out: An array shaped like the output, which gives only its dtype.
        q_descale: A scalar or `[B, Hkv]` that multiplies fp8 queries. It has no effect on any others.
        k_descale: The same for the keys.
        v_descale: The same for the values.
        num_splits: 1 makes each request's bits independent of the rest of the batch. Any other value is a hint for
            FlashAttention's kernels, and is not needed.
        fa_version: With 2, a row without keys has an LSE of `+inf`, and with 3 or 4 of `-inf`.
        s_aux: The attention sinks: a logit for each head, `[Hq]`.
        output_scale: A scalar that the output is divided by, to be stored as float8_e4m3fn.
        dynamic_causal: Whether each request is causal, `[B]`, in place of `causal`.
        seqused_q: How many of its query rows each request uses, `[B]`. The others give 0.
        page_table: SGLang's name for `block_table`.
        qv: SGLang's name for `q_v`.
        attention_chunk: Positions are cut into chunks of this size, and a token sees only its own chunk. 0 is off.
        sinks: SGLang's name for `s_aux`.
        ver: SGLang's name for `fa_version`.

    Returns:
        The output, with the shape of `q` and the head size of `v`, or `(out, lse)`. The LSE is `[Hq, T]`, or
            `[B, Hq, Lq]` if `cu_seqlens_q` is None.

    Examples:
        >>> from jaxattn.compat import flash_attn
        >>> q, kv = jnp.zeros((5, 2, 16)), jnp.ones((5, 1, 16))
        >>> flash_attn.flash_attn_varlen_func(q, kv, kv, 3, [0, 3, 5], 3, [0, 3, 5], causal=True).shape
        (5, 2, 16)
    """
    given = dict(locals())
    queries = TokenRows.parse("q", q, "cu_seqlens_q", cu_seqlens_q, seqused_q)
    keys = _keys(given, queries.rows, queries.num_requests)
    qv = parse_qv("qv" if q_v is None else "q_v", either(given, "q_v", "qv"), q, keys, v.shape[-1])
    settings = FlashSettings.parse(given, queries.num_requests, k.shape[-2], keys.dtype)
    results = attend(queries, qv, keys, settings, v.shape[-1], out)
    return results if return_softmax_lse else results[0]


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: Any = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **options: Any,
) -> Any:
    """Attention for requests of one length. An argument that is not listed below is as in `flash_attn_varlen_func`.

    Args:
        q: The queries, `[B, Lq, Hq, D]`.
        k: The keys, `[B, Lk, Hkv, D]`.
        v: The values, `[B, Lk, Hkv, Dv]`.
        **options: Further keywords of `flash_attn_varlen_func`.

    Returns:
        The output, `[B, Lq, Hq, Dv]`, or `(out, lse)` with an LSE of shape `[B, Hq, Lq]`.

    Examples:
        >>> from jaxattn.compat import flash_attn
        >>> q, kv = jnp.zeros((2, 3, 2, 16)), jnp.ones((2, 5, 1, 16))
        >>> flash_attn.flash_attn_func(q, kv, kv, causal=True).shape
        (2, 3, 2, 16)
    """
    named = {name: value for name, value in locals().items() if name != "options"}
    return flash_attn_varlen_func(**named, max_seqlen_q=0, cu_seqlens_q=None, max_seqlen_k=0, **options)


def _keys(given: Mapping[str, Any], q: jax.Array, num_requests: int) -> KeysInPages | KeysEndToEnd:
    k, v, table = given["k"], given["v"], either(given, "block_table", "page_table")
    starts, used = given["cu_seqlens_k"], given["seqused_k"]
    if used is not None:
        used = per_request("seqused_k", used, num_requests)
    if starts is not None:
        starts = checks.indices("cu_seqlens_k", starts, 1)
        if len(starts) != num_requests + 1:
            raise ValueError(f"cu_seqlens_k must have shape [B + 1] = [{num_requests + 1}], got {starts.shape}")

    if table is None and starts is None and np.ndim(k) == 4:
        if len(k) != num_requests:
            raise ValueError(
                f"without a block_table, k must have a row for each of {num_requests} requests, got {k.shape}"
            )
        table = np.arange(num_requests)[:, None]
        used = jnp.full(num_requests, k.shape[1], jnp.int32) if used is None else used
    if starts is None and used is None:
        raise ValueError("give cu_seqlens_k or seqused_k, to say which keys each request has")
    if table is not None:
        cache = parse_cache(q, k, v, ("k", "v"))
        return KeysInPages(cache, parse_table(table, num_requests), jnp.diff(starts) if used is None else used)
    k = checks.tensor("k", k, "keys, Hkv, D", CACHE_DTYPES)
    v = checks.tensor("v", v, "keys, Hkv, Dv", CACHE_DTYPES)
    k, v = with_legal_head_sizes(q, k, v)
    return KeysEndToEnd(k, v, offsets(used), None) if starts is None else KeysEndToEnd(k, v, starts, used)
