"""Experts' weights as Torch tensors. `torch.compile` can trace all of this module."""

import dataclasses
from typing import Any, Self

import torch
from torch import Tensor

from jaxattn.core import rules
from jaxattn.quant.common import one_of
from jaxattn.quant.layouts import SCALE_LAYOUTS
from jaxattn.torch_common import arguments, dtypes, moe_in_jax

type Scale = Tensor | float | list[Any]


@dataclasses.dataclass(frozen=True, eq=False)
class TorchWeights:
    """`jaxattn.moe.QuantizedWeights` on Torch tensors. Make it with `fp8`, `nvfp4` or `mxfp4`, which copy no values."""

    values: Tensor
    block_scales: Tensor | None = None
    scale: Tensor | None = None
    format: str = "float"
    block_rows: int = 1
    block_columns: int = 1
    scale_layout: str = "linear"
    shuffle: int | None = None

    @classmethod
    def fp8(
        cls,
        values: Tensor,
        scale: Scale | None = None,
        *,
        block_scales: Tensor | None = None,
        block: tuple[int, int] = (128, 128),
        shuffle: int | None = None,
    ) -> Self:
        """e4m3 weights, with a scale for each tensor, with scales for blocks, or with both.

        Args:
            values: The values, as e4m3 `[E, N, K]`.
            scale: One number, one for each expert `[E]`, or `[E, runs]` for equal runs of the stored rows.
            block_scales: A scale for each block, as float32 or bfloat16.
            block: The rows and the columns of a block. The columns are a multiple of 32.
            shuffle: 16 or 32 if the rows are shuffled for TRT-LLM within runs of that length.
        """
        values = arguments.tensor("values", values, "E, N, K", (torch.float8_e4m3fn,))
        if not isinstance(block, tuple | list) or len(block) != 2:
            raise TypeError(f"block must be a pair (rows, columns), got {block!r}")
        if block_scales is not None:
            allowed = torch.float32, torch.bfloat16
            block_scales = arguments.tensor("block_scales", block_scales, "E, rows, columns", allowed).detach().float()
        return cls._checked("fp8", values, block_scales, scale, block, "linear", shuffle)

    @classmethod
    def nvfp4(
        cls,
        values: Tensor,
        block_scales: Tensor,
        scale: Scale,
        *,
        scale_layout: str = "linear",
        shuffle: int | None = None,
    ) -> Self:
        """NVFP4 weights, which have an e4m3 scale for each 16 values of a row.

        Args:
            values: The codes, as uint8 or `float4_e2m1fn_x2` `[E, N, K / 2]`.
            block_scales: The scales, as e4m3 or its bytes. They are `[E, N, K / 16]` in the linear layout.
            scale: As for `fp8`.
            scale_layout: `"linear"` or `"128x4"`.
            shuffle: As for `fp8`.
        """
        values = _bytes("values", values, "E, N, K / 2", torch.float4_e2m1fn_x2)
        block_scales = _bytes("block_scales", block_scales, "E, rows, blocks", torch.float8_e4m3fn)
        return cls._checked("nvfp4", values, block_scales, scale, (1, 16), scale_layout, shuffle)

    @classmethod
    def mxfp4(
        cls,
        values: Tensor,
        block_scales: Tensor,
        scale: Scale | None = None,
        *,
        scale_layout: str = "linear",
        shuffle: int | None = None,
    ) -> Self:
        """MXFP4 weights, which have a power of two for each 32 values of a row.

        Args:
            values: The codes, as for `nvfp4`, or `[E, N, K / 32, 16]` like gpt-oss' `_blocks`.
            block_scales: The scales, as e8m0 or its bytes. They are `[E, N, K / 32]` in the linear layout.
            scale: A further factor, as for `fp8`.
            scale_layout: As for `nvfp4`.
            shuffle: As for `fp8`.
        """
        if isinstance(values, Tensor) and values.ndim == 4 and values.shape[3] == 16:
            values = values.flatten(2)
        values = _bytes("values", values, "E, N, K / 2", torch.float4_e2m1fn_x2)
        block_scales = _bytes("block_scales", block_scales, "E, rows, blocks", torch.float8_e8m0fnu)
        return cls._checked("mxfp4", values, block_scales, scale, (1, 32), scale_layout, shuffle)

    @classmethod
    def _checked(
        cls,
        format: str,
        values: Tensor,
        block_scales: Tensor | None,
        scale: Scale | None,
        block: tuple[int, int],
        scale_layout: str,
        shuffle: int | None,
    ) -> Self:
        weights = cls(
            values,
            block_scales,
            None if scale is None else arguments.floats("scale", scale),
            format,
            rules.count("block", block[0], minimum=1),
            rules.count("block", block[1], minimum=1),
            one_of("scale_layout", scale_layout, SCALE_LAYOUTS),
            None if shuffle is None else rules.count("shuffle", shuffle, minimum=0),
        )
        if not torch.compiler.is_compiling():  # the operator checks when it runs
            moe_in_jax.check(moe_in_jax.weights, flatten("w", weights))
        return weights

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(E, N, K)`, however the values are stored."""
        count, rows, columns = self.values.shape
        return count, rows, 2 * columns if self.format in ("nvfp4", "mxfp4") else columns


def _bytes(name: str, value: Any, axes: str, dtype: torch.dtype) -> Tensor:
    value = arguments.tensor(name, value, axes, (torch.uint8, dtype))
    return value if value.dtype == torch.uint8 else value.view(torch.uint8)


def of(name: str, w: Any, axes: str) -> TorchWeights:
    """A call's weights, plain or quantised."""
    if isinstance(w, TorchWeights):
        return w
    if isinstance(w, Tensor) and w.dtype.itemsize == 1:
        raise TypeError(f"{name} is {w.dtype}, which needs its scales; wrap it in a moe.QuantizedWeights")
    return TorchWeights(arguments.tensor(name, w, axes, dtypes.FLOATS))


def flatten(name: str, w: TorchWeights) -> dict[str, Any]:
    """As arguments of an operator, which can only be tensors and plain values."""
    return {name: w.values} | {f"{name}_{field}": getattr(w, field) for field in moe_in_jax.WEIGHT_FIELDS}


def unflatten(name: str, given: dict[str, Any]) -> TorchWeights:
    return TorchWeights(given[name], **{field: given[f"{name}_{field}"] for field in moe_in_jax.WEIGHT_FIELDS})
