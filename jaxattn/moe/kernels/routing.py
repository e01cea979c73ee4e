"""Pick and weigh the experts of a few tokens. It restates `picking.route`."""

import dataclasses

import triton
import triton.language as tl

from jaxattn.backends.triton.kernels.common import wait_for_inputs
from jaxattn.core import rules
from jaxattn.moe import picking

_TAKEN = tl.constexpr(rules.INT32_MIN)  # the rank of what cannot be picked
_HIGHEST = tl.constexpr(rules.INT32_MAX)
_LEAST_TOTAL = tl.constexpr(picking.LEAST_TOTAL)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoutingSpec:
    """All that the kernel knows when it is compiled. A `block_` size is padded to a power of two."""

    capability: int
    rule: picking.RoutingRule
    run: int  # experts in a group
    block_tokens: int
    block_groups: int
    block_run: int
    block_picks: int


@triton.jit
def route_kernel(
    Logits: tl.tensor, Bias: tl.tensor, Ids: tl.tensor, Weights: tl.tensor, num_tokens: tl.tensor, S: tl.constexpr
) -> None:
    wait_for_inputs(S)
    tokens = (tl.program_id(0).to(tl.int64) * S.block_tokens + tl.arange(0, S.block_tokens))[:, None]
    places = tl.arange(0, S.block_groups * S.block_run)[None, :]
    group, within = places // S.block_run, places % S.block_run
    experts, exists = group * S.run + within, (group < S.rule.groups) & (within < S.run)
    row = Logits + tl.minimum(tokens, num_tokens - 1) * (S.rule.groups * S.run)
    logits = tl.load(row + experts, mask=exists, other=-float("inf")).to(tl.float32)

    scores = _scores(logits, S)
    merit = logits if S.rule.by_logits else scores
    if Bias is not None:
        merit += tl.load(Bias + experts, mask=exists, other=0).to(tl.float32)
    ranks = tl.where(exists, _ranks(merit), _TAKEN)
    if S.rule.groups > 1:
        ranks = _within_best_groups(merit, ranks, S)

    picks = tl.arange(0, S.block_picks)[None, :]
    ids = tl.full((S.block_tokens, S.block_picks), 0, tl.int32)
    weights = tl.full((S.block_tokens, S.block_picks), 0, tl.float32)
    for pick in range(S.rule.top_k):
        place = _first_best(ranks, places, 1)
        ids = tl.where(picks == pick, place // S.block_run * S.run + place % S.block_run, ids)
        weights = tl.where(picks == pick, tl.sum(tl.where(places == place, scores, 0), 1, keep_dims=True), weights)
        ranks = tl.where(places == place, _TAKEN, ranks)
    if S.rule.normalize:
        weights /= tl.sum(weights, 1, keep_dims=True) + _LEAST_TOTAL

    wanted = (tokens < num_tokens) & (picks < S.rule.top_k)
    tl.store(Ids + tokens * S.rule.top_k + picks, ids, mask=wanted)
    tl.store(Weights + tokens * S.rule.top_k + picks, weights * S.rule.scale, mask=wanted)


@triton.jit
def _scores(logits: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.rule.scoring == "softmax":
        powers = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores = powers / tl.sum(powers, 1, keep_dims=True)
    elif S.rule.scoring == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        scores = logits
    return scores


@triton.jit
def _within_best_groups(merit: tl.tensor, ranks: tl.tensor, S: tl.constexpr) -> tl.tensor:
    merit = tl.reshape(merit, (S.block_tokens, S.block_groups, S.block_run))
    runs = tl.reshape(ranks, (S.block_tokens, S.block_groups, S.block_run))
    within, groups = tl.arange(0, S.block_run)[None, None, :], tl.arange(0, S.block_groups)[None, :, None]
    is_best = within == _first_best(runs, within, 2)
    is_second = within == _first_best(tl.where(is_best, _TAKEN, runs), within, 2)
    worth = tl.sum(tl.where(is_best | is_second, merit, 0), 2, keep_dims=True)
    left = tl.where(groups < S.rule.groups, _ranks(worth), _TAKEN)
    for _ in range(S.rule.top_groups):
        left = tl.where(groups == _first_best(left, groups, 1), _TAKEN, left)
    return tl.reshape(tl.where(left == _TAKEN, runs, _TAKEN), ranks.shape)


@triton.jit
def _first_best(ranks: tl.tensor, places: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(ranks == tl.max(ranks, AXIS, keep_dims=True), places, _HIGHEST), AXIS, keep_dims=True)


@triton.jit
def _ranks(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x == x, tl.where(bits < 0, -(bits & _HIGHEST), bits), _HIGHEST)
