"""The options of an attention call: one table, and the rules that relate them.

The JAX calls, the Torch operators, the Torch backend and the serving layer all read the table. Nothing here calls
either framework, and `torch.compile` can trace all of it.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, Self

from jaxattn.core import rules
from jaxattn.core.rules import Shape, Window

type ValueKind = Literal["flag", "count", "window", "cap", "dtype", "floats", "indices", "booleans", "bits"]
type Given = Mapping[str, Any]  # options by name


class Option(NamedTuple):
    """One row of the table. `paged_attention` documents what each means.

    Attributes:
        shapes: For an array, each shape that it may have, as the names of its axes.
        positive: Whether its numbers must be above 0.
        logits: Whether its numbers may be -inf.
        paged_only: Whether `varlen_attention` lacks it.
        per_call: Whether `serving.Attention` takes it with each call, and not as one of the layer's settings.
    """

    name: str
    kind: ValueKind
    default: Any = None
    shapes: tuple[tuple[str, ...], ...] = ()
    positive: bool = False
    logits: bool = False
    paged_only: bool = False
    per_call: bool = False

    @property
    def is_array(self) -> bool:
        """An array may be traced. Any other option is static, so that changing it compiles again."""
        return bool(self.shapes)

    def allowed_shapes(self, sizes: Mapping[str, int]) -> list[Shape]:
        return [tuple(sizes[axis] for axis in axes) for axes in self.shapes]

    def axes(self, ndim: int) -> tuple[str, ...]:
        return next(axes for axes in self.shapes if len(axes) == ndim)


OPTIONS = (
    Option("causal", "flag", True),
    Option("scale", "floats", shapes=((),)),
    Option("sliding_window", "count"),
    Option("window", "window"),
    Option("soft_cap", "cap"),
    Option("alibi_slopes", "floats", shapes=(("Hq",), ("B", "Hq"))),
    Option("sinks", "floats", shapes=(("Hq",),), logits=True),
    Option("q_scale", "floats", shapes=((), ("B", "Hkv")), positive=True),
    Option("tree_mask", "booleans", shapes=(("T", "n"),), paged_only=True, per_call=True),
    Option("tree_positions", "indices", shapes=(("T",),), paged_only=True, per_call=True),
    Option("key_ranges", "indices", shapes=(("T", "2"),), per_call=True),
    Option("mask", "bits", shapes=(("T", "max_keys"),), per_call=True),  # bool, or packed in uint8
    Option("out_dtype", "dtype"),
    Option("return_lse", "flag", False, per_call=True),
    Option("batch_invariant", "flag", False),
)
VARLEN_OPTIONS = tuple(option for option in OPTIONS if not option.paged_only)
BY_NAME = {option.name: option for option in OPTIONS}
_RULES_OF_SIGHT = ("sliding_window", "window", "tree_mask", "key_ranges", "mask")


@dataclasses.dataclass(frozen=True)
class Options[Array, DType]:
    """The checked options, in either framework's types, less those that go into the mask."""

    scale: Array  # f32 []
    soft_cap: float | None
    alibi_slopes: Array | None  # f32 [Hq] or [B, Hq]
    sinks: Array | None  # f32 [Hq]
    q_scale: Array | None  # f32 [] or [B, Hkv]
    out_dtype: DType
    return_lse: bool
    batch_invariant: bool

    @classmethod
    def of(cls, checked: Given) -> Self:
        return cls(**{field.name: checked[field.name] for field in dataclasses.fields(cls)})


def pick(arguments: Mapping[str, Any], table: Collection[Option]) -> dict[str, Any]:
    """The options among a function's arguments. It raises if the function lacks one."""
    return {option.name: arguments[option.name] for option in table}


def with_scale(given: Given, head_dim: int) -> Given:
    """With the default `scale`. A caller that hands the options on leaves this to the last, which saves an array."""
    return given if given.get("scale") is not None else {**given, "scale": head_dim**-0.5}


def read(
    given: Given,
    convert: Callable[[Option, Any], Any],
    *,
    q_dtype: Any,
    q_is_fp8: bool,
    table: Collection[Option] = OPTIONS,
) -> dict[str, Any]:
    """Every option by name: checked, with its default filled in, and None where it is off. See also `with_scale`.

    `convert` makes the calling framework's array or dtype of a value. `table` holds the options that may be given.
    """
    accepted = [option.name for option in table]
    for name in given:
        if name not in accepted:
            raise TypeError(f"got an unexpected keyword argument {name!r}; the options are {', '.join(accepted)}")
    values = {option.name: given.get(option.name, option.default) for option in OPTIONS}
    if values["out_dtype"] is None:
        values["out_dtype"] = "bfloat16" if q_is_fp8 else q_dtype
    checked = {option.name: _read_one(option, values[option.name], convert) for option in OPTIONS}

    if q_is_fp8 and checked["q_scale"] is None:
        raise ValueError("q is float8_e4m3fn, so q_scale is required; pass q_scale=1.0 if q was not scaled")
    if checked["sliding_window"] is not None and checked["window"] is not None:
        both = f"{values['sliding_window']!r} and {values['window']!r}"
        raise ValueError(f"give sliding_window or window, not both; got {both}")
    for name in "key_ranges", "mask":
        rivals = [other for other in _RULES_OF_SIGHT if other != name and checked[other] is not None]
        if checked[name] is not None and rivals:
            raise ValueError(f"{name} alone says which keys each row sees, so it cannot be given with {rivals[0]}")
    if checked["tree_mask"] is None and checked["tree_positions"] is not None:
        raise ValueError("tree_positions needs a tree_mask")
    if checked["tree_mask"] is not None and window_of(checked)[1] != 0:
        raise ValueError("tree_mask says which new tokens are seen, so it needs causal=True")
    return checked


def _read_one(option: Option, value: Any, convert: Callable[[Option, Any], Any]) -> Any:
    if option.kind == "flag":
        return rules.flag(option.name, value)
    if value is None:
        return None
    if option.kind == "count":
        return min(rules.count(option.name, value, minimum=1), rules.INT32_MAX + 1)  # no request has more keys
    if option.kind == "window":
        return rules.window(option.name, value)
    if option.kind == "cap":
        return rules.cap(option.name, value)
    return convert(option, value)


def window_of(checked: Given) -> Window:
    """How far to the left and to the right a query sees, by `causal`, `sliding_window` and `window` together."""
    if checked["key_ranges"] is not None or checked["mask"] is not None:
        return None, None
    if checked["sliding_window"] is not None:
        return rules.window("window", (checked["sliding_window"] - 1, 0))
    left, right = checked["window"] or (None, None)
    return left, 0 if checked["causal"] else right


def in_use(checked: Given) -> list[str]:
    """The names of the options that are not at the table's defaults, for a caller that must refuse those it lacks."""
    return [option.name for option in OPTIONS if checked[option.name] is not option.default]
