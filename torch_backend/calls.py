"""The public calls: check the arguments, choose FlashInfer or the reference, and run it."""

import functools
import math
from typing import Any

import torch

from jaxattn.torch_backend import launch, reference, translate, translate_latent
from jaxattn.torch_backend.launch import TorchBackendName
from jaxattn.torch_backend.problem import TorchProblem
from jaxattn.torch_common import arguments, dtypes, pages
from jaxattn.torch_common.arguments import KV
from jaxattn.torch_common.lending import Lender, call_in_block, call_on_latents


def paged_attention(
    q: torch.Tensor,
    kv: KV | Lender,
    query_start_loc: Any,
    seq_lens: Any,
    block_table: Any,
    *,
    layout: str = "NHD",
    kv_axis: int | None = 1,
    v_head_dim: int | None = None,
    dtype: Any = None,
    k_scale: Any = 1.0,
    v_scale: Any = 1.0,
    layer: int | torch.Tensor | None = None,
    backend: TorchBackendName = "auto",
    **options: Any,
) -> Any:
    """`jaxattn.bridge.paged_attention`, which describes the arguments, on FlashInfer or in plain Torch.

    `backend` is `"flashinfer"`, `"reference"` or `"auto"`, which is FlashInfer on a GPU. The metadata is read on the
    host, and a bad index is a `ValueError`. An option that FlashInfer cannot honour is a `NotImplementedError`.

    Examples:
        >>> kv = torch.ones(4, 2, 8, 1, 16)
        >>> float(paged_attention(torch.zeros(1, 4, 16), kv, [0, 1], [2], [[2]], backend="reference")[0, 0, 0])
        1.0
    """
    if isinstance(kv, Lender):
        batch_keywords = {"query_start_loc": query_start_loc, "seq_lens": seq_lens, "block_table": block_table}
        attend = functools.partial(paged_attention, q, layer=layer, backend=backend, **batch_keywords, **options)
        return call_in_block(attend, kv, layout, kv_axis, dtype, k_scale, v_scale, v_head_dim)
    storage = arguments.storage(kv, layout, kv_axis, dtype, k_scale, v_scale, layer, v_head_dim)
    problem = TorchProblem.parse(q, storage, (query_start_loc, seq_lens, block_table), **options)
    return _attend(problem, backend)


def mla_attention(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    cache: KV | Lender,
    query_start_loc: Any,
    seq_lens: Any,
    block_table: Any,
    *,
    scale: Any,
    latent_dim: int = 512,
    dtype: Any = None,
    cache_scale: Any = 1.0,
    layer: int | torch.Tensor | None = None,
    backend: TorchBackendName = "auto",
    **options: Any,
) -> Any:
    """`jaxattn.bridge.mla_attention`, which describes the arguments, on either backend.

    Examples:
        >>> q_latent, q_rope, cache = torch.zeros(1, 4, 512), torch.zeros(1, 4, 64), torch.ones(4, 8, 576)
        >>> float(mla_attention(q_latent, q_rope, cache, [0, 1], [2], [[2]], scale=192**-0.5)[0, 0, 0])
        1.0
    """
    if isinstance(cache, Lender):
        options |= {"query_start_loc": query_start_loc, "seq_lens": seq_lens, "block_table": block_table}
        attend = functools.partial(
            mla_attention, q_latent, q_rope, scale=scale, layer=layer, backend=backend, **options
        )
        return call_on_latents(attend, cache, latent_dim, dtype, cache_scale)
    storage = arguments.latent_storage(cache, latent_dim, dtype, cache_scale, layer)
    batch = query_start_loc, seq_lens, block_table
    return _attend(TorchProblem.parse_latent(q_latent, q_rope, storage, batch, scale=scale, **options), backend)


def _attend(problem: TorchProblem, backend: str) -> Any:
    device = problem.q.device
    if not launch.on_flashinfer(backend, device):
        out, lse = reference.attend(problem)
        return (out, lse) if problem.options.return_lse else out
    kind = translate_latent.FlashInferLatentAttention if problem.pages.pool.latent else translate.FlashInferAttention
    attention = kind(problem)
    launch.require_gpu(device)
    return attention.finish(launch.prepare(attention.call, device)() if attention.call else None)


