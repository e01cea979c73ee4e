"""Keep XLA from fusing slices and updates into a kernel's launch."""

import jax


def fence[T](arrays: T) -> T:
    """A launch's operands and results go through this, inside the loop that `vmap` makes of the launch.

    XLA would otherwise let the kernel read a slice, or write an update, where it lies. In JAX 0.11.2 such a launch
    loses its aliasing, so that it gives zeros and overwrites its arguments. It also stays outside CUDA graphs, and
    Mosaic's fails unless the slice is aligned to 256 bytes.

    The one exception is the pool in a launch that aliases nothing: a slice of it is aligned, and too large to copy.
    """
    return jax.tree.map(jax.lax.optimization_barrier, arrays)
