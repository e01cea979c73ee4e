"""The number formats, under both frameworks' names."""

import functools
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from jaxattn.core.rules import FP8_NAMES

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
QUERIES = (*FLOATS, torch.float8_e4m3fn)
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def torch_dtype(name: str, dtype: Any, allowed: Collection[torch.dtype]) -> torch.dtype:
    """`dtype` may be Torch's, JAX's or NumPy's, or a name."""
    if not isinstance(dtype, torch.dtype):
        dtype = getattr(torch, FP8_NAMES.get(dtype, dtype) if isinstance(dtype, str) else np.dtype(dtype).name, dtype)
    if dtype not in allowed:
        raise TypeError(f"{name} must be one of {', '.join([str(option) for option in allowed])}, got {dtype}")
    return dtype
