"""Translations that the peers' calls share."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.cache import KVCache, LatentCache
from jaxattn.core import checks, fp8
from jaxattn.core.pool import first_array


def only_defaults[F: Callable[..., Any]](names: str) -> Callable[[F], F]:
    """Refuse these arguments, which are not implemented, unless they are at their defaults."""

    def decorate(fn: F) -> F:
        signature = inspect.signature(fn)
        defaults = {name: signature.parameters[name].default for name in names.split()}

        @functools.wraps(fn)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            for name, value in signature.bind(*args, **kwargs).arguments.items():
                if name in defaults and not _is_default(value, defaults[name]):
                    raise NotImplementedError(f"jaxattn does not implement {name}; leave it at {defaults[name]!r}")
            return fn(*args, **kwargs)

        return guarded  # type: ignore[return-value]

    return decorate


def _is_default(value: Any, default: Any) -> bool:
    """Only scalars are compared by value, since an array would give an array."""
    return value is default or (isinstance(value, int | float | str | np.generic) and bool(value == default))


def parse_dtype(name: str, dtype: Any) -> np.dtype:
    """A JAX or Torch dtype, or its name."""
    try:
        if isinstance(dtype, str) or "torch." in str(dtype):
            text = str(dtype).removeprefix("torch.")
            return jnp.dtype(getattr(jnp, "float16" if text == "half" else text))
        return jnp.dtype(dtype)
    except (AttributeError, TypeError):
        raise TypeError(f"{name} must be a dtype or the name of one, got {dtype!r}") from None


def distance(name: str, value: int) -> int | None:
    """The peers write -1 for no bound."""
    return None if checks.static_int(name, value, minimum=-1) < 0 else value


def check_among(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(str, allowed))}; got {value!r}")


def as_stored(data: Any, dtype: np.dtype | None) -> tuple[Any, np.dtype | None]:
    """An array or a pair of an fp8 dtype becomes uint8, and its format is returned in place of `dtype`."""
    first = data[0] if isinstance(data, tuple | list) else data
    if getattr(first, "dtype", None) not in fp8.FORMATS:
        return data, dtype
    if dtype not in (None, first.dtype):
        raise ValueError(f"the cache was declared as {dtype}, but is {first.dtype}")
    return jax.tree.map(lambda x: x.view(np.uint8), data), first.dtype


def wrap(data: Any, layout: str, dtype: np.dtype | None = None, k_scale: Any = None, v_scale: Any = None) -> KVCache:
    """A fused cache or a pair, with scales that may be None. `dtype` names the format of uint8 data."""
    data, dtype = as_stored(data, dtype)
    k_scale = 1.0 if k_scale is None else k_scale
    v_scale = 1.0 if v_scale is None else v_scale
    cache = KVCache.wrap(data, layout=layout, dtype=dtype, k_scale=k_scale, v_scale=v_scale)
    if cache.num_layers is not None:
        raise ValueError(f"the cache must be one layer's, got shape {first_array(cache.data).shape}")
    return cache


def store(cache: KVCache | LatentCache, k: Any, v: Any, slots: Any, like: Any) -> Any:
    """Write, and return the data in the form of `like`."""
    k, v = (x.astype(jnp.float32) if getattr(x, "dtype", None) in fp8.FORMATS else x for x in (k, v))
    dtype = jax.tree.leaves(like)[0].dtype
    return jax.tree.map(lambda x: x.view(dtype), cache.write(k, v, slots).data)


def output_dtype(q: Any, value_size: int, out: Any, declared: Any = None) -> np.dtype | None:
    """The peers fill a buffer `out`. Here it gives only the dtype, and the result is returned."""
    dtype = None if declared is None else parse_dtype("the output's dtype", declared)
    shape = (*q.shape[:-1], value_size)
    if out is not None and (out.shape != shape or dtype not in (None, out.dtype)):
        raise ValueError(f"out must have shape {shape} and the declared dtype, got {out.dtype}{out.shape}")
    return dtype if out is None else out.dtype


def query_scale(q: Any, scale: Any = None) -> Any:
    """The peers take fp8 queries without a scale."""
    return 1.0 if scale is None and getattr(q, "dtype", None) == fp8.E4M3 else scale