def write_kv[C: KV | Lender](
    kv: C,
    k: torch.Tensor,
    v: torch.Tensor,
    slots: Any,
    *,
    layout: str = "NHD",
    kv_axis: int | None = 1,
    v_head_dim: int | None = None,
    dtype: Any = None,
    k_scale: Any = 1.0,
    v_scale: Any = 1.0,
    layer: int | torch.Tensor | None = None,
    backend: TorchBackendName = "auto",
) -> C:
    """`jaxattn.bridge.write_kv`, on either backend. Returns `kv`."""
    if isinstance(kv, Lender):
        write = functools.partial(write_kv, k=k, v=v, slots=slots, layer=layer, backend=backend)
        call_in_block(write, kv, layout, kv_axis, dtype, k_scale, v_scale, v_head_dim)
        return kv
    storage = arguments.storage(kv, layout, kv_axis, dtype, k_scale, v_scale, layer, v_head_dim)
    tokens = arguments.new_tokens(k, v, slots)
    arguments.check_key_width("k", k, storage)
    _write(pages.TorchPages.of(storage), tokens, backend)
    return kv


def write_latent[C: KV | Lender](
    cache: C,
    latent: torch.Tensor,
    rope: torch.Tensor,
    slots: Any,
    *,
    latent_dim: int = 512,
    dtype: Any = None,
    cache_scale: Any = 1.0,
    layer: int | torch.Tensor | None = None,
    backend: TorchBackendName = "auto",
) -> C:
    """`jaxattn.bridge.write_latent`, on either backend. Returns `cache`."""
    if isinstance(cache, Lender):
        write = functools.partial(write_latent, latent=latent, rope=rope, slots=slots, layer=layer, backend=backend)
        call_on_latents(write, cache, latent_dim, dtype, cache_scale)
        return cache
    storage = arguments.latent_storage(cache, latent_dim, dtype, cache_scale, layer)
    _write(pages.TorchPages.of(storage), arguments.new_latents(latent, rope, slots), backend)
    return cache


def _write(layer: pages.TorchPages, tokens: tuple[torch.Tensor, torch.Tensor, torch.Tensor], backend: str) -> None:
    device = layer.k.device
    if not launch.on_flashinfer(backend, device):
        layer.write(*tokens)
        return
    call = translate_latent.append(layer, *tokens) if layer.pool.latent else translate.append(layer, *tokens)
    launch.require_gpu(device)
    if call:
        launch.prepare(call, device)()


def merge_states(
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    *,
    backend: TorchBackendName = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """`jaxattn.merge_states`, on either backend. LSEs are natural logarithms, and an infinite one is an empty state."""
    for name, x in ("out_a", out_a), ("out_b", out_b), ("lse_a", lse_a), ("lse_b", lse_b):
        arguments.tensor(name, x, "T, Hq, D" if name.startswith("out") else "T, Hq", dtypes.FLOATS)
        pages.check_device(out_a.device, **{name: x})
        if x.shape != out_a.shape[: x.ndim]:
            raise ValueError(f"{name} must have shape {tuple(out_a.shape[: x.ndim])}, got {tuple(x.shape)}")
    empty_a, empty_b = lse_a.isinf(), lse_b.isinf()
    empty = empty_a & empty_b  # either backend would give NaN, so for now state `a` counts there
    states = (
        out_a.masked_fill(empty_a[..., None], 0.0),
        lse_a.float().masked_fill(empty_a, -torch.inf).masked_fill(empty, 0.0),
        out_b.masked_fill(empty_b[..., None], 0.0),
        lse_b.float().masked_fill(empty_b, -torch.inf),
    )
    if launch.on_flashinfer(backend, out_a.device) and out_a.numel():
        call = translate.merge(*states)
        launch.require_gpu(out_a.device)
        out, lse = launch.prepare(call, out_a.device)()
        lse = lse * math.log(2)
    else:
        out, lse = reference.merge(*states)
    return out, lse.masked_fill(empty, -torch.inf)
