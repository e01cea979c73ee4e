"""Sort the picks by expert. Each expert's program reads all the ids, so none waits for another, and order is kept."""

import dataclasses

import triton
import triton.language as tl

from jaxattn.backends.triton.kernels.common import wait_for_inputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class SortingSpec:
    capability: int
    block: int  # ids in a step


@triton.jit
def sort_kernel(Ids: tl.tensor, Picks: tl.tensor, Starts: tl.tensor, num_picks: tl.tensor, S: tl.constexpr) -> None:
    """Expert `e` has the picks `Picks[Starts[e] : Starts[e + 1]]`. Those that name no expert are in no list."""
    wait_for_inputs(S)
    expert = tl.program_id(0)
    earlier = tl.full((S.block,), 0, tl.int32)
    for first in range(0, num_picks, S.block):
        _, ids = _load_ids(Ids, first, num_picks, S)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    end = tl.sum(earlier)
    tl.store(Starts + expert, end)

    for first in range(0, num_picks, S.block):
        picks, ids = _load_ids(Ids, first, num_picks, S)
        own = (ids == expert).to(tl.int32)
        tl.store(Picks + end + (tl.cumsum(own, 0) - own), picks, mask=ids == expert)
        end += tl.sum(own)
    tl.store(Starts + expert + 1, end, mask=expert + 1 == tl.num_programs(0))


@triton.jit
def _load_ids(Ids: tl.tensor, first: tl.tensor, num_picks: tl.tensor, S: tl.constexpr) -> tuple:
    picks = first + tl.arange(0, S.block)
    return picks, tl.load(Ids + picks, mask=picks < num_picks, other=-1)
