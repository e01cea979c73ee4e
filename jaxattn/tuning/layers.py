"""A step of many layers, each of which finds its inputs in the GPU's memory and not in its L2 cache.

As in a model, the layers read different arrays. There are only as many copies as it takes to push one out of L2 before
its turn comes again. Unlike a flush between calls, this adds no work that would have to be subtracted.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.cache.batch import Batch
from jaxattn.offline.workloads import Workload

COLD_BYTES = 256 * 2**20  # five times an H100's L2


def copies_needed(bytes_read: int, layers: int) -> int:
    """A divisor of `layers`, so that the turns stay even from one step to the next."""
    for count in range(1, layers):
        if layers % count == 0 and count * bytes_read >= COLD_BYTES:
            return count
    return layers


def copies_of[T](inputs: T, count: int) -> list[T]:
    return jax.block_until_ready([inputs, *(jax.tree.map(jnp.copy, inputs) for _ in range(count - 1))])


def in_turn(call: Callable[..., jax.Array], layers: int, copies: Sequence[tuple[Any, ...]]) -> list[jax.Array]:
    """Each layer's result. The barriers keep the calls in order, and keep XLA from merging them."""
    outs: list[jax.Array] = []
    for layer in range(layers):
        inputs, outs = jax.lax.optimization_barrier((copies[layer % len(copies)], outs))
        outs.append(call(*inputs))
    return outs


@dataclasses.dataclass(frozen=True)
class Layers:
    """`count` layers of attention on one batch."""

    workload: Workload
    count: int

    @property
    def num_copies(self) -> int:
        q, cache, _ = self.workload.shapes()
        kv_bytes = min(self.workload.kv_bytes, _bytes_of(cache.data))  # the first counts a shared page for each request
        return copies_needed(_bytes_of(q) + kv_bytes, self.count)

    def arguments(self) -> tuple[list[tuple[Any, Any]], Batch]:
        q, cache, batch = self.workload.arguments()
        return copies_of((q, cache), self.num_copies), batch

    def compile(self, attend: Callable[[Any, Any, Batch], jax.Array]) -> jax.stages.Compiled:
        """The program takes `arguments()`."""

        def step(copies: list[tuple[Any, Any]], batch: Batch) -> list[jax.Array]:
            return in_turn(lambda q, cache: attend(q, cache, batch), self.count, copies)

        q, cache, batch = self.workload.shapes()
        return jax.jit(step).lower([(q, cache)] * self.num_copies, batch).compile()


def _bytes_of(arrays: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))
