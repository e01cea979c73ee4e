"""The options of attention as the last arguments of a Torch operator, derived from the table."""

from collections.abc import Sequence
from typing import Any

from jaxattn.core.options import BY_NAME, Given, Option, window_of

_TYPES = {
    "flag": "bool",
    "count": "int?",
    "cap": "float?",
    "dtype": "ScalarType",
    "floats": "Tensor?",
    "indices": "Tensor?",
    "booleans": "Tensor?",
    "bits": "Tensor?",
}
# Programs saved by `torch.export` hold these, in this order. Later options follow them, with defaults.
_RELEASED = (
    "scale",
    "q_scale",
    "alibi_slopes",
    "sinks",
    "left",
    "right",
    "soft_cap",
    "out_dtype",
    "return_lse",
    "batch_invariant",
)
_WINDOW = ("causal", "sliding_window", "window")  # these travel as `left` and `right`


class OptionSchema:
    def __init__(self, table: Sequence[Option]) -> None:
        self._later = {option.name: option.default for option in table if option.name not in (*_RELEASED, *_WINDOW)}
        self._names = (*_RELEASED, *self._later)

    def declaration(self) -> str:
        parameters = []
        for name in self._names:
            kind = "int?" if name in ("left", "right") else _TYPES[BY_NAME[name].kind]
            parameters.append(f"{kind} {name}={self._later[name]}" if name in self._later else f"{kind} {name}")
        return ", ".join(parameters)

    def pack(self, options: Given) -> list[Any]:
        """The arguments, from every option by name."""
        left, right = window_of(options)
        values = {**options, "left": left, "right": right}
        return [values[name] for name in self._names]

    def unpack(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """Options by name again. Torch leaves out the last arguments where they have their defaults."""
        options = self._later | dict(zip(self._names, arguments, strict=False))
        window = options.pop("left"), options.pop("right")
        return options | {"causal": False, "window": None if window == (None, None) else window}
