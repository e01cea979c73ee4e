"""FlashAttention's calls in the positional order and with the defaults that SGLang gives them.

They stand for those of `sgl_kernel` and of `sglang.kernels.ops.attention.flash_attention`, and mean what they do in
`jaxattn.compat.flash_attn`.
"""

from collections.abc import Sequence
from typing import Any

import jax

from jaxattn.attention.merge import merge_states
from jaxattn.compat import flash_attn
from jaxattn.compat.common import only_defaults
from jaxattn.compat.flash_attn import get_scheduler_metadata

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache", "get_scheduler_metadata", "merge_state_v2"]

_REFUSED = "only_qv score_mod aux_tensors mask_mod sfq sfk sfv rel_bias rel_bias_prep_cache rel_bias_presheared"


def _implemented(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in _REFUSED.split()}


@only_defaults(_REFUSED)
def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Any = None,
    seqused_k: Any = None,
    page_table: Any = None,
    softmax_scale: Any = None,
    causal: bool = False,
    qv: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    window_size: Sequence[int | None] = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    only_qv: bool = False,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Any = None,
    score_mod: Any = None,
    aux_tensors: Any = None,
    *,
    ver: int = 3,
    out: Any = None,
    mask_mod: Any = None,
    sfq: Any = None,
    sfk: Any = None,
    sfv: Any = None,
    rel_bias: Any = None,
    rel_bias_prep_cache: Any = None,
    rel_bias_presheared: bool = False,
) -> Any:
    """`flash_attn.flash_attn_varlen_func`, in SGLang's order. An argument that it lacks is refused, if it is used.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import sgl_kernel
        >>> q, kv = jnp.zeros((5, 2, 16)), jnp.ones((5, 1, 16))
        >>> sgl_kernel.flash_attn_varlen_func(q, kv, kv, [0, 3, 5], [0, 3, 5], 3, 3, causal=True).shape
        (5, 2, 16)
    """
    return flash_attn.flash_attn_varlen_func(**_implemented(locals()))


@only_defaults(_REFUSED)
def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    qv: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    page_table: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k_new: Any = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    softmax_scale: Any = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (-1, -1),
    attention_chunk: int | None = None,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    only_qv: bool = False,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Any = None,
    score_mod: Any = None,
    aux_tensors: Any = None,
    *,
    ver: int = 3,
    out: Any = None,
    max_seqlen_k: int | None = None,
    mask_mod: Any = None,
    sfq: Any = None,
    sfk: Any = None,
    sfv: Any = None,
    rel_bias: Any = None,
    rel_bias_prep_cache: Any = None,
    rel_bias_presheared: bool = False,
) -> Any:
    """`flash_attn.flash_attn_with_kvcache`, in SGLang's order. An argument that it lacks is refused, if it is used."""
    return flash_attn.flash_attn_with_kvcache(**_implemented(locals()))


def merge_state_v2(
    v_a: Any, s_a: Any, v_b: Any, s_b: Any, v_merged: Any = None, s_merged: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Merge the results of attention over two separate sets of keys. An infinite LSE marks a row without keys.

    Args:
        v_a: The first output, `[T, Hq, D]`.
        s_a: Its LSE, `[T, Hq]`, as a natural logarithm.
        v_b: The second output, `[T, Hq, D]`.
        s_b: Its LSE, `[T, Hq]`.
        v_merged: An array shaped like `v_a`, which gives only the output's dtype.
        s_merged: An array shaped like `s_a`, which is not needed.

    Returns:
        The output and the LSE over both sets.
    """
    out, lse = merge_states(v_a, s_a, v_b, s_b)
    for name, buffer, result in ("v_merged", v_merged, out), ("s_merged", s_merged, lse):
        if buffer is not None and buffer.shape != result.shape:
            raise ValueError(f"{name} must have shape {result.shape}, got {buffer.shape}")
    return out if v_merged is None else out.astype(v_merged.dtype), lse
