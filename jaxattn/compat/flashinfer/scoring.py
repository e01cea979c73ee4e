"""FlashInfer's options for scores and masks, as calls of our attention."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.compat.common import distance, query_scale
from jaxattn.compat.flashinfer.keys import PagedKeys, RaggedKeys, row_positions
from jaxattn.compat.flashinfer.masks import CustomMask
from jaxattn.compat.flashinfer.results import merge_many, narrow
from jaxattn.core import checks, fp8, rules
from jaxattn.core.lengths import ordered
from jaxattn.core.pool import CACHE_DTYPES
from jaxattn.core.pytrees import static_field
from jaxattn.core.rules import Window
from jaxattn.core.serialisation import exportable

type Keys = PagedKeys | RaggedKeys


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Scoring:
    """The options that a wrapper's `plan` sets and its `forward` sets again, by FlashInfer's names."""

    sm_scale: Any
    causal: bool = static_field()
    window_left: int = static_field(-1)
    window_right: int = static_field(-1)
    logits_soft_cap: float | None = static_field()
    pos_encoding_mode: str = static_field("NONE")
    rope_scale: float | None = static_field(None)
    rope_theta: float | None = static_field(None)

    def __post_init__(self) -> None:
        mode = self.pos_encoding_mode
        if mode not in ("NONE", "ROPE_LLAMA", "ALIBI"):
            raise ValueError(f"pos_encoding_mode must be 'NONE', 'ROPE_LLAMA' or 'ALIBI', got {mode!r}")
        if mode == "ALIBI" and self.logits_soft_cap:
            raise NotImplementedError(
                "FlashInfer's ALIBI with a logits_soft_cap applies sm_scale twice, and is not reproduced; "
                "use paged_attention's alibi_slopes and soft_cap"
            )

    @property
    def window(self) -> Window:
        right = 0 if rules.flag("causal", self.causal) else distance("window_right", self.window_right)
        return distance("window_left", self.window_left), right


def attend_scored(
    q: Any,
    keys: Keys,
    scoring: Scoring,
    *,
    mask: CustomMask | None = None,
    head_scales: Sequence[Any] = (),
    q_scale: Any = None,
    out_dtype: np.dtype | None = None,
    return_lse: bool,
    **options: Any,
) -> Any:
    """The output, in q's dtype by default, or `(out, lse)` with a natural LSE. `options` are `paged_attention`'s.

    A `mask` takes the place of the causal rule, but not of the window's left side.

    `head_scales` is empty, or has the factors of q, k and v: each None, one number, or a number for each head.
    """
    q = checks.tensor("q", q, "T, Hq, D", CACHE_DTYPES)
    out_dtype = q.dtype if out_dtype is None else out_dtype
    has_head_scales = any(scale is not None for scale in head_scales)
    is_rotary = scoring.pos_encoding_mode == "ROPE_LLAMA"
    if q.dtype == fp8.E5M2 or (q.dtype == fp8.E4M3 and (has_head_scales or is_rotary)):
        q = q.astype(jnp.bfloat16)  # exact
    v_factors = None
    if has_head_scales:
        q_factors, v_factors = _head_factors(head_scales, q.shape[1], keys.num_kv_heads)
        # The largest factor goes into q_scale, so that small ones do not push q out of its range.
        largest = q_factors.max()
        q = (q.astype(jnp.float32) * (q_factors / largest)[None, :, None]).astype(q.dtype)
        q_scale = largest if q_scale is None else largest * q_scale
    if is_rotary:
        q, keys = _rotated(q, keys.gather() if isinstance(keys, PagedKeys) else keys, scoring)

    options |= {"scale": scoring.sm_scale, "soft_cap": scoring.logits_soft_cap, "q_scale": query_scale(q, q_scale)}
    options |= {"causal": False}  # the window says it
    window = scoring.window if mask is None else (scoring.window[0], None)
    if scoring.pos_encoding_mode == "ALIBI":
        out, lse = _attend_with_alibi(q, keys, mask, window, **options)
    elif has_head_scales or out_dtype in fp8.FORMATS:
        out, lse = _attend(q, keys, mask, window, out_dtype=jnp.float32, return_lse=True, **options)
    else:
        return _attend(q, keys, mask, window, out_dtype=out_dtype, return_lse=return_lse, **options)
    out = narrow(out if v_factors is None else out * v_factors[None, :, None], out_dtype)
    return (out, lse) if return_lse else out


def _attend(q: jax.Array, keys: Keys, mask: CustomMask | None, window: Window, **options: Any) -> Any:
    if mask is None:
        return keys.attend(q, window=None if window == (None, None) else window, **options)
    return keys.attend(q, mask=mask.by_row(len(q), keys.capacity, window), **options)


def _head_factors(head_scales: Sequence[Any], heads: int, kv_heads: int) -> tuple[jax.Array, jax.Array]:
    """For each query head, the factor of its scores and that of its output."""
    if heads % kv_heads:
        raise ValueError(f"q's heads must be a multiple of the {kv_heads} KV heads, got {heads}")

    def for_each_head(name: str, scale: Any, count: int) -> jax.Array:
        scale = checks.floats(name, 1.0 if scale is None else scale, [(count,), ()], positive=True)
        return jnp.repeat(jnp.broadcast_to(scale, count), heads // count)

    q, k, v = map(for_each_head, ("scale_q", "scale_k", "scale_v"), head_scales, (heads, kv_heads, kv_heads))
    return q * k, v


def _rotated(q: jax.Array, keys: RaggedKeys, scoring: Scoring) -> tuple[jax.Array, RaggedKeys]:
    """Llama's rotary embedding, which pairs each element of a head's first half with one of its second."""
    scale, theta = (
        checks.floats(name, default if value is None else value, [()], positive=True)
        for name, value, default in [("rope_scale", scoring.rope_scale, 1.0), ("rope_theta", scoring.rope_theta, 1e4)]
    )

    def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=2)
        frequencies = theta ** np.linspace(0, -1, first.shape[2], endpoint=False, dtype=np.float32) / scale
        angles = jnp.outer(positions.astype(jnp.float32), frequencies)[:, None]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2).astype(q.dtype)

    query_positions = row_positions(keys.query_starts, keys.lengths, len(q))
    key_positions = row_positions(keys.key_starts, keys.lengths, len(keys.k))
    return rotate(q, query_positions), keys._replace(k=rotate(keys.k, key_positions), v=keys.v.astype(q.dtype))


def _standard_slopes(heads: int) -> np.ndarray:
    n = 1 << (heads.bit_length() - 1)
    return 2.0 ** np.concatenate([-8 * np.arange(1, n + 1) / n, -4 * (2 * np.arange(heads - n) + 1) / n])


def _attend_with_alibi(
    q: jax.Array, keys: Keys, mask: CustomMask | None, window: Window, **options: Any
) -> tuple[jax.Array, jax.Array]:
    """FlashInfer's bias is `slope * (key's position - query's index among its request's new tokens)`."""
    if options.get("sinks") is not None:
        raise NotImplementedError("no FlashInfer kernel has both ALIBI and sinks; use paged_attention for that")
    (left, right), slopes = window, _standard_slopes(q.shape[1])
    options |= {"out_dtype": jnp.float32, "return_lse": True}
    out, lse = _attend(q, keys, mask, (left, 0), alibi_slopes=slopes, **options)
    if right != 0:
        # That bias goes on rising after the query's position, where ours falls again, so the later keys get the
        # opposite slopes. Both sides hold the query's own key, which is then taken out once. It weighs no more than
        # either side, so the subtraction loses no precision.
        later = _attend(q, keys, mask, (0, right), alibi_slopes=-slopes, **options)
        own = _attend(q, keys, mask, (0, 0), **options)
        outs, lses = (jnp.stack(parts, axis=1) for parts in zip((out, lse), later, own, strict=True))
        out, lse = merge_many(outs, lses, signs=(1, 1, -1))
    # It exceeds ours by a constant in each row, which only the LSE shows.
    starts = ordered(keys.query_starts)
    earlier_tokens = row_positions(starts, keys.lengths, len(q)) - row_positions(starts, jnp.diff(starts), len(q))
    return out, lse + jnp.outer(earlier_tokens.astype(jnp.float32), jnp.asarray(slopes, jnp.float32))
