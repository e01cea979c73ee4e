"""Run a launch on a CPU, inside `jax.jit`, from the kernel's own source. This file adapts to Triton's interpreter.

That interpreter expects Torch tensors, trusts every address, and in some versions does integer arithmetic on the bits
of bfloat16 and fp8 values. The hooks here give it XLA's buffers, check every access, and round as a GPU does.
"""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import ml_dtypes
import numpy as np
import triton.language as tl
from jax.experimental.buffer_callback import buffer_callback
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from jaxattn.backends.triton.kernels import common
from jaxattn.backends.triton.launch import TRITON_LOCK, Launch, type_name

_builder = interpreter.interpreter_builder
_Handle = interpreter.TensorHandle
_HELD_AS_BITS = {tl.bfloat16: ml_dtypes.bfloat16, tl.float8e4nv: ml_dtypes.float8_e4m3fn}
_SPAN = 1 << 56  # each buffer sits in the middle of its own span of addresses, far from any other


def run(launch: Launch) -> dict[str, jax.Array]:
    results, operands = launch.results, list(launch.operands)
    grid = _Grid(launch.kernel, launch.grid, dict(launch.scalars), launch.compile_time)
    fresh = launch.fresh

    def callback(_: Any, outputs: Any, *inputs: Any) -> None:
        buffers = {name: np.asarray(x) for name, x in zip([*operands, *results], [*inputs, *outputs], strict=True)}
        for name in fresh:
            _poison(buffers[name])
        grid.run(_Memory(buffers, writable=set(results)))

    call = buffer_callback(
        callback, list(results.values()), input_output_aliases=launch.aliases, vmap_method="sequential"
    )
    return dict(zip(results, call(*launch.operands.values()), strict=True))


def run_on_host(launch: Launch) -> dict[str, np.ndarray]:
    """The same in NumPy alone, whatever devices JAX has."""
    buffers = {name: np.array(x) for name, x in launch.operands.items()}
    for name in launch.fresh:
        buffers[name] = np.empty(launch.results[name].shape, launch.results[name].dtype)
        _poison(buffers[name])
    grid = _Grid(launch.kernel, launch.grid, dict(launch.scalars), launch.compile_time)
    grid.run(_Memory(buffers, writable=set(launch.results)))
    return {name: buffers[name] for name in launch.results}


def _poison(output: np.ndarray) -> None:
    """So that a value which is never written shows."""
    output.fill(np.iinfo(output.dtype).max if output.dtype.kind == "i" else np.nan)


