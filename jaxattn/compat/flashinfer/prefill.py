"""FlashInfer's wrapper for requests with any number of new tokens."""

from typing import Any, Self

from jaxattn.compat.common import only_defaults
from jaxattn.compat.flashinfer.wrapper import Wrapper
from jaxattn.core.serialisation import exportable


@exportable
class BatchPrefillWithPagedKVCacheWrapper(Wrapper):
    """Attention for requests with any number of new tokens. It is a pytree, so pass it to `jax.jit` as an argument.

    `float_workspace_buffer`, `use_cuda_graph`, `qo_indptr_buf`, `paged_kv_indptr_buf` and `paged_kv_last_page_len_buf`
    are accepted and unused. Any other argument that is not listed below is refused unless it is at its default.

    Args:
        kv_layout: The layout of the cache, `"NHD"` or `"HND"`.
        paged_kv_indices_buf: If it is given, its length is the width of every plan's block table, which fixes the
            shapes.
        backend: `"auto"` or one of jaxattn's backends. FlashInfer's names are refused.
        batch_invariant: Whether a request's bits must not depend on the rest of its batch.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> q, kv = jnp.zeros((3, 2, 16), jnp.float16), jnp.ones((1, 2, 4, 1, 16), jnp.float16)
        >>> wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(None)
        >>> wrapper.plan([0, 3], [0, 1], [0], [3], 2, 1, 16, 4, causal=True).run(q, kv).shape
        (3, 2, 16)
    """

    @only_defaults("custom_mask_buf mask_indptr_buf jit_args jit_kwargs variant_owns_mask max_total_num_rows")
    def __init__(
        self,
        float_workspace_buffer: Any,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Any = None,
        paged_kv_indptr_buf: Any = None,
        paged_kv_indices_buf: Any = None,
        paged_kv_last_page_len_buf: Any = None,
        custom_mask_buf: Any = None,
        mask_indptr_buf: Any = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
        variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(kv_layout, backend, batch_invariant, paged_kv_indices_buf)

    @only_defaults(
        "custom_mask packed_custom_mask use_fp16_qk_reduction rope_scale rope_theta non_blocking prefix_len_ptr "
        "token_pos_in_items_ptr token_pos_in_items_len max_item_len_ptr seq_lens seq_lens_q block_tables "
        "max_token_per_sequence max_sequence_kv fixed_split_size disable_split_kv uniform_q_len use_token_head_sf "
        "v_sf_swizzled has_sinks"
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
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: Any = "float16",
        kv_data_type: Any = None,
        o_data_type: Any = None,
        non_blocking: bool = True,
        prefix_len_ptr: Any = None,
        token_pos_in_items_ptr: Any = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Any = None,
        seq_lens: Any = None,
        seq_lens_q: Any = None,
        block_tables: Any = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> Self:
        """Describe the batch for the calls of `run` that follow. This changes the wrapper, and returns it.

        An argument that is not listed below is refused unless it is at its default.

        Args:
            qo_indptr: The offsets of the requests' queries, `[B + 1]`.
            paged_kv_indptr: The offsets of the requests' page lists, `[B + 1]`.
            paged_kv_indices: The page lists, end to end.
            paged_kv_last_page_len: How many tokens each request has in its last page, `[B]`.
            num_qo_heads: The number of query heads, `Hq`.
            num_kv_heads: The number of KV heads, `Hkv`.
            head_dim_qk: The head size, `D`.
            page_size: The number of tokens in a page, `P`.
            head_dim_vo: If it is given, it must equal `head_dim_qk`.
            causal: Whether a token sees only the keys up to its own.
            pos_encoding_mode: `"NONE"`, or `"ALIBI"`, which must be causal and have no soft cap and no sinks.
            sm_scale: The scalar that multiplies the scores. The default is `D ** -0.5`.
            window_left: How many keys before its own position a token sees, or -1 for all.
            logits_soft_cap: Scores become `cap * tanh(score / cap)`. None or 0 is off.
            q_data_type: The queries' dtype, as a JAX or Torch dtype or its name.
            kv_data_type: The cache's dtype, by default the queries'.
            o_data_type: The output's dtype, by default the queries'.
        """
        if head_dim_vo not in (None, head_dim_qk):
            raise NotImplementedError(f"head_dim_vo must equal head_dim_qk, {head_dim_qk}; got {head_dim_vo}")
        return self._make_plan(
            qo_indptr,
            paged_kv_indptr,
            paged_kv_indices,
            paged_kv_last_page_len,
            rows=None,
            num_qo_heads=num_qo_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim_qk,
            page_size=page_size,
            q_dtype=q_data_type,
            kv_dtype=kv_data_type,
            out_dtype=o_data_type,
            encoding=pos_encoding_mode,
            causal=causal,
            scale=sm_scale,
            window_left=window_left,
            soft_cap=logits_soft_cap,
        )

    @only_defaults(
        "lse_base lse_layout enable_pdl kv_cache_sf skip_softmax_threshold_scale_factor use_fp16_softmax "
        "uses_spcompress"
    )
    def run(
        self,
        q: Any,
        paged_kv_cache: Any,
        *args: Any,
        q_scale: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        out: Any = None,
        lse: Any = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Any = None,
        kv_cache_sf: Any = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Any:
        """Attend, as planned.

        An argument that is not listed below is refused unless it is at its default. So are further positional
        arguments.

        Args:
            q: The queries, `[T, Hq, D]`.
            paged_kv_cache: The paged cache. An fp8 one may be stored as uint8.
            q_scale: A scalar that multiplies the queries.
            k_scale: A scalar that multiplies the stored keys.
            v_scale: A scalar that multiplies the stored values.
            out: An array shaped like `q`, which gives only the output's dtype.
            lse: It cannot be filled in, so it is accepted only with `return_lse`.
            return_lse: Whether to return the LSE too.
            window_left: If it is given, it must be the plan's.
            sinks: A logit for each head, `[Hq]`, which joins the softmax and has no value.

        Returns:
            The output, shaped like the queries, or `(out, lse)` with a base-2 LSE of shape `[T, Hq]`.
        """
        return self._run(
            q,
            paged_kv_cache,
            *args,
            q_scale=q_scale,
            k_scale=k_scale,
            v_scale=v_scale,
            out=out,
            lse=lse,
            return_lse=return_lse,
            window_left=window_left,
            sinks=sinks,
        )
