"""FlashInfer's wrapper classes. A plan here is only a `Batch` and some options."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.attention.calls import paged_attention
from jaxattn.backends.selection import BACKENDS
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.compat.common import distance, only_defaults, output_dtype, parse_dtype, query_scale, wrap
from jaxattn.core import checks, fp8
from jaxattn.core.options import static_field
from jaxattn.core.pool import axis_names
from jaxattn.core.serialisation import exportable

# What the decode wrapper's `plan` takes by position, after `page_size`.
_DECODE_POSITIONAL = (
    "pos_encoding_mode window_left logits_soft_cap q_data_type kv_data_type o_data_type data_type sm_scale rope_scale "
    "rope_theta non_blocking block_tables seq_lens fixed_split_size disable_split_kv q_len_per_req"
)


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Plan:
    batch: Batch
    scale: Any
    rows: int | None = static_field()  # of q, where the plan fixes them
    sizes: tuple[int, int, int, int] = static_field()  # query heads, KV heads, head size, page size
    dtypes: tuple[np.dtype, np.dtype, np.dtype | None] = static_field()  # of q, the cache and the output
    causal: bool = static_field()
    alibi: bool = static_field()
    window_left: int = static_field()
    soft_cap: float | None = static_field()


class _Wrapper:
    """A pytree. `plan` changes the wrapper, as FlashInfer's does, and returns it."""

    def __init__(self, layout: str, backend: str, batch_invariant: bool, indices_buffer: Any) -> None:
        axis_names(layout, 1, False)
        if backend not in ("auto", *BACKENDS):
            raise NotImplementedError(f"backend must be 'auto' or one of jaxattn's, {BACKENDS}; got {backend!r}")
        self._settings = layout, backend, batch_invariant, None if indices_buffer is None else len(indices_buffer)
        self._plan: _Plan | None = None
        self._captured = False

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, lambda self: ([self._plan], self._settings), cls._unflatten)

    @classmethod
    def _unflatten(cls, settings: Any, leaves: Sequence[Any]) -> Self:
        wrapper = object.__new__(cls)
        wrapper._settings, (wrapper._plan,), wrapper._captured = settings, leaves, False
        return wrapper

    def _make_plan(
        self, starts: Any, csr: tuple[Any, Any, Any], sizes: Any, dtypes: Any, encoding: str, **options: Any
    ) -> Self:
        if encoding not in ("NONE", "ALIBI"):
            raise NotImplementedError(f"pos_encoding_mode must be 'NONE' or 'ALIBI', got {encoding!r}; rotate q and k")
        if encoding == "ALIBI" and (options["soft_cap"] or not options["causal"]):
            raise NotImplementedError("FlashInfer's ALIBI is reproduced only when causal and without a soft cap")
        if self._captured:
            message = "a jitted function closed over this wrapper, and keeps its old plan; pass it as an argument"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        width = self._settings[3]
        if width is None and not checks.is_traced(csr):  # a few widths, so a few compilations
            width = 1 << (int(np.diff(np.asarray(csr[0])).max(initial=1)) - 1).bit_length()
        q_dtype = parse_dtype("q_data_type", dtypes[0])
        kv_dtype, out_dtype = (None if x is None else parse_dtype("each data type", x) for x in dtypes[1:])
        batch = Batch.from_csr(starts, *csr, sizes[3], max_pages=width)
        known = q_dtype, q_dtype if kv_dtype is None else kv_dtype, out_dtype
        self._plan = _Plan(batch, sizes=sizes, dtypes=known, alibi=encoding == "ALIBI", **options)
        return self

    def _run(
        self, q: Any, data: Any, args: Any, scales: Any, out: Any, lse: Any, window_left: Any, **options: Any
    ) -> Any:
        plan, (layout, backend, batch_invariant, _) = self._plan, self._settings
        if plan is None:
            raise ValueError("call plan before run")
        if args:
            raise NotImplementedError("jaxattn does not implement custom variants, so run takes no more positionals")
        if window_left not in (None, plan.window_left):
            raise ValueError(f"window_left is {window_left}, but the plan's is {plan.window_left}")
        if plan.alibi and options["sinks"] is not None:
            raise NotImplementedError("FlashInfer's ALIBI is not reproduced together with sinks")
        check_lse(lse, options["return_lse"])
        cache = wrap(data, layout, plan.dtypes[1], *scales[1:])
        found = (*q.shape[1:2], cache.num_kv_heads, cache.head_dim, cache.page_size)
        if (found, q.dtype) != (plan.sizes, plan.dtypes[0]):
            raise ValueError(
                f"the plan has (heads, KV heads, head size, page size) {plan.sizes} and q_data_type {plan.dtypes[0]}, "
                f"but the arguments have {found} and {q.dtype}"
            )
        if plan.rows not in (None, len(q)):
            raise ValueError(f"q must have the plan's B * q_len_per_req = {plan.rows} rows, got {len(q)}")
        left = distance("window_left", plan.window_left)
        if not checks.is_traced(plan.batch):
            self._captured |= checks.is_traced(q, data)
            if not checks.is_traced(q, data):
                plan.batch.validate(cache, num_tokens=len(q), sliding_window=None if left is None else left + 1)
        return attend(
            q,
            cache,
            plan.batch,
            causal=plan.causal,
            scale=plan.scale,
            window=(left, None),
            soft_cap=plan.soft_cap,
            alibi_slopes=_standard_slopes(plan.sizes[0]) if plan.alibi else None,
            q_scale=query_scale(q, scales[0]),
            out_dtype=output_dtype(q, out, plan.dtypes[2]),
            batch_invariant=batch_invariant,
            backend=backend,
            **options,
        )


