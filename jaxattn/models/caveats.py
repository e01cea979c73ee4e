"""Say that a checkpoint runs, but perhaps not as its author meant."""

import warnings


class CheckpointWarning(UserWarning):
    """Something in a checkpoint is not applied, or does not suit the way that it is run."""


def warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=2)
