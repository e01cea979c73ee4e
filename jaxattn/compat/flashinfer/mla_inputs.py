"""The arrays and the scales that the MLA wrapper's `run` takes, checked against its plan."""

from typing import Any

import jax
import numpy as np

from jaxattn.compat.flashinfer.plans import PlannedTensors
from jaxattn.core import checks, fp8


def parse_operand(given: dict[str, Any], names: tuple[str, str, str], tensors: PlannedTensors, axes: str) -> Any:
    """The queries or the cache, as one array or as a pair. `names` are those of the whole and of its two parts."""
    whole, *parts = (given[name] for name in names)
    if [part is None for part in parts] != [whole is not None] * 2:
        raise TypeError(f"run takes either {names[0]}, or both {names[1]} and {names[2]}")
    value = tuple(parts) if whole is None else whole
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], tuple) != isinstance(value[1], tuple):
        value = value[1] if isinstance(value[0], tuple) else value[0]  # FlashInfer takes both forms together too

    is_query = names[0] == "query"
    size, dtype = (tensors.num_qo_heads, tensors.q_dtype) if is_query else (tensors.page_size, tensors.kv_dtype)
    dtypes = [dtype, np.dtype(np.uint8)] if dtype in fp8.FORMATS and not is_query else [dtype]

    def parse(name: str, x: Any, width: int) -> jax.Array:
        array = checks.tensor(name, x, f"{axes}, {width}", dtypes)
        if array.shape[1:] != (size, width):
            raise ValueError(f"{name} must have shape [{axes}, {width}], with the plan's {size}; got {array.shape}")
        return array

    if not isinstance(value, tuple) or len(value) != 2:
        return parse(names[0], value, tensors.head_dim)
    rope_dim = tensors.head_dim - tensors.v_head_dim
    latent, rope = parse(names[1], value[0], tensors.v_head_dim), parse(names[2], value[1], rope_dim)
    if (len(rope), rope.dtype) != (len(latent), latent.dtype):
        raise ValueError(
            f"{names[2]} must have the length and the dtype of {names[1]}, {len(latent)} and {latent.dtype}; "
            f"got {len(rope)} and {rope.dtype}"
        )
    return latent, rope


def check_scales(given: dict[str, Any], tensors: PlannedTensors) -> None:
    for first, second in ("ckv_scale", "kpe_scale"), ("bmm1_scale", "bmm2_scale"):
        if (given[first] is None) != (given[second] is None):
            raise ValueError(f"{first} and {second} come together, but only one was given")
    has_stored, has_fused = given["ckv_scale"] is not None, given["bmm1_scale"] is not None
    if has_stored and has_fused:
        raise ValueError("bmm1_scale and bmm2_scale include ckv_scale and kpe_scale, so give only one of the pairs")
    if has_stored and tensors.kv_dtype not in fp8.FORMATS:
        raise ValueError(f"ckv_scale and kpe_scale are for an fp8 cache, but kv_data_type is {tensors.kv_dtype}")
    if tensors.kv_dtype in fp8.FORMATS and tensors.q_dtype not in fp8.FORMATS and not (has_stored or has_fused):
        raise ValueError(f"kv_data_type is {tensors.kv_dtype}, so ckv_scale and kpe_scale are required")
