"""Single arrays between the frameworks: the same memory, or an error."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
import numpy as np
import torch

from jaxattn.bridge import memory, private, streams, trees
from jaxattn.core import rules
from jaxattn.torch_common import dtypes, values

# Bytes. XLA needs the first of any array, and the Mosaic GPU kernels the second.
_ALIGNMENT = {"cpu": 64, "cuda": 16}
KERNEL_ALIGNMENT = {"cpu": 64, "cuda": 256}
_QUICKER_TO_COPY = 2**16  # bytes on the host, below which an import costs more than a look at the values

# What this module has lent or borrowed, so that taking such memory over can be refused before it does harm.
_imports: dict[int, weakref.ref[jax.Array]] = {}
_exports: dict[tuple[int, int], weakref.ref[torch.UntypedStorage]] = {}


@overload
def to_jax(tensor: torch.Tensor, *, may_copy: bool | None = None) -> jax.Array: ...
@overload
def to_jax(tensor: Any, *, may_copy: bool | None = None) -> Any: ...
def to_jax(tensor: Any, *, may_copy: bool | None = None) -> Any:
    """A JAX array on the memory of `tensor`, which it keeps alive.

    Never donate it: on a GPU that overwrites the tensor, and on a CPU it silently makes a copy.

    On a GPU, JAX's work on it waits for what Torch's current stream holds now. Until that work is done, do not write to
    the tensor, and keep it or the array. `SharedKVCache.step` keeps its own arguments.

    Args:
        tensor: A tensor of any shape, on the CPU or an NVIDIA GPU. Its axes may be in any order in memory. It may also
            be a nest of tensors in mappings, lists and tuples, such as a `state_dict`.
        may_copy: Whether to copy a tensor that JAX cannot view, because it has gaps, is misaligned, or is int64 and
            must become int32. By default the tensors of a nest may be copied, and a single tensor may not.

    Returns:
        An array of the same shape and dtype, or the same nest of them. A mapping that is no pytree becomes a dict.

    Raises:
        TypeError: JAX would narrow the dtype, as it does float64 and int64 unless `jax_enable_x64` is set.
        ValueError: The tensor has gaps or is misaligned, so that only a copy would do.
        RuntimeError: Torch is capturing a CUDA graph.

    Examples:
        >>> import torch
        >>> from jaxattn import bridge
        >>> tensor = torch.ones(2, 3)
        >>> bridge.to_jax(tensor).unsafe_buffer_pointer() == tensor.data_ptr()
        True
        >>> bridge.to_jax(torch.nn.Linear(2, 3).state_dict())["weight"].shape
        (3, 2)
    """
    if isinstance(tensor, torch.Tensor) or tensor is None:
        streams.refuse_capture(tensor)
        return _import("tensor", tensor, may_copy is not None and rules.flag("may_copy", may_copy))
    tree, may_copy = trees.plain(tensor), may_copy is None or rules.flag("may_copy", may_copy)
    streams.refuse_capture(*jax.tree.leaves(tree))
    return trees.map_named(functools.partial(_import, may_copy=may_copy), "tensor", tree)


def _import(name: str, tensor: Any, may_copy: bool) -> jax.Array:
    if may_copy and isinstance(tensor, torch.Tensor) and (copy := _viewable(name, tensor)) is not tensor:
        # The caller cannot keep the copy, and Torch would reuse its memory whatever JAX's stream is doing.
        view = borrow(name, copy)
        return jax.block_until_ready(jax.device_put(view, may_alias=False))
    array = borrow(name, tensor, lasting=True)
    _remember(_imports, id(array), array)
    return array


def _viewable(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or a copy with the same values if JAX cannot view it."""
    jax_device(tensor.device)
    if tensor.dtype == torch.int64 and jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        tensor = values.int32(name, tensor).contiguous()
    if tensor.layout == torch.strided and (_has_gaps(tensor) or tensor.data_ptr() % _ALIGNMENT[tensor.device.type]):
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor


