"""What a value's type says about where it is. Under `jax.jit` that is its mesh, and its spec on explicit axes only."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

# The inverse of `lax.pcast(..., to="varying")`, which JAX does not have. It changes only the type.
_local = Primitive("jaxattn_local")
_local.def_abstract_eval(lambda x: x.update(manual_axis_type=x.manual_axis_type.update(varying=frozenset())))
mlir.register_lowering(_local, lambda _, x: [x])
batching.defvectorized(_local)


def is_divided(x: Any) -> bool:
    """Whether `x` is seen to be divided over explicit mesh axes."""
    return isinstance(x, jax.Array) and any(jax.typeof(x).sharding.spec)


def may_be_divided(x: Any) -> bool:
    """Whether `x` is traced on a mesh over which XLA is free to divide it."""
    if not isinstance(x, jax.core.Tracer):
        return False
    mesh = jax.typeof(x).sharding.mesh
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def is_on_several_devices(x: Any) -> bool:
    """Like `may_be_divided`, but also outside `jax.jit`."""
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        return len(x.devices()) > 1
    return may_be_divided(x)


def replicated[T](tree: T) -> T:
    """For code that indexes with or into small arrays, which JAX refuses while they are divided over explicit axes."""

    def whole(x: Any) -> Any:
        return jax.sharding.reshard(x, jax.typeof(x).sharding.update(spec=PartitionSpec())) if is_divided(x) else x

    return jax.tree.map(whole, tree)


def per_device[R](fn: Callable[..., R]) -> Callable[..., R]:
    """Under `shard_map`, type all results as varying over the axes that any argument varies over. Jit the result.

    `fn` sees no such types: a kernel call would lose them, Pallas may refuse them, and a loop needs them to agree.
    """

    def varying(x: Any) -> frozenset:
        return jax.typeof(x).manual_axis_type.varying if isinstance(x, jax.core.Tracer) else frozenset()

    @functools.wraps(fn)
    def call(*args: Any, **options: Any) -> R:
        axes = frozenset().union(*map(varying, jax.tree.leaves(args)))
        if not axes:
            return fn(*args, **options)
        results = fn(*jax.tree.map(lambda x: _local.bind(x) if varying(x) else x, args), **options)
        return jax.lax.pcast(results, tuple(axes), to="varying")

    return call
