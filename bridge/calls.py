"""jaxattn's calls on Torch tensors. Each is one Torch operator, and works under `torch.compile(fullgraph=True)`."""

from typing import Any

import torch

from jaxattn.bridge import operators, streams
from jaxattn.torch_common import arguments, dtypes
from jaxattn.torch_common.arguments import KV

_NO_GRADIENT = (
    "jaxattn's attention is forward only and has no gradient; call it under torch.no_grad(), or train with SDPA"
)


def paged_attention(
    q: torch.Tensor,
    kv: KV,
    query_start_loc: Any,
    seq_lens: Any,
    block_table: Any,
    *,
    layout: str = "NHD",
    kv_axis: int | None = 1,
    dtype: Any = None,
    k_scale: Any = 1.0,
    v_scale: Any = 1.0,
    layer: int | torch.Tensor | None = None,
    backend: str = "auto",
    **options: Any,
) -> Any:
    """`jaxattn.paged_attention`, which describes `backend` and `options`. Returns `out`, or `(out, lse)`.

    Args:
        q: `[T, Hq, D]`, with any strides.
        kv: A tensor shaped like `KVCache.data` for `layout` and `kv_axis`, or a `(k, v)` pair. It is never copied. It
            may be a view of another layout, such as an HND shape on NHD memory.
        query_start_loc, seq_lens, block_table: As in `Batch`. On a GPU pass int32, since checking int64 waits for it.
        dtype: The fp8 format, if `kv` is uint8.
        k_scale, v_scale: Numbers or tensors, with one value or one per layer. They multiply what is stored.
        layer: Which layer to read, if `kv` has a leading layer axis.
    """
    streams.refuse_capture(q)  # before metadata is read from a JAX array
    q = arguments.tensor("q", q, "T, Hq, D", dtypes.QUERIES)
    storage = arguments.storage(kv, layout, kv_axis, dtype, k_scale, v_scale, layer)
    parsed = arguments.options(q, **options)
    batch = arguments.batch(query_start_loc, seq_lens, block_table)
    out, lse = operators.paged_attention(q, *batch, _backend(backend), *storage, *parsed)
    return _result(out, lse, parsed.return_lse)


def varlen_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    query_start_loc: Any,
    key_start_loc: Any,
    *,
    k_scale: Any = 1.0,
    v_scale: Any = 1.0,
    backend: str = "auto",
    **options: Any,
) -> Any:
    """`jaxattn.varlen_attention`. `k` and `v` are `[total_keys, Hkv, D]`, and are copied if their strides demand it."""
    streams.refuse_capture(q)  # before metadata is read from a JAX array
    q = arguments.tensor("q", q, "T, Hq, D", dtypes.QUERIES)
    k = arguments.tensor("k", k, "total_keys, Hkv, D", dtypes.FLOATS + dtypes.FP8)
    v = arguments.tensor("v", v, "total_keys, Hkv, D", dtypes.FLOATS + dtypes.FP8)
    starts = arguments.indices("query_start_loc", query_start_loc, "B + 1")
    key_starts = arguments.indices("key_start_loc", key_start_loc, "B + 1")
    scales = arguments.floats("k_scale", k_scale), arguments.floats("v_scale", v_scale)
    parsed = arguments.options(q, **options)
    out, lse = operators.varlen_attention(q, k, v, starts, key_starts, *scales, _backend(backend), *parsed)
    return _result(out, lse, parsed.return_lse)


def write_kv(
    kv: KV,
    k: torch.Tensor,
    v: torch.Tensor,
    slots: Any,
    *,
    layout: str = "NHD",
    kv_axis: int | None = 1,
    dtype: Any = None,
    k_scale: Any = 1.0,
    v_scale: Any = 1.0,
    layer: int | torch.Tensor | None = None,
) -> KV:
    """Store `k[t]` and `v[t]`, both `[T, Hkv, D]`, at slot `slots[t]` of `kv`, in place. Returns `kv`.

    The bytes are those of `KVCache.write`, and a slot outside the pool writes nothing. See `paged_attention` for the
    other arguments.
    """
    streams.refuse_capture(k)  # before `slots` is read from a JAX array
    storage = arguments.storage(kv, layout, kv_axis, dtype, k_scale, v_scale, layer)
    operators.write_kv(*arguments.new_tokens(k, v, slots), *storage)
    return kv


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
