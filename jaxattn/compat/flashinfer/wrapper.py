"""What FlashInfer's wrapper classes share. A plan here is only a `Batch` and some options."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxattn.backends.registry import BACKENDS
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.compat.common import distance, output_dtype, parse_dtype, query_scale, wrap
from jaxattn.compat.flashinfer.results import attend, check_lse, in_base_2
from jaxattn.core import checks, rules
from jaxattn.core.pytrees import static_field
from jaxattn.core.serialisation import exportable


class WrapperSettings(NamedTuple):
    """What a wrapper's constructor fixes."""

    layout: str
    backend: str
    batch_invariant: bool
    max_pages: int | None  # the width of every plan's block table


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WrapperPlan:
    batch: Batch
    scale: Any
    rows: int | None = static_field()  # of q, where the plan fixes them
    num_qo_heads: int = static_field()
    num_kv_heads: int = static_field()
    head_dim: int = static_field()
    page_size: int = static_field()
    q_dtype: np.dtype = static_field()
    kv_dtype: np.dtype = static_field()
    out_dtype: np.dtype | None = static_field()
    causal: bool = static_field()
    alibi: bool = static_field()
    window_left: int = static_field()
    soft_cap: float | None = static_field()

    def check(self, q: Any, cache: KVCache) -> None:
        planned = self.num_qo_heads, self.num_kv_heads, self.head_dim, self.page_size
        found = (*q.shape[1:2], cache.num_kv_heads, cache.head_dim, cache.page_size)
        if found != planned or q.dtype != self.q_dtype:
            raise ValueError(
                f"the plan has (heads, KV heads, head size, page size) {planned} and q_data_type {self.q_dtype}, "
                f"but the arguments have {found} and {q.dtype}"
            )
        if self.rows not in (None, len(q)):
            raise ValueError(f"q must have the plan's B * q_len_per_req = {self.rows} rows, got {len(q)}")


class Wrapper:
    """A pytree. `plan` changes the wrapper, as FlashInfer's does, and returns it."""

    def __init__(self, layout: str, backend: str, batch_invariant: bool, indices_buffer: Any) -> None:
        rules.check_layout(layout, kv_axis=1)
        if backend not in ("auto", *BACKENDS):
            raise NotImplementedError(f"backend must be 'auto' or one of jaxattn's, {tuple(BACKENDS)}; got {backend!r}")
        max_pages = None if indices_buffer is None else len(indices_buffer)
        self._settings = WrapperSettings(layout, backend, batch_invariant, max_pages)
        self._plan: WrapperPlan | None = None
        self._captured = False

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, lambda self: ([self._plan], self._settings), cls._unflatten)

    @classmethod
    def _unflatten(cls, settings: Any, leaves: Sequence[Any]) -> Self:
        wrapper = object.__new__(cls)
        wrapper._settings = WrapperSettings(*settings)  # an exported function gives back a plain tuple
        (wrapper._plan,) = leaves
        wrapper._captured = False
        return wrapper

    def _make_plan(
        self,
        starts: Any,
        indptr: Any,
        indices: Any,
        last_page_len: Any,
        *,
        rows: int | None,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        q_dtype: Any,
        kv_dtype: Any,
        out_dtype: Any,
        encoding: str,
        causal: bool,
        scale: Any,
        window_left: int,
        soft_cap: float | None,
    ) -> Self:
        if encoding not in ("NONE", "ALIBI"):
            raise NotImplementedError(f"pos_encoding_mode must be 'NONE' or 'ALIBI', got {encoding!r}; rotate q and k")
        if encoding == "ALIBI" and (soft_cap or not causal):
            raise NotImplementedError("FlashInfer's ALIBI is reproduced only when causal and without a soft cap")
        if self._captured:
            message = "a jitted function closed over this wrapper, and keeps its old plan; pass it as an argument"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        width = self._settings.max_pages
        if width is None and not checks.is_traced(indptr, indices, last_page_len):
            longest = int(np.diff(np.asarray(indptr)).max(initial=1))
            width = 1 << (longest - 1).bit_length()  # a few widths, so a few compilations
        q_dtype = parse_dtype("q_data_type", q_dtype)
        kv_dtype = q_dtype if kv_dtype is None else parse_dtype("each data type", kv_dtype)
        out_dtype = None if out_dtype is None else parse_dtype("each data type", out_dtype)
        self._plan = WrapperPlan(
            batch=Batch.from_csr(starts, indptr, indices, last_page_len, page_size, max_pages=width),
            scale=scale,
            rows=rows,
            num_qo_heads=num_qo_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            page_size=page_size,
            q_dtype=q_dtype,
            kv_dtype=kv_dtype,
            out_dtype=out_dtype,
            causal=causal,
            alibi=encoding == "ALIBI",
            window_left=window_left,
            soft_cap=soft_cap,
        )
        return self

    def _run(
        self,
        q: Any,
        data: Any,
        *args: Any,
        q_scale: Any,
        k_scale: Any,
        v_scale: Any,
        out: Any,
        lse: Any,
        return_lse: bool,
        window_left: int | None,
        sinks: Any,
    ) -> Any:
        plan, settings = self._plan, self._settings
        if plan is None:
            raise ValueError("call plan before run")
        if args:
            raise NotImplementedError("jaxattn does not implement custom variants, so run takes no more positionals")
        if window_left not in (None, plan.window_left):
            raise ValueError(f"window_left is {window_left}, but the plan's is {plan.window_left}")
        if plan.alibi and sinks is not None:
            raise NotImplementedError("FlashInfer's ALIBI is not reproduced together with sinks")
        check_lse(lse, return_lse)
        cache = wrap(data, settings.layout, plan.kv_dtype, k_scale, v_scale)
        plan.check(q, cache)
        left = distance("window_left", plan.window_left)
        if not checks.is_traced(plan.batch):
            if checks.is_traced(q, data):
                self._captured = True
            else:
                plan.batch.validate(cache, num_tokens=len(q), sliding_window=None if left is None else left + 1)
        result = attend(
            q,
            cache,
            plan.batch,
            causal=plan.causal,
            scale=plan.scale,
            window=(left, None),
            soft_cap=plan.soft_cap,
            alibi_slopes=_standard_slopes(plan.num_qo_heads) if plan.alibi else None,
            sinks=sinks,
            q_scale=query_scale(q, q_scale),
            out_dtype=output_dtype(q, out, plan.out_dtype),
            return_lse=return_lse,
            batch_invariant=settings.batch_invariant,
            backend=settings.backend,
        )
        return in_base_2(result)


def _standard_slopes(heads: int) -> np.ndarray:
    n = 1 << (heads.bit_length() - 1)
    return 2.0 ** np.concatenate([-8 * np.arange(1, n + 1) / n, -4 * (2 * np.arange(heads - n) + 1) / n])
