"""A shared cache as the `kv` of a Torch call."""

import abc
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

_DEFAULTS = {"layout": "NHD", "kv_axis": 1, "dtype": None, "k_scale": 1.0, "v_scale": 1.0}


class Lender(abc.ABC):
    """What the Torch calls need of a `SharedKVCache`."""

    @abc.abstractmethod
    def torch(self) -> AbstractContextManager[Any]: ...

    @abc.abstractmethod
    def keywords(self) -> Any: ...


def call_in_block(call: Callable[..., Any], shared: Lender, *description: Any) -> Any:
    """`call(kv, **keywords)` on the lent cache. `description` is the caller's own, in the order of `_DEFAULTS`."""
    for (name, default), given in zip(_DEFAULTS.items(), description, strict=True):
        if type(given) is not type(default) or given != default:
            raise ValueError(f"a SharedKVCache knows its own {name}, so leave that out; got {given!r}")
    keywords = shared.keywords()
    if not isinstance(keywords, dict) or not isinstance(keywords.get("layout"), str):
        raise TypeError("kv is a SharedKVCache of several caches; pick one inside `with kv.torch()`")
    with shared.torch() as kv:
        return call(kv, **keywords)