@overload
def to_torch(array: jax.Array) -> torch.Tensor: ...
@overload
def to_torch(array: Any) -> Any: ...
def to_torch(array: Any) -> Any:
    """A Torch tensor on the memory of `array`, which it keeps alive.

    On a GPU, Torch's current stream waits for the array. Do not donate the array while the tensor lives: on a GPU that
    raises, and on a CPU it silently makes a copy. To write from both frameworks, use `SharedKVCache`.

    Args:
        array: An array of any shape, on one device, outside `jax.jit`. It may also be a nest of arrays.

    Returns:
        A tensor of the same shape and dtype, or the same nest of them.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxattn import bridge
        >>> bridge.to_torch(jnp.arange(3)).tolist()
        [0, 1, 2]
    """
    if isinstance(array, jax.Array) or array is None:
        return _export("array", array)
    return trees.map_named(_export, "array", array)


def _export(name: str, array: Any) -> torch.Tensor:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(f"{name} is traced, so it has no memory yet; call to_torch outside jax.jit")
    if not isinstance(array, jax.Array):
        raise TypeError(f"{name} must be a JAX array, got {type(array).__name__}")
    if array.is_deleted():
        raise ValueError(f"{name} has been donated or deleted; if a SharedKVCache took it over, use its torch() method")
    device = torch_device(name, array)
    streams.refuse_capture(device)
    tensor = _lend(array, device)
    storage = tensor.untyped_storage()
    _remember(_exports, (id(array), id(storage)), storage)
    return tensor


def _remember[K, V](table: dict[K, weakref.ref[V]], key: K, value: V) -> None:
    """Until `value` dies. A WeakValueDictionary would run Python then, where an interrupt is swallowed."""
    table[key] = weakref.ref(value, functools.partial(table.pop, key))


def call_jax(fn: Callable[..., Any], device: torch.device, *args: Any) -> Any:
    """Run the jitted `fn` on `device`, with Torch tensors in and out. This is how a Torch operator calls JAX.

    `args` are pytrees. A tensor among them is copied only if it is tiny, or if its strides, address or device demand
    it; other leaves pass as they are. Afterwards Torch may use the results and overwrite the inputs, on its current
    stream. The operator must have called `streams.refuse_capture`.
    """
    target = jax_device(device)
    with jax.default_device(target):  # which decides the backend
        # Until Torch's stream waits for the results, Torch must not reuse the memory of these, copies included.
        arrays = jax.tree.map(lambda x: _argument(x, device) if isinstance(x, torch.Tensor) else x, args)
        outs = fn(*arrays)
    # Torch's `record_stream` ignores memory that is not its own, so on a GPU the results become Torch's.
    return jax.tree.map(functools.partial(copy_to_torch if device.type == "cuda" else _lend, device=device), outs)


def copy_to_torch(array: jax.Array, device: torch.device) -> torch.Tensor:
    """A copy in Torch's own memory. It leaves no finaliser, in which Python would swallow an interrupt."""
    if device.type == "cpu" or not array.size:
        return _lend(array, device).clone()
    tensor = torch.from_dlpack(array).clone()
    streams.retire(array, torch.cuda.current_stream(device))
    return tensor


def _argument(tensor: torch.Tensor, device: torch.device) -> jax.Array:
    tensor = values.int32("an argument", tensor) if tensor.dtype == torch.int64 else tensor
    if tensor.is_cpu and tensor.nbytes <= _QUICKER_TO_COPY and tensor.dtype in (torch.float32, torch.int32):
        host = tensor.numpy(force=tensor.requires_grad or tensor.is_neg())
        return _resident(host.tobytes(), host.dtype, host.shape, device)
    tensor = values.beside(tensor, device)
    if not tensor.is_contiguous() or tensor.data_ptr() % KERNEL_ALIGNMENT[device.type]:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return borrow("an argument", row_major(tensor))


@functools.lru_cache(maxsize=256)
def _resident(content: bytes, dtype: np.dtype, shape: tuple[int, ...], device: torch.device) -> jax.Array:
    """A model's layers pass the same metadata, and its steps the same scales. Each value is sent once."""
    return jax.device_put(np.frombuffer(content, dtype).reshape(shape), jax_device(device))


