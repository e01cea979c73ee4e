"""The pure operations, in NumPy. Each takes its operands and then its parameters by name."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np


def _plain(ufunc: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **_: ufunc(*operands)


def _divide(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind == "i" else a / b


def _broadcast(x: Any, *, shape: tuple[int, ...], broadcast_dimensions: tuple[int, ...], **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _iota(*, dtype: np.dtype, shape: tuple[int, ...], dimension: int, **_: Any) -> np.ndarray:
    return _broadcast(np.arange(shape[dimension], dtype=dtype), shape=shape, broadcast_dimensions=(dimension,))


def _reduce(ufunc: np.ufunc, x: np.ndarray, *, axes: tuple[int, ...], **_: Any) -> np.ndarray:
    return ufunc.reduce(x, axes)


def _multiple_of(x: Any, *, values: tuple[int]) -> Any:
    assert x % values[0] == 0, f"{x} was promised to be a multiple of {values[0]}"
    return x


_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "neg": np.negative,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "exp2": np.exp2,
    "log2": np.log2,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "shift_right_arithmetic": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "layout_cast": lambda x: x,
    "reshard": lambda x: x,
}

ARITHMETIC: dict[str, Callable[..., Any]] = {name: _plain(ufunc) for name, ufunc in _UFUNCS.items()} | {
    "select_n": lambda which, no, yes: np.where(which, yes, no),
    "convert_element_type": lambda x, *, new_dtype, **_: x.astype(new_dtype),
    "bitcast_convert_type": lambda x, *, new_dtype: x.view(new_dtype),
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "slice": lambda x, *, start_indices, limit_indices, strides: x[tuple(map(slice, start_indices, limit_indices))],
    "reduce_max": functools.partial(_reduce, np.maximum),
    "reduce_sum": functools.partial(_reduce, np.add),
    "multiple_of": _multiple_of,
}
