"""Our calls in FlashInfer's terms, and its results in ours. Nothing here needs FlashInfer or a GPU."""

import dataclasses
import math
from typing import Any, NoReturn

import numpy as np
import torch

from jaxattn.torch_backend import probes
from jaxattn.torch_backend.entry_points import EntryPoint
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
    "out_dtype",
    "return_lse",
    "batch_invariant",
}


@dataclasses.dataclass(frozen=True)
class Call:
    """Keyword arguments, without the workspace. A wrapper is built from `arguments`, planned, and run."""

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


def _check_pages(pages: TorchPages) -> None:
    if pages.k.dtype == torch.float32:
        refuse("it has no float32 cache")
    if pages.pool.head_dim not in _HEAD_SIZES:
        refuse(f"its head sizes are 64, 128 and 256, and this one is {pages.pool.head_dim}")
    for x in pages.k, pages.v:
        steps = [stride * x.element_size() for size, stride in zip(x.shape[:3], x.stride(), strict=False) if size > 1]
        if x.stride(3) != 1 or x.stride() != pages.k.stride() or any(step % 16 for step in (x.data_ptr(), *steps)):
            refuse("it needs K and V with equal strides, and each head's values contiguous and aligned to 16 bytes")


def _fresh(x: torch.Tensor) -> torch.Tensor:
    """FlashInfer's vector loads need this of a small input."""
    return x if x.is_contiguous() and not x.data_ptr() % 16 else x.clone(memory_format=torch.contiguous_format)


