"""A ring of slots in shared memory, which one role fills and others read.

Each role keeps its own cursor, the index of its next slot, and visits every slot in turn.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.backends.mosaic.kernels.spec import Ref


class Ring(NamedTuple):
    slots: Any
    full: Ref
    empty: Ref

    @classmethod
    def of(cls, slots: Any, stages: int, writes: int, readers: int) -> Self:
        """The allocation. A slot is full after `writes` arrivals, such as one for each TMA."""
        full, empty = (plgpu.Barrier(num_arrivals=count, num_barriers=stages) for count in (writes, readers))
        return cls(slots, full, empty)

    @property
    def stages(self) -> int:
        return self.full.shape[0]

    def after(self, slot: jax.Array) -> jax.Array:
        if self.stages <= 2:
            return self.stages - 1 - slot
        return jnp.where(slot == self.stages - 1, jnp.int32(0), slot + 1)

    def open(self) -> None:
        """Each reader starts by releasing every slot, so that the writer's first lap is like the others."""
        for slot in range(self.stages):
            self.release(slot)

    def acquire(self, slot: jax.Array) -> None:
        plgpu.barrier_wait(self.empty.at[slot])

    def publish(self, slot: jax.Array) -> None:
        """For a slot that was filled by stores. A TMA arrives on `full` by itself."""
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.full.at[slot])

    def wait(self, slot: jax.Array | int) -> None:
        plgpu.barrier_wait(self.full.at[slot])

    def release(self, slot: jax.Array | int) -> None:
        plgpu.barrier_arrive(self.empty.at[slot])
