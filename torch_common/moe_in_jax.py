"""The calls of `jaxattn.moe` on an operator's flat arguments. The bridge runs them, and both packages check by them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch

from jaxattn import moe
from jaxattn.core import rules
from jaxattn.moe.calls import check_group_sizes
from jaxattn.torch_common import dtypes, values

# A weight `w` travels as its values, under that name, and as `w_block_scales` and so on.
WEIGHT_FIELDS = ("block_scales", "scale", "format", "block_rows", "block_columns", "scale_layout", "shuffle")
_FLOATS = ("bias", "alpha", "beta", "limit", "w_scale", "w_in_scale", "w_out_scale")
SMALL = (*_FLOATS, "ids", "weights", "group_sizes", "first_expert")  # these may stay on the host


def experts(**given: Any) -> jax.Array:
    w_in, w_out = _pop_weights("w_in", given), _pop_weights("w_out", given)
    return moe.experts(w_in=w_in, w_out=w_out, **given)


def grouped_matmul(**given: Any) -> jax.Array:
    w = _pop_weights("w", given)
    return moe.grouped_matmul(w=w, **given)


def weights(**given: Any) -> Any:
    return _pop_weights("w", given)


def _pop_weights(name: str, given: dict[str, Any]) -> Any:
    stored = given.pop(name)
    block_scales, scale, format, rows, columns, layout, shuffle = (given.pop(f"{name}_{f}") for f in WEIGHT_FIELDS)
    if format == "float":
        return stored
    if format == "fp8":
        block = rows, columns
        return moe.QuantizedWeights.fp8(stored, scale, block_scales=block_scales, block=block, shuffle=shuffle)
    make = {"nvfp4": moe.QuantizedWeights.nvfp4, "mxfp4": moe.QuantizedWeights.mxfp4}[format]
    return make(stored, block_scales, scale, scale_layout=layout, shuffle=shuffle)


def check_host_values(tensors: dict[str, torch.Tensor]) -> None:
    """A traced call cannot see these values. Reading them from a GPU would wait for it."""
    for name, x in tensors.items():
        if not x.is_cpu:
            continue
        if name in _FLOATS:
            values.floats(name, x, [tuple(x.shape)], positive=name == "limit", logits=name == "bias")
        elif name == "first_expert":
            rules.count(name, int(x), minimum=0)
        elif name == "group_sizes":
            check_group_sizes(len(tensors["x"]), x.numpy())


def check(call: Callable[..., Any], given: dict[str, Any]) -> None:
    """Raise what the JAX `call` would raise. It is traced on the shapes alone, so nothing is compiled or allocated."""
    tensors, static = values.tensors_and_static(given)
    values.check_devices(tensors, SMALL)
    shapes = tuple((name, tuple(x.shape), x.dtype) for name, x in tensors.items())
    _trace(call, shapes, **static)
    check_host_values(tensors)


@functools.lru_cache(maxsize=256)
def _trace(call: Callable[..., Any], shapes: tuple[Any, ...], /, **static: Any) -> None:
    arrays = {name: jax.ShapeDtypeStruct(shape, dtypes.numpy_dtype(dtype)) for name, shape, dtype in shapes}
    jax.eval_shape(functools.partial(call, **static), **arrays)
