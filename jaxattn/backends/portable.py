"""What "auto" runs when JAX's default device is a GPU: the kernels there, and XLA for arguments that are elsewhere."""

import dataclasses
import functools
from typing import Any

import jax
from jax import lax

from jaxattn.backends import xla
from jaxattn.backends.planning.schedule import Plan
from jaxattn.backends.problem import Pages, Problem
from jaxattn.core.placement import per_device
from jaxattn.core.pool import PoolData


@dataclasses.dataclass(frozen=True)
class PortableBackend:
    """Both forms are traced, and only the one for the platform is compiled."""

    kernels: Any  # the Triton or Mosaic backend

    def plan(self, problem: Problem) -> Plan:
        return self.kernels.plan(problem)

    @functools.partial(jax.jit, static_argnums=0)
    @per_device
    def attend(self, plan: Plan, problem: Problem) -> tuple[jax.Array, jax.Array | None]:
        def with_xla(_: Plan, problem: Problem) -> tuple[jax.Array, jax.Array | None]:
            out, lse = xla.attend(problem)
            return out, lse if problem.options.return_lse else None

        return lax.platform_dependent(plan, problem, cuda=self.kernels.attend, default=with_xla)

    @functools.partial(jax.jit, static_argnums=0)
    @per_device
    def write(self, pages: Pages, k: jax.Array, v: jax.Array, slots: jax.Array) -> PoolData:
        return lax.platform_dependent(pages, k, v, slots, cuda=self.kernels.write, default=xla.write)
