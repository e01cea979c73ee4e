"""The public names as lines of text, and the changes to one that would break a program.

A line is `KIND NAME[(PARAMETERS)][ from MODULE]`, where the module is the one that defines a function or a class.
"""

import ast
import dataclasses
import importlib
import inspect
import re
import types
from inspect import Parameter
from typing import NamedTuple

# The modules among the names of these are public too.
ROOTS = (
    "jaxattn",
    "jaxattn.bridge",
    "jaxattn.bridge.hf",
    "jaxattn.compat.flash_attn",
    "jaxattn.compat.flashinfer",
    "jaxattn.compat.sgl_kernel",
    "jaxattn.offline",
    "jaxattn.serving",
    "jaxattn.torch_backend",
)
_SPECIAL_METHODS = ("__call__", "__contains__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Entry(NamedTuple):
    kind: str
    name: str
    parameters: str = ""
    module: str = ""

    @classmethod
    def parse(cls, line):
        return cls(*re.fullmatch(r"(\w+) ([\w.]+)(\(.*\))?(?: from ([\w.]+))?", line).groups(""))

    def __str__(self):
        line = f"{self.kind} {self.name}{self.parameters}"
        return f"{line} from {self.module}" if self.module else line


def public_entries():
    """Those of the `jaxattn` that is imported."""
    return [entry for root in ROOTS for entry in describe(root, importlib.import_module(root))]


def describe(name, value):
    """The entry of `value`, and those of its public members."""
    if inspect.ismodule(value):
        yield Entry("module", name)
        for member in _exports(value):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        yield Entry("tuple" if issubclass(value, tuple) else "class", name, _parameters(value), value.__module__)
        for member in _members(value):
            yield _describe_member(f"{name}.{member}", value, member)
    elif callable(value) and hasattr(value, "__name__") and value.__module__ != "typing":  # a Literal has both
        yield Entry("function", name, _parameters(value), value.__module__)
    else:
        yield Entry("value", name)


def _exports(module):
    """Its `__all__`, or else the functions, classes and instances that it defines."""
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    defined = (name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__)
    return sorted(name for name in defined if not name.startswith("_"))


def _members(cls):
    """What it inherits from other packages is theirs to keep."""
    names = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] == cls.__module__.partition(".")[0]:
            names |= vars(base).keys()
    return sorted(name for name in names if not name.startswith("_") or name in _SPECIAL_METHODS)


def _describe_member(name, cls, member):
    """Fields and properties are read alike, and class methods and static methods are called alike."""
    value = inspect.getattr_static(cls, member, None)
    if isinstance(value, classmethod | staticmethod):
        return Entry("classmethod", name, _parameters(getattr(cls, member)))
    if callable(value) and hasattr(value, "__get__"):
        return Entry("method", name, _parameters(types.MethodType(getattr(cls, member), cls)))
    return Entry("attribute", name)


class _Source(str):
    """Prints without quotes in a signature."""

    __repr__ = str.__str__


def _parameters(function):
    """The signature without annotations."""
    plain = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not Parameter.empty and inspect.isclass(default):
            default = _Source(f"{default.__module__}.{default.__name__}")
        elif repr(default) == "<factory>":  # a dataclass field's
            default = _Source("...")
        plain.append(Parameter(parameter.name, parameter.kind, default=default))
    return str(inspect.Signature(plain))


def _parse(parameters):
    """The parameters by name, in order, with each default as its source."""
    tree = ast.parse(f"def function{parameters}: pass")
    arguments = tree.body[0].args
    for defaults in arguments.defaults, arguments.kw_defaults:
        defaults[:] = [node and ast.Constant(ast.unparse(node)) for node in defaults]
    defined = {}
    exec(ast.unparse(tree), defined)
    return inspect.signature(defined["function"]).parameters


def breaks(released, current):
    """How a program that uses the entry `released` could fail on `current`, which is `None` if the name is gone."""
    if current is None:
        return ["it is no longer public"]
    if current.kind != released.kind:
        return [f"it changed from {released.kind} to {current.kind}"]
    if not released.parameters:
        return []
    old, new = _parse(released.parameters), _parse(current.parameters)
    if released.kind == "tuple" and list(old) != list(new):
        return ["it unpacks into other fields"]
    found = [_released_parameter_break(parameter, old, new) for parameter in old.values()]
    found += [_new_parameter_break(parameter) for parameter in new.values() if parameter.name not in old]
    return [problem for problem in found if problem]


def _released_parameter_break(was, old, new):
    if was.kind in _VARIADIC:
        if not any(parameter.kind == was.kind for parameter in new.values()):
            return f"{was} is gone"
        if was.kind == Parameter.VAR_POSITIONAL and len(_positions(new)) != len(_positions(old)):
            return f"{was} starts at another position"
        return None
    now = new.get(was.name)
    if now is None or now.kind in _VARIADIC:
        return f"{was.name} is gone"
    if was.kind in _POSITIONAL and _positions(new).get(was.name) != _positions(old)[was.name]:
        return f"{was.name} has left its position"
    if now.kind == Parameter.POSITIONAL_ONLY and was.kind != Parameter.POSITIONAL_ONLY:
        return f"{was.name} is no longer a keyword"
    if was.default is not Parameter.empty and now.default != was.default:
        return f"{was.name} no longer defaults to {was.default}"
    return None


def _new_parameter_break(parameter):
    if parameter.default is Parameter.empty and parameter.kind not in _VARIADIC:
        return f"{parameter.name} is new and has no default"
    return None


def _positions(parameters):
    return {name: index for index, name in enumerate(parameters) if parameters[name].kind in _POSITIONAL}
