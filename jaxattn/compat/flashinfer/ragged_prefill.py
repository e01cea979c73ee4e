"""FlashInfer's wrapper for keys that are not paged."""

import functools
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxattn.compat.common import only_defaults
from jaxattn.compat.flashinfer import nvfp4
from jaxattn.compat.flashinfer.keys import RaggedKeys
from jaxattn.compat.flashinfer.plans import PlannedTensors, WrapperPlan, check_restates, wants_invariance
from jaxattn.compat.flashinfer.scoring import Scoring
from jaxattn.compat.flashinfer.wrapper import Wrapper, is_sink_variant
from jaxattn.core import checks, fp8
from jaxattn.core.metadata import check_offsets
from jaxattn.core.serialisation import exportable


@exportable
class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    """The prefill wrapper, for keys and values that lie end to end. What is not described here is as it is there.

    As in FlashInfer, sinks are given by setting the attribute `_sinks`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> q, kv = jnp.zeros((3, 2, 16), jnp.float16), jnp.ones((5, 1, 16), jnp.float16)
        >>> wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(None)
        >>> wrapper.plan([0, 2, 3], [0, 4, 5], 2, 1, 16, causal=True).run(q, kv, kv).shape
        (3, 2, 16)
    """

    @only_defaults("variant_owns_mask")
    def __init__(
        self,
        float_workspace_buffer: Any,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Any = None,
        kv_indptr_buf: Any = None,
        custom_mask_buf: Any = None,
        mask_indptr_buf: Any = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
        variant_owns_mask: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        takes_sinks = is_sink_variant(jit_args, jit_kwargs)
        super().__init__(
            kv_layout, backend, batch_invariant=batch_invariant, use_cuda_graph=use_cuda_graph, takes_sinks=takes_sinks
        )

    @only_defaults("prefix_len_ptr token_pos_in_items_ptr token_pos_in_items_len max_item_len_ptr use_token_head_sf")
    def plan(
        self,
        qo_indptr: Any,
        kv_indptr: Any,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Any = None,
        packed_custom_mask: Any = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: Any = None,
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
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Any = None,
        seq_lens_q: Any = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: Any = None,
        o_indptr: Any = None,
        qo_indptr_cpu: Any = None,
        kv_indptr_cpu: Any = None,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        has_sinks: bool | None = None,
    ) -> Self:
        """Describe the batch for the calls of `run` that follow. This changes the wrapper, and returns it.

        `seq_lens`, `seq_lens_q`, `v_indptr` and `o_indptr` must agree with the offsets. `qo_indptr_cpu` and
        `kv_indptr_cpu` are accepted and not needed.

        Args:
            qo_indptr: The offsets of the requests' queries, `[B + 1]`.
            kv_indptr: The offsets of their keys and values, `[B + 1]`.
            o_data_type: The output's dtype, by default the queries', or bfloat16 for fp8 queries.
        """
        starts, key_starts = checks.indices("qo_indptr", qo_indptr, 1), checks.indices("kv_indptr", kv_indptr, 1)
        if starts.shape != key_starts.shape or not starts.size:
            shapes = f"{starts.shape} and {key_starts.shape}"
            raise ValueError(f"qo_indptr and kv_indptr must both have shape [B + 1], got {shapes}")
        check_restates("seq_lens", seq_lens, "kv_indptr", jnp.diff(key_starts))
        check_restates("seq_lens_q", seq_lens_q, "qo_indptr", jnp.diff(starts))
        check_restates("v_indptr", v_indptr, "kv_indptr", key_starts)
        check_restates("o_indptr", o_indptr, "qo_indptr", starts)
        dtypes = {"q_data_type": q_data_type, "kv_data_type": kv_data_type, "o_data_type": o_data_type}
        tensors = PlannedTensors.parse(num_qo_heads, num_kv_heads, head_dim_qk, None, head_dim_vo=head_dim_vo, **dtypes)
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
        mask = self._parse_mask((custom_mask, packed_custom_mask), starts, jnp.diff(key_starts))
        return self._set_plan(WrapperPlan((starts, key_starts), tensors, scoring, invariant, mask=mask))

    @only_defaults("o_scale")
    def run(
        self,
        q: Any,
        k: Any,
        v: Any,
        *args: Any,
        q_scale: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        o_scale: float | None = None,
        out: Any = None,
        lse: Any = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        kv_cache_sf: Any = None,
    ) -> Any:
        """Attend, as planned.

        `o_scale` is refused, since some of FlashInfer's kernels multiply by it, some divide and some ignore it.

        Args:
            q: The queries, `[T, Hq, D]`.
            k: The keys, `[total_keys, Hkv, D]`, or in the `"HND"` layout `[Hkv, total_keys, D]`.
            v: The values, shaped like the keys but for their head size, `Dv`.
            kv_cache_sf: For NVFP4, a pair: the scales of `k` and those of `v`.

        Returns:
            The output, `[T, Hq, Dv]`, or `(out, lse)`.
        """
        plan = self._planned()
        kv_dtype, (starts, key_starts) = plan.tensors.kv_dtype, plan.requests
        plan.tensors.check_kv_dtype((k, v), kv_cache_sf)
        if kv_cache_sf is not None:
            k, v = nvfp4.decode_ragged(k, v, kv_cache_sf, q.dtype)
        elif kv_dtype in fp8.FORMATS:
            k, v = (x.view(kv_dtype) if x.dtype == np.uint8 else x for x in (k, v))
        keys = RaggedKeys.parse(k, v, self._settings.layout, starts, key_starts, k_scale, v_scale)
        plan.tensors.check(q, keys.num_kv_heads, keys.k.shape[2], keys.v.shape[2], None)
        if not checks.is_traced(starts, key_starts):
            check_offsets("qo_indptr", np.asarray(starts), len(q))
            check_offsets("kv_indptr", np.asarray(key_starts), len(keys.k))
        return self._attend(
            q,
            keys,
            *args,
            q_scale=q_scale,
            sinks=self._sinks,
            out=out,
            lse=lse,
            return_lse=return_lse,
            lse_base=lse_base,
            lse_layout=lse_layout,
            default_dtype=jnp.dtype(jnp.bfloat16) if q.dtype in fp8.FORMATS else None,
        )

    def _forward(
        self,
        return_lse: bool,
        q: Any,
        k: Any,
        v: Any,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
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
        return self.run(q, k, v, return_lse=return_lse)

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)
    forward = functools.partialmethod(_forward, False)
    forward_return_lse = functools.partialmethod(_forward, True)
