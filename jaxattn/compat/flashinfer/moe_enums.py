"""The numbers by which FlashInfer's expert calls name their options. Plain ints and FlashInfer's members work too."""

import enum
from collections.abc import Mapping
from typing import Any

from jaxattn.core import checks


class RoutingMethodType(enum.IntEnum):
    """How the TRT-LLM calls pick and weigh experts. `Unspecified` is refused."""

    Default = 0
    Renormalize = 1
    DeepSeekV3 = 2
    Llama4 = 3
    RenormalizeNaive = 4
    TopK = 5
    SigmoidRenorm = 6
    MiniMax2 = 7
    Sigmoid = 8
    TopKSigmoid = 9
    Unspecified = 10
    LogitBiasSigmoidRenorm = 11
    LogitBiasSigmoid = 12


class ActivationType(enum.IntEnum):
    """What lies between an expert's two products. Each call says which of these it implements."""

    Gelu = 0
    Relu = 1
    Silu = 2
    Swiglu = 3
    Geglu = 4
    SwigluBias = 5
    Relu2 = 6
    SwigluStep = 7
    GegluTanh = 8
    Identity = 9
    Situ = 10
    InvalidType = 11
    ClampedRelu2 = 12
    PowLU = 13


class WeightLayout(enum.IntEnum):
    """How a matrix is stored: `MajorK` is `[N, K]`, and `BlockMajorK` is `[K / 128, N, 128]`. `MajorMn` is refused."""

    MajorK = 0
    MajorMn = 1
    BlockMajorK = 2


class Fp8QuantizationType(enum.IntEnum):
    """The kinds of fp8 scales, of which `trtllm_fp8_block_scale_moe` implements `DeepSeekFp8`."""

    NoneFp8 = 0
    DeepSeekFp8 = 1
    MxFp8 = 2
    PerTensorFp8 = 3
    PerChannelFp8 = 4


class SfLayout(enum.IntEnum):
    """The layouts of block scales, of which `trtllm_fp4_block_scale_moe` takes the linear one for its input."""

    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


def meaning[E: enum.IntEnum, V](name: str, value: Any, implemented: Mapping[E, V]) -> V:
    """Look an argument up in a table of the members that a call implements."""
    kind, number = type(next(iter(implemented))), checks.static_int(name, value, minimum=0)
    wanted = ", ".join(f"{member.value} ({member.name})" for member in implemented)
    if number not in list(kind):
        raise ValueError(f"{name} must be one of {wanted}; got {number}")
    if (member := kind(number)) not in implemented:
        raise NotImplementedError(f"jaxattn does not implement {name}={number} ({member.name}); it has {wanted}")
    return implemented[member]
