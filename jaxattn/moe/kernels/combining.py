"""Add up each token's picks, in their order and with no atomics, so that the bits are the same in every run."""

import dataclasses

import triton
import triton.language as tl

from jaxattn.backends.triton.kernels.common import wait_for_inputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class CombiningSpec:
    capability: int
    experts: int
    top_k: int
    hidden: int
    block: int  # columns of a program


@triton.jit
def combine_kernel(Parts: tl.tensor, Ids: tl.tensor, Weights: tl.tensor, Out: tl.tensor, S: tl.constexpr) -> None:
    """`Parts` is `[T, k, H]`. Nothing was written there for a pick that names no expert."""
    wait_for_inputs(S)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * S.block + tl.arange(0, S.block)
    total = tl.full((S.block,), 0, tl.float32)
    for i in tl.range(S.top_k, loop_unroll_factor=min(S.top_k, 8)):
        pick = token * S.top_k + i
        expert = tl.load(Ids + pick)
        exists = (expert >= 0) & (expert < S.experts)
        part = tl.load(Parts + pick * S.hidden + columns, mask=exists & (columns < S.hidden), other=0).to(tl.float32)
        if Weights is not None:
            part *= tl.where(exists, tl.load(Weights + pick).to(tl.float32), 0)
        total += part
    tl.store(Out + token * S.hidden + columns, total.to(Out.dtype.element_ty), mask=columns < S.hidden)
