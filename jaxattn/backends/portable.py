"""What "auto" runs: a backend on the platform that it was chosen for, and plain JAX on any other."""

import dataclasses
import functools
from typing import Any

import jax
from jax import lax

from jaxattn.backends.problem import Pages, Problem, Result
from jaxattn.backends.protocol import Backend
from jaxattn.core.placement import per_device
from jaxattn.core.pool import PoolData


@dataclasses.dataclass(frozen=True)
class PortableBackend:
    """Both backends are traced, and only the one for the platform is compiled."""

    platform: str
    chosen: Backend
    elsewhere: Backend

    def decline(self, problem: Problem) -> str | None:
        return self.chosen.decline(problem)

    def plan(self, problem: Problem) -> Any:
        return self.chosen.plan(problem)

    @functools.partial(jax.jit, static_argnums=0)
    @per_device
    def attend(self, plan: Any, problem: Problem) -> Result:
        def attend_elsewhere(_: Any, problem: Problem) -> Result:
            return self.elsewhere.attend(self.elsewhere.plan(problem), problem)

        return lax.platform_dependent(plan, problem, default=attend_elsewhere, **{self.platform: self.chosen.attend})

    @functools.partial(jax.jit, static_argnums=0)
    @per_device
    def write(self, pages: Pages, k: jax.Array, v: jax.Array, slots: jax.Array) -> PoolData:
        on_platform = {self.platform: self.chosen.write}
        return lax.platform_dependent(pages, k, v, slots, default=self.elsewhere.write, **on_platform)
