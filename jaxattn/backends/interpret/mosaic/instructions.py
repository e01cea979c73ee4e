"""The operations that touch memory or synchronise. Each takes its thread, its operands and its parameters by name.

An asynchronous one takes effect at once. That is as good as any later moment, because an access that could tell the
difference is a race.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxattn.backends.interpret.mosaic.memory import Accumulator, Global, View, indices
from jaxattn.backends.interpret.mosaic.ordering import Barrier, KernelFault, Thread
from jaxattn.backends.mosaic.kernels import indexed


def _unflatten(leaves: Sequence[Any], *trees: Any) -> Iterator[Any]:
    for tree in trees:
        count = tree.num_leaves if tree else 0
        yield tree.unflatten(leaves[:count]) if tree else ()
        leaves = leaves[count:]


def find_barrier(barriers: list[Barrier], transforms: Sequence[Any]) -> Barrier:
    (index,) = indices(transforms[0])
    if index not in range(len(barriers)):
        raise KernelFault(f"there is no barrier {index} among {len(barriers)}")
    assert isinstance(index, int)
    return barriers[index]


def _load(thread: Thread, ref: Any, *leaves: Any, tree: Any, **_: Any) -> np.ndarray:
    return ref.select(tree.unflatten(leaves)).load(thread)


def _store(thread: Thread, ref: Any, value: np.ndarray, *leaves: Any, tree: Any, **_: Any) -> None:
    ref.select(tree.unflatten(leaves)).store(thread, value)


def _arrive(thread: Thread, barriers: list[Barrier], *leaves: Any, transforms_treedef: Any, **_: Any) -> None:
    find_barrier(barriers, transforms_treedef.unflatten(leaves)).arrive(thread)


def _copy_in(thread: Thread, source: Global, target: Any, barriers: list[Barrier], *leaves: Any, **params: Any) -> None:
    there, here, which = _unflatten(leaves, *(params[f"{x}_transforms_treedef"] for x in ("src", "dst", "barrier")))
    view, event = _tma_view(target, here), thread.block.event(asynchronous=True)
    view.access(thread, "a TMA load", writes=True, event=event)
    view.values[...] = source.select(there).fetch(view.tiled)
    find_barrier(barriers, which).arrive(thread, event)


def _copy_out(thread: Thread, source: Any, target: Global, *leaves: Any, **params: Any) -> None:
    here, there = _unflatten(leaves, params["src_transforms_treedef"], params["dst_transforms_treedef"])
    view, read, write = _tma_view(source, here), thread.block.event(), thread.block.event(asynchronous=True)
    view.access(thread, "a TMA store", writes=False, event=read)
    target.select(there).put(view.values)
    thread.stores.append((read, write))


def _tma_view(ref: Any, transforms: Sequence[Any]) -> View:
    view = ref.select(transforms)
    too_long = not view.tiled and max(view.values.shape) > 256  # a tiled box has an axis for its panels
    if (view.values.ctypes.data - ref.values.ctypes.data) % 128 or too_long:
        raise KernelFault("a TMA's box must be aligned to 128 bytes in shared memory, and at most 256 long")
    return view


def _await_stores(thread: Thread, *, n: int, wait_read_only: bool) -> None:
    for read, write in thread.stores[: len(thread.stores) - n]:
        thread.known |= read if wait_read_only else read | write


def _wgmma(thread: Thread, accumulator: Accumulator, a: Any, b: Any, *leaves: Any, **params: Any) -> None:
    event, factors = thread.block.event(asynchronous=True), []
    trees = params["a_transforms_tree"], params["b_transforms_tree"]
    for factor, transforms in zip((a, b), _unflatten(leaves, *trees), strict=True):
        if not isinstance(factor, np.ndarray):
            view = factor.select(transforms)
            view.access(thread, "a wgmma", writes=False, event=event)
            factor = view.values
        factors.append(factor)
    accumulator.values, accumulator.product = accumulator.values + _multiply(*factors), event
    thread.products.append(event)


def _multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a.astype(np.float32) @ b.astype(np.float32)


def _read_accumulator(thread: Thread, accumulator: Accumulator, *, wait_n: int | None) -> np.ndarray:
    if wait_n is not None:
        thread.await_products(wait_n)
    return accumulator.settled(thread).values


def _write_accumulator(thread: Thread, accumulator: Accumulator, values: np.ndarray) -> None:
    accumulator.settled(thread).values = values


def _inline(thread: Thread, ref: Global, index: np.ndarray, *values: np.ndarray, mgpu_fn: Any, **_: Any) -> Any:
    stored = index >= 0
    if index.max() >= ref.values.size or not (values or stored.all()):
        raise KernelFault(f"an index from {index.min()} to {index.max()} is outside {ref.name}")
    if mgpu_fn is indexed.emit_gather:
        return ref.read(index)
    assert mgpu_fn is indexed.emit_scatter
    return ref.write(index[stored], values[0][stored])


INSTRUCTIONS: dict[str, Callable[..., Any]] = {
    "axis_index": lambda thread, *, axis_name: np.int32(thread.axes[axis_name]),
    "set_max_registers": lambda thread, **_: None,
    "get": _load,
    "load": _load,
    "swap": _store,
    "store": _store,
    "inline_mgpu": _inline,
    "barrier_arrive": _arrive,
    "commit_smem": Thread.fence,
    "copy_gmem_to_smem": _copy_in,
    "copy_smem_to_gmem": _copy_out,
    "wait_smem_to_gmem": _await_stores,
    "wgmma_ref": _wgmma,
    "wgmma_wait": lambda thread, *, n: thread.await_products(n),
    "wgmma_accumulator_deref": _read_accumulator,
    "wgmma_accumulator_store": _write_accumulator,
}
