"""`flashinfer.attention`: the wrappers with sinks, with ranges, and for mixed batches."""

from typing import Any, Self

from jaxattn.compat.common import only_defaults
from jaxattn.compat.flashinfer.paged_decode import BatchDecodeWithPagedKVCacheWrapper
from jaxattn.compat.flashinfer.paged_prefill import BatchPrefillWithPagedKVCacheWrapper
from jaxattn.compat.flashinfer.plans import PageLists, PlannedTensors
from jaxattn.compat.flashinfer.ranges_prefill import BatchPrefillWithCausalBidirectionalRangesWrapper
from jaxattn.compat.flashinfer.scoring import Scoring
from jaxattn.compat.flashinfer.wrapper import Wrapper
from jaxattn.core.serialisation import exportable

__all__ = [
    "BatchAttention",
    "BatchAttentionWithAttentionSinkWrapper",
    "BatchDecodeWithAttentionSinkWrapper",
    "BatchPrefillWithCausalBidirectionalRangesWrapper",
]


@exportable
class BatchAttentionWithAttentionSinkWrapper(BatchPrefillWithPagedKVCacheWrapper):
    """The prefill wrapper, called as `run(q, paged_kv_cache, sinks, sm_scale)`. Without `sm_scale`, the plan's holds.

    The constructor's dtypes, head sizes and `window_left` only choose the kernel that FlashInfer compiles. Here, as
    there, `plan` must be given them too. `pos_encoding_mode` is refused.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> q, kv = jnp.zeros((1, 2, 16), jnp.float16), jnp.ones((1, 2, 4, 1, 16), jnp.float16)
        >>> wrapper = flashinfer.BatchAttentionWithAttentionSinkWrapper(None)
        >>> float(wrapper.plan([0, 1], [0, 1], [0], [3], 2, 1, 16, 4).run(q, kv, jnp.zeros(2), 0.25)[0, 0, 0])
        0.75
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
        custom_mask_buf: Any = None,
        mask_indptr_buf: Any = None,
        backend: str = "auto",
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        q_data_type: Any = "bfloat16",
        kv_data_type: Any = "bfloat16",
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        window_left: int = -1,
    ) -> None:
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            paged_kv_indices_buf=paged_kv_indices_buf,
            backend=backend,
        )
        self._settings = self._settings._replace(takes_sinks=True)


@exportable
class BatchDecodeWithAttentionSinkWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The same for the decode wrapper, to whose constructor `kwargs` go."""

    def __init__(
        self,
        float_workspace_buffer: Any,
        kv_layout: str = "NHD",
        backend: str = "auto",
        q_data_type: Any = "bfloat16",
        kv_data_type: Any = "bfloat16",
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        window_left: int = -1,
        **kwargs: Any,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, backend=backend, **kwargs)
        self._settings = self._settings._replace(takes_sinks=True)


@exportable
class BatchAttention(Wrapper):
    """Attention for any mix of prefill and decode. What is not described here is as in the prefill wrapper.

    Args:
        kv_layout: The layout of the cache, `"NHD"` or `"HND"`.
        device: It is accepted and not needed: a call runs where its arrays are.
    """

    def __init__(self, kv_layout: str = "NHD", device: Any = "cuda") -> None:
        super().__init__(kv_layout)

    @only_defaults("use_profiler")
    def plan(
        self,
        qo_indptr: Any,
        kv_indptr: Any,
        kv_indices: Any,
        kv_len_arr: Any,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int,
        page_size: int,
        causal: bool = False,
        sm_scale: Any = None,
        logits_soft_cap: float | None = None,
        q_data_type: Any = "bfloat16",
        kv_data_type: Any = "bfloat16",
        use_profiler: bool = False,
    ) -> Self:
        """Describe the batch for the calls of `run` that follow. This changes the wrapper, and returns it.

        Args:
            qo_indptr: The offsets of the requests' queries, `[B + 1]`.
            kv_indptr: The offsets of the requests' page lists, `[B + 1]`.
            kv_indices: The page lists, end to end.
            kv_len_arr: Each request's number of keys, `[B]`.
        """
        pages = PageLists.of_lengths(kv_indptr, kv_indices, kv_len_arr)
        tensors = PlannedTensors.parse(
            num_qo_heads,
            num_kv_heads,
            head_dim_qk,
            page_size,
            head_dim_vo=head_dim_vo,
            q_data_type=q_data_type,
            kv_data_type=kv_data_type,
        )
        scoring = Scoring(sm_scale=sm_scale, causal=causal, logits_soft_cap=logits_soft_cap)
        return self._plan_pages(qo_indptr, pages, tensors, scoring)

    @only_defaults("profiler_buffer")
    def run(
        self,
        q: Any,
        kv_cache: Any,
        out: Any = None,
        lse: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        logits_soft_cap: float = 0.0,
        profiler_buffer: Any = None,
        kv_cache_sf: Any = None,
    ) -> Any:
        """Attend, as planned.

        Args:
            q: The queries, `[T, Hq, D]`.
            kv_cache: The paged cache.
            logits_soft_cap: If it is above 0, it takes the place of the plan's in this call.

        Returns:
            `(out, lse)`, with a base-2 LSE of shape `[T, Hq]`.
        """
        keys = self._paged_keys(q, kv_cache, k_scale, v_scale, kv_cache_sf)
        changes: dict[str, Any] = {"logits_soft_cap": logits_soft_cap} if logits_soft_cap else {}
        return self._attend(q, keys, out=out, lse=lse, return_lse=True, **changes)
