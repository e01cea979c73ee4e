"""Make a Torch operator of a JAX function whose arguments are arrays and static values."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import Tensor

from jaxattn.bridge import dlpack, streams
from jaxattn.core import checks


def register(fake: Callable[..., Any], run: Callable[[dict[str, Any]], Any]) -> torch.library.CustomOpDef:
    """The operator has the name of `fake`, whose annotations give the schema. `run` gets its arguments by name."""
    names = list(inspect.signature(fake).parameters)

    def by_position(*args: Any) -> Any:
        streams.refuse_capture(*args)
        return run(dict(zip(names, args, strict=True)))

    operator = torch.library.custom_op(
        f"jaxattn::{fake.__name__}",
        by_position,
        mutates_args=(),
        schema=torch.library.infer_schema(fake, mutates_args=()),
        tags=(torch.Tag.cudagraph_unsafe,),  # JAX launches on its own stream, which a capture would miss
    )
    operator.register_fake(fake)
    return operator


def is_column_major(x: Tensor) -> bool:
    return x.ndim > 1 and not x.is_contiguous() and x.mT.is_contiguous()


def call(fn: Callable[..., Any], tensors: dict[str, Tensor], static: dict[str, Any]) -> Any:
    """`fn(**tensors, **static)` under `jax.jit`, on the device of the first tensor."""
    # A column-major weight crosses as the row-major matrix that it is in memory, and so is not copied.
    flipped = tuple(name for name, x in tensors.items() if is_column_major(x))
    tensors = tensors | {name: tensors[name].mT for name in flipped}
    device = next(iter(tensors.values())).device
    return dlpack.call_jax(_jitted(fn, flipped, checks.checking(), **static), device, tensors)


@functools.lru_cache(maxsize=256)
def _jitted(fn: Callable[..., Any], flipped: tuple[str, ...], checking: bool, **static: Any) -> Callable[..., Any]:
    """`checking` is read while tracing, and is here so that a change in it takes effect."""
    return jax.jit(lambda arrays: fn(**{name: x.mT if name in flipped else x for name, x in arrays.items()}, **static))
