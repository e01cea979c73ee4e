"""The calls of `jaxattn.bridge.moe`, on FlashInfer's `cutlass_fused_moe` or in plain float32 Torch.

Both modules take the same `QuantizedWeights`.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from jaxattn import moe
from jaxattn.moe.layer import Activation, RowOrder
from jaxattn.moe.picking import Scoring
from jaxattn.torch_backend import launch, moe_reference, translate, translate_moe
from jaxattn.torch_backend.launch import TorchBackendName
from jaxattn.torch_common import moe_arguments, moe_in_jax, values
from jaxattn.torch_common.expert_weights import Scale, TorchWeights

__all__ = ["QuantizedWeights", "experts", "grouped_matmul", "route"]

QuantizedWeights = TorchWeights


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: Scoring = "softmax",
    normalize: bool = True,
    bias: Scale | None = None,
    bias_on: Literal["scores", "logits"] = "scores",
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
    backend: TorchBackendName = "auto",
) -> tuple[Tensor, Tensor]:
    """`jaxattn.moe.route` in plain Torch. `backend="flashinfer"` is refused.

    Returns:
        The int32 ids and the float32 weights, both `[T, top_k]`.
    """
    given = moe_arguments.route(logits, top_k, scoring, normalize, bias, bias_on, groups, top_groups, scale)
    _only_plain("route", backend, logits.device)
    return moe_reference.route(**_checked(moe.route, given))


def experts(
    x: Tensor,
    w_in: Tensor | TorchWeights,
    w_out: Tensor | TorchWeights,
    ids: Any,
    weights: Any,
    *,
    activation: Activation = "swiglu",
    order: RowOrder = "gate_up",
    bias_in: Tensor | None = None,
    bias_out: Tensor | None = None,
    alpha: Scale | None = None,
    beta: Scale | None = None,
    limit: Scale | None = None,
    weigh_input: bool = False,
    first_expert: int | Tensor = 0,
    out_dtype: torch.dtype | None = None,
    backend: TorchBackendName = "auto",
) -> Tensor:
    """`jaxattn.moe.experts`, on FlashInfer where `backend` is `"auto"` and FlashInfer can run it.

    FlashInfer needs each token's picks to be distinct. Unless `order` is `"up_gate"`, it gets a copy of `w_in` at each
    call. With quantised weights it quantises the tokens too, and the values between the two products.

    Returns:
        The result, `[T, H]`.
    """
    given = moe_arguments.experts(
        x,
        w_in,
        w_out,
        ids,
        weights,
        activation=activation,
        order=order,
        bias_in=bias_in,
        bias_out=bias_out,
        alpha=alpha,
        beta=beta,
        limit=limit,
        weigh_input=weigh_input,
        first_expert=first_expert,
        out_dtype=out_dtype,
    )
    given = _checked(moe_in_jax.experts, given)
    if launch.on_flashinfer(backend, x.device):
        reason = translate_moe.decline(given) or translate_moe.decline_device(given)
        if reason is None:
            return translate_moe.run(given)
        if backend == "flashinfer":
            translate.refuse(reason)
    return moe_reference.experts(given)


def grouped_matmul(
    x: Tensor,
    w: Tensor | TorchWeights,
    group_sizes: Any,
    *,
    transposed: bool = False,
    out_dtype: torch.dtype | None = None,
    backend: TorchBackendName = "auto",
) -> Tensor:
    """`jaxattn.moe.grouped_matmul` in plain Torch. `backend="flashinfer"` is refused.

    Returns:
        The products, `[M, N]`.
    """
    given = moe_arguments.grouped_matmul(x, w, group_sizes, transposed, out_dtype)
    _only_plain("grouped_matmul", backend, x.device)
    return moe_reference.grouped_matmul(_checked(moe_in_jax.grouped_matmul, given))


def _only_plain(name: str, backend: str, device: torch.device) -> None:
    if launch.on_flashinfer(backend, device) and backend != "auto":
        translate.refuse(f"only experts is translated, and not {name}")


def _checked(call: Any, given: dict[str, Any]) -> dict[str, Any]:
    """With every tensor detached, and on the device of the first."""
    moe_in_jax.check(call, given | {"backend": "xla"})
    device = next(iter(given.values())).device
    return {name: values.beside(x.detach(), device) if isinstance(x, Tensor) else x for name, x in given.items()}
