"""jaxattn's calls on Torch tensors. Each is one Torch operator, and works under `torch.compile(fullgraph=True)`."""

import functools
from typing import Any

import torch

from jaxattn.backends.registry import BackendName
from jaxattn.bridge import operators, streams
from jaxattn.core.options import VARLEN_OPTIONS
from jaxattn.torch_common import arguments, dtypes
from jaxattn.torch_common.arguments import KV
from jaxattn.torch_common.lending import Lender, call_in_block, call_on_latents

_NO_GRADIENT = (
    "jaxattn's attention is forward only and has no gradient; call it under torch.no_grad(), or train with SDPA"
)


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
    backend: BackendName = "auto",
    **options: Any,
) -> Any:
    """`jaxattn.paged_attention` on Torch tensors. Returns `out` of shape `[T, Hq, Dv]`, or `(out, lse)`.

    Args:
        q: `[T, Hq, D]`, with any strides.
        kv: A tensor shaped like `KVCache.data` for `layout` and `kv_axis`, or a `(k, v)` pair. It is never copied. It
            may be a view of another layout, such as an HND shape on NHD memory or one of vLLM's strided layers. It
            may also be a `SharedKVCache`, which brings its own `layout`, `kv_axis`, `v_head_dim`, `dtype` and scales.
        query_start_loc: `[B + 1]`, as in `Batch`. On a GPU pass indices as int32, since checking int64 waits for it.
        seq_lens: `[B]`.
        block_table: `[B, max_pages]`.
        layout: `"NHD"` or `"HND"`, or one of vLLM's orders of all layers. One layer from vLLM is always `"HND"`.
        kv_axis: 1, 0 or -1 for one tensor. For a pair, leave it out.
        v_head_dim: With `kv_axis=-1`, how many of the last axis' columns are the value's. By default, half.
        dtype: The fp8 format, if `kv` is uint8.
        k_scale: A number or a tensor, with one value or one per layer. It multiplies the stored keys.
        v_scale: The same for values.
        layer: Which layer to read, if `kv` has a leading layer axis.
        backend: As in `jaxattn.paged_attention`.
        **options: Any option of `jaxattn.paged_attention`, with tensors for its arrays.

    Examples:
        >>> kv = torch.ones(4, 2, 8, 1, 16)
        >>> paged_attention(torch.zeros(1, 4, 16), kv, [0, 1], [3], [[2]], sliding_window=2).shape
        torch.Size([1, 4, 16])
    """
    if isinstance(kv, Lender):
        batch_keywords = {"query_start_loc": query_start_loc, "seq_lens": seq_lens, "block_table": block_table}
        attend = functools.partial(paged_attention, q, layer=layer, backend=backend, **batch_keywords, **options)
        return call_in_block(attend, kv, layout, kv_axis, dtype, k_scale, v_scale, v_head_dim)
    streams.refuse_capture(q)  # before metadata is read from a JAX array
    q = arguments.tensor("q", q, "T, Hq, D", dtypes.QUERIES)
    storage = arguments.storage(kv, layout, kv_axis, dtype, k_scale, v_scale, layer, v_head_dim)
    read = arguments.read_options(q, options)
    batch = arguments.batch(query_start_loc, seq_lens, block_table)
    arguments.check_key_width("q", q, storage)
    operands, flat = operators.storage_operands(storage), operators.PAGED_SCHEMA.pack(read)
    out, lse = operators.paged_attention(q, *batch, _backend(backend), *operands, *flat)
    return _result(out, lse, read["return_lse"])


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
    backend: BackendName = "auto",
    **options: Any,
) -> Any:
    """`jaxattn.mla_attention` on Torch tensors. Returns `out` of shape `[T, Hq, C]`, or `(out, lse)`.

    Args:
        q_latent: `[T, Hq, C]`, with any strides: the query after its product with the keys' up-projection.
        q_rope: `[T, Hq, R]`, in the same dtype.
        cache: `[N, P, C + R]`, vLLM's `[N, 1, P, C + R]`, or a `(latent, rope)` pair, which may be two slices of one
            such tensor. It may have a leading layer axis, and is never copied. It may also be a `SharedKVCache` of a
            `LatentCache`, which brings its own `latent_dim`, `dtype` and `cache_scale`.
        query_start_loc: `[B + 1]`, as in `paged_attention`.
        seq_lens: `[B]`.
        block_table: `[B, max_pages]`.
        scale: The model's own softmax scale, such as `192 ** -0.5`. It has no default.
        latent_dim: `C`. For a pair, leave it out.
        dtype: The fp8 format, if `cache` is uint8.
        cache_scale: A number or a tensor, with one value or one per layer. It multiplies the stored numbers.
        layer: Which layer to read, if `cache` has a leading layer axis.
        backend: As in `jaxattn.paged_attention`.
        **options: Any other option of `jaxattn.mla_attention`, with tensors for its arrays.

    Examples:
        >>> q_latent, q_rope, cache = torch.zeros(1, 4, 512), torch.zeros(1, 4, 64), torch.ones(4, 8, 576)
        >>> mla_attention(q_latent, q_rope, cache, [0, 1], [3], [[2]], scale=192**-0.5).shape
        torch.Size([1, 4, 512])
    """
    if isinstance(cache, Lender):
        options |= {"query_start_loc": query_start_loc, "seq_lens": seq_lens, "block_table": block_table}
        attend = functools.partial(
            mla_attention, q_latent, q_rope, scale=scale, layer=layer, backend=backend, **options
        )
        return call_on_latents(attend, cache, latent_dim, dtype, cache_scale)
    streams.refuse_capture(q_latent)  # before metadata is read from a JAX array
    q_latent, q_rope = arguments.latent_queries(q_latent, q_rope, scale)
    storage = arguments.latent_storage(cache, latent_dim, dtype, cache_scale, layer)
    read = arguments.read_options(q_latent, {**options, "scale": scale})
    batch = arguments.batch(query_start_loc, seq_lens, block_table)
    operands, flat = operators.latent_operands(storage), operators.PAGED_SCHEMA.pack(read)
    out, lse = operators.mla_attention(q_latent, q_rope, *batch, _backend(backend), *operands, *flat)
    return _result(out, lse, read["return_lse"])


