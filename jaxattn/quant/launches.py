"""Tile the products for the Triton kernels, and run them: on a GPU, or without one in the interpreter."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxattn.backends.target import Gpu
from jaxattn.backends.triton.launch import Launch
from jaxattn.core.rules import power_of_two
from jaxattn.quant import kernels
from jaxattn.quant.common import F32

# What the interpreter stands in for: the first chip with every native format, and few SMs, so that splits are few.
INTERPRETED = Gpu(100, 4)
_FEW_ROWS = 64
_LEAST_STEPS = 4  # in a split, so that its pipeline fills


class Operand(NamedTuple):
    values: jax.Array
    scales: jax.Array
    tile: int  # rows
    group: int = 1  # rows that share a scale


class ProductTile(NamedTuple):
    k: int
    num_warps: int
    num_stages: int


def blockscale(
    x: jax.Array, weight: jax.Array, x_scales: jax.Array, weight_scales: jax.Array, dtype: np.dtype, gpu: Gpu | None
) -> jax.Array:
    chip, few = gpu or INTERPRETED, len(x) <= _FEW_ROWS
    native = chip.capability >= 89
    inputs = Operand(x, x_scales, _fitted(len(x)) if few else 128 if native else 64)
    weights = Operand(weight, weight_scales, 64 if few else 128, 1 if len(weight_scales) == len(weight) else 128)
    tile = ProductTile(128, 4 if few else 8, 4 if few or chip.roomy else 3)
    return _run(
        kernels.blockscale_kernel,
        inputs,
        weights,
        {},
        k=weight.shape[1],
        block=128,
        tile=tile,
        swap=few,
        native=native,
        dtype=dtype,
        gpu=gpu,
    )


def fp4(
    x: jax.Array,
    weight: jax.Array,
    x_scales: jax.Array,
    weight_scales: jax.Array,
    alpha: jax.Array,
    block: int,
    dtype: np.dtype,
    gpu: Gpu | None,
) -> jax.Array:
    native = (gpu or INTERPRETED).capability in (100, 103)
    few = len(x) <= _FEW_ROWS and not native  # block-scaled tcgen05 takes whole 128x4 tiles of scales
    inputs = Operand(x, x_scales, _fitted(len(x)) if few else 128)
    weights = Operand(weight, weight_scales, 128 if native else 64)
    tile = ProductTile(256, 4, 4) if native else ProductTile(128, 4 if few else 8, 3)
    return _run(
        kernels.fp4_kernel,
        inputs,
        weights,
        {"Alpha": alpha},
        k=2 * weight.shape[1],
        block=block,
        tile=tile,
        swap=few,
        native=native,
        dtype=dtype,
        gpu=gpu,
    )


def _fitted(rows: int) -> int:
    return max(16, power_of_two(rows))


def _run(
    kernel: Any,
    inputs: Operand,
    weights: Operand,
    extra: dict[str, jax.Array],
    *,
    k: int,
    block: int,
    tile: ProductTile,
    swap: bool,
    native: bool,
    dtype: np.dtype,
    gpu: Gpu | None,
) -> jax.Array:
    """With `swap` the weight is the left operand, because wgmma wants 64 rows there and only 8 on the right."""
    chip, m, n = gpu or INTERPRETED, len(inputs.values), len(weights.values)
    a, b = (weights, inputs) if swap else (inputs, weights)
    tiles, steps, splits = -(-m // inputs.tile) * -(-n // weights.tile), -(-k // tile.k), 1
    # Few tiles would leave SMs idle, and with them the memory bandwidth that decides a small product's time.
    while 2 * splits * tiles <= chip.num_sms and steps % 2 == 0 and steps >= 2 * _LEAST_STEPS:
        splits, steps = 2 * splits, steps // 2
    spec = kernels.ProductSpec(
        capability=chip.capability,
        a_rows=len(a.values),
        b_rows=len(b.values),
        k=k,
        tile_a=a.tile,
        tile_b=b.tile,
        tile_k=tile.k,
        steps=steps,
        num_stages=tile.num_stages,
        transposed=swap,
        block=block,
        a_group=a.group,
        b_group=b.group,
        native=native,
    )
    launch = Launch(
        kernel,
        grid=(tiles, splits),
        inputs={"A": a.values, "B": b.values, "AScales": a.scales, "BScales": b.scales, **extra},
        outputs={"Out": jax.ShapeDtypeStruct((splits, m, n), dtype if splits == 1 else F32)},
        scalars={},
        constants={"S": spec},
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    parts = run_launch(launch, gpu)["Out"]
    return parts[0] if splits == 1 else parts.sum(0).astype(dtype)


def run_launch(launch: Launch, gpu: Gpu | None) -> dict[str, jax.Array]:
    if gpu is None:
        from jaxattn.backends.interpret import triton as interpreter

        return interpreter.run(launch)
    from jaxattn.backends.triton import cuda

    return cuda.run(launch, gpu)
