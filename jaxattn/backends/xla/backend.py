"""The XLA backend behind the protocol."""

import dataclasses
from typing import Self

import jax

from jaxattn.backends.problem import Pages, Problem, Result
from jaxattn.backends.target import Target
from jaxattn.backends.xla import attention, write
from jaxattn.core.pool import PoolData


@dataclasses.dataclass(frozen=True)
class XlaBackend:
    """It takes every call, and its loops read the lengths themselves, so it has no plan."""

    @classmethod
    def for_target(cls, target: Target) -> Self:
        return cls()

    def decline(self, problem: Problem) -> None:
        return None

    def plan(self, problem: Problem) -> None:
        return None

    def attend(self, plan: None, problem: Problem) -> Result:
        out, lse = attention.attend(problem)
        return out, lse if problem.options.return_lse else None

    def write(self, pages: Pages, k: jax.Array, v: jax.Array, slots: jax.Array) -> PoolData:
        return write.write(pages, k, v, slots)
