"""`flashinfer.cascade`: the wrappers for requests that share prefixes, and the merges."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxattn.compat.flashinfer.merging import merge_state, merge_state_in_place, merge_states
from jaxattn.compat.flashinfer.paged_decode import BatchDecodeWithPagedKVCacheWrapper
from jaxattn.compat.flashinfer.paged_prefill import BatchPrefillWithPagedKVCacheWrapper
from jaxattn.compat.flashinfer.results import narrow
from jaxattn.compat.flashinfer.single import single_prefill_with_kv_cache
from jaxattn.compat.flashinfer.wrapper import Wrapper
from jaxattn.core import checks
from jaxattn.core.serialisation import exportable

__all__ = [
    "BatchDecodeWithSharedPrefixPagedKVCacheWrapper",
    "BatchPrefillWithSharedPrefixPagedKVCacheWrapper",
    "MultiLevelCascadeAttentionWrapper",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
]


class _Levels[W: Wrapper]:
    """A pytree of wrappers, one for each paged level. They give float32, so that only the merged result is rounded."""

    _levels: list[W]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_pytree_node(cls, lambda self: (self._levels, None), cls._unflatten)

    @classmethod
    def _unflatten(cls, _: None, levels: Sequence[W]) -> Self:
        wrapper = object.__new__(cls)
        wrapper._levels = list(levels)
        return wrapper

    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        """It is accepted and not needed."""

    def end_forward(self) -> None:
        """It is accepted and not needed."""


@exportable
class MultiLevelCascadeAttentionWrapper(_Levels[BatchPrefillWithPagedKVCacheWrapper]):
    """Attention over levels of paged keys, from the most widely shared to each request's own. It is a pytree.

    `begin_forward` is `plan`, and `forward` is `run`. The buffers are the prefill wrapper's, one for each level.

    Args:
        num_levels: The number of levels.
        kv_layout: The layout of the cache, `"NHD"` or `"HND"`.

    Examples:
        Two requests share page 0, and have pages 1 and 2 to themselves.

        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> q, kv = jnp.zeros((2, 2, 16), jnp.float16), jnp.ones((3, 2, 4, 1, 16), jnp.float16)
        >>> wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, None)
        >>> lists = [[0, 2], [0, 1, 2]], [[0, 1], [0, 1, 2]], [[0], [1, 2]], [[4], [1, 3]]
        >>> wrapper.plan(*lists, 2, 1, 16, 4).run(q, kv).shape
        (2, 2, 16)
    """

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Any,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Any = None,
        paged_kv_indptr_buf_arr: Any = None,
        paged_kv_indices_buf_arr: Any = None,
        paged_kv_last_page_len_buf_arr: Any = None,
    ) -> None:
        count = checks.static_int("num_levels", num_levels, minimum=1)
        buffers = [None] * count if paged_kv_indices_buf_arr is None else paged_kv_indices_buf_arr
        _check_levels(count, paged_kv_indices_buf_arr=buffers)
        self._levels = [
            BatchPrefillWithPagedKVCacheWrapper(None, kv_layout, use_cuda_graph, paged_kv_indices_buf=buffer)
            for buffer in buffers
        ]

    @property
    def is_cuda_graph_enabled(self) -> bool:
        """The constructor's `use_cuda_graph`."""
        return self._levels[0].is_cuda_graph_enabled

    def reset_workspace_buffer(self, float_workspace_buffer: Any, int_workspace_buffers: Any) -> None:
        """It is accepted and not needed, since there is no workspace."""

    def plan(
        self,
        qo_indptr_arr: Sequence[Any],
        paged_kv_indptr_arr: Sequence[Any],
        paged_kv_indices_arr: Sequence[Any],
        paged_kv_last_page_len: Sequence[Any],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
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
    ) -> Self:
        """Plan each level as the prefill wrapper does. This changes the wrapper, and returns it.

        As in FlashInfer, a window and `"ROPE_LLAMA"` count positions within each level, and not in the whole request.
        `"ALIBI"` is refused with more than one level.

        Args:
            qo_indptr_arr: For each level, the offsets of the queries of the groups that share keys.
            paged_kv_indptr_arr: For each level, the offsets of the groups' page lists.
            paged_kv_indices_arr: For each level, the page lists, end to end.
            paged_kv_last_page_len: For each level, how many tokens each group has in its last page.
            causal: Whether the last level is causal. The others never are.
        """
        lists = {
            "qo_indptr_arr": qo_indptr_arr,
            "paged_kv_indptr_arr": paged_kv_indptr_arr,
            "paged_kv_indices_arr": paged_kv_indices_arr,
            "paged_kv_last_page_len": paged_kv_last_page_len,
        }
        _check_levels(len(self._levels), **lists)
        if pos_encoding_mode == "ALIBI" and len(self._levels) > 1:
            raise NotImplementedError(
                "pos_encoding_mode='ALIBI' needs the distances within a whole request, not a level"
            )
        for level, starts, indptr, indices, last_page_len in zip(self._levels, *lists.values(), strict=True):
            level.plan(
                starts,
                indptr,
                indices,
                last_page_len,
                num_qo_heads,
                num_kv_heads,
                head_dim,
                page_size,
                causal=causal and level is self._levels[-1],
                pos_encoding_mode=pos_encoding_mode,
                sm_scale=sm_scale,
                window_left=window_left,
                logits_soft_cap=logits_soft_cap,
                rope_scale=rope_scale,
                rope_theta=rope_theta,
                q_data_type=q_data_type,
                kv_data_type=kv_data_type,
                o_data_type=jnp.float32,
            )
        return self

    def run(self, q: Any, paged_kv_cache: Any) -> jax.Array:
        """Attend, as planned.

        Args:
            q: The queries, `[T, Hq, D]`.
            paged_kv_cache: The paged cache, which holds every level.
        """
        state = self._levels[-1].run(q, paged_kv_cache, return_lse=True)
        for level in self._levels[:-1]:
            state = merge_state(*state, *level.run(q, paged_kv_cache, return_lse=True))
        return narrow(state[0], q.dtype)

    begin_forward = plan
    forward = run


