"""FlashInfer's calls for one request, whose keys are not paged."""

import functools
from typing import Any

import numpy as np

from jaxattn.compat.common import parse_dtype
from jaxattn.compat.flashinfer import nvfp4
from jaxattn.compat.flashinfer.keys import RaggedKeys
from jaxattn.compat.flashinfer.masks import CustomMask
from jaxattn.compat.flashinfer.results import in_base_2
from jaxattn.compat.flashinfer.scoring import Scoring, attend_scored
from jaxattn.compat.flashinfer.wrapper import parse_backend
from jaxattn.core import checks
from jaxattn.core.pool import CACHE_DTYPES


def single_prefill_with_kv_cache(
    q: Any,
    k: Any,
    v: Any,
    scale_q: Any = None,
    scale_k: Any = None,
    scale_v: Any = None,
    o_dtype: Any = None,
    custom_mask: Any = None,
    packed_custom_mask: Any = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: Any = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
) -> Any:
    """Attention for one request. The arguments that are not listed here are as in the prefill wrapper.

    Args:
        q: The queries, `[T, Hq, D]`.
        k: The keys, `[L, Hkv, D]`, or in the `"HND"` layout `[Hkv, L, D]`.
        v: The values, shaped like the keys but for their head size, `Dv`.
        scale_q: A factor on each head of the queries, `[Hq]`, or one number.
        scale_k: The same for the keys, `[Hkv]`.
        scale_v: The same for the values, `[Hkv]`.
        o_dtype: The output's dtype, by default the queries'.
        custom_mask: bool `[T, L]`, true for visible. It takes the place of `causal`, but `window_left` still applies.
        packed_custom_mask: The same, flat, with 8 entries in a uint8, lowest bit first.
        kv_cache_sf: For NVFP4, a pair: the scales of `k` and those of `v`.

    Returns:
        The output, `[T, Hq, Dv]`, or `(out, lse)` with a base-2 LSE of shape `[T, Hq]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> q, kv = jnp.zeros((3, 2, 16)), jnp.ones((5, 1, 16))
        >>> flashinfer.single_prefill_with_kv_cache(q, kv, kv, causal=True).shape
        (3, 2, 16)
    """
    scoring = Scoring(
        sm_scale=sm_scale,
        causal=causal,
        window_left=window_left,
        logits_soft_cap=logits_soft_cap,
        pos_encoding_mode=pos_encoding_mode,
        rope_scale=rope_scale,
        rope_theta=rope_theta,
    )
    if kv_cache_sf is not None:
        k, v = nvfp4.decode_ragged(k, v, kv_cache_sf, q.dtype)
    keys = RaggedKeys.parse(k, v, kv_layout, [0, len(q)], None, k_scale, v_scale)
    wanted = len(q), keys.capacity
    if packed_custom_mask is None and np.ndim(custom_mask) > 1 and np.shape(custom_mask)[-2:] != wanted:
        raise ValueError(f"custom_mask must have shape [T, L] = {wanted}, got {np.shape(custom_mask)}")
    result = attend_scored(
        q,
        keys,
        scoring,
        mask=CustomMask.parse(custom_mask, packed_custom_mask, [0, len(q)], [keys.capacity]),
        head_scales=(scale_q, scale_k, scale_v),
        out_dtype=None if o_dtype is None else parse_dtype("o_dtype", o_dtype),
        return_lse=return_lse,
        backend=parse_backend(backend),
    )
    return in_base_2(result)


single_prefill_with_kv_cache_return_lse = functools.partial(single_prefill_with_kv_cache, return_lse=True)
"""`single_prefill_with_kv_cache`, with `return_lse=True` as its default."""


def single_decode_with_kv_cache(
    q: Any,
    k: Any,
    v: Any,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: Any = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention for one request's last token. The arguments that are not listed here are as in the decode wrapper.

    Args:
        q: The query, `[Hq, D]`.
        k: The keys, `[L, Hkv, D]`, or in the `"HND"` layout `[Hkv, L, D]`.
        v: The values, shaped like the keys but for their head size, `Dv`.

    Returns:
        The output, `[Hq, Dv]`, or `(out, lse)` with a base-2 LSE of shape `[Hq]`.
    """
    q = checks.tensor("q", q, "Hq, D", CACHE_DTYPES)
    scoring = Scoring(
        sm_scale=sm_scale,
        causal=True,
        window_left=window_left,
        logits_soft_cap=logits_soft_cap,
        pos_encoding_mode=pos_encoding_mode,
        rope_scale=rope_scale,
        rope_theta=rope_theta,
    )
    keys = RaggedKeys.parse(k, v, kv_layout, [0, 1], None, k_scale, v_scale)
    out, lse = in_base_2(attend_scored(q[None], keys, scoring, q_scale=q_scale, return_lse=True))
    return (out[0], lse[0]) if return_lse else out[0]
