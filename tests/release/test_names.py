"""Every released name is still there, and takes every call that it took."""

import dataclasses
import importlib
import pkgutil
import types
from typing import NamedTuple

import pytest

from tests.release import names
from tests.release.names import Entry


def pinned(release):
    return [Entry.parse(line) for line in (release / "names.txt").read_text().splitlines()]


def broken(released, current):
    by_name = {entry.name: entry for entry in current}
    return [f"{entry.name}: {why}" for entry in released for why in names.breaks(entry, by_name.get(entry.name))]


def test_every_released_call_is_accepted(release):
    assert broken(pinned(release), names.public_entries()) == []


def test_every_name_imports_from_the_module_that_defined_it(release):
    """A pickle finds a class or a function by that path."""
    lost = []
    for entry in pinned(release):
        if entry.module:
            name = entry.name.rpartition(".")[2]
            if getattr(importlib.import_module(entry.module), name, None) is not pkgutil.resolve_name(entry.name):
                lost.append(f"{entry.module}.{name}")
    assert lost == []


def changes(old, new):
    """The comparison, through the text of a pin."""
    return broken([Entry.parse(str(entry)) for entry in names.describe("x", old)], names.describe("x", new))


def attend(q, k, scale=1.0, *, layer, causal=True):
    """A released function."""


@pytest.mark.parametrize(
    ("new", "why"),
    [
        (lambda q, k, scale=1.0, *, layer: 0, "causal is gone"),
        (lambda q, k, scale=1.0, *, layer, **causal: 0, "causal is gone"),
        (lambda q, keys, scale=1.0, *, layer, causal=True: 0, "k is gone"),
        (lambda k, q, scale=1.0, *, layer, causal=True: 0, "q has left its position"),
        (lambda q, k, v=None, scale=1.0, *, layer, causal=True: 0, "scale has left its position"),
        (lambda q, k, *, scale=1.0, layer, causal=True: 0, "scale has left its position"),
        (lambda q, /, k, scale=1.0, *, layer, causal=True: 0, "q is no longer a keyword"),
        (lambda q, k, scale=2.0, *, layer, causal=True: 0, "scale no longer defaults to 1.0"),
        (lambda q, k, scale=1.0, *, layer, causal: 0, "causal no longer defaults to True"),
        (lambda q, k, scale=1.0, *, layer, mask, causal=True: 0, "mask is new and has no default"),
        (None, "it changed from function to value"),
    ],
)
def test_a_break_in_a_signature_is_found(new, why):
    assert f"x: {why}" in changes(attend, new)


@pytest.mark.parametrize(
    "new",
    [
        attend,
        lambda q, k, scale=1.0, v=None, *, causal=True, mask=None, layer, **options: 0,
        lambda q, k=None, scale=1.0, layer=None, causal=True: 0,
    ],
)
def test_a_signature_may_grow(new):
    assert changes(attend, new) == []


def test_a_break_in_variadic_parameters_is_found():
    assert changes(lambda *args, **options: 0, lambda *rest: 0) == ["x: **options is gone"]
    assert changes(lambda *args: 0, lambda first=0, *args: 0) == ["x: *args starts at another position"]


def test_a_break_in_a_class_is_found():
    @dataclasses.dataclass
    class Old:
        size: int
        name = property(lambda self: "")

        def read(self, slots): ...

        @classmethod
        def zeros(cls): ...

    class New:
        def __init__(self, size): ...

        def name(self): ...

        def read(self, slots, layer): ...

        def zeros(self): ...

    assert changes(Old, New) == [
        "x.name: it changed from attribute to method",
        "x.read: layer is new and has no default",
        "x.size: it is no longer public",
        "x.zeros: it changed from classmethod to method",
    ]


def test_a_named_tuple_may_not_grow():
    class Old(NamedTuple):
        src: int

    class New(NamedTuple):
        src: int
        dst: int = 0

    assert changes(Old, New) == ["x: it unpacks into other fields"]


def test_a_name_that_leaves_all_is_found():
    old, new = types.ModuleType("old"), types.ModuleType("new")
    vars(old).update(attend=attend, __all__=["attend"])
    vars(new).update(attend=attend, __all__=[])
    assert changes(old, new) == ["x.attend: it is no longer public"]
