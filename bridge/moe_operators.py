"""Register the calls of `jaxattn.moe` in `torch.ops.jaxattn`, each with a fake that gives its results' shapes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jaxattn import moe
from jaxattn.bridge import dlpack, jax_operators
from jaxattn.torch_common import moe_in_jax, values

_WEIGHTS = ("w", "w_in", "w_out")


def _operator(fn: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
    def register(fake: Callable[..., Any]) -> None:
        operator = jax_operators.register(fake, functools.partial(_run, fn))
        operator.register_autograd(_backward, setup_context=_remember_inputs)

    return register


def _run(fn: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    tensors, static = values.tensors_and_static(arguments)
    values.check_devices(tensors, moe_in_jax.SMALL)
    moe_in_jax.check_host_values(tensors)
    if static.get("w_format") == "float" and jax_operators.is_column_major(tensors["w"]):
        tensors["w"], static["transposed"] = tensors["w"].mT, not static["transposed"]
    for name in _WEIGHTS:
        if name in tensors:
            _refuse_copy(name, tensors[name])
    return jax_operators.call(fn, tensors, static)


def _refuse_copy(name: str, w: Tensor) -> None:
    if not w.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous, or each call would copy it; got shape {tuple(w.shape)} with strides "
            f"{w.stride()}. Call .contiguous() once, when you load it."
        )
    dlpack.jax_device(w.device)  # which refuses other kinds of device
    dlpack.check_alignment(name, w, dlpack.KERNEL_ALIGNMENT[w.device.type])


# Parameters ask for gradients, so `torch.compile` traces a backward pass. This lets it, and raises only if that runs.
@torch.library.custom_op("jaxattn::moe_no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor) -> Tensor:
    raise NotImplementedError("jaxattn.bridge.moe is forward only and has no gradient; detach its inputs or its result")


_no_gradient.register_fake(lambda gradient: gradient.new_empty(()))


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.inputs = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) and x.requires_grad else None for x in inputs]


def _backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    never = _no_gradient(gradients[-1])

    def like(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
        return never.to(device, dtype).expand(shape)

    return tuple(None if described is None else like(*described) for described in ctx.inputs)


@_operator(moe.route)
def moe_route(
    logits: Tensor,
    top_k: int,
    scoring: str,
    normalize: bool,
    bias: Tensor | None,
    bias_on: str,
    groups: int | None,
    top_groups: int | None,
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


@_operator(moe_in_jax.experts)
def moe_experts(
    x: Tensor,
    w_in: Tensor,
    w_in_block_scales: Tensor | None,
    w_in_scale: Tensor | None,
    w_in_format: str,
    w_in_block_rows: int,
    w_in_block_columns: int,
    w_in_scale_layout: str,
    w_in_shuffle: int | None,
    w_out: Tensor,
    w_out_block_scales: Tensor | None,
    w_out_scale: Tensor | None,
    w_out_format: str,
    w_out_block_rows: int,
    w_out_block_columns: int,
    w_out_scale_layout: str,
    w_out_shuffle: int | None,
    ids: Tensor,
    weights: Tensor,
    activation: str,
    order: str,
    bias_in: Tensor | None,
    bias_out: Tensor | None,
    alpha: Tensor | None,
    beta: Tensor | None,
    limit: Tensor | None,
    weigh_input: bool,
    first_expert: Tensor,
    out_dtype: torch.dtype,
    backend: str,
) -> Tensor:
    return x.new_empty(x.shape, dtype=out_dtype)


@_operator(moe_in_jax.grouped_matmul)
def moe_grouped_matmul(
    x: Tensor,
    w: Tensor,
    w_block_scales: Tensor | None,
    w_scale: Tensor | None,
    w_format: str,
    w_block_rows: int,
    w_block_columns: int,
    w_scale_layout: str,
    w_shuffle: int | None,
    group_sizes: Tensor,
    transposed: bool,
    out_dtype: torch.dtype,
    backend: str,
) -> Tensor:
    return x.new_empty((x.shape[0], w.shape[1 if transposed else 2]), dtype=out_dtype)
