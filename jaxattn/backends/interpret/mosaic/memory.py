"""Global memory, shared memory and accumulators, with the checks on each access."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jax.experimental import pallas as pl

from jaxattn.backends.interpret.mosaic.ordering import KernelFault, Thread

type _Index = int | range


def indices(indexer: Any) -> list[_Index]:
    return [range(int(i.start), int(i.start) + i.size) if isinstance(i, pl.Slice) else int(i) for i in indexer.indices]


def _within(index: Sequence[_Index], shape: tuple[int, ...]) -> bool:
    spans = (i if isinstance(i, range) else range(i, i + 1) for i in index)
    return all(span.start >= 0 and span.stop <= size for span, size in zip(spans, shape, strict=True))


def _basic(index: Sequence[_Index]) -> tuple[Any, ...]:
    return (*(slice(i.start, i.stop) if isinstance(i, range) else i for i in index), ...)


class Global:
    """An argument of the kernel. No element of a result may be written twice, or read."""

    def __init__(self, name: str, values: np.ndarray, writable: bool) -> None:
        self.name, self.values = name, values
        self.written = np.zeros(values.shape, bool) if writable else None

    def select(self, transforms: Sequence[Any]) -> "Box":
        index: list[_Index] = [range(size) for size in self.values.shape]
        transposed = False
        for transform in transforms:
            if hasattr(transform, "permutation"):
                transposed = not transposed
                continue
            inner = iter(indices(transform))
            index = [_compose(i, next(inner)) if isinstance(i, range) else i for i in index]
        return Box(self, index, transposed)

    def read(self, where: Any) -> np.ndarray:
        if self.written is not None:
            raise KernelFault(f"a read of the result {self.name}, which other blocks may be writing")
        return self.values[where]

    def write(self, where: Any, values: np.ndarray) -> None:
        if self.written is None or self.written[where].any():
            raise KernelFault(f"a write to {self.name}, which is an operand or has been written there already")
        self.values[where], self.written[where] = values, True


def _compose(outer: range, inner: _Index) -> _Index:
    return (
        range(outer.start + inner.start, outer.start + inner.stop) if isinstance(inner, range) else outer.start + inner
    )


@dataclasses.dataclass(frozen=True)
class Box:
    """A part of global memory. Only a TMA may reach outside the array."""

    array: Global
    index: list[_Index]
    transposed: bool

    def load(self, _: Thread) -> np.ndarray:
        return self.array.read(self._checked())

    def store(self, _: Thread, values: np.ndarray) -> None:
        self.array.write(self._checked(), values.T if self.transposed else values)

    def fetch(self, tiled: bool) -> np.ndarray:
        """What a TMA reads: zeros outside the array."""
        spans = [(i, size) for i, size in zip(self.index, self.array.values.shape, strict=True) if isinstance(i, range)]
        rows, height = spans[-2]
        if tiled and (rows.start % 8 or height % 8):
            raise KernelFault(f"a TMA into tiled memory from row {rows.start} of {height}; both must be multiples of 8")
        result = np.zeros([len(span) for span, _ in spans], self.array.values.dtype)
        if overlap := self._overlap():
            in_array, in_box = overlap
            result[in_box] = self.array.read(in_array)
        return result

    def put(self, values: np.ndarray) -> None:
        if overlap := self._overlap():
            in_array, in_box = overlap
            self.array.write(in_array, values[in_box])

    def _checked(self) -> tuple[Any, ...]:
        if not _within(self.index, self.array.values.shape):
            raise KernelFault(f"{self.array.name}{self.index} is outside its shape, {self.array.values.shape}")
        return _basic(self.index)

    def _overlap(self) -> tuple[tuple[Any, ...], tuple[slice, ...]] | None:
        """Where the box meets the array: in the array, and in the box. This follows how Mosaic builds a TMA."""
        array = self.array.values
        there: list[_Index] = []
        here: list[slice] = []
        offset, outside = 0, False
        for i, size, stride in zip(self.index, array.shape, array.strides, strict=True):
            if isinstance(i, range):
                i = range(1) if size == len(i) == 1 else i  # an axis of one element is dropped, with its index
                first, stop = min(max(i.start, 0), size), min(max(i.stop, 0), size)
                there.append(range(first, stop))
                here.append(slice(first - i.start, stop - i.start) if first < stop else slice(0))
            else:
                i = i if size > 1 else 0
                there.append(i)
                offset += i * stride
                outside = outside or not 0 <= i < size
        if outside and offset < array.nbytes:  # indexed axes may be folded into one
            raise KernelFault(f"{self.array.name}{self.index} is out of range, but may wrap to another part")
        return None if outside else (_basic(there), tuple(here))


class SharedBuffer:
    """A buffer in shared memory, and the latest access of each kind to each part of it."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, transforms: Sequence[Any]) -> None:
        self.values = np.full(math.prod(shape) * dtype.itemsize, 0xFF, np.uint8).view(dtype).reshape(shape)  # NaN
        self.transforms = transforms  # for a union, those of each member
        self.accesses: dict[tuple[Any, ...], tuple[np.ndarray, int, int]] = {}

    def select(self, transforms: Sequence[Any]) -> "View":
        """Tiling and swizzling only permute bytes, so buffers are held in their logical order."""
        values, layout = self.values, self.transforms
        for transform in transforms:
            match type(transform).__name__:
                case "ExtractAliasedRef":
                    values = values[transform.offset :].view(transform.dtype)
                    values = values[: math.prod(transform.shape)].reshape(transform.shape)
                    layout = layout and layout[transform.alias_group_idx]
                    if transform.shape[-1] * transform.dtype.itemsize > 128 and layout:
                        raise KernelFault("only panels are laid out alike with and without tiling")
                case "UntilingTransform":  # older versions allocate the tiled shape
                    *outer, down, across, rows, columns = values.shape
                    values, layout = values.reshape(*outer, down * rows, across * columns), [transform]
                case "NDIndexer":
                    if not _within(index := indices(transform), values.shape):
                        raise KernelFault(f"{index} is outside a shared buffer of shape {values.shape}")
                    values = values[_basic(index)]
                case "TransposeTransform":
                    values = values.transpose(transform.permutation)
                case "ReshapeTransform":
                    values = values.reshape(transform.shape, copy=False)
                case name if name != "UnswizzleRef":
                    raise NotImplementedError(f"the interpreter does not know {name}")
        return View(self, values, any(hasattr(transform, "tiling") for transform in layout))


