"""Counts of what the interpreted kernels ask of a GPU."""

import collections
import contextlib
from collections.abc import Iterator

type Traffic = collections.Counter[tuple[str, str]]

_counters: list[Traffic] = []


@contextlib.contextmanager
def count_traffic() -> Iterator[Traffic]:
    """Totals for the kernels that finish inside the block.

    Bytes are listed by `("load" | "store", argument name)`, and the Mosaic kernels' flops as `("multiply", "wgmma")`.
    """
    _counters.append(collections.Counter())
    try:
        yield _counters[-1]
    finally:
        _counters.pop()


def record(action: str, name: str, amount: int) -> None:
    for counter in _counters:
        counter[action, name] += amount
