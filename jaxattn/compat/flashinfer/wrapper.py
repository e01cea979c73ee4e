"""What FlashInfer's wrapper classes share."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxattn.backends.registry import BACKENDS
from jaxattn.cache.batch import Batch
from jaxattn.compat.common import output_dtype, wrap
from jaxattn.compat.flashinfer import nvfp4
from jaxattn.compat.flashinfer.keys import PagedKeys, with_token_axis
from jaxattn.compat.flashinfer.masks import CustomMask
from jaxattn.compat.flashinfer.plans import PageLists, PlannedTensors, WrapperPlan
from jaxattn.compat.flashinfer.results import check_lse, check_lse_form, in_lse_form
from jaxattn.compat.flashinfer.scoring import Keys, Scoring, attend_scored
from jaxattn.core import checks, rules
from jaxattn.core.metadata import check_batch

_FLASHINFER_BACKENDS = (
    "fa2",
    "fa3",
    "cudnn",
    "cutlass",
    "cutile",
    "trtllm-gen",
    "fmha_v2",
    "cute-dsl",
    "cute-dsl-prims",
    "cute-dsl-rubin",
    "specialized",
)


def parse_backend(backend: str) -> str:
    """FlashInfer's names choose among its own kernels, so here they leave the choice open."""
    if backend in _FLASHINFER_BACKENDS:
        return "auto"
    if backend not in ("auto", *BACKENDS):
        raise NotImplementedError(
            f"backend must be 'auto', one of jaxattn's, {tuple(BACKENDS)}, or one of FlashInfer's; got {backend!r}"
        )
    return backend


def is_sink_variant(jit_args: Any, jit_kwargs: Any) -> bool:
    """Whether these name FlashInfer's own variant with sinks. Any other variant is CUDA code that we cannot run."""
    if jit_args is None and jit_kwargs is None:
        return False
    if len(jit_args or ()) > 11:
        tensors, scalars, name = jit_args[7], jit_args[9], jit_args[11]
        if (name, *tensors, *scalars) == ("AttentionSink", "sink", "sm_scale"):
            return True
    raise NotImplementedError("jaxattn does not implement jit_args and jit_kwargs, but for the variant AttentionSink")


class WrapperSettings(NamedTuple):
    """What a wrapper's constructor fixes."""

    layout: str
    backend: str
    batch_invariant: bool
    use_cuda_graph: bool
    buffer_size: int | None  # of the page ids
    takes_sinks: bool  # as the first of `run`'s further positional arguments
    interleaves_scales: bool  # of NVFP4 values
    fixed: tuple[tuple[str, Any], ...] = ()  # arguments of `plan`, by name


