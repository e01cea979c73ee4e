"""Allocate a pool's arrays, or work out the format and the sharding of arrays that exist."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxattn.core import checks, fp8, placement
from jaxattn.core.checks import Floats
from jaxattn.core.pool import CACHE_DTYPES, Pool, PoolData
from jaxattn.core.sharding import CacheSharding


def allocate(
    pool: Pool, sharding: CacheSharding | None, scales: Sequence[jax.Array]
) -> tuple[PoolData, Sequence[jax.Array]]:
    """Each device makes its own part of the data, and gets a copy of the scales."""
    if sharding is None:
        return pool.allocate(), scales
    pool = dataclasses.replace(pool, num_kv_heads=pool.num_kv_heads * sharding._copies)
    divided = NamedSharding(sharding.mesh, sharding.spec(pool))
    whole = NamedSharding(sharding.mesh, PartitionSpec())
    make = jax.jit(lambda scales: (pool.allocate(), scales), out_shardings=(divided, whole))
    data, placed = make([scale if checks.is_traced(scale) else np.asarray(scale) for scale in scales])
    return data, [jnp.asarray(scale) for scale in placed]


def parse_data(
    data: ArrayLike | Sequence[ArrayLike], dtype: DTypeLike | None, halves: tuple[str, str]
) -> tuple[PoolData, np.dtype]:
    """A caller's array or pair, as a cache stores it, and its number format. `halves` names a pair's arrays."""
    is_pair = isinstance(data, tuple | list)
    arrays: list[Any] = list(data) if isinstance(data, tuple | list) else [data]
    if (is_pair and len(arrays) != 2) or not all(hasattr(array, "dtype") for array in arrays):
        found = ", ".join(type(array).__name__ for array in arrays)
        raise TypeError(f"data must be an array or a ({', '.join(halves)}) pair of arrays, got {found}")
    k, v = arrays[0], arrays[-1]
    if (k.shape[:-1], k.dtype) != (v.shape[:-1], v.dtype):
        raise ValueError(
            f"data's {' and '.join(halves)} must be alike but for their last axis, "
            f"got {k.dtype}{k.shape} and {v.dtype}{v.shape}"
        )
    number_format = _parse_format(k.dtype, dtype)
    if k.dtype in fp8.FORMATS:
        if checks.is_traced(arrays):
            raise TypeError(
                f"data is a traced {k.dtype} array, and reinterpreting it inside jax.jit would copy it; "
                f"pass it as uint8, with dtype={k.dtype}"
            )
        arrays = [array.view(np.uint8) for array in arrays]
    arrays = [jnp.asarray(array) if isinstance(array, np.ndarray) else array for array in arrays]
    return (arrays[0], arrays[1]) if is_pair else arrays[0], number_format


def sharding_of(array: Any, pool: Pool, given: Any) -> CacheSharding | None:
    """How data that exists already is divided. Under `jax.jit` only the caller can say."""
    actual = array.sharding if isinstance(array, jax.Array) and not checks.is_traced(array) else None
    if actual is None and given is not None and placement.is_divided(array):
        actual = NamedSharding(given.mesh, jax.typeof(array).sharding.spec)
    if given is None and (actual is None or actual.is_fully_replicated):
        return None
    sharding = CacheSharding.parse(actual if given is None else given, pool)
    wanted = NamedSharding(sharding.mesh, sharding.spec(pool))
    if sharding._copies > 1 or (actual and not wanted.is_equivalent_to(actual, array.ndim)):
        raise ValueError(f"data must be divided as {wanted.spec} already, since moving it would copy it; got {actual}")
    has_copies = isinstance(given, CacheSharding) and pool.num_kv_heads == given.size(given._kv_heads(pool))
    return given if has_copies else sharding  # another cache's sharding says how often its data repeats each head


def _parse_format(stored: np.dtype, dtype: DTypeLike | None) -> np.dtype:
    if stored == np.uint8:
        if dtype is None:
            raise ValueError("data is uint8, so dtype must name its format: float8_e4m3fn or float8_e5m2")
        return checks.dtype_among("dtype of uint8 data", dtype, fp8.FORMATS)
    stored = checks.dtype_among("data.dtype", stored, (*CACHE_DTYPES, np.dtype(np.uint8)))
    if dtype is not None and checks.dtype_among("dtype", dtype, CACHE_DTYPES) != stored:
        raise ValueError(f"dtype is {jnp.dtype(dtype)}, but data is {stored}, and wrap does not convert")
    return stored


def parse_scale(pool: Pool, name: str, scale: Floats) -> jax.Array:
    shapes = [()] if pool.num_layers is None else [(), (pool.num_layers,)]
    # Donating the cache must not free the caller's array, or one array twice.
    return jnp.copy(checks.floats(name, scale, shapes, positive=True))
