"""A JAX key for each draw, from what FlashInfer's samplers take as `generator`, `seed` and `offset`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.core import checks


class Randomness(NamedTuple):
    generator: Any
    seed: Any
    offset: Any
    batch_invariant: bool

    @property
    def is_global(self) -> bool:
        """Whether FlashInfer would use Torch's global generator. NumPy's takes its place."""
        return self.generator is None and self.seed is None and self.offset is None

    def keys(self, count: int) -> jax.Array:
        """Typed keys `[count]`. As in FlashInfer, each depends on its place in the batch unless `batch_invariant`."""
        if self.is_global:
            keys = _from_words(*np.random.randint(2**32, size=(2, 1, 2), dtype=np.uint32))
        elif self.seed is not None and (self.generator is None or self.offset is not None):
            seed, offset = _words("seed", self.seed, count), _words("offset", self.offset, count)
            keys = _from_words(*jnp.broadcast_arrays(seed, offset))
        elif self.seed is not None or self.offset is not None:
            raise ValueError("pass both seed and offset to replace generator, or neither; got only one of them")
        else:
            keys = _typed(self.generator, count)

        if not self.batch_invariant:
            return _for_places(keys, count)
        if len(keys) != count:
            raise ValueError(
                f"batch_invariant needs a seed, an offset or a key for each of the {count} draws, which would "
                "otherwise share their randomness; got one for all"
            )
        return keys


def _typed(generator: Any, count: int) -> jax.Array:
    is_array = isinstance(generator, jax.Array | np.ndarray)
    if is_array and generator.dtype == np.uint32:
        generator = jax.random.wrap_key_data(generator)
    elif not (is_array and jnp.issubdtype(generator.dtype, jax.dtypes.prng_key)):
        got = f"an array of {generator.dtype}" if is_array else type(generator).__name__
        raise TypeError(f"generator must be a key from jax.random.key or jax.random.PRNGKey, got {got}")
    _check_shape("generator", generator.shape, count)
    return generator.reshape(-1)


def _words(name: str, value: Any, count: int) -> jax.Array | np.ndarray:
    """The high and low halves of 64-bit integers, as uint32 `[1 or count, 2]`. JAX would narrow them to the low."""
    array = jnp.asarray(value) if checks.is_traced(value) else np.asarray(0 if value is None else value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers of at most 64 bits, got {array.dtype}")
    _check_shape(name, array.shape, count)
    array = array.reshape(-1)
    if array.dtype.itemsize < 4:
        array = array.astype(np.int32)
    high = array >> 16 >> 16  # in two steps, so that a 32-bit integer gives its sign
    return array.__array_namespace__().stack([high, array], axis=1).astype(np.uint32)


def _check_shape(name: str, shape: tuple[int, ...], count: int) -> None:
    if shape not in ((), (1,), (count,)):
        raise ValueError(f"{name} must be one value, or one for each of the {count} draws; got shape {shape}")


@jax.jit
@jax.vmap
def _from_words(seed: jax.Array, offset: jax.Array) -> jax.Array:
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(key, offset[0]), offset[1])


@jax.jit(static_argnames="count")
def _for_places(keys: jax.Array, count: int) -> jax.Array:
    return jax.vmap(jax.random.fold_in)(jnp.broadcast_to(keys, (count,)), jnp.arange(count))
