"""Compile a whole jitted function for a described GPU, and report what XLA made of it."""

import dataclasses
import functools
import math
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxattn.cache.paged import PooledCache
from jaxattn.offline import mosaic
from jaxattn.offline.devices import card, describe_gpu
from jaxattn.offline.machine_code import KernelReport, assemble

# The thunks that only hold or order others.
_NOT_LAUNCHES = ("CommandBuffer", "Sequential", "While", "Conditional", "AsyncStart", "AsyncDone", "DynamicSliceFusion")


@dataclasses.dataclass(frozen=True)
class Report:
    """Static facts about a compiled program. None of them is a timing.

    Attributes:
        device: The name of the GPU that it was compiled for.
        kernels: Each distinct jaxattn kernel: Triton's in order of first use, and then Mosaic's.
        temp_bytes: Scratch memory, which would include any hidden copy of a cache.
        aliased_bytes: Donated arguments that are updated in place.
        uncaptured: The kinds of the operations that XLA left outside command buffers (CUDA graphs).
        hlo: The optimised program.
        launches: How many kernels and copies it holds, XLA's own included. Those in a loop count once.
    """

    device: str
    kernels: tuple[KernelReport, ...]
    temp_bytes: int
    aliased_bytes: int
    uncaptured: tuple[str, ...]
    hlo: str = dataclasses.field(repr=False)
    launches: int = 0

    def __str__(self) -> str:
        capture = f"outside CUDA graphs: {', '.join(self.uncaptured)}" if self.uncaptured else "all in CUDA graphs"
        lines = [
            f"{self.device}: {self.temp_bytes:,} temporary bytes, {self.aliased_bytes:,} updated in place, {capture}",
            f"  {self.launches} launches",
            f"  {'kernel':18}warps  registers  spilled  shared bytes  instructions  tensor core  16-byte loads",
        ]
        for kernel in self.kernels:
            lines.append(
                f"  {kernel.name:18}{kernel.num_warps:5}{kernel.registers:11}{kernel.spill_bytes:9}"
                f"{kernel.shared_bytes:14,}{kernel.instructions.total():14}{kernel.tensor_core_instructions:13}"
                f"{kernel.wide_loads:15}"
            )
            lines += [f"    ptxas: {warning}" for warning in kernel.warnings]
        return "\n".join(lines)


def report(
    fn: Callable[..., Any],
    *args: Any,
    arch: str = "sm_90",
    donate_argnums: int | Sequence[int] = (),
    compiler_options: Mapping[str, Any] | None = None,
) -> Report:
    """Compile `jax.jit(fn)(*args)` to machine code, and report on it. This needs the `cuda` extra, but no GPU.

    If a cache is sharded over `describe_gpus`, the program is compiled for its mesh, and the figures are one device's.
    Other arguments are then replicated, unless they have a sharding on that mesh.

    Args:
        fn: The function to compile.
        *args: Its arguments, as pytrees of arrays or of `jax.ShapeDtypeStruct`. Only their shapes and dtypes are used.
        arch: One of `ARCHITECTURES`.
        donate_argnums: The arguments to donate, as for `jax.jit`.
        compiler_options: Options for XLA.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxattn import offline
        >>> found = offline.report(jnp.negative, jax.ShapeDtypeStruct((256,), jnp.float32), donate_argnums=0)
        >>> found.temp_bytes, found.aliased_bytes
        (0, 1024)
    """
    device, shapes = _place(args, arch)
    with jax.default_device(device), tempfile.TemporaryDirectory() as dump:
        lowered = jax.jit(fn, donate_argnums=donate_argnums).lower(*shapes)
        with mosaic.capture(lowered.compiler_ir()) as mosaic_kernels:
            compiled = lowered.compile({**(compiler_options or {}), "xla_dump_to": dump})
        # XLA writes a second list, with a longer name, if it forms any command buffer.
        thunks = _thunks(max(Path(dump).glob("*.thunk_sequence*.txt"), key=lambda path: len(path.name)).read_text())
    hlo, memory = compiled.as_text(), compiled.memory_analysis()
    assert hlo is not None and memory is not None
    labels = dict.fromkeys(re.findall(r"\w+_kernel_[0-9a-f]{8}", hlo))
    return Report(
        device=device.device_kind,
        kernels=(*map(_assemble, labels), *mosaic_kernels),
        temp_bytes=memory.temp_size_in_bytes,
        aliased_bytes=memory.alias_size_in_bytes,
        uncaptured=_uncaptured(thunks),
        hlo=hlo,
        launches=sum(kind not in _NOT_LAUNCHES for _, kind in thunks),
    )


def _place(args: Any, arch: str) -> tuple[Any, Any]:
    """The device to compile for, and the arguments as shapes on it or its mesh."""

    def is_cache(x: Any) -> bool:
        return isinstance(x, PooledCache)

    mesh = next((x.sharding.mesh for x in jax.tree.leaves(args, is_cache) if is_cache(x) and x.sharding), None)
    device = mesh.devices.flat[0] if mesh else describe_gpu(arch)
    if device.device_kind != card(arch).name:
        raise ValueError(f"the cache must be sharded over describe_gpus(n, {arch!r}), but is on {device.device_kind}")
    default = NamedSharding(mesh, PartitionSpec()) if mesh else jax.sharding.make_single_device_sharding(device)

    def place(x: Any, sharding: Any = None) -> Any:
        if is_cache(x):
            divided = x.sharding and NamedSharding(x.sharding.mesh, x.sharding.spec(x._pool))
            data = jax.tree.map(functools.partial(place, sharding=divided), x.data)
            scales = {name: place(getattr(x, name)) for name in x._LEAVES if name != "data"}
            return dataclasses.replace(x, data=data, **scales)
        own = getattr(x, "sharding", None)
        sharding = sharding or (own if mesh and getattr(own, "mesh", None) == mesh else default)
        x = x if isinstance(x, jax.ShapeDtypeStruct) else jax.eval_shape(lambda x: x, x)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return device, jax.tree.map(place, args, is_leaf=is_cache)


def _thunks(dump: str) -> list[tuple[int, str]]:
    """XLA lists its run-time operations, or thunks, one to a line, and indents those inside another."""
    thunks = re.findall(r"^([ \t]*)\d+: k(\w+)", dump, re.MULTILINE)
    if dump.strip() and not thunks:
        raise RuntimeError(f"XLA's list of thunks has a new format:\n{dump[:200]}")
    return [(len(indent), kind) for indent, kind in thunks]


def _uncaptured(thunks: list[tuple[int, str]]) -> tuple[str, ...]:
    kinds, captured_below = [], math.inf
    for indent, kind in thunks:
        if indent > captured_below:
            continue
        if kind == "CommandBuffer":
            captured_below = indent
        else:
            captured_below = math.inf
            kinds.append(kind)
    return tuple(dict.fromkeys(kinds))


@functools.cache
def _assemble(label: str) -> KernelReport:
    from jaxattn.backends.triton.cuda import BINARIES  # Triton is optional

    binary = BINARIES[label]
    return assemble(binary.name, binary.ptx, binary.num_warps, binary.shared_bytes)
