"""The TRT-LLM prefill calls that can take keys without pages: FMHA v2, and the ragged call."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.cache.batch import Batch
from jaxattn.compat.common import distance, only_defaults, parse_dtype, query_scale, wrap
from jaxattn.compat.flash_attn import flash_attn_varlen_func
from jaxattn.compat.flashinfer.results import attend, check_lse, in_base_2, narrow
from jaxattn.compat.flashinfer.trtllm_inputs import check_backend, check_batch_size, check_dense, table_pair
from jaxattn.core import checks, fp8
from jaxattn.core.pool import CACHE_DTYPES

_PAGED_LAYOUTS = {"Q_PAGED_KV_NHD": "NHD", "Q_PAGED_KV_HND": "HND"}
_MASK_MODES = ("causal", "sliding_window", "chunked", "padding")


@only_defaults("save_softmax_stats")
def trtllm_fmha_v2_prefill(
    qkv: Any,
    input_layout: str,
    workspace_buffer: Any,
    seq_lens: Any,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: Any,
    bmm2_scale: Any,
    batch_size: int,
    cum_seq_lens_q: Any,
    cum_seq_lens_kv: Any,
    block_tables: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    sinks: Any = None,
    pos_encoding_mode: str | None = None,
    logits_soft_cap_scale: float | None = None,
    mask_mode: str = "causal",
    window_left: int = -1,
    chunked_attention_size: int = 0,
    save_softmax_stats: bool = False,
    skip_softmax_threshold_scale_factor: float = 0,
) -> jax.Array:
    """Attention for requests with any number of new tokens, whose keys are in pages or lie end to end.

    An argument that is not listed below is as in `trtllm_batch_context_with_kv_cache`. `save_softmax_stats` and a
    `pos_encoding_mode` are refused.

    Args:
        qkv: The queries, keys and values, in the form that `input_layout` names.
        input_layout: `"PACKED_QKV"` for one array `[T, 3, H, D]`; `"CONTIGUOUS_Q_KV"` for `(q, kv)`, with a `kv` of
            `[keys, 2, Hkv, D]`; `"SEPARATE_Q_K_V"` for `(q, k, v)`; and `"Q_PAGED_KV_NHD"` or `"Q_PAGED_KV_HND"` for
            `(q, cache)`.
        cum_seq_lens_kv: The offsets of the requests' keys, `[B + 1]`, if they lie end to end.
        block_tables: Each request's pages, `[B, max_pages]`. For a pair of caches it may be `[B, 2, max_pages]`, where
            the second row is the first plus one constant: the distance between the caches, which is not needed.
        logits_soft_cap_scale: Scores become `cap * tanh(score / cap)`.
        mask_mode: `"padding"` lets a token see all its request's keys. `"causal"`, `"sliding_window"` and `"chunked"`
            are all causal.
        chunked_attention_size: Positions are cut into chunks of this size, and a token sees only its own. 0 is off.

    Returns:
        The output, `[T, Hq, Dv]`.

    Examples:
        >>> from jaxattn.compat import flashinfer
        >>> attend, qkv = flashinfer.trtllm_fmha_v2_prefill, jnp.ones((3, 3, 2, 16))
        >>> attend(qkv, "PACKED_QKV", None, [3], 3, 3, 0.25, 1.0, 1, [0, 3], [0, 3]).shape
        (3, 2, 16)
    """
    if pos_encoding_mode is not None and pos_encoding_mode.upper() != "NONE":
        raise NotImplementedError(f"jaxattn does not implement pos_encoding_mode={pos_encoding_mode!r} in this call")
    if mask_mode.lower() not in _MASK_MODES:
        raise ValueError(f"mask_mode must be one of {', '.join(_MASK_MODES)}; got {mask_mode!r}")
    causal, left = mask_mode.lower() != "padding", distance("window_left", window_left)
    if not causal and (left is not None or chunked_attention_size):
        raise ValueError("window_left and chunked_attention_size need a causal mask_mode, got 'padding'")
    check_batch_size(batch_size, len(seq_lens))

    if input_layout in _PAGED_LAYOUTS:
        q, data = qkv
        cache = wrap(data, _PAGED_LAYOUTS[input_layout], v_scale=bmm2_scale)
        batch = Batch(cum_seq_lens_q, seq_lens, _one_table(block_tables))
        visible: dict[str, Any] = {"causal": causal, "window": (left, None)}
        if chunked_attention_size:
            chunk = checks.static_int("chunked_attention_size", chunked_attention_size, minimum=0)
            window = None if left is None else left + 1
            visible = {"key_ranges": batch.key_ranges(len(q), sliding_window=window, chunk=chunk)}
        return attend(
            q,
            cache,
            batch,
            scale=bmm1_scale,
            soft_cap=logits_soft_cap_scale,
            sinks=sinks,
            q_scale=query_scale(q),
            out_dtype=_output_dtype((*q.shape[:-1], cache.v_head_dim), out, out_dtype, q.dtype),
            return_lse=False,
            **visible,
        )
    q, k, v = _unpacked(qkv, input_layout)
    dtype = _output_dtype((*q.shape[:-1], v.shape[-1]), out, out_dtype, q.dtype)
    mask = {"causal": causal, "window_size": (left, None), "attention_chunk": chunked_attention_size}
    scores = {"softmax_scale": bmm1_scale, "softcap": logits_soft_cap_scale, "sinks": sinks}
    return _attend(q, k, v, cum_seq_lens_q, bmm2_scale, dtype, cu_seqlens_k=cum_seq_lens_kv, **mask, **scores)[0]


def trtllm_ragged_attention_deepseek(
    query: Any,
    key: Any,
    value: Any,
    workspace_buffer: Any,
    seq_lens: Any,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: Any,
    bmm2_scale: Any,
    o_sf_scale: float,
    batch_size: int,
    window_left: int,
    cum_seq_lens_q: Any,
    cum_seq_lens_kv: Any,
    enable_pdl: bool | None,
    is_causal: bool,
    return_lse: bool,
    attention_sinks: Any = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    out: Any = None,
    lse: Any = None,
    sage_attn_sfs: Any = (None, None, None, None),
    num_elts_per_sage_attn_blk: Any = (0, 0, 0, 0),
    backend: str = "trtllm-gen",
    q_seq_lens_cpu: Any = None,
    kv_seq_lens_cpu: Any = None,
    use_fp16_softmax: bool | None = None,
    uses_spcompress: bool | None = None,
    skip_all_rows_active_check: bool = True,
) -> Any:
    """Attention for keys that lie end to end, and whose values may have a head size and a dtype of their own.

    An argument that is not listed below is as in `trtllm_batch_context_with_kv_cache`, or is not needed.
    `sage_attn_sfs` and `uses_spcompress` are refused.

    Args:
        key: The keys, `[keys, Hkv, D]`.
        value: The values, `[keys, Hkv, Dv]`.
        seq_lens: How many keys each request uses from its offset: `B` numbers, in any shape.
        cum_seq_lens_kv: The offsets of the requests' keys, `[B + 1]`.
        is_causal: Whether a token sees only the keys up to its own.
        attention_sinks: A logit for each head, `[Hq]`, which joins the softmax and has no value.
        out: An array shaped like the output, which gives only its dtype. The default for fp8 queries is bfloat16.

    Returns:
        The output, `[T, Hq, Dv]`, or `(out, lse)` with a base-2 LSE of shape `[T, Hq]`.
    """
    if any(scales is not None for scales in sage_attn_sfs):
        raise NotImplementedError("jaxattn does not implement sage_attn_sfs; leave each of them at None")
    check_backend(backend, ("trtllm-gen", "trtllm-native", "cute-dsl"))
    check_dense(uses_spcompress)
    seq_lens = checks.indices("seq_lens", seq_lens, np.ndim(seq_lens)).ravel()
    check_batch_size(batch_size, len(seq_lens))
    check_lse(lse, return_lse)
    if key.dtype.itemsize != value.dtype.itemsize:
        wider = max(key.dtype, value.dtype, key=lambda dtype: dtype.itemsize)
        key, value = key.astype(wider), value.astype(wider)
    default = jnp.dtype(jnp.bfloat16) if query.dtype in fp8.FORMATS else query.dtype
    dtype = _output_dtype((*query.shape[:-1], value.shape[-1]), out, None, default)
    keys = {"cu_seqlens_k": cum_seq_lens_kv, "seqused_k": seq_lens}
    mask = {"causal": is_causal, "window_size": (distance("window_left", window_left), None)}
    scores = {"softmax_scale": bmm1_scale, "sinks": attention_sinks}
    output, found_lse = _attend(query, key, value, cum_seq_lens_q, bmm2_scale, dtype, **keys, **mask, **scores)
    return in_base_2((output, found_lse)) if return_lse else output


def _attend(
    q: Any, k: Any, v: Any, starts: Any, bmm2_scale: Any, dtype: np.dtype, **options: Any
) -> tuple[jax.Array, jax.Array]:
    """The output, and a natural LSE of shape `[T, Hq]`. `options` are FlashAttention's."""
    wide = jax.ShapeDtypeStruct((*q.shape[:-1], v.shape[-1]), jnp.float32)
    out, lse = flash_attn_varlen_func(q, k, v, 0, starts, 0, out=wide, return_softmax_lse=True, fa_version=3, **options)
    return narrow(out * checks.floats("bmm2_scale", bmm2_scale, [()], positive=True), dtype), lse.T


