"""FlashInfer's XQA calls, which are the TRT-LLM decode call with other names and defaults."""

from typing import Any

import jax
import numpy as np

from jaxattn.compat.flashinfer.trtllm import trtllm_batch_decode_with_kv_cache
from jaxattn.core import checks, fp8, rules
from jaxattn.core.pool import CACHE_DTYPES


def xqa_batch_decode_with_kv_cache(
    query: Any,
    kv_cache: Any,
    workspace_buffer: Any,
    block_tables: Any,
    seq_lens: Any,
    max_seq_len: int,
    bmm1_scale: Any = 1.0,
    bmm2_scale: Any = 1.0,
    window_left: int = -1,
    out: Any = None,
    sinks: Any = None,
    kv_layout: str = "NHD",
    enable_pdl: bool | None = None,
    q_len_per_req: int | None = 1,
    o_scale: float | None = 1.0,
    mask: Any = None,
    kv_cache_sf: Any = None,
    q_cu_seq_lens: Any = None,
) -> Any:
    """`trtllm_batch_decode_with_kv_cache`, whose arguments mean the same here. The default layout is `"NHD"`.

    Args:
        q_cu_seq_lens: The offsets of the requests' queries, `[B + 1]`. `q_len_per_req` is then the most that one has.

    Returns:
        The output, shaped like the queries.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> q, kv = jnp.zeros((1, 2, 16)), jnp.ones((1, 2, 4, 1, 16))
        >>> flashinfer.xqa_batch_decode_with_kv_cache(q, kv, None, [[0]], [3], 3, bmm1_scale=0.25).shape
        (1, 2, 16)
    """
    given = dict(locals())
    if given.pop("q_cu_seq_lens") is not None:
        given.update(cum_seq_lens_q=q_cu_seq_lens, max_q_len=q_len_per_req, q_len_per_req=None)
    return trtllm_batch_decode_with_kv_cache(**given, backend="xqa")


def xqa(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    page_table: Any,
    seq_lens: Any,
    output: Any,
    workspace_buffer: Any,
    semaphores: Any,
    num_kv_heads: int,
    page_size: int,
    sinks: Any = None,
    q_scale: Any = 1.0,
    kv_scale: Any = 1.0,
    sliding_win_size: int = 0,
    kv_layout: str = "NHD",
    sm_count: int | None = None,
    enable_pdl: bool | None = None,
    rcp_out_scale: Any = 1.0,
    q_seq_len: int = 1,
    mask: Any = None,
    *,
    q_cu_seq_lens: Any = None,
    k_sf_cache: Any = None,
    v_sf_cache: Any = None,
) -> jax.Array:
    """The call under `xqa_batch_decode_with_kv_cache`, whose arguments mean the same here unless they are listed below.

    `workspace_buffer`, `semaphores`, `sm_count` and `enable_pdl` are accepted and not needed.

    Args:
        q: The queries: `[B, 1, Hq, D]`, `[B, 1, q_seq_len, Hq, D]`, or `[T, Hq, D]` with `q_cu_seq_lens`.
        page_table: Each request's pages, `[B, max_pages]`.
        seq_lens: Each request's number of keys, `[B, 1]`.
        output: An array shaped like `q`, which gives only the output's dtype.
        num_kv_heads: It must be the caches'.
        page_size: Likewise.
        sinks: A logit for each head, `[Hkv, Hq / Hkv]`.
        q_scale: The scalar that multiplies the scores, beside `D ** -0.5`.
        kv_scale: The scalar that multiplies fp8 or NVFP4 keys and values. It has no effect on any others.
        sliding_win_size: How many keys a token sees, its own included, or 0 for all.
        rcp_out_scale: The scalar that multiplies an fp8 output. It has no effect on any other.
        q_seq_len: Each request's number of new tokens, or with `q_cu_seq_lens`, the most that one has.
        k_sf_cache: The block scales of NVFP4 keys.
        v_sf_cache: Those of the values, in order.

    Returns:
        The output, shaped like the queries.
    """
    _check_cache(k_cache, kv_layout, num_kv_heads, page_size)
    axes = "T, Hq, D" if q_cu_seq_lens is not None else "B, 1, q_seq_len, Hq, D" if np.ndim(q) == 5 else "B, 1, Hq, D"
    q, lengths = checks.tensor("q", q, axes, CACHE_DTYPES), checks.indices("seq_lens", seq_lens, 2)
    if lengths.shape[1] != 1 or (q.ndim > 3 and q.shape[1] != 1):
        raise NotImplementedError(f"the beam width must be 1; q has shape {q.shape}, and seq_lens {lengths.shape}")
    if q.ndim > 3 and q_seq_len != (q.shape[2] if q.ndim == 5 else 1):
        raise ValueError(f"q_seq_len is {q_seq_len}, but q has shape [{axes}] = {q.shape}")
    if output.shape != q.shape:
        raise ValueError(f"output must have q's shape, {q.shape}; got {output.shape}")
    query = q.reshape(-1, *q.shape[-2:])
    stored = checks.floats("kv_scale", kv_scale, [()], positive=True) if k_cache.dtype.itemsize == 1 else 1.0
    written = checks.floats("rcp_out_scale", rcp_out_scale, [()], positive=True) if output.dtype in fp8.FORMATS else 1.0
    result: jax.Array = xqa_batch_decode_with_kv_cache(
        query,
        (k_cache, v_cache),
        workspace_buffer,
        page_table,
        lengths[:, 0],
        max_seq_len=0,
        bmm1_scale=checks.floats("q_scale", q_scale, [()]) * stored * q.shape[-1] ** -0.5,
        bmm2_scale=stored * written,
        window_left=checks.static_int("sliding_win_size", sliding_win_size, minimum=0) - 1,
        out=jax.ShapeDtypeStruct(query.shape, output.dtype),
        sinks=None if sinks is None else sinks.reshape(-1),
        kv_layout=kv_layout,
        q_len_per_req=q_seq_len,
        mask=mask,
        kv_cache_sf=None if k_sf_cache is None and v_sf_cache is None else (k_sf_cache, v_sf_cache),
        q_cu_seq_lens=q_cu_seq_lens,
    )
    return result.reshape(q.shape)


def _check_cache(k_cache: Any, layout: str, num_kv_heads: int, page_size: int) -> None:
    rules.check_layout(layout, kv_axis=1)
    wanted = (page_size, num_kv_heads) if layout == "NHD" else (num_kv_heads, page_size)
    if np.shape(k_cache)[1:3] != wanted:
        raise ValueError(
            f"an {layout} cache with page_size {page_size} and num_kv_heads {num_kv_heads} has shape "
            f"[pages, {wanted[0]}, {wanted[1]}, D]; got {np.shape(k_cache)}"
        )
