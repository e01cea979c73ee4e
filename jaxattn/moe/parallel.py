"""Expert parallelism: the weights stay where they are, and the tokens travel."""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxattn.core.sharding import Axes, map_parts, names
from jaxattn.moe.layer import ExpertLayer


@dataclasses.dataclass(frozen=True)
class ExpertSharding:
    """The axes of `mesh` that divide a layer of experts. Ids stay global.

    Attributes:
        mesh: The devices.
        experts: Each device has an equal run of the experts, in the mesh's order.
        tokens: Each device has an equal run of the tokens, and of the result. Along an axis that also divides the
            experts, tokens are dispatched to the experts and combined at home. By default every device has every token.
    """

    mesh: Mesh
    _: dataclasses.KW_ONLY
    experts: Axes
    tokens: Axes = None

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(self.mesh).__name__}")
        for field in "experts", "tokens":
            used = names(getattr(self, field))
            if len(set(used)) < len(used) or not set(used) <= set(self.mesh.axis_names):
                raise ValueError(f"{field} must be distinct axes of {self.mesh.axis_names}, got {used}")
            object.__setattr__(self, field, used or None)


def check_fit(sharding: ExpertSharding, num_experts: int, num_tokens: int) -> None:
    for field, count, argument in ("experts", num_experts, "w_in"), ("tokens", num_tokens, "x"):
        devices = math.prod(sharding.mesh.shape[name] for name in names(getattr(sharding, field)))
        if count % devices:
            raise ValueError(f"sharding divides the {field} among {devices} devices, but {argument} has {count}")


def experts(
    run: Callable[..., jax.Array],
    sharding: ExpertSharding,
    dtype: np.dtype,
    layer: ExpertLayer,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    """`run(layer, x, ids, weights)` is one device's float32 sum over its own experts."""
    expert_axes, token_axes = names(sharding.experts), names(sharding.tokens)
    exchanged = tuple(name for name in expert_axes if name in token_axes)
    summed = tuple(name for name in expert_axes if name not in token_axes)

    def on_device(layer: ExpertLayer, *tokens: jax.Array) -> jax.Array:
        # With no limit on capacity, every token may need every device. So a padded exchange is a gather.
        x, ids, weights = lax.all_gather(tokens, exchanged, tiled=True) if exchanged else tokens
        first_expert = lax.axis_index(expert_axes) * layer.num_experts if expert_axes else 0
        part = run(layer, x, ids - first_expert, weights)
        if exchanged:  # a reduce-scatter would send as much, and add in an order of its own
            by_home = part.reshape(-1, *tokens[0].shape)
            part = lax.all_to_all(by_home, exchanged, split_axis=0, concat_axis=0).sum(0)
        return (lax.psum(part, summed) if summed else part).astype(dtype)

    by_token = P(sharding.tokens)
    arguments = (layer, P(sharding.experts)), (x, by_token), (ids, by_token), (weights, by_token)
    return map_parts(sharding.mesh, on_device, by_token, *arguments)
