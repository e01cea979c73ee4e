"""What a backend must do."""

from collections.abc import Mapping
from typing import Any, Protocol, Self, runtime_checkable

import jax

from jaxattn.backends.planning.schedule import Job
from jaxattn.backends.problem import Pages, Problem, Result
from jaxattn.core.pool import PoolData


class Backend(Protocol):
    """Attention and writes on one device. A backend is immutable and hashable, because `jax.jit` is specialised on it.

    Its arguments are checked, and hold at least one token, request and page. Their index values are not: a backend must
    clamp lengths, and follow no page or slot outside the pool.
    """

    def decline(self, problem: Problem) -> str | None:
        """Why it cannot run this call, judged by shapes, dtypes and static options. None if it can."""

    def plan(self, problem: Problem) -> Any:
        """A pytree of whatever depends on the lengths and the mask alone, and so can be shared by a step's layers."""

    def attend(self, plan: Any, problem: Problem) -> Result:
        """The output, and the LSE if `problem.options.return_lse` is set."""

    def write(self, pages: Pages, k: jax.Array, v: jax.Array, slots: jax.Array) -> PoolData:
        """The pool, with `k[t]` and `v[t]` stored at `slots[t]`."""


@runtime_checkable
class TiledBackend(Backend, Protocol):
    """A backend that follows the shared schedule, with tiles that `jaxattn tune` can choose.

    A tile is a dataclass of integers, whose method `rivals()` lists other tiles that are worth timing.
    """

    def default_tiles(self, problem: Problem) -> Mapping[str, Any]:
        """The narrow tile and the wide one, by the name of their kind of launch."""

    def with_tiles(self, tiles: Mapping[str, Mapping[str, int]]) -> Self:
        """This backend with other tiles, each given by its fields, for those kinds of launch."""

    def jobs(self, problem: Problem) -> list[tuple[Any, Job]]:
        """The tile and the job of each launch that the call needs."""
