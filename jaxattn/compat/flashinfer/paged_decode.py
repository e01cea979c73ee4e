"""FlashInfer's wrapper for requests that all have the same number of new tokens."""

import functools
from typing import Any, Self

import numpy as np

from jaxattn.cache.batch import Batch
from jaxattn.compat.common import only_defaults
from jaxattn.compat.flashinfer.plans import PageLists, PlannedTensors, wants_invariance
from jaxattn.compat.flashinfer.scoring import Scoring
from jaxattn.compat.flashinfer.wrapper import Wrapper, is_sink_variant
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

    It has `begin_forward`, `run_return_lse`, `forward` and `forward_return_lse`, as the prefill wrapper does.
    `use_tensor_cores` and the buffers that are not listed below are accepted and not needed.

    Args:
        kv_layout: The layout of the cache, `"NHD"` or `"HND"`.
        use_cuda_graph: It only sets `is_cuda_graph_enabled`.
        paged_kv_indices_buffer: As the prefill wrapper's `paged_kv_indices_buf`, it fixes the shapes.
        backend: `"auto"` or one of jaxattn's backends. FlashInfer's names, such as `"fa2"`, mean `"auto"`.
        jit_args: As in the prefill wrapper.
        jit_kwargs: The same.
        batch_invariant: Whether a request's bits must not depend on the rest of its batch.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat import flashinfer
        >>> q, kv = jnp.zeros((1, 2, 16), jnp.float16), jnp.ones((1, 2, 4, 1, 16), jnp.float16)
        >>> wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(None)
        >>> wrapper.plan([0, 1], [0], [3], 2, 1, 16, 4).run(q, kv).shape
        (1, 2, 16)
    """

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
        super().__init__(
            kv_layout,
            backend,
            batch_invariant=batch_invariant,
            use_cuda_graph=use_cuda_graph,
            indices_buffer=paged_kv_indices_buffer,
            takes_sinks=is_sink_variant(jit_args, jit_kwargs),
        )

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
            **kwargs: `q_len_per_req` is each request's number of new tokens, by default 1. With `is_causal=False` each
                of them sees them all. `window_right` lets it see that many after its own, or all if it is -1.
                `data_type` stands in for a `q_data_type` or `kv_data_type` that is None. The other options are as in
                the prefill wrapper's `plan`.
        """
        names = _DECODE_POSITIONAL.split()
        if len(deprecated_positional_args) > len(names):
            raise TypeError(f"plan takes at most {len(names)} positional arguments after page_size")
        named = dict(zip(names, deprecated_positional_args, strict=False))
        return self._plan_impl(
            indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size, **named, **kwargs
        )

    @only_defaults("use_token_head_sf")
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
        starts = _uniform_starts(len(last_page_len), q_len_per_req)
        tensors = PlannedTensors.parse(
            num_qo_heads,
            num_kv_heads,
            head_dim,
            page_size,
            q_data_type=data_type if q_data_type is None else q_data_type,
            kv_data_type=data_type if kv_data_type is None else kv_data_type,
            o_data_type=o_data_type,
            v_sf_swizzled=v_sf_swizzled,
        )
        # A request's only new token is its last, so it sees every key whatever the mask.
        causal = q_len_per_req == 1 or (window_right == 0 and (is_causal is None or bool(is_causal)))
        scoring = Scoring(
            sm_scale=sm_scale,
            causal=causal,
            window_left=window_left,
            window_right=window_right or -1,
            logits_soft_cap=logits_soft_cap,
            pos_encoding_mode=pos_encoding_mode,
            rope_scale=rope_scale,
            rope_theta=rope_theta,
        )
        pages = PageLists(indptr, indices, last_page_len, seq_lens, block_tables)
        invariant = wants_invariance(fixed_split_size, disable_split_kv)
        return self._plan_pages(starts, pages, tensors, scoring, batch_invariant=invariant, rows=int(starts[-1]))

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

        `enable_pdl` and `skip_softmax_threshold_scale_factor` are accepted and not needed: no key is skipped.

        Args:
            q: The queries, `[T, Hq, D]`, where `T` is `B` times the plan's `q_len_per_req`.
            paged_kv_cache: The paged cache. An fp8 one may be stored as uint8.
            *args: Nothing, or factors on q, k and v: `[Hq]`, `[Hkv]` and `[Hkv]`, or one number each.
            q_scale: A scalar that multiplies the queries.
            k_scale: A scalar that multiplies the stored keys.
            v_scale: A scalar that multiplies the stored values.
            out: An array shaped like `q`, which gives only the output's dtype.
            lse: It cannot be filled in, so it is accepted only with `return_lse`.
            return_lse: Whether to return the LSE too.
            window_left: If it is given, it must be the plan's.
            sinks: A logit for each head, `[Hq]`, which joins the softmax and has no value.
            q_len_per_req: If it is given, it takes the place of the plan's in this call.
            kv_cache_sf: The scales of an NVFP4 cache, whose `kv_data_type` is uint8 and whose last axis is `D / 2`.
                They are e4m3 or its bytes, shaped like the cache, with a last axis of `D / 16`.

        Returns:
            The output, shaped like the queries, or `(out, lse)` with a base-2 LSE of shape `[T, Hq]`.
        """
        batch, rows = self._planned().requests, self._planned().rows
        if q_len_per_req is not None:
            starts = _uniform_starts(batch.num_requests, q_len_per_req)
            batch, rows = Batch(starts, batch.seq_lens, batch.block_table), starts[-1]
        if len(q) != rows:
            raise ValueError(f"q must have B * q_len_per_req = {rows} rows, got {len(q)}")
        keys = self._paged_keys(q, paged_kv_cache, k_scale, v_scale, kv_cache_sf, window_left, batch)
        return self._attend(q, keys, *args, q_scale=q_scale, sinks=sinks, out=out, lse=lse, return_lse=return_lse)

    def _forward(
        self,
        return_lse: bool,
        q: Any,
        paged_kv_cache: Any,
        pos_encoding_mode: str = "NONE",
        q_scale: Any = None,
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
            window_left=window_left,
            logits_soft_cap=logits_soft_cap,
            pos_encoding_mode=pos_encoding_mode,
            rope_scale=rope_scale,
            rope_theta=rope_theta,
        )
        return self.run(q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    begin_forward = plan
    run_return_lse = functools.partialmethod(run, return_lse=True)
    forward = functools.partialmethod(_forward, False)
    forward_return_lse = functools.partialmethod(_forward, True)


def _uniform_starts(num_requests: int, q_len_per_req: int) -> np.ndarray:
    return np.arange(num_requests + 1) * checks.static_int("q_len_per_req", q_len_per_req, minimum=1)
