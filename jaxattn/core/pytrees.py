"""Fields of a dataclass that is a pytree."""

import dataclasses
from typing import Any


def static_field(default: Any = dataclasses.MISSING) -> Any:
    """A field that belongs to the pytree's structure, so that changing it compiles again."""
    return dataclasses.field(default=default, metadata={"static": True})
