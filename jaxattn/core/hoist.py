"""Move a computation out of the loops that its inputs do not depend on. This file adapts to JAX's tracer internals.

XLA does not hoist loop-invariant work on a GPU, so a schedule traced in the body of a `lax.scan` over layers would run
once per layer. But a batch that the body closes over still belongs to the trace outside the loop, and the schedule can
be recorded there.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import set_current_trace


def hoisted[R](fn: Callable[[Any], R], inputs: Any) -> R:
    """`fn(inputs)`, recorded in the trace that made `inputs`. `fn` must be pure and close over no traced value."""
    tracers = [leaf for leaf in jax.tree.leaves(inputs) if isinstance(leaf, jax.core.Tracer)]
    traces = [tracer._trace for tracer in tracers]
    # Values cannot be computed on one side of a shard_map with the types of the other.
    manual = jax.sharding.get_abstract_mesh().manual_axes
    same_types = all(jax.typeof(tracer).sharding.mesh.manual_axes == manual for tracer in tracers)
    if not (traces and same_types and all(trace is traces[0] for trace in traces)):
        return fn(inputs)
    with set_current_trace(traces[0]):
        return fn(inputs)
