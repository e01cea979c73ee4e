"""Turn a padded mask into the cheapest of jaxattn's options that says exactly the same."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import torch

from jaxattn.core.rules import power_of_two

_BLOCK = 1 << 24  # entries of a mask that are evaluated at once

type Rule = Callable[[range], torch.Tensor]


@dataclasses.dataclass(frozen=True)
class RowOrder:
    """A padded batch in jaxattn's order: each request's chosen rows in turn, and then all the others."""

    order: torch.Tensor  # [B * L]
    starts: torch.Tensor  # [B + 1]

    @classmethod
    def of(cls, chosen: torch.Tensor) -> Self:
        starts = torch.nn.functional.pad(chosen.sum(1), (1, 0)).cumsum(0, dtype=torch.int32)
        return cls((~chosen).flatten().byte().argsort(stable=True), starts)


@dataclasses.dataclass(frozen=True)
class Sight:
    """The queries that see any key, and the options that say which. Keys are counted without padding."""

    queries: RowOrder
    options: dict[str, Any]


def rows_of(x: torch.Tensor) -> torch.Tensor:
    """From `[B, H, L, D]` to `[B * L, H, D]`."""
    return x.transpose(1, 2).flatten(0, 1)


def of_rule(rule: Rule, columns: range, real: torch.Tensor, window: int | None) -> Sight:
    """Evaluate every entry, a block of rows at a time. Only a mask that is not ranges is ever held whole."""
    step = max(_BLOCK // real.numel(), 1)
    blocks = [columns[start : start + step] for start in range(0, len(columns), step)]
    rank = real.cumsum(1)
    begins, ends = [], []
    for block in blocks:
        seen = (rule(block) & real[:, None]).view(torch.uint8)
        count = seen.sum(2, dtype=torch.int32)
        begin = rank.gather(1, seen.argmax(2)) - 1
        end = rank.flip(1).gather(1, seen.flip(2).argmax(2))
        if ((count > 0) & (count != end - begin)).any():
            return _of_bits(rule, blocks, real)
        begins.append(torch.where(count > 0, begin, 0))
        ends.append(torch.where(count > 0, end, 0))
    return of_ranges(torch.cat(begins, dim=1), torch.cat(ends, dim=1), real, window)


def of_ranges(begin: torch.Tensor, end: torch.Tensor, real: torch.Tensor, window: int | None) -> Sight:
    """`begin` and `end` are `[B, queries]`. `window` is only a guess, which is used if it gives the same ranges."""
    live = end > begin
    queries = RowOrder.of(live)
    num_keys = real.sum(1, keepdim=True)
    causal_end = num_keys - live.sum(1, keepdim=True) + live.cumsum(1)
    causal_begin = (causal_end - window).clamp(min=0) if window else 0
    if ((begin == causal_begin) & (end == causal_end) | ~live).all():
        return Sight(queries, {"sliding_window": window or None})
    if ((begin == 0) & (end == num_keys) | ~live).all():
        return Sight(queries, {"causal": False})
    ranges = torch.stack([begin, end], dim=2).flatten(0, 1)
    return Sight(queries, {"key_ranges": ranges[queries.order].int()})


def _of_bits(rule: Rule, blocks: list[range], real: torch.Tensor) -> Sight:
    real_first = (~real).byte().argsort(dim=1, stable=True)[:, None]
    seen = torch.cat([(rule(block) & real[:, None]).take_along_dim(real_first, dim=2) for block in blocks], dim=1)
    queries = RowOrder.of(seen.any(2))
    spare = power_of_two(real.shape[1]) - real.shape[1]
    return Sight(queries, {"mask": torch.nn.functional.pad(seen.flatten(0, 1)[queries.order], (0, spare))})
