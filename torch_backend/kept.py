"""The part of a batch that FlashInfer is given: the rows that see a key, and the pages that still exist."""

from typing import Any

import numpy as np
import torch

from jaxattn.torch_backend.problem import TorchProblem


class KeptBatch:
    """Its attributes describe the kept requests, whose rows follow one another without padding."""

    def __init__(self, problem: TorchProblem) -> None:
        self._problem = problem
        if problem.is_ranged:
            own_rows, visible = _rows_by_mask(problem)
        else:
            own_rows, visible = _rows_by_length(problem), []
        counts = np.array([len(rows) for rows in own_rows], np.int64)
        kept = counts > 0
        self.query_lens, self.starts = counts[kept], np.cumsum([0, *counts[kept]])
        self.key_lens, self.table = _without_released_pages(
            problem.seq_lens[kept], problem.table[kept], problem.pages.pool.page_size
        )
        self._visible = [each for each in visible if len(each)]
        rows = np.concatenate([np.arange(0), *own_rows])
        self._rows = None if len(rows) == len(problem.q) else torch.tensor(rows, device=problem.q.device)

    @property
    def is_empty(self) -> bool:
        return not len(self.query_lens)

    @property
    def is_decode(self) -> bool:
        return bool((self.query_lens == 1).all())

    @property
    def used(self) -> np.ndarray:
        """Which entries of the table are pages."""
        return np.arange(self.table.shape[1]) * self._problem.pages.pool.page_size < self.key_lens[:, None]

    def indices(self, values: Any, *, on_host: bool = False) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cpu" if on_host else self._problem.q.device)

    def queries(self, dtype: torch.dtype) -> torch.Tensor:
        q = self._problem.q.to(dtype)  # fp8 queries widen exactly
        return q if self._rows is None else q[self._rows]

    def flat_mask(self) -> torch.Tensor:
        """If the problem is ranged: each request's `[rows, keys]` in turn, without the keys of released pages."""
        return torch.cat([each[:, -count:].flatten() for each, count in zip(self._visible, self.key_lens, strict=True)])

    def in_place(self, result: torch.Tensor, fill: float) -> torch.Tensor:
        """The kept rows of a result among all of the problem's, where the others are `fill`."""
        if self._rows is None:
            return result
        return result.new_full((len(self._problem.q), *result.shape[1:]), fill).index_copy_(0, self._rows, result)


def _rows_by_length(problem: TorchProblem) -> list[np.ndarray]:
    """A causal request with more rows than keys keeps its last ones."""
    counts = np.diff(problem.starts) * (problem.seq_lens > 0)
    if problem.right == 0:
        counts = np.minimum(counts, problem.seq_lens)
    return [np.arange(end - count, end) for end, count in zip(problem.starts[1:], counts, strict=True)]


def _rows_by_mask(problem: TorchProblem) -> tuple[list[np.ndarray], list[torch.Tensor]]:
    """For each request, its rows that see a key, and which keys those see."""
    own_rows, masks = [], []
    for start, end, key_len in zip(problem.starts[:-1], problem.starts[1:], problem.seq_lens, strict=True):
        visible = problem.visible(slice(int(start), int(end)), int(key_len))
        (rows,) = visible.any(1).nonzero(as_tuple=True)
        own_rows.append(start + rows.cpu().numpy())
        masks.append(visible[rows])
    return own_rows, masks


def _without_released_pages(key_lens: np.ndarray, table: np.ndarray, page_size: int) -> tuple[np.ndarray, np.ndarray]:
    """FlashInfer may follow a page behind the window, so each request begins after its last page of -1."""
    columns = np.arange(table.shape[1])
    released = (table < 0) & (columns * page_size < key_lens[:, None])
    skipped = np.where(released, columns + 1, 0).max(axis=1, initial=0)
    moved = np.minimum(columns + skipped[:, None], len(columns) - 1)
    return key_lens - skipped * page_size, np.take_along_axis(table, moved, axis=1)
