"""Keep XLA from fusing slices and updates into a kernel's launch."""

import jax


def fence[T](arrays: T) -> T:
    """Every operand and result of a launch goes through this, inside the loop that `vmap` makes of the launch.

    XLA would otherwise let the kernel read a slice, or write an update, where it lies. In JAX 0.11.2 such a launch
    loses its aliasing, so that it gives zeros and overwrites its arguments. It also stays outside CUDA graphs, and
    Mosaic's fails unless the slice is aligned to 256 bytes. One barrier for all would keep unused results alive.
    """
    return jax.tree.map(jax.lax.optimization_barrier, arrays)
