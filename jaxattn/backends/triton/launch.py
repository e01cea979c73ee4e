"""One kernel launch, described apart from how it is run."""

import dataclasses
import threading
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

# The interpreter patches triton.language for the whole process, so it must not overlap a compilation.
TRITON_LOCK = threading.RLock()

_TYPE_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int32": "i32", "int64": "i64", "uint8": "u8"}


def type_name(dtype: np.dtype) -> str:
    """Triton's name for a dtype. fp8 values are bytes to the kernels."""
    return "u8" if dtype.itemsize == 1 else _TYPE_NAMES[dtype.name]


@dataclasses.dataclass(frozen=True)
class Launch:
    """A kernel and its arguments by name. A pointer that is None is a compile-time None in the kernel.

    XLA passes the operands and then the results, so the kernel must take its pointers in the order `inputs`, `outputs`.
    An output that is an array is updated in place, and must come before those that are only a shape and dtype.
    """

    kernel: Any
    grid: tuple[int, ...]
    inputs: Mapping[str, jax.Array | np.ndarray | None]
    outputs: Mapping[str, jax.Array | jax.ShapeDtypeStruct | None]
    scalars: Mapping[str, np.integer]
    constants: Mapping[str, Any]
    num_warps: int
    num_stages: int = 1
    max_registers: int | None = None  # per thread. Without it ptxas may spill, so that more blocks share an SM.
    pools: tuple[str, ...] = ()  # the inputs that hold pages: see `fence`

    def __post_init__(self) -> None:
        given = [*self.inputs, *self.outputs, *self.scalars, *self.constants]
        assert given == self.kernel.arg_names, f"{given} are not the arguments {self.kernel.arg_names}"
        assert list(self.pointers) == [*self.operands, *self.fresh], "an updated output comes after a fresh one"

    @property
    def pointers(self) -> dict[str, Any]:
        return {name: x for name, x in {**self.inputs, **self.outputs}.items() if x is not None}

    @property
    def operands(self) -> dict[str, jax.Array]:
        return {name: x for name, x in self.pointers.items() if not isinstance(x, jax.ShapeDtypeStruct)}

    @property
    def fresh(self) -> list[str]:
        return [name for name, x in self.outputs.items() if isinstance(x, jax.ShapeDtypeStruct)]

    @property
    def results(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Fresh outputs come first: the kernel is given those, and reaches the others through their operands."""
        names = self.fresh + [name for name in self.operands if name in self.outputs]
        return {name: jax.ShapeDtypeStruct(self.pointers[name].shape, self.pointers[name].dtype) for name in names}

    @property
    def aliases(self) -> dict[int, int]:
        results = list(self.results)
        return {i: results.index(name) for i, name in enumerate(self.operands) if name in self.outputs}

    @property
    def compile_time(self) -> dict[str, Any]:
        return {**{name: None for name in [*self.inputs, *self.outputs] if name not in self.pointers}, **self.constants}