def _in_layout(pages: TorchPages, layout: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Views. The stride of a size-1 axis means nothing to Torch, but FlashInfer reads it."""
    k, v = (x.transpose(1, 2) if layout == "HND" else x for x in (pages.k, pages.v))
    strides = list(k.stride())
    for axis in 2, 1, 0:
        if k.shape[axis] == 1:
            strides[axis] = k.shape[axis + 1] * strides[axis + 1]
    return k.as_strided(k.shape, strides), v.as_strided(v.shape, strides)


def _memory_layout(pages: TorchPages) -> str:
    return "HND" if pages.k.stride(2) > pages.k.stride(1) else "NHD"


def _without_released_pages(key_lens: np.ndarray, table: np.ndarray, page_size: int) -> tuple[np.ndarray, np.ndarray]:
    """FlashInfer may follow a page behind the window, so each request begins after its last page of -1."""
    columns = np.arange(table.shape[1])
    released = (table < 0) & (columns * page_size < key_lens[:, None])
    skipped = np.where(released, columns + 1, 0).max(axis=1, initial=0)
    moved = np.minimum(columns + skipped[:, None], len(columns) - 1)
    return key_lens - skipped * page_size, np.take_along_axis(table, moved, axis=1)


class FlashInferAttention:
    """FlashInfer gets only the rows that see a key. `call` is `None` if there are none."""

    def __init__(self, problem: TorchProblem) -> None:
        self._problem, options = problem, problem.options
        self._invariant = options.batch_invariant or probes.batch_invariant_mode()
        self._dtype = self._check()
        query_lens = np.diff(problem.starts) * (problem.seq_lens > 0)
        if problem.right == 0:
            query_lens = np.minimum(query_lens, problem.seq_lens)
        kept = query_lens > 0
        self._query_lens = query_lens[kept]
        self._key_lens, self._table = _without_released_pages(
            problem.seq_lens[kept], problem.table[kept], problem.pages.pool.page_size
        )
        self._starts = np.cumsum([0, *self._query_lens])
        rows = np.arange(self._starts[-1]) + np.repeat(problem.starts[1:][kept] - self._starts[1:], self._query_lens)
        self._rows = None if len(rows) == len(problem.q) else torch.tensor(rows, device=problem.q.device)
        self.call: Call | None = None
        if len(rows):
            q = problem.q.to(self._dtype)  # fp8 queries widen exactly
            q = _fresh(q if self._rows is None else q[self._rows])
            self.call = self._trtllm(q) if self._suits_trtllm() else self._wrapper(q)

    def _check(self) -> torch.dtype:
        """Returns the dtype in which FlashInfer multiplies, and answers."""
        problem, options = self._problem, self._problem.options
        if others := [name for name in problem.in_use if name not in _TRANSLATED]:
            refuse(f"it is not given {' or '.join(others)}")
        _check_pages(problem.pages)
        wide = {problem.q.dtype, problem.pages.k.dtype, options.out_dtype} - set(dtypes.FP8)
        if len(wide) > 1 or options.out_dtype not in _HALVES:
            refuse(
                f"it needs q, the cache and the output all in bfloat16 or float16, or fp8; got {sorted(map(str, wide))}"
            )
        if problem.right not in (None, 0):
            refuse(f"its window has no right bound but causality, and this one's is {problem.right}")
        if problem.right is None and problem.left is not None:
            refuse("where it splits the keys of a window that is not causal, it leaves the later ones out")
        if options.q_scale is not None and options.q_scale.ndim:
            refuse("it has one q_scale for the whole batch")
        if problem.scale <= 0:
            refuse("its scale must be positive")
        if options.alibi_slopes is not None:
            if options.soft_cap or problem.right != 0:
                refuse("its ALiBi is right only for causal attention without a soft_cap")
            if not torch.allclose(options.alibi_slopes.cpu(), standard_slopes(problem.q.shape[1]), rtol=1e-6, atol=0):
                refuse("it derives alibi_slopes from the number of heads, and these are not those")
        return options.out_dtype

    @property
    def _scale(self) -> float:
        q_scale = self._problem.options.q_scale
        return self._problem.scale * (1.0 if q_scale is None else float(q_scale))

    @property
    def _window_left(self) -> int:
        return -1 if self._problem.left is None else self._problem.left

    @property
    def _is_decode(self) -> bool:
        return bool((self._query_lens == 1).all())

    def _suits_trtllm(self) -> bool:
        """Those calls have no cap or bias, and are used here only where vLLM and SGLang use them."""
        problem, options, pool = self._problem, self._problem.options, self._problem.pages.pool
        extras = options.soft_cap or options.alibi_slopes is not None or options.return_lse or self._invariant
        if extras or problem.right != 0 or pool.page_size not in _TRTLLM_PAGE_SIZES:
            return False
        if pool.quantised and not (self._is_decode and problem.pages.k.dtype == torch.float8_e4m3fn):
            return False
        return probes.use_trtllm_attention(
            num_qo_heads=problem.q.shape[1],
            num_kv_heads=pool.num_kv_heads,
            num_tokens=int(self._starts[-1]),
            max_seq_len=int(self._key_lens.max()),
            dcp_world_size=1,
            kv_cache_dtype="fp8" if pool.quantised else "auto",
            q_dtype=self._dtype,
            is_prefill=not self._is_decode,
            has_sinks=options.sinks is not None,
        )

    def _indices(self, values: Any, *, on_host: bool = False) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cpu" if on_host else self._problem.q.device)

    @property
    def _used(self) -> np.ndarray:
        """Which entries of the table are pages."""
        return np.arange(self._table.shape[1]) * self._problem.pages.pool.page_size < self._key_lens[:, None]

    def _trtllm(self, q: torch.Tensor) -> Call:
        pages, sinks = self._problem.pages, self._problem.options.sinks
        common = {
            "query": q,
            "kv_cache": _in_layout(pages, "HND"),
            "kv_layout": "HND",
            "block_tables": self._indices(self._table * self._used),
            "seq_lens": self._indices(self._key_lens),
            "bmm1_scale": self._scale,
            "bmm2_scale": float(pages.v_scale),
            "window_left": self._window_left,
            "sinks": None if sinks is None else sinks.to(q.device).contiguous(),
        }
        if self._is_decode:
            return Call(TRTLLM_DECODE, common | {"max_seq_len": int(self._key_lens.max())})
        lengths = {
            "max_q_len": int(self._query_lens.max()),
            "max_kv_len": int(self._key_lens.max()),
            "batch_size": len(self._key_lens),
            "cum_seq_lens_q": self._indices(self._starts),
            "cum_seq_lens_kv": self._indices(np.cumsum([0, *self._key_lens])),
        }
        return Call(TRTLLM_CONTEXT, common | lengths)

    def _wrapper(self, q: torch.Tensor) -> Call:
        problem = self._problem
        pages, options, pool = problem.pages, problem.options, problem.pages.pool
        csr = {
            "indptr": self._indices(np.cumsum([0, *self._used.sum(1)]), on_host=True),
            "indices": self._indices(self._table[self._used]),
            "last_page_len": self._indices((self._key_lens - 1) % pool.page_size + 1, on_host=True),
        }
        plan: dict[str, Any] = {
            "num_qo_heads": q.shape[1],
            "num_kv_heads": pool.num_kv_heads,
            "page_size": pool.page_size,
            "pos_encoding_mode": "NONE" if options.alibi_slopes is None else "ALIBI",
            "sm_scale": self._scale,
            "window_left": self._window_left,
            "logits_soft_cap": options.soft_cap,
            "q_data_type": q.dtype,
            "kv_data_type": pages.k.dtype,
        }
        build: dict[str, Any] = {"kv_layout": _memory_layout(pages)}
        run = {
            "q": q,
            "paged_kv_cache": _in_layout(pages, build["kv_layout"]),
            "v_scale": float(pages.v_scale),
            "return_lse": options.return_lse or options.sinks is not None,
        }
        if self._is_decode and not self._invariant:  # without tensor cores, only a few group sizes exist
            return Call(DECODE, build | {"use_tensor_cores": True}, plan | csr | {"head_dim": pool.head_dim}, run)
        plan |= {f"paged_kv_{name}": value for name, value in csr.items()}
        plan |= {"qo_indptr": self._indices(self._starts, on_host=True), "head_dim_qk": pool.head_dim}
        build |= {"batch_invariant": True} if self._invariant else {}
        return Call(PREFILL, build, plan | {"causal": problem.right == 0}, run)

    def finish(self, result: Any) -> Any:
        """From what `call` returned, or from `None`, to `out` or `(out, lse)`."""
        problem, options = self._problem, self._problem.options
        if isinstance(result, torch.Tensor):
            return result if self._rows is None else problem.blank(self._dtype)[0].index_copy_(0, self._rows, result)
        if result is None:
            out, lse = problem.blank(self._dtype)
        else:
            out, lse = result[0], result[1] * math.log(2)
            if options.alibi_slopes is not None:  # its bias counts a query's place in the chunk, not in the request
                cached = torch.tensor(np.repeat(self._key_lens - self._query_lens, self._query_lens), device=lse.device)
                lse = lse - cached[:, None] * standard_slopes(lse.shape[1]).to(lse.device)
            if self._rows is not None:
                out, lse = (
                    x.index_copy_(0, self._rows, y) for x, y in zip(problem.blank(self._dtype), (out, lse), strict=True)
                )
        out, lse = problem.with_sinks(out, lse)
        return (out, lse) if options.return_lse else out


def append(pages: TorchPages, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> Call | None:
    """Each token becomes a request of one page. FlashInfer neither scales nor skips, so both are done first."""
    _check_pages(pages)
    heads, head_dim = pages.pool.num_kv_heads, pages.pool.head_dim
    if heads * head_dim // max(16 // pages.pool.dtype.itemsize, head_dim // 32) > 1024:
        refuse(f"one block of 1024 threads appends a token, too few for {heads} KV heads of {head_dim}")
    k, v, slots = pages.stored(k, v, slots)
    (rows,) = ((slots >= 0) & (slots < pages.pool.num_slots)).nonzero(as_tuple=True)
    if not len(rows):
        return None
    slots, layout = slots[rows], _memory_layout(pages)
    requests = torch.arange(len(rows) + 1, dtype=torch.int32, device=slots.device)
    arguments = {
        "append_key": _fresh(as_bits(k)[rows]).view(k.dtype),
        "append_value": _fresh(as_bits(v)[rows]).view(v.dtype),
        "batch_indices": requests[:-1],
        "positions": slots % pages.pool.page_size,
        "paged_kv_cache": _in_layout(pages, layout),
        "kv_indices": slots // pages.pool.page_size,
        "kv_indptr": requests,
        "kv_last_page_len": slots % pages.pool.page_size + 1,
        "kv_layout": layout,
    }
    return Call(APPEND, arguments)


def merge(out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor) -> Call:
    """Its result has an LSE in base 2."""
    if out_a.dtype != out_b.dtype or out_a.dtype not in _HALVES:
        refuse(f"it merges two states in bfloat16 or two in float16, and got {out_a.dtype} and {out_b.dtype}")
    heads, head_dim = out_a.shape[1:]
    if head_dim not in _HEAD_SIZES or heads * head_dim > 8 * 1024:  # one block of threads takes a token, 8 values each
        refuse(f"it merges heads of size 64, 128 or 256, and 8192 values a token; got {heads} heads of {head_dim}")
    s_a, s_b = (_fresh(lse / math.log(2)) for lse in (lse_a, lse_b))
    return Call(MERGE, {"v_a": _fresh(out_a), "s_a": s_a, "v_b": _fresh(out_b), "s_b": s_b})
