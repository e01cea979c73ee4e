"""The public call that turns a router's logits into picks."""

import functools
from typing import Literal, get_args

import jax
import jax.numpy as jnp

from jaxattn.backends.registry import BackendName
from jaxattn.core import checks, placement, rules
from jaxattn.moe import picking, runners
from jaxattn.moe.picking import RoutingRule, Scoring
from jaxattn.quant.common import FLOATS, one_of


def route(
    logits: jax.Array,
    top_k: int,
    *,
    scoring: Scoring = "softmax",
    normalize: bool = True,
    bias: checks.Floats | None = None,
    bias_on: Literal["scores", "logits"] = "scores",
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
    backend: BackendName = "auto",
) -> tuple[jax.Array, jax.Array]:
    """Pick each token's experts, and weigh them. By default it takes the top logits, with a softmax over those.

    The picks are distinct, the best comes first, and a tie goes to the lower id. A NaN logit is picked, and weighs NaN.

    Args:
        logits: The router's logits, `[T, E]`. The arithmetic is in float32.
        top_k: The number of experts that a token picks.
        scoring: What makes a score of a logit: a `"softmax"` over all the experts, a `"sigmoid"`, or `"none"`.
        normalize: Whether the picks' scores are divided by their sum. With `"none"` it must be False.
        bias: What is added for the choice alone, `[E]`. It never changes a weight.
        bias_on: Whether `bias` is added to the `"scores"`, as in DeepSeek V3, or to the `"logits"`.
        groups: The number of equal runs that the experts form. A run is worth the sum of its two best biased scores.
        top_groups: The number of best runs within which a token picks. It goes with `groups`.
        scale: A last factor of the weights, such as DeepSeek's `routed_scaling_factor`.
        backend: As for `experts`.

    Returns:
        The int32 ids and the float32 weights, both `[T, top_k]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn import moe
        >>> ids, weights = moe.route(jnp.array([[2.0, -1.0, 1.0, 1.5]]), 2)
        >>> ids.tolist(), [round(weight, 4) for weight in weights[0].tolist()]
        ([[0, 3]], [0.6225, 0.3775])
    """
    logits = checks.tensor("logits", logits, "T, E", FLOATS)
    count = logits.shape[1]
    one_of("scoring", scoring, get_args(Scoring.__value__))
    if rules.flag("normalize", normalize) and scoring == "none":
        raise ValueError("scoring='none' leaves the logits as the weights, so it needs normalize=False")
    if one_of("bias_on", bias_on, ("scores", "logits")) == "logits" and bias is None:
        raise ValueError("bias_on='logits' needs a bias")
    scale = rules.real("scale", scale)
    rules.check_numbers("scale", [scale], positive=False, logits=False)
    groups, top_groups = _groups(groups, top_groups, count)
    top_k, choices = checks.static_int("top_k", top_k, minimum=1), count // groups * top_groups
    if top_k > choices:
        raise ValueError(f"top_k must be at most the {choices} experts that a token may choose among, got {top_k}")
    if top_groups == groups:
        groups = top_groups = 1
    rule = RoutingRule(
        top_k=top_k,
        scoring=scoring,
        normalize=bool(normalize),
        by_logits=bias_on == "logits" or (bias is None and groups == 1),
        groups=groups,
        top_groups=top_groups,
        scale=scale,
    )
    if not (isinstance(bias, jax.Array) and bias.shape == (count,) and bias.dtype in FLOATS):
        bias = None if bias is None else checks.floats("bias", bias, [(count,)], logits=True)
    # XLA can divide plain JAX among devices, and would gather the logits for a kernel.
    divided = placement.is_divided(logits) or placement.is_on_several_devices(logits)
    runner = runners.choose(backend, logits)
    run = functools.partial(_route, None if divided and backend == "auto" else runner, rule)
    return checks.forward_only("moe.route", run, logits, bias)


@functools.partial(jax.jit, static_argnums=(0, 1))
@checks.numpy_rules
def _route(
    runner: runners.Runner | None, rule: RoutingRule, logits: jax.Array, bias: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    if not len(logits):
        return jnp.zeros((0, rule.top_k), jnp.int32), jnp.zeros((0, rule.top_k), jnp.float32)
    return picking.route(rule, logits, bias) if runner is None else runner.route(rule, logits, bias)


def _groups(groups: int | None, top_groups: int | None, num_experts: int) -> tuple[int, int]:
    if groups is None and top_groups is None:
        return 1, 1
    if groups is None or top_groups is None:
        raise ValueError(f"groups and top_groups go together, got {groups} and {top_groups}")
    groups = checks.static_int("groups", groups, minimum=1)
    top_groups = checks.static_int("top_groups", top_groups, minimum=1)
    if num_experts % groups or (top_groups < groups and num_experts < 2 * groups):
        raise ValueError(f"groups must divide the {num_experts} experts into runs of at least 2, got {groups}")
    if top_groups > groups:
        raise ValueError(f"top_groups must be at most groups, {groups}; got {top_groups}")
    return groups, top_groups
