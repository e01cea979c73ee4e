"""FlashInfer's wrapper for requests with any number of new tokens."""

import functools
from typing import Any, Self

import jax.numpy as jnp

from jaxattn.compat.common import only_defaults
from jaxattn.compat.flashinfer.plans import PageLists, PlannedTensors, check_restates, wants_invariance
from jaxattn.compat.flashinfer.scoring import Scoring
from jaxattn.compat.flashinfer.wrapper import Wrapper, is_sink_variant
from jaxattn.core import checks
from jaxattn.core.serialisation import exportable


@exportable
class BatchPrefillWithPagedKVCacheWrapper(Wrapper):
    """Attention for requests with any number of new tokens. It is a pytree, so pass it to `jax.jit` as an argument.

    `begin_forward` is `plan`, and `run_return_lse` is `run` with `return_lse`. `forward` and `forward_return_lse` first
    replace the plan's `causal`, window, scale, cap and rotary constants by their own arguments, those left at their
    defaults too. The plan's `pos_encoding_mode` stays.

    `variant_owns_mask` is refused. The other buffers and `max_total_num_rows` are accepted and not needed.

    Args:
        kv_layout: The layout of the cache, `"NHD"` or `"HND"`.
        use_cuda_graph: It sets `is_cuda_graph_enabled`, and lets a custom mask be longer than its requests need.
        paged_kv_indices_buf: If it is given, its length is the width of every plan's block table, which fixes the
            shapes. A table is padded to at most `2 ** 22` entries, and beyond that grows by powers of two.
        backend: `"auto"` or one of jaxattn's backends. FlashInfer's names, such as `"fa2"`, mean `"auto"`.
        jit_args: Only FlashInfer's variant `"AttentionSink"`, which is known by its name and its arguments' names.
        jit_kwargs: They are not needed for that variant.
        batch_invariant: Whether a request's bits must not depend on the rest of its batch.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> q, kv = jnp.zeros((3, 2, 16), jnp.float16), jnp.ones((1, 2, 4, 1, 16), jnp.float16)
        >>> wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(None)
        >>> wrapper.plan([0, 3], [0, 1], [0], [3], 2, 1, 16, 4, causal=True).run(q, kv).shape
        (3, 2, 16)
    """

    @only_defaults("variant_owns_mask")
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
        super().__init__(
            kv_layout,
            backend,
            batch_invariant=batch_invariant,
            use_cuda_graph=use_cuda_graph,
            indices_buffer=paged_kv_indices_buf,
            takes_sinks=is_sink_variant(jit_args, jit_kwargs),
        )

    @only_defaults("prefix_len_ptr token_pos_in_items_ptr token_pos_in_items_len max_item_len_ptr use_token_head_sf")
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

        `use_fp16_qk_reduction`, `non_blocking`, `max_token_per_sequence`, `max_sequence_kv`, `uniform_q_len` and
        `has_sinks` are accepted and not needed. Any other argument that is not listed below is refused unless it is at
        its default.

        Args:
            qo_indptr: The offsets of the requests' queries, `[B + 1]`.
            paged_kv_indptr: The offsets of the requests' page lists, `[B + 1]`.
            paged_kv_indices: The page lists, end to end. Entries that no list holds are ignored.
            paged_kv_last_page_len: How many tokens each request has in its last page, `[B]`.
            num_qo_heads: The number of query heads, `Hq`.
            num_kv_heads: The number of KV heads, `Hkv`.
            head_dim_qk: The head size, `D`.
            page_size: The number of tokens in a page, `P`.
            head_dim_vo: The values' head size, `Dv`, if it is another. The cache is then a pair.
            custom_mask: Flat booleans, true for visible: each request's `[Lq, Lk]` in turn. They take the place of
                `causal`, but `window_left` still applies.
            packed_custom_mask: The same as uint8, lowest bit first, where each request starts a new byte. If it is
                given, `custom_mask` is not read.
            causal: Whether a token sees only the keys up to its own.
            pos_encoding_mode: `"NONE"`; `"ALIBI"`, without a soft cap or sinks; or `"ROPE_LLAMA"`, which rotates the
                queries and a copy of the batch's keys in every call.
            sm_scale: The scalar that multiplies the scores. The default is `D ** -0.5`.
            window_left: How many keys before its own position a token sees, or -1 for all.
            logits_soft_cap: Scores become `cap * tanh(score / cap)`. None or 0 is off.
            rope_scale: What `"ROPE_LLAMA"` divides positions by. The default is 1.
            rope_theta: The base of its frequencies. The default is 10,000.
            q_data_type: The queries' dtype, as a JAX or Torch dtype or its name.
            kv_data_type: The cache's dtype, by default the queries'.
            o_data_type: The output's dtype, by default the queries'.
            seq_lens: Each request's number of keys, `[B]`, in place of what the page lists give.
            seq_lens_q: If it is given, it must agree with `qo_indptr`.
            block_tables: Each request's pages, `[B, max_pages]`, in place of the page lists.
            fixed_split_size: Any size above 0 means `batch_invariant`.
            disable_split_kv: It means `batch_invariant` too.
            v_sf_swizzled: Whether the scales of NVFP4 values are interleaved, as `backend="trtllm-gen"` implies.
        """
        starts = checks.indices("qo_indptr", qo_indptr, 1)
        check_restates("seq_lens_q", seq_lens_q, "qo_indptr", jnp.diff(starts))
        pages = PageLists(paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, seq_lens, block_tables)
        tensors = PlannedTensors.parse(
            num_qo_heads,
            num_kv_heads,
            head_dim_qk,
            page_size,
            head_dim_vo=head_dim_vo,
            q_data_type=q_data_type,
            kv_data_type=kv_data_type,
            o_data_type=o_data_type,
            v_sf_swizzled=v_sf_swizzled,
        )
        scoring = Scoring(
            sm_scale=sm_scale,
            causal=causal,
            window_left=window_left,
            logits_soft_cap=logits_soft_cap,
            pos_encoding_mode=pos_encoding_mode,
            rope_scale=rope_scale,
            rope_theta=rope_theta,
        )
        invariant = wants_invariance(fixed_split_size, disable_split_kv)
        masks = custom_mask, packed_custom_mask
        return self._plan_pages(starts, pages, tensors, scoring, batch_invariant=invariant, masks=masks)

    @only_defaults("uses_spcompress")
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

        `enable_pdl`, `use_fp16_softmax` and `skip_softmax_threshold_scale_factor` are accepted and not needed: no key
        is skipped. `uses_spcompress` is refused.

        Args:
            q: The queries, `[T, Hq, D]`.
            paged_kv_cache: The paged cache. An fp8 one may be stored as uint8.
            *args: Nothing, or factors on q, k and v: `[Hq]`, `[Hkv]` and `[Hkv]`, or one number each.
            q_scale: A scalar that multiplies the queries.
            k_scale: A scalar that multiplies the stored keys.
            v_scale: A scalar that multiplies the stored values.
            out: An array shaped like the output, which gives only its dtype.
            lse: It cannot be filled in, so it is accepted only with `return_lse`.
            return_lse: Whether to return the LSE too.
            lse_base: `"log2"` or `"ln"`.
            lse_layout: `"NH"` for an LSE of shape `[T, Hq]`, or `"HN"` for `[Hq, T]`.
            window_left: If it is given, it must be the plan's.
            sinks: A logit for each head, `[Hq]`, which joins the softmax and has no value.
            kv_cache_sf: The scales of an NVFP4 cache, whose `kv_data_type` is uint8 and whose last axis is `D / 2`.
                They are e4m3 or its bytes, shaped like the cache, with a last axis of `D / 16`.

        Returns:
            The output, `[T, Hq, Dv]`, or `(out, lse)`.
        """
        return self._attend(
            q,
            self._paged_keys(q, paged_kv_cache, k_scale, v_scale, kv_cache_sf, window_left),
            *args,
            q_scale=q_scale,
            sinks=sinks,
            out=out,
            lse=lse,
            return_lse=return_lse,
            lse_base=lse_base,
            lse_layout=lse_layout,
        )

    def _forward(
        self,
        return_lse: bool,
        q: Any,
        paged_kv_cache: Any,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: Any = None,
        v_scale: Any = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: Any = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        self._rescore(
            sm_scale=sm_scale,
            causal=causal,
            window_left=window_left,
            logits_soft_cap=logits_soft_cap,
            pos_encoding_mode=pos_encoding_mode,
            rope_scale=rope_scale,
            rope_theta=rope_theta,
        )
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)
    forward = functools.partialmethod(_forward, False)
    forward_return_lse = functools.partialmethod(_forward, True)
