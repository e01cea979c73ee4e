"""The GPU backends, with each launch given to an interpreter."""

from collections.abc import Callable
from typing import Any, Self

import jax

from jaxattn.backends.interpret import mosaic, triton
from jaxattn.backends.mosaic.backend import MosaicBackend
from jaxattn.backends.target import Gpu, Target
from jaxattn.backends.triton.backend import TritonBackend
from jaxattn.backends.triton.launch import Launch

# An H100's tiles on a few SMs, so that small inputs are cut and merged too.
GPU = Gpu(capability=90, num_sms=3)


class InterpretedTriton(TritonBackend):
    @classmethod
    def for_target(cls, target: Target) -> Self:
        return cls(GPU)

    def _run(self, launch: Launch) -> dict[str, jax.Array]:
        return triton.run(launch)

    def _run_schedule(self, launch: Launch) -> dict[str, jax.Array]:
        return triton.run(launch)


class InterpretedMosaic(MosaicBackend):
    @classmethod
    def for_target(cls, target: Target) -> Self:
        return cls(GPU)

    def _run[R](self, kernel: Callable[[Any, R], R], operands: Any, results: R) -> R:
        return mosaic.run(kernel, operands, results)

    @property
    def _triton(self) -> TritonBackend:
        return InterpretedTriton(self.gpu)
