"""The running requests' block table, kept from step to step so that only what has changed is written."""

import numpy as np

from jaxattn.serving.pages import Lease


class PageTable:
    """A lease changes only at its ends: it gains or copies pages after its length, and releases its first ones."""

    def __init__(self, rows: int, width: int, page_size: int) -> None:
        self._pages = np.full((rows + 1, width), -1, np.int32)  # the last row stays empty, and is row -1
        self._page_size = page_size
        self._full = [0] * rows  # how many of a row's pages were full at its last update
        self._released = [0] * rows

    def clear(self, row: int) -> None:
        self._pages[row] = -1
        self._full[row] = self._released[row] = 0

    def update(self, row: int, lease: Lease) -> None:
        self._pages[row, self._full[row] : len(lease.pages)] = lease.pages[self._full[row] :]
        self._full[row] = lease.length // self._page_size
        while self._released[row] < len(lease.pages) and lease.pages[self._released[row]] < 0:
            self._pages[row, self._released[row]] = -1
            self._released[row] += 1

    def select(self, rows: np.ndarray) -> np.ndarray:
        """A copy, which the device may read while this table changes."""
        return self._pages[rows]
