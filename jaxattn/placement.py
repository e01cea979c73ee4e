"""What a value's type says about where it is. Under `jax.jit` that is its mesh, and its spec on explicit axes only."""

from typing import Any

import jax
from jax.sharding import PartitionSpec


def is_divided(x: Any) -> bool:
    """Whether `x` is seen to be divided over explicit mesh axes."""
    return isinstance(x, jax.Array) and any(jax.typeof(x).sharding.spec)


def may_be_divided(x: Any) -> bool:
    """Whether `x` is traced on a mesh over which XLA is free to divide it."""
    if not isinstance(x, jax.core.Tracer):
        return False
    mesh = jax.typeof(x).sharding.mesh
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def replicated[T](tree: T) -> T:
    """For code that indexes with or into small arrays, which JAX refuses while they are divided over explicit axes."""

    def whole(x: Any) -> Any:
        return jax.sharding.reshard(x, jax.typeof(x).sharding.update(spec=PartitionSpec())) if is_divided(x) else x

    return jax.tree.map(whole, tree)
