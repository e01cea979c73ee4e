"""One KV cache that JAX and Torch both write, in turn."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import torch as pt  # the class below has a method named `torch`

from jaxattn.bridge import dlpack, memory, private, program, streams
from jaxattn.bridge.allocation import Allocation, InUseError, lent
from jaxattn.bridge.views import ReadOnlyKVCache, jax_scales
from jaxattn.cache.kv_cache import KVCache
from jaxattn.core import checks
from jaxattn.torch_common import arguments, pages

_MAX_PROGRAMS = 64
_ENDED = "this tensor came from a `with shared.torch()` block that has ended; open a new block, or clone it inside one"
_MOVED = "SharedKVCache.adopt moved this memory; use the tensor that was given to it, and make any views of that again"
_LOST = (
    "the shared cache is lost, because a step failed after it had begun to run. Make a new SharedKVCache; "
    "batch.validate finds bad indices before a step, where JAXATTN_CHECK=1 finds them during it"
)


class SharedKVCache:
    """Takes over a `KVCache`, or a pytree of them. JAX then writes through `step`, and Torch through `torch`.

    Both use one allocation, whose address never changes. The arrays of `cache` are consumed, not copied.

    Threads take turns. One that has waited `timeout` seconds for another's `torch` block raises `RuntimeError`.
    """

    def __init__(self, cache: Any, *, timeout: float = 30.0) -> None:
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, got {timeout!r}")
        caches = _check_caches(cache)
        pools, rest = program.split(cache)
        try:
            self._allocation = Allocation(pools)
        except InUseError as error:
            if any(pool.is_deleted() for pool in pools):
                survivors = jax.tree.leaves(program.join(error.survivors, rest), is_leaf=program.is_cache)
                for given, survivor in zip(caches, survivors, strict=True):
                    vars(given)["data"] = survivor.data
            raise
        self._rest = jax.device_put(rest, self._allocation.jax_device, may_alias=False)
        self._dtypes = [getattr(pt, each.dtype.name) for each in caches for _ in jax.tree.leaves(each.data)]
        self._programs: dict[Hashable, program.Program] = {}
        self._adopted: list[tuple[pt.Tensor, pt.UntypedStorage]] = []
        self._lock, self._timeout = threading.Lock(), timeout
        self._holder: tuple[int, str] | None = None
        self._lost = False

    @classmethod
    def adopt(
        cls,
        tensor: Any,
        *,
        layout: str = "NHD",
        kv_axis: int | None = 1,
        dtype: Any = None,
        k_scale: Any = 1.0,
        v_scale: Any = 1.0,
        timeout: float = 30.0,
    ) -> Self:
        """Copy a Torch cache once into shared memory, and make `tensor` itself a contiguous view of that.

        `tensor` may be a `(k, v)` pair, or a list or dict of caches. It stays usable between steps without a `torch`
        block, from the thread and stream that call `step`. Older views of it raise from now on.
        """

        def is_one(node: Any) -> bool:
            is_pair = isinstance(node, tuple) or (isinstance(node, list) and kv_axis is None)
            return is_pair and len(node) == 2 and all(isinstance(part, pt.Tensor) for part in node)

        def allocate(kv: Any) -> KVCache:
            storage = arguments.storage(kv, layout, kv_axis, dtype, k_scale, v_scale, None)
            pool, device = pages.pool_of(storage), dlpack.jax_device(storage.first.device)
            zeros = functools.partial(jnp.zeros, pool.shape, pool.storage_dtype, device=device)
            data = zeros() if storage.second is None else (zeros(), zeros())
            return KVCache(data, *jax_scales(storage, pool), layout, pool.kv_axis, pool.dtype)

        tensors = jax.tree.leaves(tensor)
        streams.refuse_capture(*tensors, k_scale, v_scale)
        caches = jax.tree.map(allocate, tensor, is_leaf=is_one)
        _check_adoptable(tensors)
        shared = cls(caches, timeout=timeout)
        old = [each.untyped_storage() for each in tensors]
        with shared.torch():
            views = [shared._allocation.view(index, each.dtype) for index, each in enumerate(tensors)]
            for each, view in zip(tensors, views, strict=True):
                view.copy_(each)
        for each, view in zip(tensors, views, strict=True):
            with pt.inference_mode(each.is_inference()):
                each.set_(view.untyped_storage(), 0, view.shape, view.stride())
            shared._adopted.append((each, view.untyped_storage()))
        for storage in old:
            private.revoke(storage, _MOVED)
        return shared

    def step(self, fn: Callable[..., tuple[Any, Any]], *args: Any) -> Any:
        """Run `fn(cache, *args) -> (cache, out)` under `jax.jit`, updating the cache in place, and return `out`.

        `fn` is compiled once for each shape of `args`, so pass the same function each time. If it fails while it is
        traced, returns something else, or would copy the cache, this raises and the cache is as it was.

        On a GPU this returns before the step has run. Arguments from `to_jax` and `view_cache` are kept until it has.
        """
        program.check_arguments(args)
        key = fn if _is_hashable(fn) else id(fn)
        with self._turn("step"):
            allocation, order = self._allocation, self._allocation.order
            self._check_adopted()
            run = self._programs.pop(key, None) or program.Program(fn)
            if self._adopted:
                order.after_torch(order.current_streams())
            try:
                with jax.default_device(allocation.jax_device), jax.disable_jit(False):  # only jit donates
                    pools, rest, out = run(allocation.arrays, self._rest, order.token(), args)
            except BaseException as error:
                if any(pool.is_deleted() for pool in allocation.arrays):
                    self._lose(error)
                raise
            if checks.is_traced(pools):
                raise TypeError("shared.step cannot be called inside jax.jit, where its write would be lost")
            allocation.arrays, self._rest = pools, rest
            try:
                # Torch reuses freed memory whatever JAX's stream is doing, and XLA does not promise to hold its inputs.
                order.keep_until_done(pools, [leaf for leaf in jax.tree.leaves(args) if dlpack.is_import(leaf)])
                if not allocation.settle():
                    raise RuntimeError("XLA moved the cache, although it was donated")
            except Exception as error:
                self._lose(error)
                raise
            if self._adopted:
                order.before_torch(pools, order.current_streams())
            self._programs[key] = run
            if len(self._programs) > _MAX_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        return out

    @contextlib.contextmanager
    def torch(self, *side_streams: pt.cuda.Stream) -> Iterator[Any]:
        """Lend the cache to Torch, as tensors shaped like `cache.data`. An fp8 cache comes in its fp8 dtype.

        After the block they raise, as does every view of them. On a GPU, the block's work is ordered with the steps
        before and after it if it is on the current stream or on one of `side_streams`.
        """
        with self._turn("torch"):
            allocation, order = self._allocation, self._allocation.order
            for stream in side_streams:
                if not isinstance(stream, pt.cuda.Stream) or stream.device != allocation.device:
                    raise ValueError(f"side_streams must be CUDA streams of {allocation.device}, got {stream!r}")
            streams.refuse_capture(*side_streams)
            used = {*side_streams, *order.current_streams()}
            if self._adopted:
                order.after_torch(order.current_streams())
            order.before_torch(allocation.arrays, used)
            views = [allocation.view(index, dtype) for index, dtype in enumerate(self._dtypes)]
            storages = [view.untyped_storage() for view in views]
            try:
                caches = program.join(views, self._rest)
                yield jax.tree.map(lambda cache: cache.data, caches, is_leaf=program.is_cache)
                if [view.untyped_storage().data_ptr() for view in views] != allocation.addresses:
                    raise RuntimeError(
                        "a tensor from shared.torch() was pointed at other memory, so later writes to it did not "
                        "reach the cache; write with kv.copy_(...) or kv[...] = ..., not kv.data = ... or kv.set_(...)"
                    )
            finally:
                for storage in storages:
                    private.revoke(storage, _ENDED)
                order.after_torch({*used, *order.current_streams()})
                if self._adopted and side_streams:
                    order.before_torch(allocation.arrays, order.current_streams())

    def keywords(self) -> Any:
        """For each cache, the `layout`, `kv_axis`, `k_scale` and `v_scale` to give to the Torch calls."""

        def describe(cache: KVCache) -> dict[str, Any]:
            scales = {name: dlpack.to_torch(getattr(cache, name)).clone() for name in ("k_scale", "v_scale")}
            return {"layout": cache.layout, "kv_axis": cache.kv_axis, **scales}

        return jax.tree.map(describe, self._rest, is_leaf=program.is_cache)

    def __reduce__(self) -> Any:
        raise TypeError("a SharedKVCache cannot be copied or pickled; clone its tensors inside `with shared.torch()`")

    @contextlib.contextmanager
    def _turn(self, what: str) -> Iterator[None]:
        thread, holder = threading.get_ident(), self._holder
        if holder and holder[0] == thread:
            inside = "a `with shared.torch()` block; leave it first" if holder[1] == "torch" else "fn; use its argument"
            raise RuntimeError(f"shared.{what}() was called inside {inside}")
        streams.refuse_capture(self._allocation.device)
        streams.release_retired()
        memory.warn_if_idle(self._allocation.jax_device)  # any earlier step may have made JAX grow
        while not self._lock.acquire(timeout=self._timeout):
            if self._holder is holder and holder and holder[1] == "torch":
                raise RuntimeError(
                    f"another thread has been inside `with shared.torch()` for {self._timeout} seconds; have it leave "
                    "the block, or give SharedKVCache a longer timeout"
                )
            holder = self._holder  # a step always ends, however long it compiles
        try:
            self._holder = thread, what
            if self._lost:
                raise RuntimeError(_LOST)
            yield
        finally:
            self._holder = None
            self._lock.release()

    def _check_adopted(self) -> None:
        """Raises once, so that the cache stays usable."""
        for index, (tensor, storage) in enumerate(self._adopted):
            moved = storage.data_ptr() != self._allocation.addresses[index]  # as by share_memory_
            if moved or tensor.untyped_storage() is not storage:
                storage = self._allocation.view(index, tensor.dtype).untyped_storage() if moved else storage
                self._adopted[index] = tensor.new_empty(0).set_(storage), storage
                raise RuntimeError(
                    "an adopted tensor was pointed at other memory, so writes to it no longer reach the cache; "
                    "from now on use `with shared.torch()`"
                )

    def _lose(self, error: BaseException) -> None:
        self._lost = True
        for _, storage in self._adopted:
            private.revoke(storage, _LOST)
        error.add_note(_LOST)


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _check_caches(tree: Any) -> list[KVCache]:
    caches = jax.tree.leaves(tree, is_leaf=program.is_cache)
    if not caches or not all(map(program.is_cache, caches)):
        found = ", ".join(sorted({type(cache).__name__ for cache in caches})) or repr(tree)
        raise TypeError(
            f"cache must be a KVCache or a pytree of them, got {found}; for Torch's, see SharedKVCache.adopt"
        )
    if any(isinstance(cache, ReadOnlyKVCache) for cache in caches):
        raise ValueError("Torch owns a cache from view_cache, so JAX cannot take it over; use SharedKVCache.adopt")
    for pool in program.split(tree)[0]:
        if checks.is_traced(pool) or not isinstance(pool, jax.Array):
            raise TypeError(f"cache.data must be JAX arrays, outside jax.jit; got {type(pool).__name__}")
        if pool.is_deleted():
            raise ValueError("cache has been donated, or taken over by another SharedKVCache; use that one")
        if not pool.size:
            raise ValueError(f"a shared cache needs at least one page, got shape {pool.shape}")
        if "host" in str(pool.sharding.memory_kind) and next(iter(pool.devices())).platform != "cpu":
            raise ValueError("cache is in pinned host memory; put it on the GPU, or on the CPU device")
        if tuple(pool.format.layout.major_to_minor) != tuple(range(pool.ndim)):  # type: ignore[attr-defined]
            raise ValueError("cache.data must be row-major in memory; for a Torch tensor, use SharedKVCache.adopt")
    return caches


def _check_adoptable(tensors: Sequence[pt.Tensor]) -> None:
    """Whatever else views their storage would be left behind."""
    sizes: dict[pt.UntypedStorage, int] = {}
    for tensor in tensors:
        if tensor.requires_grad:
            raise ValueError("tensor requires grad, but a cache is written in place; use requires_grad_(False)")
        sizes[tensor.untyped_storage()] = sizes.get(tensor.untyped_storage(), 0) + tensor.nbytes
    for storage, size in sizes.items():
        if size != storage.nbytes():
            raise ValueError(
                f"the tensors hold {size} bytes of a storage of {storage.nbytes()}, whose other views would go stale; "
                "adopt the whole allocation, once, or a clone"
            )
        if storage in lent:
            raise ValueError("tensor already views a SharedKVCache; use that one")
    for device in {tensor.device for tensor in tensors}:
        streams.finish(device)  # a step may still hold an import that its caller has dropped
    if dlpack.has_import(tensors):
        raise ValueError("a result of view_cache or to_jax still views tensor, and would go stale; drop it first")
