"""Our calls in FlashInfer's terms, and its results in ours. Nothing here needs FlashInfer or a GPU."""

import dataclasses
import math
from typing import Any, NoReturn

import numpy as np
import torch

from jaxattn.core.rules import INT32_MAX
from jaxattn.torch_backend import probes
from jaxattn.torch_backend.entry_points import EntryPoint
from jaxattn.torch_backend.kept import KeptBatch
from jaxattn.torch_backend.problem import TorchProblem
from jaxattn.torch_common import dtypes
from jaxattn.torch_common.pages import TorchPages, as_bits

PREFILL = EntryPoint("flashinfer", "BatchPrefillWithPagedKVCacheWrapper")
DECODE = EntryPoint("flashinfer", "BatchDecodeWithPagedKVCacheWrapper")
TRTLLM_CONTEXT = EntryPoint("flashinfer.prefill", "trtllm_batch_context_with_kv_cache")
TRTLLM_DECODE = EntryPoint("flashinfer.decode", "trtllm_batch_decode_with_kv_cache")
APPEND = EntryPoint("flashinfer", "append_paged_kv_cache")
MERGE = EntryPoint("flashinfer", "merge_state")

_HALVES = (torch.bfloat16, torch.float16)
_HEAD_SIZES = (64, 128, 256)
_FA2_ONLY = ((512, 512), (192, 128))  # the sizes of keys and values that its other paged kernels may lack
_TRTLLM_PAGE_SIZES = (16, 32, 64)
# Any other option is refused, so that a new one is never ignored.
_TRANSLATED = {
    "causal",
    "scale",
    "sliding_window",
    "window",
    "soft_cap",
    "alibi_slopes",
    "sinks",
    "q_scale",
    "key_ranges",
    "mask",
    "out_dtype",
    "return_lse",
    "batch_invariant",
}


@dataclasses.dataclass(frozen=True)
class Call:
    """Keyword arguments, without the workspace. A wrapper is built from `arguments`, planned, and run.

    A value in `plan` that is itself a `Call` stands for its result.
    """

    function: EntryPoint
    arguments: dict[str, Any]
    plan: dict[str, Any] | None = None
    run: dict[str, Any] | None = None


def refuse(reason: str) -> NoReturn:
    raise NotImplementedError(f'FlashInfer cannot run this call: {reason}; use backend="reference", or jaxattn.bridge')


def standard_slopes(heads: int) -> torch.Tensor:
    """The only ALiBi slopes that FlashInfer has."""
    power = 1 << (heads.bit_length() - 1)
    exponents = [8 * (h + 1) if h < power else 4 * (2 * (h - power) + 1) for h in range(heads)]
    return torch.tensor([2.0 ** (-exponent / power) for exponent in exponents], dtype=torch.float32, device="cpu")


def check_strides(pages: TorchPages) -> None:
    if pages.k.dtype == torch.float32:
        refuse("it has no float32 cache")
    for x in pages.halves:
        steps = [stride * x.element_size() for size, stride in zip(x.shape[:3], x.stride(), strict=False) if size > 1]
        if x.stride(3) != 1 or any(step % 16 for step in (x.data_ptr(), *steps)):
            refuse("it needs each head's values contiguous and aligned to 16 bytes")


def _check_pages(pages: TorchPages) -> None:
    check_strides(pages)
    widths = pages.pool.widths
    if widths not in (*_FA2_ONLY, *[(size, size) for size in _HEAD_SIZES]):
        refuse(f"its head sizes are 64, 128, 256 and 512, or 192 with values of 128; got {widths[0]} and {widths[1]}")
    if widths[0] == widths[1] and pages.k.stride() != pages.v.stride():
        refuse("it needs K and V with equal strides")


