"""A layer of experts after its arguments have been checked, which is what every backend is given."""

import dataclasses
from typing import Literal

import jax
import numpy as np

from jaxattn.core.pytrees import static_field
from jaxattn.moe.matrices import Matrices

type Activation = Literal["swiglu", "geglu", "geglu_tanh", "relu2"]
type RowOrder = Literal["gate_up", "up_gate", "gate_up_interleaved", "up_gate_interleaved"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertLayer:
    """Every array starts with the experts."""

    w_in: Matrices
    w_out: Matrices
    bias_in: jax.Array | None
    bias_out: jax.Array | None
    alpha: jax.Array | None
    beta: jax.Array | None
    limit: jax.Array | None
    activation: Activation = static_field()
    order: RowOrder = static_field()
    weigh_input: bool = static_field()
    part_dtype: np.dtype = static_field()  # the least that must hold one expert's result for one token

    @property
    def num_experts(self) -> int:
        return self.w_in.shape[0]

    @property
    def gated(self) -> bool:
        return self.activation != "relu2"
