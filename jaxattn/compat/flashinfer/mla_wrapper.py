"""FlashInfer's wrapper for multi-head latent attention."""

from typing import Any, Self

from jaxattn.cache.batch import Batch
from jaxattn.compat.common import check_among, only_defaults, output_dtype, parse_dtype
from jaxattn.compat.flashinfer.mla_attend import at_least_16_bits, attend_mla, check_sizes, factor, with_rope_factor
from jaxattn.compat.flashinfer.mla_inputs import check_scales, parse_operand
from jaxattn.compat.flashinfer.mla_plans import MLAPlan, MLAPlanMetadata
from jaxattn.compat.flashinfer.plans import PlannedTensors
from jaxattn.compat.flashinfer.results import check_lse, in_base_2
from jaxattn.compat.flashinfer.scoring import Scoring
from jaxattn.compat.flashinfer.wrapper import Wrapper
from jaxattn.core import checks, fp8, rules
from jaxattn.core.pool import CACHE_DTYPES, QUERY_DTYPES
from jaxattn.core.serialisation import exportable

_MLA_BACKENDS = ("autotune", "xqa", "cute-dsl-monolithic", "cute-dsl-modular", "cute-dsl-rubin-mtp")
_REQUIRED = "num_heads head_dim_ckv head_dim_kpe page_size causal sm_scale q_data_type kv_data_type"
_MODES = {
    "query_layout": (None, "packed", "split"),
    "kv_cache_layout": (None, "packed", "split"),
    "lse_mode": ("none", "base2", "basee"),
    "output_scale": ("none", "per-tensor"),
    "scale_mode": ("default", "kv-per-tensor", "bmm-scalar", "bmm-tensor"),
}
# An argument of `plan`, its value, and an argument that `run` must then be given.
_PROMISES = (
    ("use_sinks", True, "sinks"),
    ("output_scale", "per-tensor", "o_scale"),
    ("scale_mode", "kv-per-tensor", "ckv_scale"),
    ("scale_mode", "bmm-scalar", "bmm1_scale"),
    ("scale_mode", "bmm-tensor", "bmm1_scale"),
)


