"""The arguments of the calls for experts, as flat tensors and plain values. `torch.compile` can trace this module.

Only their types are checked here. Every other rule is that of `jaxattn.moe`.
"""

from typing import Any, get_args

import torch
from torch import Tensor

from jaxattn.core import rules
from jaxattn.moe.layer import Activation, RowOrder
from jaxattn.moe.picking import Scoring
from jaxattn.quant.common import one_of
from jaxattn.torch_common import arguments, dtypes, expert_weights

_ACTIVATIONS, _ORDERS, _SCORINGS = (get_args(names.__value__) for names in (Activation, RowOrder, Scoring))


def route(
    logits: Any,
    top_k: Any,
    scoring: Any,
    normalize: Any,
    bias: Any,
    bias_on: Any,
    groups: Any,
    top_groups: Any,
    scale: Any,
) -> dict[str, Any]:
    return {
        "logits": arguments.tensor("logits", logits, "T, E", dtypes.FLOATS),
        "top_k": rules.count("top_k", top_k, minimum=1),
        "scoring": one_of("scoring", scoring, _SCORINGS),
        "normalize": rules.flag("normalize", normalize),
        "bias": _floats("bias", bias),
        "bias_on": one_of("bias_on", bias_on, ("scores", "logits")),
        "groups": None if groups is None else rules.count("groups", groups, minimum=1),
        "top_groups": None if top_groups is None else rules.count("top_groups", top_groups, minimum=1),
        "scale": rules.real("scale", scale),
    }


def experts(x: Any, w_in: Any, w_out: Any, ids: Any, weights: Any, **options: Any) -> dict[str, Any]:
    x = arguments.tensor("x", x, "T, H", dtypes.FLOATS)
    weights = weights if isinstance(weights, Tensor) else arguments.floats("weights", weights)
    return {
        "x": x,
        **expert_weights.flatten("w_in", expert_weights.of("w_in", w_in, "E, 2I, H")),
        **expert_weights.flatten("w_out", expert_weights.of("w_out", w_out, "E, H, I")),
        "ids": _int32(arguments.indices("ids", ids, "T, k")),
        "weights": arguments.tensor("weights", weights, "T, k", dtypes.FLOATS),
        "activation": one_of("activation", options["activation"], _ACTIVATIONS),
        "order": one_of("order", options["order"], _ORDERS),
        **{name: _bias(name, options[name]) for name in ("bias_in", "bias_out")},
        **{name: _floats(name, options[name]) for name in ("alpha", "beta", "limit")},
        "weigh_input": rules.flag("weigh_input", options["weigh_input"]),
        "first_expert": _int32(arguments.index("first_expert", options["first_expert"])),
        "out_dtype": _out_dtype(options["out_dtype"], x),
    }


def grouped_matmul(x: Any, w: Any, group_sizes: Any, transposed: Any, out_dtype: Any) -> dict[str, Any]:
    x, transposed = arguments.tensor("x", x, "M, K", dtypes.FLOATS), rules.flag("transposed", transposed)
    return {
        "x": x,
        **expert_weights.flatten("w", expert_weights.of("w", w, "G, N, K" if transposed else "G, K, N")),
        "group_sizes": _int32(arguments.indices("group_sizes", group_sizes, "G")),
        "transposed": transposed,
        "out_dtype": _out_dtype(out_dtype, x),
    }


def _int32(indices: Tensor) -> Tensor:
    """A wider value saturates, as a traced one does in JAX. Looking for one would wait for a GPU."""
    return (indices.clamp(rules.INT32_MIN, rules.INT32_MAX) if indices.dtype == torch.int64 else indices).int()


def _floats(name: str, value: Any) -> Tensor | None:
    return None if value is None else arguments.floats(name, value)


def _bias(name: str, value: Any) -> Tensor | None:
    return None if value is None else arguments.tensor(name, value, "E, rows", dtypes.FLOATS)


def _out_dtype(out_dtype: Any, x: Tensor) -> torch.dtype:
    return x.dtype if out_dtype is None else dtypes.torch_dtype("out_dtype", out_dtype, dtypes.FLOATS)
