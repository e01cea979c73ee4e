"""Choose a backend. Each one either accepts a call or declines with a reason."""

import dataclasses
import functools
import os
import warnings

from jaxattn.backends import verdicts
from jaxattn.backends.problem import Problem
from jaxattn.backends.protocol import Backend, TiledBackend
from jaxattn.backends.registry import BACKENDS, GPU_BACKENDS, PORTABLE, BackendName, Registration
from jaxattn.backends.target import Target


def refusal(name: str, target: Target, problem: Problem | None = None) -> str | None:
    """Why the backend cannot run on the target, or cannot run this call there."""
    row = BACKENDS[name]
    if reason := row.decline_target(target):
        return reason
    if problem is not None and (limit := row.create(target).decline(problem)):
        return f'{limit}; use "{row.fallback or PORTABLE.name}"'
    return None


def load(name: str, target: Target) -> Backend:
    """A backend that can run on the target, with any tiles that `jaxattn tune` chose for it there."""
    backend = BACKENDS[name].create(target)
    if name in GPU_BACKENDS and isinstance(backend, TiledBackend):
        return backend.with_tiles(verdicts.load(target).tiles.get(name, {}))
    return backend


def _verdict(row: Registration, target: Target) -> str | None:
    return None if row is PORTABLE else verdicts.load(target).verdicts.get(row.name)


def _distrust(row: Registration, target: Target) -> str | None:
    """Why a backend that can run is not chosen automatically."""
    verdict = _verdict(row, target)
    if verdict == verdicts.WRONG:
        return "`jaxattn tune` found that it gives wrong results on this kind of GPU"
    if row.passed_on is None or verdict == verdicts.PASSED or target.name in row.passed_on:
        return None
    last = f" (last time, it {verdict})" if verdict else ""
    return f"it has not passed its check on this kind of GPU{last}; run `jaxattn tune`"


@dataclasses.dataclass(frozen=True)
class Choice:
    target: Target
    problem: Problem | None
    row: Registration
    named_by: str | None  # what asked for it, unless the choice was automatic
    divided: bool = False  # whether XLA may divide the keys among devices, with no sharding to say how

    @property
    def name(self) -> BackendName:
        return self.row.name

    def require(self) -> BackendName:
        """The backend's name, once it is known to accept the call."""
        if reason := refusal(self.name, self.target, self.problem):
            raise NotImplementedError(f"{self.named_by} asks for {self.name!r}, which cannot run: {reason}")
        if self.named_by is None:
            for message in self._slower_than_need_be():
                _warn_once(message)
        return self.name

    def describe(self) -> str:
        reason = refusal(self.name, self.target, self.problem)
        how = f"named by {self.named_by}" if self.named_by else "chosen automatically"
        head = f"none; {self.name} is {how}, but {reason}" if reason else f"{self.name} ({how})"
        others = [f"not {row.name}: {self._why_not(row)}" for row in BACKENDS.values() if row is not self.row]
        return "\n".join([f"backend: {head}", f"target: {self.target.name}", *others])

    def _slower_than_need_be(self) -> list[str]:
        messages = []
        if self.row is PORTABLE and self.target.platform == "gpu":
            rival = BACKENDS[GPU_BACKENDS[0]]
            reason = self._why_not(rival)
            messages.append(f"jaxattn is using its slow {self.row.title} backend on a GPU, not {rival.title}: {reason}")
        for row in BACKENDS.values():
            if self._lacks_only_its_check(row):
                messages.append(
                    f"jaxattn is not using its faster {row.title} kernels, which have not been checked on "
                    f"{self.target.name}; run `jaxattn tune` once to check them and turn them on"
                )
        return messages

    def _lacks_only_its_check(self, row: Registration) -> bool:
        if row is self.row or row.passed_on is None or self.problem is None:
            return False
        return not refusal(row.name, self.target, self.problem) and _verdict(row, self.target) is None

    def _why_not(self, row: Registration) -> str:
        if reason := refusal(row.name, self.target, self.problem):
            return reason
        if self.named_by or not row.automatic:
            return "it was not asked for"
        if row.in_process and self.divided:
            return "the keys are on several devices; give sharding to KVCache.zeros or wrap, or use `jax.shard_map`"
        return _distrust(row, self.target) or "it comes later in the order of preference"


def choose(backend: str, target: Target, problem: Problem | None = None, *, divided: bool = False) -> Choice:
    """Without a `problem`, as for a write, only the target counts."""
    named_by = "backend"
    if backend == "auto":
        backend, named_by = os.environ.get("JAXATTN_BACKEND") or "auto", "JAXATTN_BACKEND"
    if backend == "auto":
        rows = (row for row in BACKENDS.values() if row.automatic and not (row.in_process and divided))
        able = (row for row in rows if not refusal(row.name, target, problem))
        return Choice(target, problem, next(row for row in able if not _distrust(row, target)), None, divided)
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"{named_by} must be 'auto' or one of {', '.join(map(repr, BACKENDS))}; got {backend!r}")
    return Choice(target, problem, BACKENDS[backend], named_by)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=5)
