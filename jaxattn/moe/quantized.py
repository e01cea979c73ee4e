"""Experts' weights in fp8 and fp4, as checkpoints store them."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.core import checks, fp8, rules
from jaxattn.moe.matrices import Matrices, WeightFormat
from jaxattn.quant import e2m1
from jaxattn.quant.common import BF16, E8M0, F32, U8, one_of
from jaxattn.quant.layouts import buffer_shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedWeights(Matrices):
    """Quantised matrices `[E, N, K]`, for `experts` and `grouped_matmul`. Make them with `fp8`, `nvfp4` or `mxfp4`.

    This is a pytree, and each of its arrays has the experts on its first axis. So `jax.device_put` can divide it among
    devices as it would a plain weight. Every scale multiplies.
    """

    @classmethod
    def fp8(
        cls,
        values: jax.Array,
        scale: checks.Floats | None = None,
        *,
        block_scales: jax.Array | None = None,
        block: tuple[int, int] = (128, 128),
        shuffle: int | None = None,
    ) -> Self:
        """e4m3 weights, with a scale for each tensor, with scales for blocks, or with both.

        Args:
            values: The values, as e4m3 `[E, N, K]`.
            scale: One number, one for each expert `[E]`, or `[E, runs]` for equal runs of the stored rows. So `[E, 2]`
                scales a gate and an up projection apart, and `[E, N]` scales each row.
            block_scales: A scale for each block, as float32 or bfloat16 `[E, ceil(N / block[0]), ceil(K / block[1])]`.
                DeepSeek's checkpoints call them `weight_scale_inv`.
            block: The rows and the columns of a block. The columns are a multiple of 32.
            shuffle: 16 or 32 if the rows are shuffled for TRT-LLM within runs of that length. Row `r` of a run is then
                stored at `8 * (r % s) + r // s`, with `s = shuffle // 8`. Scales and biases follow their rows.

        Examples:
            >>> import jax.numpy as jnp
            >>> from jaxattn import moe
            >>> w = moe.QuantizedWeights.fp8(jnp.ones((2, 1, 4), jnp.float8_e4m3fn), [0.5, 3.0])
            >>> moe.grouped_matmul(jnp.ones((2, 4)), w, [1, 1], transposed=True).tolist()
            [[2.0], [12.0]]
        """
        values = checks.tensor("values", values, "E, N, K", [fp8.E4M3])
        if scale is None and block_scales is None:
            raise ValueError("fp8 weights need scale or block_scales; for none, pass scale=1.0")
        if not isinstance(block, tuple | list) or len(block) != 2:
            raise TypeError(f"block must be a pair (rows, columns), got {block!r}")
        rows, columns = (checks.static_int("block", size, minimum=1) for size in block)
        if columns % 32:
            raise ValueError(f"block must have a multiple of 32 columns, got {block}")
        if block_scales is not None:
            block_scales = checks.tensor("block_scales", block_scales, "E, rows, columns", [F32, BF16]).astype(F32)
        elif (rows, columns) != (128, 128):
            raise ValueError("block describes block_scales, which is None")
        return cls._checked("fp8", values, block_scales, scale, (rows, columns), "linear", shuffle)

    @classmethod
    def nvfp4(
        cls,
        values: jax.Array,
        block_scales: jax.Array,
        scale: checks.Floats,
        *,
        scale_layout: str = "linear",
        shuffle: int | None = None,
    ) -> Self:
        """NVFP4 weights, which have an e4m3 scale for each 16 values of a row.

        Args:
            values: The codes, as uint8 `[E, N, K / 2]`, with the first of each pair in the low half.
            block_scales: The scales, as e4m3 or its bytes. They are `[E, N, K / 16]` in the linear layout.
            scale: As for `fp8`. It is ModelOpt's `weight_scale_2`, or 1 over `quant.nvfp4_quantize`'s `global_scale`.
            scale_layout: `"linear"`, as in checkpoints, or `"128x4"`, as `quant.swizzle_scales` leaves them.
            shuffle: As for `fp8`.
        """
        if scale is None:
            raise ValueError("NVFP4 weights need scale; for none, pass 1.0")
        values = checks.tensor("values", values, "E, N, K / 2", [U8])
        scale_bytes = _as_bytes(block_scales, fp8.E4M3)
        return cls._checked("nvfp4", values, scale_bytes, scale, (1, e2m1.NV_BLOCK), scale_layout, shuffle)

    @classmethod
    def mxfp4(
        cls,
        values: jax.Array,
        block_scales: jax.Array,
        scale: checks.Floats | None = None,
        *,
        scale_layout: str = "linear",
        shuffle: int | None = None,
    ) -> Self:
        """MXFP4 weights, which have a power of two for each 32 values of a row.

        Args:
            values: The codes, as uint8 `[E, N, K / 2]`, or `[E, N, K / 32, 16]` like gpt-oss' `_blocks`.
            block_scales: The scales, as e8m0 or its bytes. They are `[E, N, K / 32]` in the linear layout, like
                gpt-oss' `_scales`.
            scale: A further factor, as for `fp8`.
            scale_layout: As for `nvfp4`.
            shuffle: As for `fp8`.
        """
        if getattr(values, "ndim", None) == 4 and values.shape[3] == e2m1.MX_BLOCK // 2:
            values = values.reshape(*values.shape[:2], values.shape[2] * values.shape[3])
        values = checks.tensor("values", values, "E, N, K / 2", [U8])
        scale_bytes = _as_bytes(block_scales, E8M0)
        return cls._checked("mxfp4", values, scale_bytes, scale, (1, e2m1.MX_BLOCK), scale_layout, shuffle)

    @classmethod
    def _checked(
        cls,
        format: WeightFormat,
        values: jax.Array,
        block_scales: jax.Array | None,
        scale: checks.Floats | None,
        block: tuple[int, int],
        scale_layout: str,
        shuffle: int | None,
    ) -> Self:
        one_of("scale_layout", scale_layout, ("linear", "128x4"))
        if shuffle is not None and rules.count("shuffle", shuffle, minimum=0) not in (16, 32):
            raise ValueError(f"shuffle must be 16, 32 or None, got {shuffle}")
        runs = None if scale is None else _by_run(scale, len(values))
        weights = cls(values, block_scales, runs, format, block, scale_layout, shuffle)
        check_shapes("", weights)
        return weights


def _as_bytes(block_scales: Any, dtype: Any) -> jax.Array:
    return lax.bitcast_convert_type(checks.tensor("block_scales", block_scales, "E, rows, blocks", [U8, dtype]), U8)


def _by_run(scale: checks.Floats, count: int) -> jax.Array:
    """`[E, runs]`."""
    shape = jnp.asarray(scale).shape
    runs = shape[1] if len(shape) == 2 else 1
    scale = checks.floats("scale", scale, [(), (count,), (count, runs)])
    return scale if scale.ndim == 2 else jnp.broadcast_to(scale.reshape(-1, 1), (count, 1))


def check_shapes(prefix: str, weights: Matrices) -> None:
    """`jax.tree.map` can change a pytree's arrays, so the calls check again. `prefix` names their argument."""
    if weights.values.ndim != 3:
        raise ValueError(f"{prefix}values must have 3 axes, got shape {weights.values.shape}")
    count, rows, columns = weights.shape
    if weights.is_fp4 and columns % weights.block[1]:
        raise ValueError(
            f"{prefix}values must hold a multiple of {weights.block[1]} values in a row, "
            f"got {columns} in shape {weights.values.shape}"
        )
    if weights.shuffle and rows % weights.shuffle:
        raise ValueError(f"{prefix}values must have a multiple of shuffle={weights.shuffle} rows, got {rows}")
    if weights.block_scales is not None:
        blocks = -(-rows // weights.block[0]), -(-columns // weights.block[1])
        wanted = (count, *buffer_shape(*blocks, weights.scale_layout))
        if weights.block_scales.shape != wanted:
            raise ValueError(
                f"{prefix}block_scales must have shape {wanted}, for weights of shape {weights.shape} in blocks of "
                f"{weights.block} and the {weights.scale_layout} layout; got {weights.block_scales.shape}"
            )
        checks.dtype_among(f"{prefix}block_scales.dtype", weights.block_scales.dtype, [U8 if weights.is_fp4 else F32])
    if weights.scale is not None:
        shape = checks.tensor(f"{prefix}scale", weights.scale, "E, runs", [F32]).shape
        if shape[0] != count or not shape[1] or rows % shape[1]:
            raise ValueError(f"{prefix}scale must be [{count}, runs], with runs that divide {rows} rows; got {shape}")
    checks.dtype_among(f"{prefix}values.dtype", weights.values.dtype, [U8 if weights.is_fp4 else fp8.E4M3])