@dataclasses.dataclass(frozen=True)
class View:
    """A part of shared memory."""

    buffer: SharedBuffer
    values: np.ndarray
    tiled: bool

    def load(self, thread: Thread) -> np.ndarray:
        self.access(thread, "a load", writes=False)
        return self.values.copy()

    def store(self, thread: Thread, values: np.ndarray) -> None:
        self.access(thread, "a store", writes=True)
        self.values[...] = values

    def access(self, thread: Thread, what: str, *, writes: bool, event: int | None = None) -> None:
        """Check for a race, and record the access. One that is asynchronous comes with the `event` of its end."""
        values, accesses = self.values, self.buffer.accesses
        for (name, other, wrote, *_), (where, over, fenced) in accesses.items():
            needed = over if event is None else fenced
            if (writes or wrote) and not thread.knows(needed) and np.shares_memory(values, where):
                lack = "no proxy fence" if thread.knows(over) else "no synchronisation"
                raise KernelFault(f"race: {what} by {thread.name}, with {lack} after {other} by {name}")
        if event is None:
            event, fenced = thread.act(), thread.block.event()
            thread.unfenced |= fenced
        else:
            fenced = event
        accesses[thread.name, what, writes, values.ctypes.data, values.shape] = values, event, fenced


@dataclasses.dataclass
class Accumulator:
    values: np.ndarray
    product: int = 0  # the event of the last wgmma into it

    def settled(self, thread: Thread) -> Self:
        if not thread.knows(self.product):
            raise KernelFault("an accumulator is used while a wgmma may still be writing it")
        return self
