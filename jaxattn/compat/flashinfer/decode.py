"""FlashInfer's wrappers for requests that all have the same number of new tokens."""

from typing import Any, Self

import numpy as np

from jaxattn.compat.common import only_defaults
from jaxattn.compat.flashinfer.wrapper import Wrapper
from jaxattn.core import checks
from jaxattn.core.serialisation import exportable

# What the decode wrapper's `plan` takes by position, after `page_size`.
_DECODE_POSITIONAL = (
    "pos_encoding_mode window_left logits_soft_cap q_data_type kv_data_type o_data_type data_type sm_scale rope_scale "
    "rope_theta non_blocking block_tables seq_lens fixed_split_size disable_split_kv q_len_per_req"
)


@exportable
class BatchDecodeWithPagedKVCacheWrapper(Wrapper):
    """Causal attention for requests with equally many new tokens. It is a pytree: pass it to `jax.jit`.

    `float_workspace_buffer`, `use_cuda_graph`, `use_tensor_cores`, `paged_kv_indptr_buffer` and
    `paged_kv_last_page_len_buffer` are accepted and unused. `jit_args` and `jit_kwargs` are refused.

    Args:
        kv_layout: The layout of the cache, `"NHD"` or `"HND"`.
        paged_kv_indices_buffer: If it is given, its length is the width of every plan's block table, which fixes the
            shapes.
        backend: `"auto"` or one of jaxattn's backends. FlashInfer's names are refused.
        batch_invariant: Whether a request's bits must not depend on the rest of its batch.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> q, kv = jnp.zeros((1, 2, 16), jnp.float16), jnp.ones((1, 2, 4, 1, 16), jnp.float16)
        >>> wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(None)
        >>> wrapper.plan([0, 1], [0], [3], 2, 1, 16, 4).run(q, kv).shape
        (1, 2, 16)
    """

    @only_defaults("jit_args jit_kwargs")
    def __init__(
        self,
        float_workspace_buffer: Any,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Any = None,
        paged_kv_indices_buffer: Any = None,
        paged_kv_last_page_len_buffer: Any = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(kv_layout, backend, batch_invariant, paged_kv_indices_buffer)

    def plan(
        self,
        indptr: Any,
        indices: Any,
        last_page_len: Any,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        *deprecated_positional_args: Any,
        **kwargs: Any,
    ) -> Self:
        """Describe the batch for the calls of `run` that follow. This changes the wrapper, and returns it.

        Args:
            indptr: The offsets of the requests' page lists, `[B + 1]`.
            indices: The page lists, end to end.
            last_page_len: How many tokens each request has in its last page, `[B]`.
            num_qo_heads: The number of query heads, `Hq`.
            num_kv_heads: The number of KV heads, `Hkv`.
            head_dim: The head size, `D`.
            page_size: The number of tokens in a page, `P`.
            *deprecated_positional_args: The options by position, in FlashInfer's order, from `pos_encoding_mode`.
            **kwargs: `q_len_per_req` is each request's number of new tokens, by default 1. `pos_encoding_mode`,
                `window_left`, `logits_soft_cap`, `sm_scale`, `q_data_type`, `kv_data_type` and `o_data_type` are as in
                the prefill wrapper's `plan`. `data_type` stands in for a `q_data_type` or `kv_data_type` that is None.
                FlashInfer's other options are refused unless they are at their defaults.
        """
        names = _DECODE_POSITIONAL.split()
        if len(deprecated_positional_args) > len(names):
            raise TypeError(f"plan takes at most {len(names)} positional arguments after page_size")
        named = dict(zip(names, deprecated_positional_args, strict=False))
        return self._plan_impl(
            indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size, **named, **kwargs
        )

    @only_defaults(
        "window_right rope_scale rope_theta non_blocking block_tables seq_lens fixed_split_size disable_split_kv "
        "is_causal use_token_head_sf v_sf_swizzled has_sinks"
    )
    def _plan_impl(
        self,
        indptr: Any,
        indices: Any,
        last_page_len: Any,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        *,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        window_right: int = 0,
        logits_soft_cap: float | None = None,
        q_data_type: Any = "float16",
        kv_data_type: Any = None,
        o_data_type: Any = None,
        data_type: Any = None,
        sm_scale: Any = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Any = None,
        seq_lens: Any = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        is_causal: bool | None = None,
        use_token_head_sf: bool = False,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> Self:
        starts = np.arange(len(last_page_len) + 1) * checks.static_int("q_len_per_req", q_len_per_req, minimum=1)
        return self._make_plan(
            starts,
            indptr,
            indices,
            last_page_len,
            rows=int(starts[-1]),
            num_qo_heads=num_qo_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            page_size=page_size,
            q_dtype=data_type if q_data_type is None else q_data_type,
            kv_dtype=data_type if kv_data_type is None else kv_data_type,
            out_dtype=o_data_type,
            encoding=pos_encoding_mode,
            causal=True,
            scale=sm_scale,
            window_left=window_left,
            soft_cap=logits_soft_cap,
        )

    @only_defaults("enable_pdl q_len_per_req skip_softmax_threshold_scale_factor kv_cache_sf")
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
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Any = None,
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: Any = None,
    ) -> Any:
        """Attend, as planned.

        An argument that is not listed below is refused unless it is at its default. So are further positional
        arguments.

        Args:
            q: The queries, `[T, Hq, D]`, where `T` is `B` times the plan's `q_len_per_req`.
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


@exportable
class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The decode wrapper, with the same block-table width in every plan, so that planning again compiles nothing.

    `workspace_buffer`, `indptr_buffer`, `last_page_len_buffer` and `use_tensor_cores` are accepted and unused.

    Args:
        indices_buffer: Its length is the width of the block table.
        kv_layout: The layout of the cache, `"NHD"` or `"HND"`.
    """

    def __init__(
        self,
        workspace_buffer: Any,
        indptr_buffer: Any,
        indices_buffer: Any,
        last_page_len_buffer: Any,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        super().__init__(
            workspace_buffer,
            kv_layout,
            use_cuda_graph=True,
            use_tensor_cores=use_tensor_cores,
            paged_kv_indptr_buffer=indptr_buffer,
            paged_kv_indices_buffer=indices_buffer,
            paged_kv_last_page_len_buffer=last_page_len_buffer,
        )