@exportable
class BatchMLAPagedAttentionWrapper(Wrapper):
    """Absorbed latent attention, for any mix of prefill and decode. It is a pytree: pass it to `jax.jit`.

    The buffers and `fp8q_backend` are accepted and not needed.

    Args:
        use_cuda_graph: It only sets `is_cuda_graph_enabled`.
        kv_indices: As the prefill wrapper's `paged_kv_indices_buf`, its length fixes the shapes.
        backend: `"auto"` or one of jaxattn's backends. FlashInfer's names, such as `"fa2"`, mean `"auto"`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn.compat.flashinfer import mla
        >>> q, kv = jnp.zeros((1, 16, 576), jnp.float16), jnp.ones((1, 4, 576), jnp.float16)
        >>> sizes = {"num_heads": 16, "head_dim_ckv": 512, "head_dim_kpe": 64, "page_size": 4}
        >>> wrapper = mla.BatchMLAPagedAttentionWrapper(None).plan(
        ...     metadata=mla.MLAPlanMetadata.dense([0, 1], [[0]], [3]), causal=True, sm_scale=192**-0.5,
        ...     q_data_type="float16", kv_data_type="float16", **sizes)
        >>> wrapper.run(query=q, kv_cache=kv).shape
        (1, 16, 512)
    """

    def __init__(
        self,
        float_workspace_buffer: Any,
        use_cuda_graph: bool = False,
        qo_indptr: Any = None,
        kv_indptr: Any = None,
        kv_indices: Any = None,
        kv_len_arr: Any = None,
        backend: str = "auto",
        fp8q_backend: str = "auto",
    ) -> None:
        check_among("fp8q_backend", fp8q_backend, ("auto", "specialized", "dequant"))
        backend = "auto" if backend in _MLA_BACKENDS else backend
        super().__init__("NHD", backend, use_cuda_graph=use_cuda_graph, indices_buffer=kv_indices)

    @only_defaults("use_profiler")
    def plan(
        self,
        qo_indptr: Any = None,
        kv_indptr: Any = None,
        kv_indices: Any = None,
        kv_len_arr: Any = None,
        num_heads: Any = None,
        head_dim_ckv: Any = None,
        head_dim_kpe: Any = None,
        page_size: Any = None,
        causal: Any = None,
        sm_scale: Any = None,
        q_data_type: Any = None,
        kv_data_type: Any = None,
        use_profiler: bool = False,
        *,
        metadata: MLAPlanMetadata | None = None,
        cum_seq_lens_q: Any = None,
        block_tables: Any = None,
        seq_lens: Any = None,
        max_q_len: int | None = None,
        query_layout: str | None = None,
        kv_cache_layout: str | None = None,
        lse_mode: str = "none",
        output_dtype: Any = None,
        output_scale: str = "none",
        scale_mode: str = "default",
        skip_softmax: bool = False,
        enable_pdl: bool | None = None,
        use_sinks: bool = False,
    ) -> Self:
        """Describe the batch for the calls of `run` that follow. This changes the wrapper, and returns it.

        The arguments from `num_heads` to `kv_data_type` are required. `query_layout`, `kv_cache_layout`,
        `skip_softmax` and `enable_pdl` are accepted and not needed. `use_profiler` is refused.

        Args:
            metadata: The batch. Its fields, from `qo_indptr` to `max_q_len`, may be given in its place.
            num_heads: The number of query heads, `Hq`.
            head_dim_ckv: The size of a latent, `C`.
            head_dim_kpe: The size of a rotary key, `R`.
            page_size: The number of tokens in a page, `P`.
            causal: Whether a token sees only the keys up to its own.
            sm_scale: The scalar that multiplies the scores.
            q_data_type: The queries' dtype, as a JAX or Torch dtype or its name.
            kv_data_type: The cache's dtype.
            lse_mode: With `"base2"` or `"basee"`, `run` refuses to return an LSE in the other base.
            output_dtype: The output's dtype, by default the queries', or bfloat16 for fp8 queries.
            output_scale: With `"per-tensor"`, `run` requires `o_scale`.
            scale_mode: With `"kv-per-tensor"`, `run` requires `ckv_scale`, and with `"bmm-..."`, `bmm1_scale`.
            use_sinks: Whether `run` requires `sinks`.
        """
        given = dict(locals())
        if missing := [name for name in _REQUIRED.split() if given[name] is None]:
            raise TypeError(f"plan is missing {', '.join(missing)}")
        for name, allowed in _MODES.items():
            check_among(name, given[name], allowed)
        flat = qo_indptr, kv_indptr, kv_indices, kv_len_arr, cum_seq_lens_q, block_tables, seq_lens, max_q_len
        if metadata is None:
            metadata = MLAPlanMetadata(*flat)
        elif any(value is not None for value in flat):
            raise ValueError("give metadata or its fields, such as qo_indptr, but not both")
        checks.instance("metadata", metadata, MLAPlanMetadata)
        check_sizes("head_dim_ckv", head_dim_ckv, "head_dim_kpe", head_dim_kpe)
        page_size = checks.static_int("page_size", page_size, minimum=1)
        tensors = PlannedTensors(
            num_qo_heads=checks.static_int("num_heads", num_heads, minimum=1),
            num_kv_heads=1,
            head_dim=head_dim_ckv + head_dim_kpe,
            page_size=page_size,
            q_dtype=checks.dtype_among("q_data_type", parse_dtype("q_data_type", q_data_type), QUERY_DTYPES),
            kv_dtype=checks.dtype_among("kv_data_type", parse_dtype("kv_data_type", kv_data_type), CACHE_DTYPES),
            out_dtype=None if output_dtype is None else parse_dtype("output_dtype", output_dtype),
            v_sf_swizzled=False,
            v_head_dim=head_dim_ckv,
        )
        sm_scale = checks.floats("sm_scale", sm_scale, [()])
        plan = MLAPlan(
            metadata._batch(page_size, self._settings.buffer_size),
            tensors,
            Scoring(sm_scale=sm_scale, causal=rules.flag("causal", causal), logits_soft_cap=None),
            batch_invariant=False,
            lse_mode=lse_mode,
            promised=tuple((needed, name) for name, value, needed in _PROMISES if given[name] == value),
        )
        return self._set_plan(plan)

    @only_defaults("profiler_buffer ckv_scale_arr")
    def run(
        self,
        q_nope: Any = None,
        q_pe: Any = None,
        ckv_cache: Any = None,
        kpe_cache: Any = None,
        out: Any = None,
        lse: Any = None,
        return_lse: bool = False,
        profiler_buffer: Any = None,
        kv_len: Any = None,
        page_table: Any = None,
        return_lse_base_on_e: bool = False,
        o_scale: Any = None,
        *,
        query: Any = None,
        kv_cache: Any = None,
        ckv_scale: Any = None,
        ckv_scale_arr: Any = None,
        kpe_scale: Any = None,
        q_scale: Any = None,
        sinks: Any = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        bmm1_scale: Any = None,
        bmm2_scale: Any = None,
    ) -> Any:
        """Attend, as planned.

        `skip_softmax_threshold_scale_factor` is accepted and not needed: no key is skipped. `profiler_buffer` and
        `ckv_scale_arr` are refused.

        Args:
            query: `[T, Hq, C + R]`, or the pair `(q_nope, q_pe)`.
            kv_cache: `[pages, P, C + R]`, or the pair `(ckv_cache, kpe_cache)`. An fp8 one may be stored as uint8.
            q_nope: `[T, Hq, C]`, after its product with the keys' up-projection. It and `q_pe` replace `query`.
            q_pe: `[T, Hq, R]`.
            ckv_cache: The latents, `[pages, P, C]`. It and `kpe_cache` replace `kv_cache`.
            kpe_cache: The rotary keys, `[pages, P, R]`.
            out: An array shaped like the output, which gives only its dtype.
            lse: It cannot be filled in, so it is accepted only with `return_lse`.
            return_lse: Whether to return the LSE too.
            kv_len: Each request's number of keys, `[B]`, in place of the plan's.
            page_table: Each request's pages, `[B, max_pages]`, in place of the plan's.
            return_lse_base_on_e: Whether the LSE is a natural logarithm, and not one in base 2.
            o_scale: A scalar that an fp8 output is divided by.
            ckv_scale: A scalar that multiplies the stored latents of an fp8 cache. 16-bit queries need it.
            kpe_scale: The same for the rotary keys. Its ratio to `ckv_scale` is multiplied into `q_pe`, which rounds.
            q_scale: A scalar that multiplies the queries.
            sinks: A logit for each head, `[Hq]`, which joins the softmax and has no value.
            bmm1_scale: The whole scale of the scores, in place of `sm_scale` and `ckv_scale`.
            bmm2_scale: The scalar that multiplies the stored values. It comes with `bmm1_scale`.

        Returns:
            The output, `[T, Hq, C]`, or `(out, lse)` with an LSE of shape `[T, Hq]`.
        """
        given, plan = dict(locals()), self._planned()
        assert isinstance(plan, MLAPlan)
        plan.check_run(given)
        check_lse(lse, return_lse)
        tensors, latent_dim = plan.tensors, plan.tensors.v_head_dim
        queries = parse_operand(given, ("query", "q_nope", "q_pe"), tensors, "T, Hq")
        data = parse_operand(given, ("kv_cache", "ckv_cache", "kpe_cache"), tensors, "pages, P")
        if not isinstance(queries, tuple):
            queries = queries[..., :latent_dim], queries[..., latent_dim:]
        check_scales(given, tensors)
        dtype = output_dtype(queries[0], latent_dim, out, tensors.out_dtype)
        dtype = at_least_16_bits(tensors.q_dtype) if dtype is None else dtype
        if o_scale is not None and dtype not in fp8.FORMATS:
            raise ValueError(f"o_scale is for an fp8 output, which out or output_dtype must ask for; got {dtype}")
        planned: Batch = plan.requests
        batch = Batch(
            planned.query_start_loc,
            planned.seq_lens if kv_len is None else checks.indices("kv_len", kv_len, 1),
            planned.block_table if page_table is None else checks.indices("page_table", page_table, 2),
        )
        self._note_capture(queries, data)

        stored, divisor = factor("ckv_scale", ckv_scale), 1.0
        if ckv_scale is not kpe_scale:
            queries, divisor = with_rope_factor(queries, factor("kpe_scale", kpe_scale) / stored)
        scale = plan.scoring.sm_scale if bmm1_scale is None else checks.floats("bmm1_scale", bmm1_scale, [()])
        result = attend_mla(
            queries,
            data,
            batch,
            kv_dtype=tensors.kv_dtype,
            score_scale=scale * stored * divisor * factor("q_scale", q_scale),
            value_scale=stored * factor("bmm2_scale", bmm2_scale) / factor("o_scale", o_scale),
            causal=plan.scoring.causal,
            sinks=sinks,
            out_dtype=dtype,
            return_lse=return_lse,
            backend=self._settings.backend,
        )
        return result if rules.flag("return_lse_base_on_e", return_lse_base_on_e) else in_base_2(result)