def _output_dtype(shape: tuple[int, ...], out: Any, declared: Any, default: np.dtype) -> np.dtype:
    if out is None:
        return default if declared is None else parse_dtype("out_dtype", declared)
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {out.shape}")
    return out.dtype


def _unpacked(qkv: Any, input_layout: str) -> tuple[Any, ...]:
    if input_layout == "PACKED_QKV":
        return _parts("qkv", qkv, 3)
    if input_layout == "CONTIGUOUS_Q_KV":
        q, kv = qkv
        return q, *_parts("qkv[1]", kv, 2)
    if input_layout == "SEPARATE_Q_K_V":
        return tuple(qkv)
    layouts = ", ".join(["PACKED_QKV", "CONTIGUOUS_Q_KV", "SEPARATE_Q_K_V", *_PAGED_LAYOUTS])
    raise ValueError(f"input_layout must be one of {layouts}; got {input_layout!r}")


def _parts(name: str, packed: Any, count: int) -> tuple[jax.Array, ...]:
    axes = f"tokens, {count}, H, D"
    packed = checks.tensor(name, packed, axes, CACHE_DTYPES)
    if packed.shape[1] != count:
        raise ValueError(f"{name} must have shape [{axes}], got {packed.shape}")
    return jnp.unstack(packed, axis=1)


def _one_table(block_tables: Any) -> jax.Array:
    """FMHA v2 counts the values' pages from the keys' address, which says nothing about two JAX arrays."""
    if block_tables is None:
        raise ValueError("a paged input_layout needs block_tables")
    if np.ndim(block_tables) != 3:
        return checks.indices("block_tables", block_tables, 2)
    tables = table_pair(block_tables)
    if checks.checking() or not checks.is_traced(tables):
        checks.on_host(_check_one_distance, tables)
    return tables[:, 0]


def _check_one_distance(tables: np.ndarray) -> None:
    distances = np.unique(tables[:, 1] - tables[:, 0])
    if len(distances) > 1:
        raise ValueError(
            "block_tables[:, 1] must be block_tables[:, 0] plus one constant, "
            f"but they differ by {distances[0]} and by {distances[1]}"
        )