@exportable
class BatchPrefillWithPagedKVCacheWrapper(_Wrapper):
    """The workspace is not used. Of the CUDA-graph buffers, only the length of the indices' is: it fixes the shapes."""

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
        if head_dim_vo not in (None, head_dim_qk):
            raise NotImplementedError(f"head_dim_vo must equal head_dim_qk, {head_dim_qk}; got {head_dim_vo}")
        csr = paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        sizes, dtypes = (num_qo_heads, num_kv_heads, head_dim_qk, page_size), (q_data_type, kv_data_type, o_data_type)
        options = {"scale": sm_scale, "causal": causal, "window_left": window_left, "soft_cap": logits_soft_cap}
        return self._make_plan(qo_indptr, csr, sizes, dtypes, pos_encoding_mode, rows=None, **options)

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
        scales = q_scale, k_scale, v_scale
        return in_base_2(
            self._run(q, paged_kv_cache, args, scales, out, lse, window_left, sinks=sinks, return_lse=return_lse)
        )


@exportable
class BatchDecodeWithPagedKVCacheWrapper(_Wrapper):
    """Tensor cores are used whatever `use_tensor_cores` says. The buffers are treated as in the prefill wrapper."""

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
        q_dtype, kv_dtype = (data_type if x is None else x for x in (q_data_type, kv_data_type))
        sizes, dtypes = (num_qo_heads, num_kv_heads, head_dim, page_size), (q_dtype, kv_dtype, o_data_type)
        options = {"scale": sm_scale, "causal": True, "window_left": window_left, "soft_cap": logits_soft_cap}
        csr = indptr, indices, last_page_len
        return self._make_plan(starts, csr, sizes, dtypes, pos_encoding_mode, rows=int(starts[-1]), **options)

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
        scales = q_scale, k_scale, v_scale
        return in_base_2(
            self._run(q, paged_kv_cache, args, scales, out, lse, window_left, sinks=sinks, return_lse=return_lse)
        )


@exportable
class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """Every plan has the same shapes, so one compilation serves them all."""

    def __init__(
        self,
        workspace_buffer: Any,
        indptr_buffer: Any,
        indices_buffer: Any,
        last_page_len_buffer: Any,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)


def attend(q: Any, cache: KVCache, batch: Batch, *, out_dtype: np.dtype | None, **options: Any) -> Any:
    """`paged_attention` with FlashInfer's outputs, which have q's dtype by default, and so may be fp8."""
    dtype = q.dtype if out_dtype is None else out_dtype
    if dtype not in fp8.FORMATS:
        return paged_attention(q, cache, batch, out_dtype=out_dtype, **options)
    return_lse = options.pop("return_lse")
    out, lse = paged_attention(q, cache, batch, out_dtype=jnp.float32, return_lse=True, **options)
    out = fp8.encode(out, jnp.float32(1), dtype).view(dtype)
    return (out, lse) if return_lse else out


def in_base_2(result: Any) -> Any:
    return (result[0], result[1] * jnp.float32(math.log2(math.e))) if isinstance(result, tuple) else result


def check_lse(lse: Any, return_lse: bool) -> None:
    if lse is not None and not return_lse:
        raise ValueError("a JAX array cannot be filled in, so lse needs return_lse=True, which returns its new value")


def _standard_slopes(heads: int) -> np.ndarray:
    n = 1 << heads.bit_length() - 1
    return 2.0 ** np.concatenate([-8 * np.arange(1, n + 1) / n, -4 * (2 * np.arange(heads - n) + 1) / n])
