"""A shared cache as the `kv` of a Torch call."""

import abc
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax

_KV_DEFAULTS = {"layout": "NHD", "kv_axis": 1, "dtype": None, "k_scale": 1.0, "v_scale": 1.0, "v_head_dim": None}
_LATENT_DEFAULTS = {"latent_dim": 512, "dtype": None, "cache_scale": 1.0}


class Lender(abc.ABC):
    """What the Torch calls need of a `SharedKVCache`."""

    @abc.abstractmethod
    def torch(self) -> AbstractContextManager[Any]: ...

    @abc.abstractmethod
    def keywords(self) -> Any: ...


def call_in_block(call: Callable[..., Any], shared: Lender, *description: Any) -> Any:
    """`call(kv, **keywords)` on the lent `KVCache`. `description` is the caller's, in the order of `_KV_DEFAULTS`."""
    keywords = _keywords("kv", shared, _KV_DEFAULTS, description)
    if "latent_dim" in keywords:
        raise TypeError("kv is a SharedKVCache of a LatentCache, whose calls are mla_attention and write_latent")
    with shared.torch() as kv:
        return call(kv, **keywords)


def call_on_latents(call: Callable[..., Any], shared: Lender, *description: Any) -> Any:
    """The same for a `LatentCache`, with `description` in the order of `_LATENT_DEFAULTS`."""
    keywords = _keywords("cache", shared, _LATENT_DEFAULTS, description)
    if "latent_dim" not in keywords:
        raise TypeError("cache is a SharedKVCache of a KVCache, whose calls are paged_attention and write_kv")
    with shared.torch() as cache:
        # With an axis for the one head, layers of one page cannot be taken for vLLM's `[N, 1, P, C + R]`.
        return call(jax.tree.map(lambda x: x.unsqueeze(-3), cache), **keywords)


def _keywords(argument: str, shared: Lender, defaults: dict[str, Any], description: tuple[Any, ...]) -> dict[str, Any]:
    for (name, default), given in zip(defaults.items(), description, strict=True):
        if type(given) is not type(default) or given != default:
            raise ValueError(f"a SharedKVCache knows its own {name}, so leave that out; got {given!r}")
    keywords = shared.keywords()
    if not isinstance(keywords, dict) or not isinstance(keywords.get("layout", keywords.get("latent_dim")), str | int):
        raise TypeError(f"{argument} is a SharedKVCache of several caches; pick one inside `with {argument}.torch()`")
    return keywords