def varlen_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    query_start_loc: Any,
    key_start_loc: Any,
    *,
    k_scale: Any = 1.0,
    v_scale: Any = 1.0,
    backend: BackendName = "auto",
    **options: Any,
) -> Any:
    """`jaxattn.varlen_attention` on Torch tensors. Returns `out` of shape `[T, Hq, Dv]`, or `(out, lse)`.

    Args:
        q: `[T, Hq, D]`.
        k: `[total_keys, Hkv, D]`. It is copied if its strides demand it.
        v: `[total_keys, Hkv, Dv]`, likewise.
        query_start_loc: `[B + 1]`: where each request's rows of `q` begin.
        key_start_loc: `[B + 1]`: where its rows of `k` and `v` begin.
        k_scale: One number, which multiplies `k`.
        v_scale: One number, which multiplies `v`.
        backend: As in `jaxattn.paged_attention`.
        **options: Any option of `jaxattn.varlen_attention`, with tensors for its arrays.
    """
    streams.refuse_capture(q)  # before metadata is read from a JAX array
    q = arguments.tensor("q", q, "T, Hq, D", dtypes.QUERIES)
    k = arguments.tensor("k", k, "total_keys, Hkv, D", dtypes.FLOATS + dtypes.FP8)
    v = arguments.tensor("v", v, "total_keys, Hkv, Dv", dtypes.FLOATS + dtypes.FP8)
    starts = arguments.indices("query_start_loc", query_start_loc, "B + 1")
    key_starts = arguments.indices("key_start_loc", key_start_loc, "B + 1")
    scales = arguments.floats("k_scale", k_scale), arguments.floats("v_scale", v_scale)
    read = arguments.read_options(q, options, VARLEN_OPTIONS)
    flat = operators.VARLEN_SCHEMA.pack(read)
    out, lse = operators.varlen_attention(q, k, v, starts, key_starts, *scales, _backend(backend), *flat)
    return _result(out, lse, read["return_lse"])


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
) -> C:
    """Store row `t` of `k`, `[T, Hkv, D]`, and of `v`, `[T, Hkv, Dv]`, at `slots[t]` of `kv`, in place. Returns `kv`.

    The bytes are those of `KVCache.write`, and a slot outside the pool writes nothing. See `paged_attention` for the
    other arguments.

    Examples:
        >>> new = torch.ones(1, 1, 16)
        >>> write_kv(torch.zeros(4, 2, 8, 1, 16), new, 2 * new, slots=[9])[1, :, 1, 0, 0].tolist()
        [1.0, 2.0]
    """
    if isinstance(kv, Lender):
        write = functools.partial(write_kv, k=k, v=v, slots=slots, layer=layer)
        call_in_block(write, kv, layout, kv_axis, dtype, k_scale, v_scale, v_head_dim)
        return kv
    streams.refuse_capture(k)  # before `slots` is read from a JAX array
    storage = arguments.storage(kv, layout, kv_axis, dtype, k_scale, v_scale, layer, v_head_dim)
    k, v, slots = arguments.new_tokens(k, v, slots)
    arguments.check_key_width("k", k, storage)
    operators.write_kv(k, v, slots, *operators.storage_operands(storage))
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
) -> C:
    """Store row `t` of `latent`, `[T, C]`, and of `rope`, `[T, R]`, at `slots[t]` of `cache`, in place.

    It returns `cache`. The bytes are those of `LatentCache.write`, and a slot outside the pool writes nothing. See
    `mla_attention` for the other arguments.

    Examples:
        >>> cache = write_latent(torch.zeros(4, 8, 576), torch.ones(1, 512), torch.full((1, 64), 2.0), slots=[9])
        >>> cache[1, 1, 511:513].tolist()
        [1.0, 2.0]
    """
    if isinstance(cache, Lender):
        write = functools.partial(write_latent, latent=latent, rope=rope, slots=slots, layer=layer)
        call_on_latents(write, cache, latent_dim, dtype, cache_scale)
        return cache
    streams.refuse_capture(latent)  # before `slots` is read from a JAX array
    storage = arguments.latent_storage(cache, latent_dim, dtype, cache_scale, layer)
    operators.write_latent(*arguments.new_latents(latent, rope, slots), *operators.latent_operands(storage))
    return cache


class _ForwardOnly(torch.autograd.Function):
    """Torch would only warn, and go on with a gradient that is missing."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError(_NO_GRADIENT)


def _result(out: torch.Tensor, lse: torch.Tensor, return_lse: bool) -> Any:
    if out.requires_grad:
        if torch.compiler.is_compiling():  # which would trace the gradient now
            raise NotImplementedError(_NO_GRADIENT)
        out, lse = _ForwardOnly.apply(out), _ForwardOnly.apply(lse)
    return (out, lse) if return_lse else out


def _backend(backend: Any) -> str:
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name, such as 'auto'; got {backend!r}")
    return backend