class Wrapper:
    """A pytree. `plan` changes the wrapper, as FlashInfer's does, and returns it."""

    # SGLang reads these two. It fills the first, and gives it to `plan`.
    _paged_kv_indices_buf: Any = None
    _custom_mask_buf: None = None
    # The ragged wrapper's `run` has no argument for sinks. FlashInfer has its callers set this instead.
    _sinks: Any = None

    def __init__(
        self,
        layout: str,
        backend: str = "auto",
        *,
        batch_invariant: bool = False,
        use_cuda_graph: bool = False,
        indices_buffer: Any = None,
        takes_sinks: bool = False,
    ) -> None:
        rules.check_layout(layout, kv_axis=1)
        size = None if indices_buffer is None else len(indices_buffer)
        self._settings = WrapperSettings(
            layout=layout,
            backend=parse_backend(backend),
            batch_invariant=batch_invariant,
            use_cuda_graph=bool(use_cuda_graph),
            buffer_size=size,
            takes_sinks=takes_sinks,
            interleaves_scales=backend == "trtllm-gen",
        )
        self._paged_kv_indices_buf = indices_buffer
        self._plan: WrapperPlan | None = None
        self._captured = False

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[Any], WrapperSettings]:
        return [self._plan, self._sinks], self._settings

    @classmethod
    def _unflatten(cls, settings: Any, leaves: Sequence[Any]) -> Self:
        wrapper = object.__new__(cls)
        wrapper._settings = WrapperSettings(*settings)  # an exported function gives back a plain tuple
        wrapper._plan, wrapper._sinks = leaves
        wrapper._captured = False
        return wrapper

    @property
    def is_cuda_graph_enabled(self) -> bool:
        """The constructor's `use_cuda_graph`."""
        return self._settings.use_cuda_graph

    def reset_workspace_buffer(self, float_workspace_buffer: Any, int_workspace_buffer: Any) -> None:
        """It is accepted and not needed, since there is no workspace."""

    def workspace_size(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """The bytes of float and of int workspace that `plan` needs for these arguments, which are always 0."""
        return 0, 0

    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        """It is accepted and not needed, since it only compiles one of FlashInfer's kernels."""

    def end_forward(self) -> None:
        """It is accepted and not needed. Programs for older versions of FlashInfer call it after `forward`."""

    # The engines read these four, to compare a plan with a layer.

    @property
    def _causal(self) -> bool:
        return self._planned().scoring.causal

    @property
    def _window_left(self) -> int:
        return self._planned().scoring.window_left

    @property
    def _logits_soft_cap(self) -> float:
        return self._planned().scoring.logits_soft_cap or 0.0

    @property
    def _sm_scale(self) -> Any:
        return self._planned().scoring.sm_scale

    def _planned(self) -> WrapperPlan:
        if self._plan is None:
            raise ValueError("call plan before run")
        return self._plan

    def _set_plan(self, plan: WrapperPlan) -> Self:
        if self._captured:
            message = "a jitted function closed over this wrapper, and keeps its old plan; pass it as an argument"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        self._plan = plan
        return self

    def _plan_pages(
        self,
        query_starts: Any,
        pages: PageLists,
        tensors: PlannedTensors,
        scoring: Scoring,
        *,
        batch_invariant: bool = False,
        rows: int | None = None,
        masks: tuple[Any, Any] = (None, None),
    ) -> Self:
        page_size = checks.static_int("page_size", tensors.page_size, minimum=1)
        batch = pages.batch(query_starts, page_size, self._settings.buffer_size)
        copies = scoring.pos_encoding_mode == "ROPE_LLAMA" or tensors.is_nvfp4
        max_keys = pages.max_keys(batch, page_size) if copies else None
        mask = self._parse_mask(masks, batch.query_start_loc, batch.seq_lens)
        return self._set_plan(WrapperPlan(batch, tensors, scoring, batch_invariant, rows, max_keys, mask))

    def _parse_mask(self, masks: tuple[Any, Any], query_starts: Any, key_lens: Any) -> CustomMask | None:
        """`masks` are `custom_mask` and `packed_custom_mask`. For a CUDA graph, the engines pass a whole buffer."""
        return CustomMask.parse(*masks, query_starts, key_lens, padded=self._settings.use_cuda_graph)

    def _note_capture(self, *operands: Any) -> None:
        if checks.is_traced(operands) and not checks.is_traced(self._planned().requests):
            self._captured = True

    def _rescore(self, pos_encoding_mode: str, **options: Any) -> None:
        """What `forward` is given, or defaults to, replaces the plan's options, for later calls of `run` too.

        The encoding is the exception, since FlashInfer compiles it into the kernel that `plan` chooses.
        """
        plan = self._planned()
        if pos_encoding_mode not in ("NONE", plan.scoring.pos_encoding_mode):
            planned = plan.scoring.pos_encoding_mode
            raise ValueError(f"pos_encoding_mode is {pos_encoding_mode!r}, but the plan's is {planned!r}")
        self._plan = dataclasses.replace(plan, scoring=dataclasses.replace(plan.scoring, **options))

    def _paged_keys(
        self,
        q: Any,
        data: Any,
        k_scale: Any,
        v_scale: Any,
        kv_cache_sf: Any,
        window_left: int | None = None,
        batch: Batch | None = None,
    ) -> Keys:
        """Check the arguments of `run` against the plan. `batch` takes the place of the plan's."""
        plan, layout = self._planned(), self._settings.layout
        batch = plan.requests if batch is None else batch
        if window_left not in (None, plan.scoring.window_left):
            raise ValueError(f"window_left is {window_left}, but the plan's is {plan.scoring.window_left}")
        plan.tensors.check_kv_dtype(data, kv_cache_sf)
        left, _ = plan.scoring.window
        is_known = not checks.is_traced(batch, q, data)
        if kv_cache_sf is not None:
            interleaved = self._settings.interleaves_scales or plan.tensors.v_sf_swizzled
            halves = nvfp4.parse_pages(data, kv_cache_sf, layout, interleaved=interleaved)
            num_pages, page_size, heads, head_bytes = halves[0][0].shape
            plan.tensors.check(q, heads, 2 * head_bytes, 2 * halves[1][0].shape[3], page_size)
            if is_known:
                arrays = map(np.asarray, (batch.query_start_loc, batch.seq_lens, batch.block_table))
                check_batch(*arrays, num_pages=num_pages, page_size=page_size, num_tokens=len(q), left=left)
            return nvfp4.gather(halves, batch, plan.max_keys, q.dtype, k_scale, v_scale)
        cache = wrap(with_token_axis(data, layout), layout, plan.tensors.kv_dtype, k_scale, v_scale)
        plan.tensors.check(q, cache.num_kv_heads, cache.head_dim, cache.v_head_dim, cache.page_size)
        if is_known:
            batch.validate(cache, num_tokens=len(q), sliding_window=None if left is None else left + 1)
        return PagedKeys(cache, batch, plan.max_keys)

    def _attend(
        self,
        q: Any,
        keys: Keys,
        *args: Any,
        q_scale: Any = None,
        sinks: Any = None,
        out: Any,
        lse: Any,
        return_lse: bool,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        default_dtype: Any = None,
        **changes: Any,
    ) -> Any:
        """`changes` are to the plan's `Scoring`, for this call alone."""
        plan, settings = self._planned(), self._settings
        check_lse(lse, return_lse)
        check_lse_form(lse_base, lse_layout)
        head_scales = args
        if settings.takes_sinks and args:
            if len(args) > 2 or sinks is not None:
                raise TypeError("after the keys, run takes the sinks, once, and then sm_scale")
            sinks, head_scales = args[0], ()
            if len(args) == 2:
                changes["sm_scale"] = args[1]
        elif len(args) not in (0, 3):
            raise NotImplementedError(
                f"after the keys, run takes by position only scale_q, scale_k and scale_v, got {len(args)} arguments"
            )
        self._note_capture(q, keys)
        dtype = output_dtype(q, plan.tensors.v_head_dim, out, plan.tensors.out_dtype)
        result = attend_scored(
            q,
            keys,
            dataclasses.replace(plan.scoring, **changes),
            mask=plan.mask,
            head_scales=head_scales,
            q_scale=q_scale,
            sinks=sinks,
            out_dtype=default_dtype if dtype is None else dtype,
            return_lse=return_lse,
            batch_invariant=settings.batch_invariant or plan.batch_invariant,
            backend=settings.backend,
        )
        return in_lse_form(result, lse_base, lse_layout)
