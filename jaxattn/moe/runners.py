"""Choose what runs the experts. The backends and the order of preference are those of attention."""

import dataclasses
import functools
from typing import Any, Protocol

import jax
import numpy as np
from jax import lax

from jaxattn.backends import platforms, selection
from jaxattn.backends.registry import BACKENDS
from jaxattn.backends.target import Target, current_target
from jaxattn.core import placement
from jaxattn.moe import xla
from jaxattn.moe.layer import ExpertLayer
from jaxattn.moe.matrices import Matrices
from jaxattn.moe.picking import RoutingRule
from jaxattn.moe.unfused import Unfused

_PLAIN = Unfused(xla.multiply)


class ExpertKernels(Protocol):
    """What a backend does. No array that it is given is empty."""

    def route(self, rule: RoutingRule, logits: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, jax.Array]: ...

    def experts(
        self, dtype: np.dtype, layer: ExpertLayer, x: jax.Array, ids: jax.Array, weights: jax.Array
    ) -> jax.Array: ...

    def grouped_matmul(self, dtype: np.dtype, w: Matrices, x: jax.Array, starts: jax.Array) -> jax.Array:
        """`starts` is `[G + 1]`. It begins at 0, never falls, and ends within the rows."""


@dataclasses.dataclass(frozen=True)
class Runner:
    """A backend's kernels, and what happens if they are compiled for another platform than they were chosen for."""

    kernels: ExpertKernels
    target: Target
    named: str | None  # the backend, unless the choice was ours

    def route(self, rule: RoutingRule, logits: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        return self._run("route", (rule,), self._watched(logits), bias)

    def experts(
        self, dtype: np.dtype, layer: ExpertLayer, x: jax.Array, ids: jax.Array, weights: jax.Array
    ) -> jax.Array:
        return self._run("experts", (dtype,), layer, self._watched(x), ids, weights)

    def grouped_matmul(self, dtype: np.dtype, w: Matrices, x: jax.Array, starts: jax.Array) -> jax.Array:
        return self._run("grouped_matmul", (dtype,), w, self._watched(x), starts)

    def _watched(self, x: jax.Array) -> jax.Array:
        return platforms.watched_for(x, self.named, self.target)

    def _run(self, method: str, static: tuple[Any, ...], *arrays: Any) -> Any:
        run, run_plainly = (functools.partial(getattr(each, method), *static) for each in (self.kernels, _PLAIN))
        if self.named is None and self.target.gpu and self.kernels != _PLAIN:
            run = functools.partial(lax.platform_dependent, cuda=run, default=run_plainly)
        return placement.per_device(run)(*arrays)


def choose(backend: str, place: Any) -> Runner:
    """`place` is an array or a mesh, whose device is the target if it has one."""
    target = current_target(place)
    choice = selection.choose(backend, target)
    if choice.row.fallback:  # Mosaic has only attention
        if choice.named_by == "backend":
            raise NotImplementedError(f'backend {backend!r} has no kernels for experts; use "{choice.row.fallback}"')
        choice = dataclasses.replace(choice, row=BACKENDS[choice.row.fallback])
    name = choice.require()
    named = name if choice.named_by else None
    if name == "xla":
        return Runner(_PLAIN, target, named)
    if name == "cpu":
        from jaxattn.moe import native

        return Runner(Unfused(native.multiply if named else native.multiply_where_possible), target, named)
    from jaxattn.moe.launches import Fused  # Triton is optional

    return Runner(Fused(target.gpu), target, named)
