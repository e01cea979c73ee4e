"""Choose a backend. Each one either accepts a call or declines with a reason."""

import dataclasses
import functools
import importlib.util
import os
import warnings
from collections.abc import Callable

from jaxattn.backends import verdicts
from jaxattn.backends.mosaic import limits
from jaxattn.backends.problem import Problem
from jaxattn.backends.target import Target

_INSTALL = 'install jaxattn with its "cuda" extra'


def _no_triton() -> str | None:
    return None if importlib.util.find_spec("triton") else f"Triton is not installed; {_INSTALL}"


def _decline_mosaic(target: Target) -> str | None:
    if target.gpu is None or target.gpu.capability != 90:
        remedy = '"triton"' if target.gpu else '"xla", or "mosaic-interpret" on a CPU'
        return f"it needs a Hopper GPU, and the target is {target.name}; use {remedy}"
    return _no_triton()


def _decline_triton(target: Target) -> str | None:
    if target.gpu is None:
        return f'it needs an NVIDIA GPU, and the target is {target.name}; use "xla", or "triton-interpret" on a CPU'
    if target.gpu.capability < 80:
        return f'it needs compute capability 8.0 or later, and {target.name} is older; use "xla"'
    return _no_triton()


def _decline_interpreter(of: str, target: Target) -> str | None:
    if target.platform != "cpu":
        return f'it runs on a CPU, and the target is {target.name}; use "{of}", or set JAX_PLATFORMS=cpu'
    return _no_triton()


_DECLINE: dict[str, Callable[[Target], str | None]] = {
    "mosaic": _decline_mosaic,
    "triton": _decline_triton,
    "xla": lambda target: None,
    "mosaic-interpret": functools.partial(_decline_interpreter, "mosaic"),
    "triton-interpret": functools.partial(_decline_interpreter, "triton"),
}
_AUTOMATIC = ("mosaic", "triton", "xla")  # fastest first
BACKENDS = tuple(_DECLINE)


def refusal(name: str, target: Target, problem: Problem | None = None) -> str | None:
    """Why the backend cannot run on the target, or cannot run this call there."""
    reason = _DECLINE[name](target)
    if not reason and problem and name.startswith("mosaic") and (limit := limits.decline(problem)):
        return f'{limit}; use "{name.replace("mosaic", "triton")}"'
    return reason


def _distrust(name: str, target: Target) -> str | None:
    """Why a backend that can run is not chosen automatically."""
    verdict = verdicts.load(target).verdicts.get(name) if name != "xla" else None
    if verdict == verdicts.WRONG:
        return "`jaxattn tune` found that it gives wrong results on this kind of GPU"
    if name != "mosaic" or verdict == verdicts.PASSED or target.name in verdicts.MOSAIC_PASSED_ON:
        return None
    last = f" (last time, it {verdict})" if verdict else ""
    return f"it has not passed its check on this kind of GPU{last}; run `jaxattn tune`"


@dataclasses.dataclass(frozen=True)
class Choice:
    target: Target
    problem: Problem | None
    name: str
    named_by: str | None  # what asked for it, unless the choice was automatic

    def require(self) -> str:
        """The backend's name, once it is known to accept the call."""
        if reason := refusal(self.name, self.target, self.problem):
            raise NotImplementedError(f"{self.named_by} asks for {self.name!r}, which cannot run: {reason}")
        if self.named_by is None and self.name == "xla" and self.target.platform == "gpu":
            _warn_once(f"jaxattn is using its slow XLA backend on a GPU, not Triton: {self._why_not('triton')}")
        if self.named_by is None and self.problem and self._passed_over_mosaic():
            _warn_once(
                f"jaxattn is not using its faster Mosaic kernels, which have not been checked on {self.target.name}; "
                "run `jaxattn tune` once to check them and turn them on"
            )
        return self.name

    def _passed_over_mosaic(self) -> bool:
        """Whether it could run this call, and lacks only its check."""
        if self.name == "mosaic" or refusal("mosaic", self.target, self.problem):
            return False
        return "mosaic" not in verdicts.load(self.target).verdicts

    def describe(self) -> str:
        reason = refusal(self.name, self.target, self.problem)
        how = f"named by {self.named_by}" if self.named_by else "chosen automatically"
        head = f"none; {self.name} is {how}, but {reason}" if reason else f"{self.name} ({how})"
        others = [f"not {name}: {self._why_not(name)}" for name in BACKENDS if name != self.name]
        return "\n".join([f"backend: {head}", f"target: {self.target.name}", *others])

    def _why_not(self, name: str) -> str:
        if reason := refusal(name, self.target, self.problem):
            return reason
        if self.named_by or name not in _AUTOMATIC:
            return "it was not asked for"
        return _distrust(name, self.target) or "it comes later in the order of preference"


def choose(backend: str, target: Target, problem: Problem | None = None) -> Choice:
    """Without a `problem`, as for a write, only the target counts."""
    named_by = "backend"
    if backend == "auto":
        backend, named_by = os.environ.get("JAXATTN_BACKEND") or "auto", "JAXATTN_BACKEND"
    if backend == "auto":
        willing = (name for name in _AUTOMATIC if not refusal(name, target, problem) and not _distrust(name, target))
        return Choice(target, problem, next(willing), None)
    if backend not in BACKENDS:
        raise ValueError(f"{named_by} must be 'auto' or one of {', '.join(map(repr, BACKENDS))}; got {backend!r}")
    return Choice(target, problem, backend, named_by)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=5)