class _Memory:
    """The buffers of one launch, behind made-up addresses."""

    def __init__(self, buffers: dict[str, np.ndarray], writable: set[str]) -> None:
        self.buffers, self.names, self.writable = buffers, list(buffers), writable
        self.written: dict[str, dict[tuple[int, ...], list[np.ndarray]]] = {}
        self.settled: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}  # what a program stored before a barrier

    def pointer(self, name: str) -> Any:
        kind = tl.pointer_type(tl.str_to_ty(type_name(self.buffers[name].dtype), None))
        return tl.tensor(_Handle(np.array([self.names.index(name) * _SPAN + _SPAN // 2], np.uint64), kind), kind)

    def _resolve(self, access: str, pointers: Any, mask: Any) -> tuple[str, np.ndarray, np.ndarray, np.ndarray]:
        addresses = pointers.data.astype(np.int64)
        mask = np.broadcast_to(mask.data, addresses.shape).astype(bool)
        span = int(addresses.flat[mask.argmax()]) // _SPAN
        name = self.names[span]
        values = self.buffers[name].reshape(-1).view(interpreter._get_np_dtype(pointers.get_element_ty()))
        index = (addresses[mask] - (span * _SPAN + _SPAN // 2)) // values.itemsize
        if index.size and not 0 <= index.min() <= index.max() < values.size:
            stray = index.min() if index.min() < 0 else index.max()
            raise IndexError(f"program {_builder.grid_idx} {access}s {name}[{stray}], but its size is {values.size}")
        return name, values, index, mask

    def load(self, pointers: Any, mask: Any, other: Any, *_: Any) -> Any:
        name, values, index, mask = self._resolve("load", pointers, mask)
        if name in self.writable and index.size:
            settled = self.settled.get((name, _builder.grid_idx))
            if settled is None or not settled[index].all():
                raise RuntimeError(f"race: a program reads its output {name} where it did not store before a barrier")
        result = np.empty(mask.shape, values.dtype)
        if other is None:
            result.view(np.uint8).fill(0xFF)  # a GPU leaves these undefined; this is NaN, or -1
        else:
            result[...] = other.data
        result[mask] = values[index]
        return _Handle(result, pointers.get_element_ty())

    def store(self, pointers: Any, value: Any, mask: Any, *_: Any) -> None:
        name, values, index, mask = self._resolve("store", pointers, mask)
        if name not in self.writable:
            raise RuntimeError(f"the kernel writes to its input {name}")
        values[index] = np.broadcast_to(value.data, mask.shape)[mask]
        self.written.setdefault(name, {}).setdefault(_builder.grid_idx, []).append(index)

    def barrier(self) -> None:
        """From now on, each thread of the program sees what the others have stored."""
        for name, by_program in self.written.items():
            settled = self.settled.setdefault((name, _builder.grid_idx), np.zeros(self.buffers[name].size, bool))
            for index in by_program.get(_builder.grid_idx, []):
                settled[index] = True

    def check_races(self, names: list[str]) -> None:
        """Programs run in no particular order on a GPU, so two must never store to one address."""
        for name in names:
            by_program = [np.unique(np.concatenate(parts)) for parts in self.written.get(name, {}).values()]
            index, count = np.unique(np.concatenate([np.empty(0, np.int64), *by_program]), return_counts=True)
            if (count > 1).any():
                raise RuntimeError(f"race: {count.max()} programs store to {name}[{index[count.argmax()]}]")


@dataclasses.dataclass(frozen=True)
class _Grid:
    kernel: Any
    grid: tuple[int, ...]
    scalars: dict[str, np.integer]
    constants: dict[str, Any]

    def run(self, memory: _Memory) -> None:
        grid = (*self.grid, 1, 1)[:3]
        with TRITON_LOCK, _interpreting(memory), _keeping_subnormals(), np.errstate(all="ignore"):
            arguments = {name: memory.pointer(name) for name in memory.names}
            for name, value in self.scalars.items():
                kind = tl.str_to_ty(type_name(value.dtype), None)
                arguments[name] = tl.tensor(_Handle(np.array([value]), kind), kind)
            _builder.set_grid_dim(*grid)
            for index in itertools.product(*map(range, grid)):
                _builder.set_grid_idx(*index)
                self.kernel(**arguments, **self.constants)
            # Callers may repeat a slot of the pool, as some engines do for padding.
            memory.check_races([name for name in memory.writable if name not in ("K", "V")])


@contextlib.contextmanager
def _interpreting(memory: _Memory) -> Iterator[None]:
    hooks = {
        "create_masked_load": memory.load,
        "create_masked_store": memory.store,
        "create_barrier": memory.barrier,
        "cast_impl": _cast,
        "create_fp_to_fp": _cast,
        "create_dot": _dot,
        "create_dot_scaled": _dot_scaled,
        "binary_op": functools.partial(_binary_op, _builder.binary_op),
        "options": dataclasses.replace(_builder.options, sanitize_overflow=False),  # slow, and never asserted
        "get_bf16": lambda value: _from_numbers(np.array([value]), tl.bfloat16),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(_builder, create=True, **hooks))
        stack.enter_context(mock.patch.object(JITFunction, "__call__", _call))
        stack.enter_context(mock.patch.object(common, "gdc_wait", lambda: None))  # launches never overlap here
        stack.enter_context(mock.patch.object(interpreter.ScanOps, "generic_scan", _running_maximum))
        # _patch_lang patches the modules that a function can see: triton.language here, and its core in tl.zeros.
        for witness in _cast, tl.standard.zeros.fn:
            stack.callback(interpreter._patch_lang(witness).restore)
        # Triton 3.6 converts a one-element array with int(), which NumPy no longer allows.
        stack.enter_context(mock.patch.object(tl.tensor, "__index__", lambda x: x.handle.data.item()))
        yield


@contextlib.contextmanager
def _keeping_subnormals() -> Iterator[None]:
    """XLA's threads flush them to zero, and a GPU does not."""
    libm, before, default = ctypes.CDLL("libm.so.6"), ctypes.create_string_buffer(64), ctypes.c_void_p(-1)
    libm.fegetenv(before)
    libm.fesetenv(default)
    try:
        yield
    finally:
        libm.fesetenv(before)


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(function.fn)(*args, **kwargs)


@functools.cache
def _rewritten(fn: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(fn).rewrite()


def _running_maximum(scan: Any, operands: Any) -> list[Any]:
    """Triton would call the combining function once for each element."""
    if scan.combine_fn is not common.larger:
        raise NotImplementedError("the only scans that are interpreted are sums and running maxima")
    (x,) = operands
    return [scan.to_tensor(np.maximum.accumulate(x.handle.data, scan.axis), x.dtype)]


def _numbers(handle: Any) -> np.ndarray:
    real = _HELD_AS_BITS.get(handle.dtype.scalar)
    return handle.data if real is None else handle.data.view(real).astype(np.float32)


def _from_numbers(numbers: np.ndarray, dtype: Any) -> Any:
    storage = interpreter._get_np_dtype(dtype)
    return _Handle(numbers.astype(_HELD_AS_BITS.get(dtype, storage)).view(storage), dtype)


def _cast(source: Any, dtype: Any, *_: Any) -> Any:
    return _from_numbers(_numbers(source), dtype.scalar)


def _dot(a: Any, b: Any, c: Any, *_: Any) -> Any:
    """In float32, BLAS would round a sum according to its place in the tile, which a GPU does not."""
    product = np.matmul(_numbers(a), _numbers(b), dtype=np.float64)
    return _Handle(product.astype(np.float32) + c.data, c.dtype.scalar)


def _dot_scaled(a: Any, a_scales: Any, a_format: Any, b: Any, b_scales: Any, b_format: Any, *rest: Any) -> Any:
    """Triton 3.6 cannot interpret this at all. Scales are e4m3, or as plain bytes e8m0."""
    _, a_packed_along_k, b_packed_along_k, c = rest
    if {a_format.name, b_format.name} != {"E2M1"} or not (a_packed_along_k and b_packed_along_k):
        raise NotImplementedError("only e2m1 operands that are packed along k are interpreted")

    def decode(packed: np.ndarray, scales: Any) -> np.ndarray:
        codes = np.stack([packed & 0xF, packed >> 4], -1).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        factors = scales.data.view(_HELD_AS_BITS.get(scales.dtype.scalar, ml_dtypes.float8_e8m0fnu))
        return (codes.reshape(*factors.shape, -1) * factors.astype(np.float32)[..., None]).reshape(len(packed), -1)

    return _Handle(decode(a.data, a_scales) @ decode(b.data.T, b_scales).T + c.data, c.dtype.scalar)


def _binary_op(stock: Callable[..., Any], a: Any, b: Any, op: Callable[..., np.ndarray]) -> Any:
    if a.dtype.scalar not in _HELD_AS_BITS:
        return stock(a, b, op)
    result = op(_numbers(a), _numbers(b))
    return _Handle(result, tl.int1) if result.dtype == bool else _from_numbers(result, a.dtype.scalar)