def check_numbers(problem: TorchProblem) -> None:
    """The dtypes and the scales, whose rules hold for all of its attention calls."""
    options = problem.options
    wide = {problem.q.dtype, problem.pages.k.dtype, options.out_dtype} - set(dtypes.FP8)
    if len(wide) > 1 or options.out_dtype not in _HALVES:
        refuse(f"it needs q, the cache and the output all in bfloat16 or float16, or fp8; got {sorted(map(str, wide))}")
    if options.q_scale is not None and options.q_scale.ndim:
        refuse("it has one q_scale for the whole batch")
    if problem.scale <= 0:
        refuse("its scale must be positive")


def softmax_scale(problem: TorchProblem) -> float:
    """All that multiplies the dot product of a query and a stored key."""
    q_scale = problem.options.q_scale
    return problem.scale * (1.0 if q_scale is None else float(q_scale))


def fresh(x: torch.Tensor) -> torch.Tensor:
    """FlashInfer's vector loads need this of a small input."""
    return x if x.is_contiguous() and not x.data_ptr() % 16 else x.clone(memory_format=torch.contiguous_format)


def in_layout(pages: TorchPages, layout: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the halves. The stride of a size-1 axis means nothing to Torch, but FlashInfer reads it."""

    def view(half: torch.Tensor) -> torch.Tensor:
        half = half.transpose(1, 2) if layout == "HND" else half
        strides = list(half.stride())
        for axis in 2, 1, 0:
            if half.shape[axis] == 1:
                strides[axis] = half.shape[axis + 1] * strides[axis + 1]
        return half.as_strided(half.shape, strides)

    return view(pages.halves[0]), view(pages.halves[1])


def _memory_layout(pages: TorchPages) -> str:
    return "HND" if pages.k.stride(2) > pages.k.stride(1) else "NHD"


class FlashInferAttention:
    """FlashInfer gets only the rows that see a key. `call` is `None` if there are none."""

    def __init__(self, problem: TorchProblem) -> None:
        self._problem, options = problem, problem.options
        self._invariant = options.batch_invariant or probes.batch_invariant_mode()
        self._check()
        self._kept = KeptBatch(problem)
        self.call: Call | None = None
        if not self._kept.is_empty:
            q = fresh(self._kept.queries(options.out_dtype))
            self.call = self._trtllm(q) if self._suits_trtllm() else self._wrapper(q)

    def _check(self) -> None:
        problem, options = self._problem, self._problem.options
        if others := [name for name in problem.in_use if name not in _TRANSLATED]:
            refuse(f"it is not given {' or '.join(others)}")
        _check_pages(problem.pages)
        check_numbers(problem)
        if problem.right not in (None, 0):
            refuse(f"its window has no right bound but causality, and this one's is {problem.right}")
        if problem.right is None and problem.left is not None:
            refuse("where it splits the keys of a window that is not causal, it leaves the later ones out")
        if problem.is_ranged and (pairs := np.diff(problem.starts) @ problem.seq_lens.astype(np.int64)) > INT32_MAX:
            refuse(f"its custom_mask holds fewer than 2**31 pairs of a query and a key, and this batch has {pairs}")
        if options.alibi_slopes is not None:
            if options.soft_cap or problem.right != 0:
                refuse("its ALiBi is right only for causal attention without a soft_cap")
            if not torch.allclose(options.alibi_slopes.cpu(), standard_slopes(problem.q.shape[1]), rtol=1e-6, atol=0):
                refuse("it derives alibi_slopes from the number of heads, and these are not those")

    @property
    def _window_left(self) -> int:
        return -1 if self._problem.left is None else self._problem.left

    def _suits_trtllm(self) -> bool:
        """Those calls have no cap or bias, and are used here only where vLLM and SGLang use them."""
        problem, options, pool = self._problem, self._problem.options, self._problem.pages.pool
        kept = self._kept
        extras = options.soft_cap or options.alibi_slopes is not None or options.return_lse or self._invariant
        if extras or problem.right != 0 or pool.page_size not in _TRTLLM_PAGE_SIZES or pool.widths in _FA2_ONLY:
            return False
        if pool.quantised and not (kept.is_decode and problem.pages.k.dtype == torch.float8_e4m3fn):
            return False
        return probes.use_trtllm_attention(
            num_qo_heads=problem.q.shape[1],
            num_kv_heads=pool.num_kv_heads,
            num_tokens=int(kept.starts[-1]),
            max_seq_len=int(kept.key_lens.max()),
            dcp_world_size=1,
            kv_cache_dtype="fp8" if pool.quantised else "auto",
            q_dtype=options.out_dtype,
            is_prefill=not kept.is_decode,
            has_sinks=options.sinks is not None,
        )

    def _trtllm(self, q: torch.Tensor) -> Call:
        kept, pages, sinks = self._kept, self._problem.pages, self._problem.options.sinks
        common = {
            "query": q,
            "kv_cache": in_layout(pages, "HND"),
            "kv_layout": "HND",
            "block_tables": kept.indices(kept.table * kept.used),
            "seq_lens": kept.indices(kept.key_lens),
            "bmm1_scale": softmax_scale(self._problem),
            "bmm2_scale": float(pages.v_scale),
            "window_left": self._window_left,
            "sinks": None if sinks is None else sinks.to(q.device).contiguous(),
        }
        if kept.is_decode:
            return Call(TRTLLM_DECODE, common | {"max_seq_len": int(kept.key_lens.max())})
        lengths = {
            "max_q_len": int(kept.query_lens.max()),
            "max_kv_len": int(kept.key_lens.max()),
            "batch_size": len(kept.key_lens),
            "cum_seq_lens_q": kept.indices(kept.starts),
            "cum_seq_lens_kv": kept.indices(np.cumsum([0, *kept.key_lens])),
        }
        return Call(TRTLLM_CONTEXT, common | lengths)

    def _wrapper(self, q: torch.Tensor) -> Call:
        problem, kept = self._problem, self._kept
        pages, options, pool = problem.pages, problem.options, problem.pages.pool
        csr = {
            "indptr": kept.indices(np.cumsum([0, *kept.used.sum(1)]), on_host=True),
            "indices": kept.indices(kept.table[kept.used]),
            "last_page_len": kept.indices((kept.key_lens - 1) % pool.page_size + 1, on_host=True),
        }
        plan: dict[str, Any] = {
            "num_qo_heads": q.shape[1],
            "num_kv_heads": pool.num_kv_heads,
            "page_size": pool.page_size,
            "pos_encoding_mode": "NONE" if options.alibi_slopes is None else "ALIBI",
            "sm_scale": softmax_scale(self._problem),
            "window_left": self._window_left,
            "logits_soft_cap": options.soft_cap,
            "q_data_type": q.dtype,
            "kv_data_type": pages.k.dtype,
        }
        build: dict[str, Any] = {"kv_layout": _memory_layout(pages)}
        run = {
            "q": q,
            "paged_kv_cache": in_layout(pages, build["kv_layout"]),
            "v_scale": float(pages.v_scale),
            "return_lse": options.return_lse or options.sinks is not None,
        }
        needs_prefill = self._invariant or problem.is_ranged or pool.widths in _FA2_ONLY
        if kept.is_decode and not needs_prefill:  # without tensor cores, only a few group sizes exist
            return Call(DECODE, build | {"use_tensor_cores": True}, plan | csr | {"head_dim": pool.head_dim}, run)
        plan |= {f"paged_kv_{name}": value for name, value in csr.items()}
        plan |= {"qo_indptr": kept.indices(kept.starts, on_host=True), "causal": problem.right == 0}
        plan |= {"head_dim_qk": pool.head_dim, "head_dim_vo": pool.v.width}
        if problem.is_ranged:  # given packed bits, it would take its own offsets in bits for bytes
            plan["custom_mask"] = kept.flat_mask()
        if pool.widths in _FA2_ONLY:
            build["backend"] = "fa2"
        if self._invariant:
            build["batch_invariant"] = True
        return Call(PREFILL, build, plan, run)

    def finish(self, result: Any) -> Any:
        """From what `call` returned, or from `None`, to `out` or `(out, lse)`."""
        kept = self._kept
        if result is None or isinstance(result, torch.Tensor):
            return finished(self._problem, kept, result, None)
        out, lse = result[0], result[1] * math.log(2)
        if self._problem.options.alibi_slopes is not None:
            # Its bias counts a query's place in the chunk, not in the request.
            cached = torch.tensor(np.repeat(kept.key_lens - kept.query_lens, kept.query_lens), device=lse.device)
            lse = lse - cached[:, None] * standard_slopes(lse.shape[1]).to(lse.device)
        return finished(self._problem, kept, out, lse)


def finished(problem: TorchProblem, kept: KeptBatch, out: torch.Tensor | None, lse: torch.Tensor | None) -> Any:
    """The call's result, from that of the kept rows. Where there is a natural `lse`, the sinks are still to come."""
    if out is None:
        out, lse = problem.blank(problem.options.out_dtype)
    elif lse is None:
        return kept.in_place(out, 0.0)
    else:
        out, lse = kept.in_place(out, 0.0), kept.in_place(lse, -torch.inf)
    out, lse = problem.with_sinks(out, lse)
    return (out, lse) if problem.options.return_lse else out


def append(pages: TorchPages, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> Call | None:
    _check_pages(pages)
    heads, head_dim = pages.pool.num_kv_heads, pages.pool.head_dim
    if pages.pool.v.width != head_dim:
        refuse(f"it appends keys and values of one size, and these have {head_dim} and {pages.pool.v.width}")
    if heads * head_dim // max(16 // pages.pool.dtype.itemsize, head_dim // 32) > 1024:
        refuse(f"one block of 1024 threads appends a token, too few for {heads} KV heads of {head_dim}")
    k, v, addresses = appended_tokens(pages, k, v, slots)
    layout = _memory_layout(pages)
    cache = {"paged_kv_cache": in_layout(pages, layout), "kv_layout": layout}
    return Call(APPEND, {"append_key": k, "append_value": v} | cache | addresses) if len(k) else None


def appended_tokens(
    pages: TorchPages, first: torch.Tensor, second: torch.Tensor, slots: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    """Each token becomes a request of one page. FlashInfer neither scales nor skips, so both are done first."""
    first, second, slots = pages.stored(first, second, slots)
    (rows,) = ((slots >= 0) & (slots < pages.pool.num_slots)).nonzero(as_tuple=True)
    slots, requests = slots[rows], torch.arange(len(rows) + 1, dtype=torch.int32, device=slots.device)
    addresses = {
        "batch_indices": requests[:-1],
        "positions": slots % pages.pool.page_size,
        "kv_indices": slots // pages.pool.page_size,
        "kv_indptr": requests,
        "kv_last_page_len": slots % pages.pool.page_size + 1,
    }
    first, second = (fresh(as_bits(x)[rows]).view(x.dtype) for x in (first, second))
    return first, second, addresses


def merge(out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor) -> Call:
    """Its result has an LSE in base 2."""
    if out_a.dtype != out_b.dtype or out_a.dtype not in _HALVES:
        refuse(f"it merges two states in bfloat16 or two in float16, and got {out_a.dtype} and {out_b.dtype}")
    heads, head_dim = out_a.shape[1:]
    if head_dim not in _HEAD_SIZES or heads * head_dim > 8 * 1024:  # one block of threads takes a token, 8 values each
        refuse(f"it merges heads of size 64, 128 or 256, and 8192 values a token; got {heads} heads of {head_dim}")
    s_a, s_b = (fresh(lse / math.log(2)) for lse in (lse_a, lse_b))
    return Call(MERGE, {"v_a": fresh(out_a), "s_a": s_a, "v_b": fresh(out_b), "s_b": s_b})
