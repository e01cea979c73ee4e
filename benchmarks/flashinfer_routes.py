"""Every way in which FlashInfer could be the fastest for a batch, as an engine would call it."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from jaxattn.torch_backend import translate
from jaxattn.torch_backend.problem import TorchProblem
from jaxattn.torch_backend.translate import Call


@dataclasses.dataclass(frozen=True)
class Part:
    """One call, for consecutive requests."""

    rows: slice
    call: Call

    def keywords(self, problem: TorchProblem, out: torch.Tensor) -> dict[str, Any]:
        """Those that change from layer to layer. Without `out`, FlashInfer would fill a new tensor with zeros."""
        pages = problem.pages.k, problem.pages.v
        if self.call.plan is None:
            return {"query": problem.q[self.rows], "kv_cache": _heads_first(pages), "out": out[self.rows]}
        if self.call.arguments["kv_layout"] == "HND":
            pages = _heads_first(pages)
        return {"q": problem.q[self.rows], "paged_kv_cache": pages, "out": out[self.rows]}


def routes(problem: TorchProblem) -> dict[str, list[Part]]:
    """The whole batch on each of FlashInfer's kernels, and each pairing of kernels for decode and prefill apart."""
    found = {name: [part] for name, part in _kernels(problem, 0, len(problem.seq_lens)).items()}
    decodes = np.diff(problem.starts) == 1
    bounds = [0, *(np.flatnonzero(decodes[1:] != decodes[:-1]) + 1), len(decodes)]
    if len(bounds) > 2:
        choices = [_kernels(problem, first, last).items() for first, last in itertools.pairwise(bounds)]
        for choice in itertools.product(*choices):
            found[" + ".join(name for name, _ in choice)] = [part for _, part in choice]
    return found


def _kernels(problem: TorchProblem, first: int, last: int) -> dict[str, Part]:
    """For the requests from `first` up to `last`."""
    starts = problem.starts[first : last + 1]
    rows = slice(int(starts[0]), int(starts[-1]))
    seq_lens, table = problem.seq_lens[first:last], problem.table[first:last]
    some = dataclasses.replace(problem, q=problem.q[rows], starts=starts - starts[0], seq_lens=seq_lens, table=table)
    call = translate.FlashInferAttention(some).call
    assert call is not None
    if call.plan is None:
        return {"trtllm": Part(rows, call)}
    kind = "decode" if call.function is translate.DECODE else "prefill"
    options: dict[str, dict[str, Any]] = {f"{kind} fa2": {"backend": "fa2"}}
    if not problem.pages.pool.quantised:  # FA3 reads an fp8 cache only with fp8 queries
        options[f"{kind} fa3"] = {"backend": "fa3"}
    if kind == "decode":
        options["decode without tensor cores"] = {"use_tensor_cores": False}
    return {
        name: Part(rows, dataclasses.replace(call, arguments=call.arguments | each)) for name, each in options.items()
    }


def step_of(
    route: Sequence[Part],
    prepare: Callable[[Call], Callable[..., Any]],
    copies: Sequence[TorchProblem],
    outs: list[torch.Tensor],
) -> Callable[[], list[torch.Tensor]]:
    """Plans once. The step has a layer for each of `outs`, and they read the copies in turn, as ours do."""
    planned = [(part, prepare(part.call)) for part in route]

    def step() -> list[torch.Tensor]:
        for problem, out in zip(itertools.cycle(copies), outs):
            for part, launch in planned:
                launch(**part.keywords(problem, out))
        return outs

    return step


def _heads_first(pages: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    return pages[0].transpose(1, 2), pages[1].transpose(1, 2)
