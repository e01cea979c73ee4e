"""The calls of `jaxattn.moe` on Torch tensors, on one device. They run under `torch.compile`, and copy no weight.

`QuantizedWeights` has the constructors of its namesake in `jaxattn.moe`, and takes tensors.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from jaxattn.bridge import moe_operators  # noqa: F401  (registers the operators)
from jaxattn.moe.layer import Activation, RowOrder
from jaxattn.moe.picking import Scoring
from jaxattn.torch_common import moe_arguments
from jaxattn.torch_common.expert_weights import Scale, TorchWeights

__all__ = ["QuantizedWeights", "experts", "grouped_matmul", "route"]

QuantizedWeights = TorchWeights

_ops = torch.ops.jaxattn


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
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Pick each token's experts, and weigh them. The arguments are those of `jaxattn.moe.route`.

    Returns:
        The int32 ids and the float32 weights, both `[T, top_k]`.
    """
    given = moe_arguments.route(logits, top_k, scoring, normalize, bias, bias_on, groups, top_groups, scale)
    return _ops.moe_route(**given, backend=backend)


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
    backend: str = "auto",
) -> Tensor:
    """Send each token through the experts that it picked, with the arguments of `jaxattn.moe.experts`.

    `w_in` and `w_out` must be contiguous, and aligned as Torch allocates them. `ids` may be int64. `ids`, `weights`,
    `alpha`, `beta`, `limit` and `first_expert` are data, and may stay on the host.

    Returns:
        The result, `[T, H]`.

    Examples:
        >>> import torch
        >>> from jaxattn.bridge import moe
        >>> x = torch.tensor([[1.0, 2.0]])
        >>> w_in = torch.tensor([[[0.0, 1.0], [1.0, 0.0]], [[1.0, 0.0], [0.0, 2.0]]])
        >>> w_out = torch.tensor([[[1.0], [2.0]], [[-1.0], [1.0]]])
        >>> [round(y, 3) for y in moe.experts(x, w_in, w_out, [[0, 1]], [[0.75, 0.25]])[0].tolist()]
        [0.59, 3.373]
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
    return _ops.moe_experts(**given, backend=backend)


def grouped_matmul(
    x: Tensor,
    w: Tensor | TorchWeights,
    group_sizes: Any,
    *,
    transposed: bool = False,
    out_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> Tensor:
    """Multiply each run of rows by its own matrix, with the arguments of `jaxattn.moe.grouped_matmul`.

    A plain `w` may be a transposed view. `group_sizes` on the host are checked, and on a GPU they count as traced.

    Returns:
        The products, `[M, N]`.
    """
    given = moe_arguments.grouped_matmul(x, w, group_sizes, transposed, out_dtype)
    return _ops.moe_grouped_matmul(**given, backend=backend)
