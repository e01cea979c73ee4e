"""Say that a checkpoint runs, but perhaps not as its author meant."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any


class CheckpointWarning(UserWarning):
    """Something in a checkpoint is not applied, or does not suit the way that it is run."""


def warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=2)


@contextlib.contextmanager
def reported(report: Callable[[str], None]) -> Iterator[None]:
    """Give these warnings to `report`, as text. Others are shown as usual."""
    usual = warnings.showwarning

    def show(message: Warning | str, *place: Any, **more: Any) -> None:
        if isinstance(message, CheckpointWarning):
            report(str(message))
        else:
            usual(message, *place, **more)

    with warnings.catch_warnings(action="default", category=CheckpointWarning):
        warnings.showwarning = show
        yield
