"""Fused mixtures of experts. Routing is data, so one compilation serves each shape, and no token is dropped.

`T` counts the tokens and `E` the experts. `H` is the hidden size, and `I` an expert's intermediate size.
"""

from jaxattn.moe.calls import experts, grouped_matmul
from jaxattn.moe.parallel import ExpertSharding
from jaxattn.moe.quantized import QuantizedWeights
from jaxattn.moe.routing import route

__all__ = ["ExpertSharding", "QuantizedWeights", "experts", "grouped_matmul", "route"]
