"""Time other tiles beside a backend's defaults."""

import dataclasses
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from jaxattn.attention.problems import paged_problem
from jaxattn.backends.protocol import TiledBackend
from jaxattn.backends.registry import PORTABLE
from jaxattn.backends.target import current_target
from jaxattn.offline.workloads import GPU_WORKLOADS, Workload
from jaxattn.tuning.check import RAGGED, WrongResult, compare, poisoned
from jaxattn.tuning.layers import Layers
from jaxattn.tuning.timing import TimedStep, measure

_LAYERS, _ROUNDS = 16, 7
_LEAST_GAIN = 1.02  # less than this may be noise


class Sweep(NamedTuple):
    launch: str  # the kind of launch
    default: Any
    microseconds: dict[Any, float]  # for a layer, by tile
    refused: dict[Any, str]
    clock: str

    @property
    def winner(self) -> Any:
        best = min(self.microseconds, key=self.microseconds.__getitem__)
        return best if self.microseconds[best] * _LEAST_GAIN < self.microseconds[self.default] else self.default


def sweep(kernels: TiledBackend, head_dim: int, *, small: bool, profile: bool) -> Iterator[Sweep]:
    """Decode and prefill are swept with a 16-bit cache, and then with fp8."""
    for fp8 in (False,) if small else (False, True):
        for wide, name in enumerate(("decode", "prefill")):
            timed, ragged = (dataclasses.replace(w, head_dim=head_dim, fp8=fp8) for w in (GPU_WORKLOADS[name], RAGGED))
            if small:
                timed, ragged = timed.shrunk(), ragged.shrunk()
            yield _sweep(kernels, timed, ragged, wide, small, profile)


def _sweep(kernels: TiledBackend, timed: Workload, ragged: Workload, wide: int, small: bool, profile: bool) -> Sweep:
    launch, default = list(kernels.default_tiles(paged_problem(*timed.shapes())).items())[wide]
    rivals = default.rivals()
    tiles = [default, *(rivals[:1] if small else rivals)]
    layers = Layers(timed, 1 if small else _LAYERS)
    # Without batch invariance the ragged batch would get a taller narrow tile than the one that is being tried.
    problem = paged_problem(*poisoned(ragged), return_lse=True, batch_invariant=not wide)
    portable = PORTABLE.create(current_target())
    want = portable.attend(portable.plan(problem), problem)

    def prepare(tile: Any) -> Any:
        chosen = kernels.with_tiles({launch: dataclasses.asdict(tile)})
        compare(chosen.attend(chosen.plan(problem), problem), want)
        return layers.compile(functools.partial(_attend, chosen))

    with ThreadPoolExecutor() as pool:
        futures = {tile: pool.submit(prepare, tile) for tile in tiles}
    programs, refused = {}, {}
    for tile, future in futures.items():
        try:
            programs[tile] = future.result()
        except (NotImplementedError, ValueError, WrongResult) as error:  # the first two: it does not fit this GPU
            if tile == default:
                raise
            refused[tile] = str(error)
    arguments = layers.arguments()
    steps = {
        tile: TimedStep(functools.partial(program, *arguments), layers.count) for tile, program in programs.items()
    }
    timings = measure(steps, 1 if small else _ROUNDS, profile=profile)
    return Sweep(launch, default, {tile: each.us for tile, each in timings.items()}, refused, timings[default].clock)


def _attend(kernels: TiledBackend, *arguments: Any) -> jax.Array:
    problem = paged_problem(*arguments)
    return kernels.attend(kernels.plan(problem), problem)[0]
