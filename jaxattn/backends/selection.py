"""Choose a backend. Each one either accepts a call or declines with a reason."""

import dataclasses
import functools
import importlib.util
import os
import warnings
from collections.abc import Callable

from jaxattn.backends.target import Target

_INSTALL = 'install jaxattn with its "cuda" extra'


def _no_triton() -> str | None:
    return None if importlib.util.find_spec("triton") else f"Triton is not installed; {_INSTALL}"


def _decline_mosaic(target: Target) -> str | None:
    return 'this version has no Mosaic GPU kernels; use "triton"'


def _decline_triton(target: Target) -> str | None:
    if target.gpu is None:
        return f'it needs an NVIDIA GPU, and the target is {target.name}; use "xla", or "triton-interpret" on a CPU'
    if target.gpu.capability < 80:
        return f'it needs compute capability 8.0 or later, and {target.name} is older; use "xla"'
    return _no_triton()


def _decline_triton_interpret(target: Target) -> str | None:
    if target.platform != "cpu":
        return f'it runs on a CPU, and the target is {target.name}; use "triton", or set JAX_PLATFORMS=cpu'
    return _no_triton()


_DECLINE: dict[str, Callable[[Target], str | None]] = {
    "mosaic": _decline_mosaic,
    "triton": _decline_triton,
    "xla": lambda target: None,
    "mosaic-interpret": _decline_mosaic,
    "triton-interpret": _decline_triton_interpret,
}
_AUTOMATIC = ("mosaic", "triton", "xla")  # fastest first
BACKENDS = tuple(_DECLINE)


@dataclasses.dataclass(frozen=True)
class Choice:
    target: Target
    name: str
    named_by: str | None  # what asked for it, unless the choice was automatic

    def require(self) -> str:
        """The backend's name, once it is known to accept the call."""
        if reason := _DECLINE[self.name](self.target):
            raise NotImplementedError(f"{self.named_by} asks for {self.name!r}, which cannot run: {reason}")
        if self.named_by is None and self.name == "xla" and self.target.platform == "gpu":
            _warn_once(f"jaxattn is using its slow XLA backend on a GPU, not Triton: {_decline_triton(self.target)}")
        return self.name

    def describe(self) -> str:
        refusal = _DECLINE[self.name](self.target)
        how = f"named by {self.named_by}" if self.named_by else "chosen automatically"
        head = f"none; {self.name} is {how}, but {refusal}" if refusal else f"{self.name} ({how})"
        lines = [f"backend: {head}", f"target: {self.target.name}"]
        for name, decline in _DECLINE.items():
            if name != self.name:
                idle = "it is slower" if name in _AUTOMATIC and not self.named_by else "it was not asked for"
                lines.append(f"not {name}: {decline(self.target) or idle}")
        return "\n".join(lines)


def choose(backend: str, target: Target) -> Choice:
    named_by = "backend"
    if backend == "auto":
        backend, named_by = os.environ.get("JAXATTN_BACKEND") or "auto", "JAXATTN_BACKEND"
    if backend == "auto":
        return Choice(target, next(name for name in _AUTOMATIC if _DECLINE[name](target) is None), None)
    if backend not in BACKENDS:
        raise ValueError(f"{named_by} must be 'auto' or one of {', '.join(map(repr, BACKENDS))}; got {backend!r}")
    return Choice(target, backend, named_by)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=5)
