"""What FlashInfer's TRT-LLM calls for a layer of experts share: their routing, their scales and their results."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import moe
from jaxattn.compat.flashinfer import moe_operands as operands
from jaxattn.compat.flashinfer.moe_enums import ActivationType, RoutingMethodType, meaning
from jaxattn.core import checks, rules
from jaxattn.moe import QuantizedWeights
from jaxattn.moe.layer import Activation, RowOrder
from jaxattn.moe.picking import Scoring
from jaxattn.quant.common import BF16, FLOATS, finite, rounded

ACTIVATIONS: dict[ActivationType, Activation] = {
    ActivationType.Swiglu: "swiglu",
    ActivationType.Geglu: "geglu_tanh",  # TRT-LLM approximates the normal distribution by a tanh, and CUTLASS does not
    ActivationType.Relu2: "relu2",
}


class _RoutingMethod(NamedTuple):
    scoring: Scoring
    normalize: bool
    bias_on: Any = None  # None where the kernels read neither the bias nor the factor


_METHODS = {
    RoutingMethodType.Default: _RoutingMethod("softmax", False),
    RoutingMethodType.Renormalize: _RoutingMethod("softmax", True),
    RoutingMethodType.DeepSeekV3: _RoutingMethod("sigmoid", True, "scores"),
    RoutingMethodType.Llama4: _RoutingMethod("sigmoid", False),
    RoutingMethodType.RenormalizeNaive: _RoutingMethod("softmax", True),
    RoutingMethodType.TopK: _RoutingMethod("none", False),
    RoutingMethodType.SigmoidRenorm: _RoutingMethod("sigmoid", True),
    RoutingMethodType.MiniMax2: _RoutingMethod("sigmoid", True, "scores"),
    RoutingMethodType.Sigmoid: _RoutingMethod("sigmoid", False),
    RoutingMethodType.TopKSigmoid: _RoutingMethod("sigmoid", False),
    RoutingMethodType.LogitBiasSigmoidRenorm: _RoutingMethod("sigmoid", True, "logits"),
    RoutingMethodType.LogitBiasSigmoid: _RoutingMethod("sigmoid", False, "logits"),
}


class TrtllmPicks(NamedTuple):
    ids: jax.Array  # [T, k], counted from this rank's first expert
    weights: jax.Array  # [T, k], float32 that bfloat16 holds exactly


def pick(
    routing_logits: Any,
    routing_bias: Any,
    *,
    num_tokens: int,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    local_expert_offset: Any,
    routed_scaling_factor: Any,
    routing_method_type: int,
    norm_topk_prob: bool,
) -> TrtllmPicks:
    scoring, normalize, bias_on = meaning("routing_method_type", routing_method_type, _METHODS)
    method = RoutingMethodType(int(routing_method_type))
    count = checks.static_int("num_experts", num_experts, minimum=1)
    logits = operands.shaped("routing_logits", routing_logits, "T, num_experts", (num_tokens, count), FLOATS)
    if method == RoutingMethodType.Llama4 and checks.static_int("top_k", top_k, minimum=1) != 1:
        raise ValueError(f"top_k must be 1 with Llama4 routing, got {top_k}")
    if not rules.flag("norm_topk_prob", norm_topk_prob) and method == RoutingMethodType.SigmoidRenorm:
        normalize = False
    options: dict[str, Any] = {}
    if bias_on and routing_bias is not None:
        options.update(bias=checks.floats("routing_bias", routing_bias, [(count,)], logits=True), bias_on=bias_on)
    elif bias_on == "logits":
        raise ValueError(f"{method.name} routing needs routing_bias, got None")
    if method == RoutingMethodType.DeepSeekV3:
        options.update(_groups(n_group, topk_group, count))
    ids, weights = moe.route(logits, top_k, scoring=scoring, normalize=normalize, **options)
    if bias_on and routed_scaling_factor is not None:
        weights *= checks.floats("routed_scaling_factor", routed_scaling_factor, [()])
    if not checks.is_traced(local_expert_offset):
        checks.static_int("local_expert_offset", local_expert_offset, minimum=0)
    return TrtllmPicks(ids - checks.indices("local_expert_offset", local_expert_offset, 0), rounded(weights, BF16))


def _groups(n_group: int | None, topk_group: int | None, num_experts: int) -> dict[str, int]:
    if n_group is None or checks.static_int("n_group", n_group, minimum=0) <= 1:
        return {}
    if num_experts % n_group or checks.static_int("topk_group", topk_group, minimum=1) > n_group:
        raise ValueError(
            f"n_group must divide the {num_experts} experts, and be at least topk_group; got {n_group} and {topk_group}"
        )
    return {"groups": n_group, "top_groups": topk_group}  # type: ignore[dict-item]


def refuse_shared_experts(num_fused_shared_experts: int | None) -> None:
    if num_fused_shared_experts:
        raise NotImplementedError("jaxattn does not implement num_fused_shared_experts; leave it at None or 0")


@dataclasses.dataclass(frozen=True)
class TrtllmLayer:
    """The sizes of this rank's experts, and their activation."""

    count: int
    hidden: int
    intermediate: int
    activation: Activation

    @classmethod
    def checked(cls, local_num_experts: int, hidden: int, intermediate_size: int, activation_type: int) -> Self:
        return cls(
            checks.static_int("local_num_experts", local_num_experts, minimum=1),
            hidden,
            checks.static_int("intermediate_size", intermediate_size, minimum=1),
            meaning("activation_type", activation_type, ACTIVATIONS),
        )

    @property
    def gated(self) -> bool:
        return self.activation != "relu2"

    @property
    def rows(self) -> int:
        """Those of the first matrix."""
        return 2 * self.intermediate if self.gated else self.intermediate

    def require_multiples(self, of: int) -> None:
        if self.hidden % of or self.rows % of:
            raise ValueError(
                f"the hidden size of hidden_states and the rows of gemm1_weights must be multiples of {of}; got "
                f"{self.hidden}, and {self.rows} for intermediate_size={self.intermediate}"
            )

    def matrices(self, w1: Any, w2: Any, dtype: np.dtype, per_element: int = 1) -> tuple[jax.Array, jax.Array]:
        halved = " / 2" if per_element == 2 else ""
        axes = f"local_num_experts, {'2 * ' if self.gated else ''}intermediate_size, H{halved}"
        w1 = operands.shaped("gemm1_weights", w1, axes, (self.count, self.rows, self.hidden // per_element), [dtype])
        axes = f"local_num_experts, H, intermediate_size{halved}"
        shape = self.count, self.hidden, self.intermediate // per_element
        return w1, operands.shaped("gemm2_weights", w2, axes, shape, [dtype])

    def weight_scales(self, cu: jax.Array, cg: jax.Array, c2: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The two matrices' scales.

        The kernels compute `c2 * w2 @ (cu * u * act(cg * g))`, or without a gate `c2 * w2 @ (cu * act(cg * u))`. Since
        nothing is rounded between the products, `cg` can scale all of the first, and the second make up for it.
        """
        return cg, c2 * (cu / cg if self.gated else cu)

    def settings(self, bias_in: Any, bias_out: Any, alpha: Any, beta: Any, limit: Any) -> dict[str, Any]:
        """The biases and SwiGLU's settings that were given, as keywords of `moe.experts`."""
        names = "gemm1_alpha gemm1_beta gemm1_clamp_limit"
        settings = operands.swiglu_settings(names, (alpha, beta, limit), self.activation, self.count)
        if bias_in is not None:
            settings["bias_in"] = operands.bias("gemm1_bias", bias_in, self.count, self.rows)
        if bias_out is not None:
            settings["bias_out"] = operands.bias("gemm2_bias", bias_out, self.count, self.hidden)
        return settings

    def run(
        self,
        x: jax.Array,
        w_in: QuantizedWeights,
        w_out: QuantizedWeights,
        picks: TrtllmPicks,
        *,
        order: RowOrder,
        do_finalize: bool,
        output: Any,
        weigh_input: bool = False,
        **settings: Any,
    ) -> list[jax.Array]:
        """`[output]`, or `[gemm2_output, expert_weights, expanded_idx_to_permuted_idx]`."""
        operands.check_output(output, x.shape, BF16)
        settings.update(
            activation=self.activation,
            order=order if self.gated else "gate_up",
            weigh_input=weigh_input,
            out_dtype=BF16,
        )
        if rules.flag("do_finalize", do_finalize):
            return [moe.experts(x, w_in, w_out, picks.ids, picks.weights, **settings)]
        # Each pick becomes a token of its own, so its row is where its index says.
        ids = picks.ids.reshape(-1, 1)
        weights = picks.weights.reshape(-1, 1) if weigh_input else jnp.ones(ids.shape, jnp.float32)
        parts = moe.experts(jnp.repeat(x, picks.ids.shape[1], axis=0), w_in, w_out, ids, weights, **settings)
        rows = jnp.where((ids[:, 0] >= 0) & (ids[:, 0] < self.count), jnp.arange(len(ids), dtype=jnp.int32), -1)
        return [parts, picks.weights.astype(BF16), rows]


def in_model_units(settings: dict[str, Any], cg: jax.Array, c2: jax.Array) -> dict[str, Any]:
    """The kernels add and clamp before they scale, and `moe.experts` does so after."""
    factors = {"beta": cg, "limit": cg, "bias_in": cg[:, None], "bias_out": c2[:, None]}
    scaled = {name: settings[name].astype(jnp.float32) * factors[name] for name in settings if name in factors}
    if "limit" in scaled:
        scaled["limit"] = finite(scaled["limit"])  # the largest float32 stands for no limit
    return settings | scaled