def row_major(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor, without the arbitrary strides of its size-1 axes, which JAX would take for a layout."""
    return tensor.view(-1).view(tensor.shape) if 1 in tensor.shape else tensor


def borrow(name: str, tensor: torch.Tensor, *, lasting: bool = False) -> jax.Array:
    """A JAX array on `tensor`'s memory. It must be `lasting` if the user's code runs while it lives."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a Torch tensor, got {type(tensor).__name__}")
    device, dtype = jax_device(tensor.device), dtypes.numpy_dtype(tensor.dtype)
    if (narrowed := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        raise TypeError(f"{name} is {tensor.dtype}, which JAX would copy into {narrowed}; convert it to that first")
    if tensor.layout != torch.strided or tensor.is_neg() or tensor.is_conj():
        raise ValueError(f"{name} is sparse or lazily negated, so its memory does not hold its values; pass a clone")
    if not tensor.numel():
        return jax.device_put(np.empty(tensor.shape, dtype), device)
    if _has_gaps(tensor):
        raise ValueError(
            f"{name} has gaps or overlaps (shape {tuple(tensor.shape)}, strides {tensor.stride()}), which JAX cannot "
            "view; pass the tensor that it was cut from, or copy it with .contiguous()"
        )
    check_alignment(name, tensor, _ALIGNMENT[tensor.device.type])
    if tensor.is_cpu:
        return private.import_from_host(private.lasting_view(tensor) if lasting else tensor, device)
    memory.warn_if_idle(device)
    streams.release_retired()
    with torch.cuda.device(tensor.device):  # Torch exports only from the current device
        return jax.dlpack.from_dlpack(tensor.detach(), copy=False)


def _has_gaps(tensor: torch.Tensor) -> bool:
    """Or overlaps. The axes may be in any order."""
    if tensor.is_contiguous():
        return False
    outermost_first = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
    return not tensor.permute(outermost_first).is_contiguous()


def check_alignment(name: str, tensor: torch.Tensor, alignment: int) -> None:
    if offset := tensor.data_ptr() % alignment:
        raise ValueError(
            f"{name} must be aligned to {alignment} bytes for JAX to view it, and starts {offset} bytes past that; "
            "allocate it by itself, or copy it with .clone()"
        )


def _lend(array: jax.Array, device: torch.device) -> torch.Tensor:
    if not array.size:
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=device)
    if device.type == "cpu":
        return torch.from_dlpack(array.__dlpack__())  # which waits for the array
    streams.release_retired()
    tensor = torch.from_dlpack(array)
    weakref.finalize(tensor.untyped_storage(), streams.retire, array, torch.cuda.current_stream(device)).atexit = False
    return tensor


@functools.cache
def jax_device(device: torch.device) -> Any:
    if device.type not in _ALIGNMENT:
        raise ValueError(f"the bridge takes tensors on the CPU or an NVIDIA GPU, got one on {device}")
    try:
        found = jax.local_devices(backend=device.type)
    except RuntimeError as error:
        raise RuntimeError(
            f'Torch has a tensor on {device}, but JAX has no such backend; install "jaxattn[cuda]", and see that '
            f"JAX_PLATFORMS includes {device.type}"
        ) from error
    if device.type == "cpu":
        return found[0]
    for candidate in found:
        if candidate.local_hardware_id == device.index:
            return candidate
    raise RuntimeError(f"Torch has a tensor on {device}, but JAX sees only {found}")


def torch_device(name: str, array: jax.Array) -> torch.device:
    device, *others = array.devices()
    if others:
        raise ValueError(f"{name} is sharded over {len(others) + 1} devices; pass one of its addressable_shards")
    if device.platform == "cpu" or array.sharding.memory_kind == "pinned_host":
        return torch.device("cpu")
    if device.platform != "gpu" or not torch.cuda.is_available():
        raise RuntimeError(f"{name} is on {device}, which Torch cannot use; for an NVIDIA GPU install its CUDA build")
    memory.warn_if_idle(device)
    return torch.device("cuda", device.local_hardware_id)


def is_import(array: jax.Array) -> bool:
    return id(array) in _imports


def is_exported(array: jax.Array) -> bool:
    return any(owner == id(array) for owner, _ in list(_exports))


def has_import(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a live result of `to_jax` views the storage of one of `tensors`."""
    arrays = [reference() for reference in list(_imports.values())]
    starts = [array.unsafe_buffer_pointer() for array in arrays if array is not None and not array.is_deleted()]
    storages = [tensor.untyped_storage() for tensor in tensors]
    return any(0 <= start - storage.data_ptr() < storage.nbytes() for start in starts for storage in storages)
