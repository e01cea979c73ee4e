"""`flashinfer.decode`, with the calls that replay a decode step."""

from typing import Any

from jaxattn.compat.flashinfer.cudnn import cudnn_batch_decode_with_kv_cache
from jaxattn.compat.flashinfer.paged_decode import BatchDecodeWithPagedKVCacheWrapper
from jaxattn.compat.flashinfer.single import single_decode_with_kv_cache
from jaxattn.compat.flashinfer.trtllm import trtllm_batch_decode_with_kv_cache
from jaxattn.compat.flashinfer.trtllm_mla import trtllm_batch_decode_with_kv_cache_mla
from jaxattn.compat.flashinfer.xqa_decode import xqa_batch_decode_with_kv_cache
from jaxattn.core.serialisation import exportable

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "cudnn_batch_decode_with_kv_cache",
    "fast_decode_plan",
    "single_decode_with_kv_cache",
    "trtllm_batch_decode_with_kv_cache",
    "trtllm_batch_decode_with_kv_cache_mla",
    "xqa_batch_decode_with_kv_cache",
]


@exportable
class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The decode wrapper, with the same block-table width in every plan, so that planning again compiles nothing.

    `workspace_buffer`, `indptr_buffer`, `last_page_len_buffer` and `use_tensor_cores` are accepted and unused.

    Args:
        indices_buffer: Its length is the width of the block table, up to `2 ** 22` entries in all.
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


def fast_decode_plan[W: BatchDecodeWithPagedKVCacheWrapper](
    self: W,
    indptr: Any,
    indices: Any,
    last_page_len: Any,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    q_data_type: Any = None,
    kv_data_type: Any = None,
    data_type: Any = None,
    sm_scale: Any = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: Any = None,
) -> W:
    """The decode wrapper's `plan`, but the dtypes that are not given, and the output's, stay those of its last plan.

    The batch is read from the arguments, never from the buffers that the wrapper was made with.

    Args:
        self: The wrapper, which is changed and returned.
        global_override_indptr_cpu: The host's copy of `indptr`. It is accepted and not needed.
    """
    q_data_type = data_type if q_data_type is None else q_data_type
    kv_data_type = data_type if kv_data_type is None else kv_data_type
    o_data_type, v_sf_swizzled = None, False
    if self._plan is not None:
        last = self._plan.tensors
        q_data_type = last.q_dtype if q_data_type is None else q_data_type
        kv_data_type = last.kv_dtype if kv_data_type is None else kv_data_type
        o_data_type, v_sf_swizzled = last.out_dtype, last.v_sf_swizzled
    # Not `plan` or `begin_forward`, which the engines replace by this function.
    return self._plan_impl(
        indptr,
        indices,
        last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim,
        page_size,
        pos_encoding_mode=pos_encoding_mode,
        window_left=window_left,
        logits_soft_cap=logits_soft_cap,
        q_data_type="float16" if q_data_type is None else q_data_type,
        kv_data_type=kv_data_type,
        o_data_type=o_data_type,
        sm_scale=sm_scale,
        rope_scale=rope_scale,
        rope_theta=rope_theta,
        fixed_split_size=fixed_split_size,
        disable_split_kv=disable_split_kv,
        q_len_per_req=q_len_per_req,
        v_sf_swizzled=v_sf_swizzled,
    )
