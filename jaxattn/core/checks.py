"""Turn what callers pass into arrays and numbers, or raise an error that names the argument."""

import functools
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxattn.core import rules
from jaxattn.core.rules import FP8_NAMES, INT32_MAX, INT32_MIN

type Indices = ArrayLike | Sequence[Any]
type Floats = ArrayLike | Sequence[Any]


def is_traced(*trees: Any) -> bool:
    """Whether any value is only known at run time."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def static_int(name: str, value: Any, *, minimum: int) -> int:
    """A Python integer that decides shapes or code, and so cannot be traced."""
    if is_traced(value):
        raise TypeError(f"{name} is traced, but must be a Python int: mark it static in jax.jit")
    return rules.count(name, value, minimum=minimum)


def instance(name: str, value: Any, kind: type, *, see: str = "") -> None:
    if not isinstance(value, kind):
        hint = f"; see {see}" if see else ""
        article = "an" if kind.__name__[0] in "AEIOU" else "a"
        raise TypeError(f"{name} must be {article} {kind.__name__}, got {type(value).__name__}{hint}")


def dtype_among(name: str, dtype: DTypeLike, allowed: Collection[np.dtype]) -> np.dtype:
    wanted = ", ".join(option.name for option in allowed)
    try:
        found = jnp.dtype(FP8_NAMES.get(dtype, dtype) if isinstance(dtype, str) else dtype)
    except TypeError:
        raise TypeError(f"{name} must be one of {wanted}, got {dtype!r}") from None
    if found not in allowed:
        raise TypeError(f"{name} must be one of {wanted}, got {found.name}")
    return found


def _array(name: str, value: Any) -> jax.Array | np.ndarray:
    """Host values stay in NumPy, where nothing has been narrowed yet."""
    if isinstance(value, jax.Array):
        return value
    try:
        return jnp.asarray(value) if is_traced(value) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None


def _as(array: jax.Array | np.ndarray, dtype: DTypeLike) -> jax.Array:
    if isinstance(array, np.ndarray):
        return jnp.asarray(array.astype(dtype))  # a copy, so that the caller may reuse its buffer
    return array if array.dtype == dtype and not array.weak_type else jnp.asarray(array, dtype)


def tensor(name: str, value: Any, axes: str, dtypes: Collection[np.dtype]) -> jax.Array:
    """An array with the axes named in `axes`, such as "T, Hq, D"."""
    if not isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        raise TypeError(f"{name} must be a JAX or NumPy array of shape [{axes}], got {type(value).__name__}")
    dtype_among(f"{name}.dtype", value.dtype, dtypes)
    if len(value.shape) != axes.count(",") + 1:
        raise ValueError(f"{name} must have shape [{axes}], got {value.shape}")
    return jnp.asarray(value) if isinstance(value, np.ndarray) else value  # type: ignore[return-value]


def booleans(name: str, value: Any, axes: str) -> jax.Array:
    """The same for an array of bools, which may be a list."""
    return tensor(name, np.asarray(value) if isinstance(value, list | tuple) else value, axes, [np.dtype(bool)])


def indices(name: str, value: Indices, ndim: int) -> jax.Array:
    """An int32 array. Wider integers are accepted, and never wrap round to a valid index."""
    if isinstance(value, jax.ShapeDtypeStruct) and (value.dtype, value.ndim) == (np.int32, ndim):
        return value  # for compiling ahead of time
    return _as(narrowable(name, value, ndim), np.int32)


def narrowable(name: str, value: Indices, ndim: int) -> jax.Array | np.ndarray:
    """What `indices` converts: integers that fit in int32, still on the host if they came from there."""
    array = _array(name, value)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    if array.ndim != ndim:
        wanted = "1 dimension" if ndim == 1 else f"{ndim} dimensions"
        raise ValueError(f"{name} must have {wanted}, got shape {array.shape}")
    if array.size and not np.can_cast(array.dtype, np.int32):
        if is_traced(array):
            lowest = max(INT32_MIN, int(np.iinfo(array.dtype).min))
            return jnp.clip(array, lowest, INT32_MAX).astype(jnp.int32)
        array = np.asarray(array)
        for extreme in int(array.min()), int(array.max()):
            if not INT32_MIN <= extreme <= INT32_MAX:
                raise ValueError(f"{name} holds {extreme}, which does not fit in int32")
    return array if array.size else array.astype(np.int32)


def floats(
    name: str, value: Floats, shapes: Collection[tuple[int, ...]], *, positive: bool = False, logits: bool = False
) -> jax.Array:
    """A float32 array of one of `shapes`. Known values must be finite, though `logits` may be -inf."""
    array = _array(name, value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise TypeError(f"{name} must hold real numbers, got {value!r}")
    if (shape := rules.fitted_shape(name, array.shape, shapes)) != array.shape:
        array = array.reshape(shape)
    if not is_traced(array):
        with np.errstate(over="ignore"):
            known = np.asarray(array).astype(np.float32)
        rules.check_numbers(name, known.ravel().tolist(), positive=positive, logits=logits)
    return _as(array, np.float32)


def numpy_rules[F: Callable[..., Any]](fn: F) -> F:
    """Trace `fn` with NumPy's promotion of ranks and dtypes, even if the caller has made JAX stricter."""
    return jax.numpy_rank_promotion("allow")(jax.numpy_dtype_promotion("standard")(fn))


def checking() -> bool:
    """Whether `JAXATTN_CHECK` asks for run-time checks of index values."""
    setting = os.environ.get("JAXATTN_CHECK", "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"JAXATTN_CHECK must be 0 or 1, got {setting!r}")
    return setting == "1"


def on_host(check: Callable[..., None], *arrays: jax.Array | np.ndarray) -> None:
    """Run `check` on the values of `arrays`: now if they are known, and otherwise each time the program runs."""

    def with_values(*values: Any) -> None:
        check(*map(np.asarray, values))

    if is_traced(arrays):
        jax.debug.callback(with_values, *arrays)
    else:
        with_values(*arrays)


def forward_only[R](name: str, fn: Callable[..., R], *args: Any) -> R:
    """Call `fn(*args)` so that differentiating it raises."""
    if not is_traced(args):
        return fn(*args)
    guarded = jax.custom_jvp(fn)
    guarded.defjvp(functools.partial(_refuse_gradient, name))
    return guarded(*args)


def _refuse_gradient(name: str, *_: Any) -> NoReturn:
    raise NotImplementedError(
        f"{name} is forward only and has no gradient. Train with jax.nn.dot_product_attention, "
        "or pass the inputs through jax.lax.stop_gradient."
    )
