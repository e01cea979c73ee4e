"""Latent attention in FlashInfer's terms. Nothing here needs FlashInfer or a GPU."""

import math
from typing import Any

import numpy as np
import torch

from jaxattn.torch_backend import probes, translate
from jaxattn.torch_backend.entry_points import EntryPoint
from jaxattn.torch_backend.kept import KeptBatch
from jaxattn.torch_backend.problem import TorchProblem
from jaxattn.torch_backend.translate import Call, refuse
from jaxattn.torch_common.pages import TorchPages

MLA = EntryPoint("flashinfer.mla", "BatchMLAPagedAttentionWrapper")
METADATA = EntryPoint("flashinfer.mla", "MLAPlanMetadata")
APPEND = EntryPoint("flashinfer", "append_paged_mla_kv_cache")

_WIDTHS = (512, 64)
_TILE_ROWS = 128  # pairs of a token and a head
# Any other option is refused, so that a new one is never ignored.
_TRANSLATED = {"causal", "scale", "sinks", "q_scale", "out_dtype", "return_lse"}


class FlashInferLatentAttention:
    """FlashInfer gets only the rows that see a key. `call` is `None` if there are none."""

    def __init__(self, problem: TorchProblem) -> None:
        self._problem, self._kept = problem, KeptBatch(problem)
        self._causal = problem.right == 0 and not self._kept.is_decode  # a request's last row sees every key
        self._check()
        self.call = None if self._kept.is_empty else self._wrapper()

    def _check(self) -> None:
        problem, heads = self._problem, self._problem.q.shape[1]
        if others := [name for name in problem.in_use if name not in _TRANSLATED]:
            refuse(f"its latent attention is not given {' or '.join(others)}")
        if probes.batch_invariant_mode():
            refuse("its latent attention has no batch-invariant mode, which VLLM_BATCH_INVARIANT asks for")
        _check_pages(problem.pages)
        translate.check_numbers(problem)
        formats = problem.pages.k.dtype, problem.options.out_dtype
        if problem.pages.pool.quantised and formats != (torch.float8_e4m3fn, torch.bfloat16):
            refuse(f"its only fp8 latents are e4m3, with an output in bfloat16; got {formats[0]} and {formats[1]}")
        if self._causal and _TILE_ROWS % heads:
            refuse(f"its causal latent attention may miss a key unless the heads divide {_TILE_ROWS}; got {heads}")

    def _wrapper(self) -> Call:
        problem, kept = self._problem, self._kept
        pages, options, pool = problem.pages, problem.options, problem.pages.pool
        q, needs_lse = kept.queries(options.out_dtype), options.return_lse or options.sinks is not None
        csr = {
            "qo_indptr": kept.indices(kept.starts, on_host=True),
            "kv_indptr": kept.indices(np.cumsum([0, *kept.used.sum(1)]), on_host=True),
            "kv_indices": kept.indices(kept.table[kept.used]),
            "kv_len_arr": kept.indices(kept.key_lens, on_host=True),
        }
        plan: dict[str, Any] = {
            "metadata": Call(METADATA, csr),
            "num_heads": q.shape[1],
            "head_dim_ckv": pool.widths[0],
            "head_dim_kpe": pool.widths[1],
            "page_size": pool.page_size,
            "causal": self._causal,
            "sm_scale": translate.softmax_scale(problem),
            "q_data_type": q.dtype,
            "kv_data_type": pages.k.dtype,
            "query_layout": "split",
            "kv_cache_layout": "split",
            "lse_mode": "base2" if needs_lse else "none",
        }
        run: dict[str, Any] = {
            "query": tuple(map(translate.fresh, q.split(list(pool.widths), dim=-1))),
            "kv_cache": _without_head(pages),
            "return_lse": needs_lse,
        }
        if pool.quantised:  # it takes the cache's scale for fp8 alone, and then applies it to the scores too
            scale = float(pages.k_scale)
            plan |= {"scale_mode": "kv-per-tensor", "sm_scale": plan["sm_scale"] / scale}
            run |= {"ckv_scale": scale, "kpe_scale": scale}
        return Call(MLA, {}, plan, run)

    def finish(self, result: Any) -> Any:
        """From what `call` returned, or from `None`, to `out` or `(out, lse)`."""
        out, lse = (result[0], result[1] * math.log(2)) if isinstance(result, tuple) else (result, None)
        pages = self._problem.pages
        if out is not None and not pages.pool.quantised and float(pages.v_scale) != 1:
            out = out * float(pages.v_scale)
        return translate.finished(self._problem, self._kept, out, lse)


def append(pages: TorchPages, latent: torch.Tensor, rope: torch.Tensor, slots: torch.Tensor) -> Call | None:
    _check_pages(pages)
    latent, rope, addresses = translate.appended_tokens(pages, latent, rope, slots)
    latents, ropes = _without_head(pages)
    tensors = {"append_ckv": latent[:, 0], "append_kpe": rope[:, 0], "ckv_cache": latents, "kpe_cache": ropes}
    return Call(APPEND, tensors | addresses) if len(latent) else None


def _check_pages(pages: TorchPages) -> None:
    if pages.pool.widths != _WIDTHS:
        refuse(f"its latent_dim and rope_dim are {_WIDTHS}, and these are {pages.pool.widths}")
    translate.check_strides(pages)


def _without_head(pages: TorchPages) -> tuple[torch.Tensor, torch.Tensor]:
    latents, ropes = translate.in_layout(pages, "NHD")
    return latents[:, :, 0], ropes[:, :, 0]
