"""FlashInfer's wrapper for causal attention with spans, such as an image's, that are seen in both directions."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxattn.compat.common import only_defaults, output_dtype, parse_dtype
from jaxattn.compat.flashinfer.keys import row_positions
from jaxattn.compat.flashinfer.plans import PageLists, PlannedTensors, wants_invariance
from jaxattn.compat.flashinfer.results import check_lse, in_base_2, merge_many, narrow
from jaxattn.compat.flashinfer.scoring import Scoring, attend_scored
from jaxattn.compat.flashinfer.wrapper import Wrapper
from jaxattn.core import checks, rules
from jaxattn.core.serialisation import exportable


@exportable
class BatchPrefillWithCausalBidirectionalRangesWrapper(Wrapper):
    """Paged, causal attention, in which each token may also see one range of keys. It is a pytree.

    The arguments are those of the paged prefill wrapper and of its `plan`. The dtypes and the head sizes are fixed
    here, and `plan` must agree with them. `pos_encoding_mode` is refused.

    Examples:
        >>> from jaxattn.compat import flashinfer
        >>> q, kv = jnp.zeros((3, 2, 128), jnp.bfloat16), jnp.ones((1, 2, 4, 1, 128), jnp.bfloat16)
        >>> wrapper = flashinfer.BatchPrefillWithCausalBidirectionalRangesWrapper(None)
        >>> wrapper = wrapper.plan([0, 3], [0, 1], [0], [3], 2, 1, 128, 4)
        >>> out, lse = wrapper.run(q, kv, [[-1, -1], [1, 2], [1, 2]], return_lse=True)
        >>> (2 ** lse[:, 0]).round().tolist()
        [1.0, 3.0, 3.0]
    """

    @only_defaults("pos_encoding_mode")
    def __init__(
        self,
        float_workspace_buffer: Any,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Any = None,
        paged_kv_indptr_buf: Any = None,
        paged_kv_indices_buf: Any = None,
        paged_kv_last_page_len_buf: Any = None,
        pos_encoding_mode: str = "NONE",
        q_data_type: Any = "bfloat16",
        kv_data_type: Any = "bfloat16",
        o_data_type: Any = None,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        v_sf_swizzled: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(
            kv_layout,
            batch_invariant=batch_invariant,
            use_cuda_graph=use_cuda_graph,
            indices_buffer=paged_kv_indices_buf,
        )
        fixed = {
            "q_data_type": parse_dtype("q_data_type", q_data_type),
            "kv_data_type": parse_dtype("kv_data_type", kv_data_type),
            "o_data_type": parse_dtype("o_data_type", q_data_type if o_data_type is None else o_data_type),
            "head_dim_qk": head_dim_qk,
            "head_dim_vo": head_dim_vo,
            "v_sf_swizzled": v_sf_swizzled,
        }
        self._settings = self._settings._replace(fixed=tuple(fixed.items()))

    @only_defaults(
        "custom_mask packed_custom_mask causal pos_encoding_mode window_left prefix_len_ptr token_pos_in_items_ptr "
        "token_pos_in_items_len max_item_len_ptr"
    )
    def plan(
        self,
        qo_indptr: Any,
        paged_kv_indptr: Any,
        paged_kv_indices: Any,
        paged_kv_last_page_len: Any,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Any = None,
        packed_custom_mask: Any = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: Any = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: Any = None,
        kv_data_type: Any = None,
        o_data_type: Any = None,
        non_blocking: bool = True,
        prefix_len_ptr: Any = None,
        token_pos_in_items_ptr: Any = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Any = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
    ) -> Self:
        """Describe the batch for the calls of `run` that follow. This changes the wrapper, and returns it.

        `run` says which keys a token sees. So, as in FlashInfer, the masks, `causal` and `window_left` are refused.
        """
        given, fixed = dict(locals()), dict(self._settings.fixed)
        for name, wanted in fixed.items():
            value = given.get(name)
            if value is not None and (parse_dtype(name, value) if name.endswith("_type") else value) != wanted:
                raise ValueError(f"{name} is {value}, but the wrapper was made with {wanted}")
        return self._plan_pages(
            checks.indices("qo_indptr", qo_indptr, 1),
            PageLists(paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len),
            PlannedTensors.parse(num_qo_heads, num_kv_heads, page_size=page_size, **fixed),
            Scoring(sm_scale=sm_scale, causal=False, logits_soft_cap=logits_soft_cap),
            batch_invariant=wants_invariance(fixed_split_size, disable_split_kv),
        )

    def run(
        self,
        q: Any,
        paged_kv_cache: Any,
        bidirectional_ranges: Any,
        causal_window_left: int = -1,
        range_window_left: int = -1,
        q_scale: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        out: Any = None,
        lse: Any = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        kv_cache_sf: Any = None,
    ) -> Any:
        """Attend, as planned. The arguments that are not listed here are as in the paged prefill wrapper's `run`.

        Args:
            bidirectional_ranges: `[T, 2]`: the first and the last key of each token's range, or `[-1, -1]` for none.
            causal_window_left: How many keys before its own position a token sees outside its range, or -1 for all.
            range_window_left: If it is above 0, a token sees no key of its range that is this far back, or further.

        Returns:
            The output, `[T, Hq, Dv]`, or `(out, lse)`.
        """
        plan, keys = self._planned(), self._paged_keys(q, paged_kv_cache, k_scale, v_scale, kv_cache_sf)
        check_lse(lse, return_lse)
        spans = checks.indices("bidirectional_ranges", bidirectional_ranges, 2)
        if spans.shape != (len(q), 2):
            raise ValueError(f"bidirectional_ranges must have shape [T, 2] = {len(q), 2}, got {spans.shape}")
        causal_left = checks.static_int("causal_window_left", causal_window_left, minimum=-rules.INT32_MAX)
        span_window = checks.static_int("range_window_left", range_window_left, minimum=-rules.INT32_MAX)
        dtype = output_dtype(q, plan.tensors.v_head_dim, out, plan.tensors.out_dtype)
        assert dtype is not None
        self._note_capture(q, keys)

        positions = row_positions(keys.query_starts, keys.lengths, len(q))
        invariant = self._settings.batch_invariant or plan.batch_invariant
        options = {"q_scale": q_scale, "out_dtype": jnp.dtype(jnp.float32), "batch_invariant": invariant}
        parts = [
            attend_scored(q, keys, plan.scoring, key_ranges=ranges, return_lse=True, **options)
            for ranges in _two_ranges(positions, spans, causal_left, span_window)
        ]
        outs, lses = (jnp.stack(both, axis=1) for both in zip(*parts, strict=True))
        merged, merged_lse = merge_many(outs, lses)
        return in_base_2((narrow(merged, dtype), merged_lse)) if return_lse else narrow(merged, dtype)

    def _forward(
        self,
        return_lse: bool,
        q: Any,
        paged_kv_cache: Any,
        bidirectional_ranges: Any,
        causal_window_left: int = -1,
        range_window_left: int = -1,
        q_scale: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        enable_pdl: bool | None = None,
        kv_cache_sf: Any = None,
    ) -> Any:
        visible = bidirectional_ranges, causal_window_left, range_window_left
        scales = q_scale, k_scale, v_scale
        return self.run(q, paged_kv_cache, *visible, *scales, return_lse=return_lse, kv_cache_sf=kv_cache_sf)

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)
    forward = functools.partialmethod(_forward, False)
    forward_return_lse = functools.partialmethod(_forward, True)


def _two_ranges(positions: jax.Array, spans: jax.Array, causal_left: int, span_window: int) -> list[jax.Array]:
    """Two disjoint `key_ranges`. The second is empty, unless there is a gap between a token's span and its window."""
    end = jnp.maximum(positions + 1, 0)
    begin = jnp.zeros_like(end) if causal_left < 0 else jnp.maximum(positions, causal_left) - causal_left
    span_begin, span_end = jnp.maximum(spans[:, 0], 0), jnp.minimum(spans[:, 1], rules.INT32_MAX - 1) + 1
    if span_window > 0:
        span_begin = jnp.maximum(span_begin, end - span_window)
    has_span = span_begin < span_end
    touches = has_span & (span_begin <= end) & (span_end >= begin)
    joined = jnp.column_stack([jnp.minimum(begin, span_begin), jnp.maximum(end, span_end)])
    near = jnp.where(touches[:, None], joined, jnp.column_stack([begin, end]))
    far = jnp.where((has_span & ~touches)[:, None], jnp.column_stack([span_begin, span_end]), 0)
    return [near, far]
