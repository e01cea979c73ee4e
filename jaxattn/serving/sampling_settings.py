"""Read a sampler's settings, each of which is a scalar or has a value for each row."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxattn.core import checks

type PerRow = ArrayLike | Sequence[Any] | None
type Column = jax.Array | np.ndarray

# Positive settings are held between these, so that they and their reciprocals are normal numbers in float32.
SMALLEST, LARGEST = 1e-30, 1e30


class _Range(NamedTuple):
    off: float
    wanted: str
    allows: Callable[[Any], Any]


_RANGES = {
    "temperature": _Range(1, "0, for the likeliest token, or a positive number", lambda t: (t >= 0) & (t < math.inf)),
    "top_k": _Range(-1, "a count, or -1 for no limit", lambda k: k >= -1),
    "top_p": _Range(1, "above 0 and at most 1", lambda p: (p > 0) & (p <= 1)),
    "min_p": _Range(0, "between 0 and 1", lambda p: (p >= 0) & (p <= 1)),
}


class SamplingSettings(NamedTuple):
    """Each is `[n, 1]`, or `[1, 1]` if the rows share it, or None if it is a known scalar that turns it off."""

    temperature: Column | None = None
    top_k: Column | None = None
    top_p: Column | None = None
    min_p: Column | None = None

    def in_range(self) -> jax.Array:
        """Which rows have only allowed values. Traced values could not be refused when they were read."""
        allowed = jnp.ones((1, 1), bool)
        for name, column in self._asdict().items():
            if column is not None:
                allowed &= _RANGES[name].allows(column)
        return allowed

    def filtering_only(self, rows: jax.Array) -> "SamplingSettings":
        """The same, with the two costly filters off outside `rows`, a boolean column."""
        top_k = None if self.top_k is None else jnp.where(rows, self.top_k, -1)
        top_p = None if self.top_p is None else jnp.where(rows, self.top_p, 1)
        return self._replace(top_k=top_k, top_p=top_p)


def read_settings(shape: tuple[int, ...], given: Mapping[str, PerRow], *, zero_k_means: int = -1) -> SamplingSettings:
    """Check the settings for rows of `shape`. A `top_k` of 0 stands for `zero_k_means`, since libraries differ."""
    return SamplingSettings(**{name: _column(name, value, shape, zero_k_means) for name, value in given.items()})


def check_range(name: str, values: ArrayLike) -> None:
    """Refuse a known scalar or vector that the setting `name` does not allow."""
    values = np.asarray(values)
    bad = np.flatnonzero(~_RANGES[name].allows(values))
    if bad.size:
        where = f" in row {bad[0]}" if values.ndim else ""
        raise ValueError(f"{name} must be {_RANGES[name].wanted}; got {values.flat[bad[0]]!s}{where}")


def _column(name: str, value: PerRow, shape: tuple[int, ...], zero_k_means: int) -> Column | None:
    if value is None:
        return None
    rows, vocab = shape
    array = _numbers(name, value, rows)
    if checks.is_traced(array):
        if name == "top_k":
            counts = checks.indices(name, array.reshape(-1, 1), 2)
            return jnp.where(counts == 0, zero_k_means, counts)
        return array.astype(np.float32).reshape(-1, 1)

    check_range(name, array)
    known = array.astype(np.float64)
    if name == "top_k":
        known = np.where(known == 0, zero_k_means, known)
        known = np.where(known < vocab, known, -1).astype(np.int32)
    else:
        known = np.where(known > 0, known.clip(SMALLEST, LARGEST), 0).astype(np.float32)
    # An array is kept even if every row is off, so that its values never decide what is compiled.
    if known.ndim == 0 and known == _RANGES[name].off:
        return None
    return known.reshape(-1, 1)


def _numbers(name: str, value: Any, rows: int) -> jax.Array | np.ndarray:
    if isinstance(value, list | tuple):
        value = [_RANGES[name].off if entry is None else entry for entry in value]
    shapes = f"{name} must be a scalar or have shape ({rows},), with a value for each row"
    try:
        array = jnp.asarray(value) if checks.is_traced(value) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{shapes}: {error}") from None
    if array.shape not in ((), (rows,)):
        raise ValueError(f"{shapes}; got shape {array.shape}")
    kinds = [jnp.integer] if name == "top_k" else [jnp.integer, jnp.floating]
    if array.size and not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
        raise TypeError(f"{name} must hold {'integers' if name == 'top_k' else 'real numbers'}, got {array.dtype}")
    return array
