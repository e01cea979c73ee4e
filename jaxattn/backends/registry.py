"""One row for each backend. A backend's module is imported only once it is known to run on the target."""

import dataclasses
import functools
import importlib.util
import pkgutil
from collections.abc import Callable
from typing import Literal

from jaxattn.backends.protocol import Backend
from jaxattn.backends.target import Target

type BackendName = Literal["auto", "mosaic", "triton", "cpu", "xla", "mosaic-interpret", "triton-interpret"]
"""What the `backend` argument takes. Use it to annotate a name that comes from your own settings."""

# Device names on which these Mosaic kernels have passed `benchmarks.gpu_check`.
MOSAIC_PASSED_ON: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Registration:
    """What is known of a backend without importing it.

    Attributes:
        title: Its name in a sentence.
        source: Its class, whose `for_target(target)` makes it.
        platform: What its programs can be compiled for. None is plain JAX, which XLA can place and divide by itself.
        decline_target: Why it cannot run on a target, with the remedy, or None if it can.
        automatic: Whether "auto" may choose it.
        in_process: Whether its kernel exists only in this process. "auto" then keeps to plain JAX wherever the kernel
            would take something away: in an exported function, and for arrays that XLA divides among devices.
        fallback: The backend to suggest for a call that this one declines.
        interpreter: The backend that runs its kernels on a CPU.
        passed_on: If it is not None, "auto" takes the backend only on these devices, or after `jaxattn tune` checks it.
        float32: Whether it takes float32 queries.
    """

    name: BackendName
    title: str
    source: str
    platform: Literal["cuda", "cpu"] | None
    decline_target: Callable[[Target], str | None] = lambda target: None
    automatic: bool = False
    in_process: bool = False
    fallback: BackendName | None = None
    interpreter: BackendName | None = None
    passed_on: frozenset[str] | None = None
    float32: bool = True

    def create(self, target: Target) -> Backend:
        return pkgutil.resolve_name(self.source).for_target(target)


def _needs_triton() -> str | None:
    if importlib.util.find_spec("triton"):
        return None
    return 'Triton is not installed; install jaxattn with its "cuda" extra'


def _needs_hopper(target: Target) -> str | None:
    if target.gpu is None or target.gpu.capability != 90:
        remedy = '"triton"' if target.gpu else '"xla", or "mosaic-interpret" on a CPU'
        return f"it needs a Hopper GPU, and the target is {target.name}; use {remedy}"
    return _needs_triton()


def _needs_ampere(target: Target) -> str | None:
    if target.gpu is None:
        return f'it needs an NVIDIA GPU, and the target is {target.name}; use "xla", or "triton-interpret" on a CPU'
    if target.gpu.capability < 80:
        return f'it needs compute capability 8.0 or later, and {target.name} is older; use "xla"'
    return _needs_triton()


def _needs_cpu(target: Target, *, on_gpu: str) -> str | None:
    if target.platform != "cpu":
        return f'it runs on a CPU, and the target is {target.name}; use "{on_gpu}", or set JAX_PLATFORMS=cpu'
    return _needs_triton()


def _needs_compiler(target: Target) -> str | None:
    if target.platform != "cpu":
        return f'it runs on a CPU, and the target is {target.name}; use "auto"'
    return pkgutil.resolve_name("jaxattn.backends.cpu.build:failure")()


_ROWS = (  # "auto" prefers the earlier ones
    Registration(
        name="mosaic",
        title="Mosaic",
        source="jaxattn.backends.mosaic.backend:MosaicBackend",
        platform="cuda",
        decline_target=_needs_hopper,
        automatic=True,
        fallback="triton",
        interpreter="mosaic-interpret",
        passed_on=MOSAIC_PASSED_ON,
        float32=False,
    ),
    Registration(
        name="triton",
        title="Triton",
        source="jaxattn.backends.triton.backend:TritonBackend",
        platform="cuda",
        decline_target=_needs_ampere,
        automatic=True,
        interpreter="triton-interpret",
    ),
    Registration(
        name="cpu",
        title="the native CPU kernel",
        source="jaxattn.backends.cpu.backend:CpuBackend",
        platform="cpu",
        decline_target=_needs_compiler,
        automatic=True,
        in_process=True,
    ),
    Registration(
        name="xla", title="XLA", source="jaxattn.backends.xla.backend:XlaBackend", platform=None, automatic=True
    ),
    Registration(
        name="mosaic-interpret",
        title="the Mosaic interpreter",
        source="jaxattn.backends.interpret.backends:InterpretedMosaic",
        platform="cpu",
        decline_target=functools.partial(_needs_cpu, on_gpu="mosaic"),
        fallback="triton-interpret",
        float32=False,
    ),
    Registration(
        name="triton-interpret",
        title="the Triton interpreter",
        source="jaxattn.backends.interpret.backends:InterpretedTriton",
        platform="cpu",
        decline_target=functools.partial(_needs_cpu, on_gpu="triton"),
    ),
)

BACKENDS: dict[str, Registration] = {row.name: row for row in _ROWS}
PORTABLE = BACKENDS["xla"]  # it runs anywhere and declines nothing, so the others are checked against it
GPU_BACKENDS = tuple(row.name for row in reversed(_ROWS) if row.platform == "cuda")  # the most general first
INTERPRETERS = tuple(row.interpreter for row in _ROWS if row.interpreter)