def _check_levels(count: int, **lists: Sequence[Any]) -> None:
    for name, entries in lists.items():
        if len(entries) != count:
            raise ValueError(f"{name} must have an entry for each of the {count} levels, got {len(entries)}")


class _SharedPrefix[W: Wrapper](_Levels[W]):
    """One prefix that is not paged, and a level of each request's own pages."""

    def reset_workspace_buffer(self, float_workspace_buffer: Any, int_workspace_buffer: Any) -> None:
        """It is accepted and not needed, since there is no workspace."""

    def _with_prefix(self, own: tuple[Any, Any], q: Any, k: Any, v: Any, sm_scale: Any = None) -> jax.Array:
        layout = self._levels[0]._settings.layout
        out, lse = single_prefill_with_kv_cache(
            q, k, v, o_dtype=jnp.float32, kv_layout=layout, sm_scale=sm_scale, return_lse=True
        )
        return merge_state(out, lse, *own)[0].astype(q.dtype)


@exportable
class BatchDecodeWithSharedPrefixPagedKVCacheWrapper(_SharedPrefix[BatchDecodeWithPagedKVCacheWrapper]):
    """Decode for requests that all share one prefix. It is a pytree. As in FlashInfer, the queries are float16."""

    def __init__(self, float_workspace_buffer: Any, kv_layout: str = "NHD") -> None:
        self._levels = [BatchDecodeWithPagedKVCacheWrapper(None, kv_layout)]

    def begin_forward(
        self,
        unique_kv_indptr: Any,
        unique_kv_indices: Any,
        unique_kv_last_page_len: Any,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        data_type: Any = "float16",
    ) -> Self:
        """The decode wrapper's `plan`, for the pages after the prefix. `data_type` is the cache's dtype."""
        lists = unique_kv_indptr, unique_kv_indices, unique_kv_last_page_len
        sizes = num_qo_heads, num_kv_heads, head_dim, page_size
        self._levels[0].plan(*lists, *sizes, data_type=data_type, o_data_type=jnp.float32)
        return self

    def forward(self, q: Any, k_shared: Any, v_shared: Any, unique_kv_cache: Any) -> jax.Array:
        """Attend to the prefix, given as in `single_prefill_with_kv_cache`, and to each request's own pages."""
        return self._with_prefix(self._levels[0].run(q, unique_kv_cache, return_lse=True), q, k_shared, v_shared)


@exportable
class BatchPrefillWithSharedPrefixPagedKVCacheWrapper(_SharedPrefix[BatchPrefillWithPagedKVCacheWrapper]):
    """Prefill for requests that all share one prefix. It is a pytree. As in FlashInfer, all tensors are float16."""

    def __init__(self, float_workspace_buffer: Any, kv_layout: str = "NHD") -> None:
        self._levels = [BatchPrefillWithPagedKVCacheWrapper(None, kv_layout)]

    def begin_forward(
        self,
        qo_indptr: Any,
        paged_kv_indptr: Any,
        paged_kv_indices: Any,
        paged_kv_last_page_len: Any,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
    ) -> Self:
        """The prefill wrapper's `plan`, for the pages after the prefix."""
        lists = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        self._levels[0].plan(*lists, num_qo_heads, num_kv_heads, head_dim, page_size, o_data_type=jnp.float32)
        return self

    def forward(
        self,
        q: Any,
        k_shared: Any,
        v_shared: Any,
        unique_kv_cache: Any,
        causal: bool = False,
        use_fp16_qk_reduction: bool = False,
        sm_scale: Any = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> jax.Array:
        """Attend to the prefix and to each request's own pages. Nothing is rotated, here or in FlashInfer."""
        own = self._levels[0].forward_return_lse(q, unique_kv_cache, causal=causal, sm_scale=sm_scale)
        return self._with_prefix(own, q, k_shared, v_shared, sm_scale)
