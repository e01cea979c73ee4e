"""A layer of experts as two grouped products with plain JAX around them, for the backends that fuse nothing."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.core import ragged
from jaxattn.moe import picking
from jaxattn.moe.layer import ExpertLayer
from jaxattn.moe.matrices import Matrices

# `multiply(w, x, sources, starts)` is float32 `[len(sources), N]`. Row `i` is `x[sources[i]]` times the matrix of the
# group `g` with `starts[g] <= i < starts[g + 1]`, or 0 if there is none. Block scales are applied, but no other, and
# the columns are in the order in which the matrix's rows are stored.
type GroupedProduct = Callable[[Matrices, jax.Array, jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Unfused:
    multiply: GroupedProduct

    route = staticmethod(picking.route)

    def experts(
        self, dtype: np.dtype, layer: ExpertLayer, x: jax.Array, ids: jax.Array, weights: jax.Array
    ) -> jax.Array:
        count, (num_tokens, top_k) = layer.num_experts, ids.shape
        positions = jnp.arange(ids.size, dtype=jnp.int32)
        exists = (ids >= 0) & (ids < count)
        chosen = jnp.where(exists, ids, count).ravel()
        owners, picks = jax.lax.sort_key_val(chosen, positions)  # each expert's picks in a run, and no one's last
        starts = jnp.searchsorted(owners, jnp.arange(count + 1)).astype(jnp.int32)
        owners = jnp.minimum(owners, count - 1)

        inner = self.multiply(layer.w_in, x, picks // top_k, starts)
        if layer.weigh_input:
            inner *= weights.ravel()[picks, None].astype(jnp.float32)
        inner = _activate(layer, _finish(inner, layer.w_in, owners, layer.bias_in, layer.order), owners)
        parts = _finish(self.multiply(layer.w_out, inner, positions, starts), layer.w_out, owners, layer.bias_out)

        places = jnp.zeros_like(picks).at[picks].set(positions, unique_indices=True).reshape(num_tokens, top_k)
        total = jnp.zeros(x.shape, jnp.float32)
        for pick in range(top_k):  # a reduction's order would be XLA's to choose
            part = parts[places[:, pick]]
            if not layer.weigh_input:
                part *= weights[:, pick, None].astype(jnp.float32)
            total += jnp.where(exists[:, pick, None], part, 0)
        return total.astype(dtype)

    def grouped_matmul(self, dtype: np.dtype, w: Matrices, x: jax.Array, starts: jax.Array) -> jax.Array:
        positions = jnp.arange(len(x), dtype=jnp.int32)
        products = self.multiply(w, x, positions, starts)
        if w.format != "float":
            owners = ragged.owners(starts[1:], positions)
            products = jnp.where(positions[:, None] < starts[-1], _finish(products, w, owners), 0)
        return products.astype(dtype)


def _finish(
    products: jax.Array, w: Matrices, owners: jax.Array, bias: jax.Array | None = None, order: str = "gate_up"
) -> jax.Array:
    """Scale the products, add the bias, and put the columns in order."""
    if w.scale is not None:
        products *= jnp.repeat(w.scale[owners], w.shape[1] // w.scale.shape[1], axis=1)
    if bias is not None:
        products += bias[owners].astype(jnp.float32)
    stored = w.stored_rows(order)
    return products if stored is None else products[:, stored]


def _activate(layer: ExpertLayer, inner: jax.Array, owners: jax.Array) -> jax.Array:
    if not layer.gated:
        return jnp.square(jnp.maximum(inner, 0))
    gate, up = jnp.split(inner, 2, axis=1)
    if layer.activation != "swiglu":
        return jax.nn.gelu(gate, approximate=layer.activation == "geglu_tanh") * up
    if layer.limit is not None:
        limit = layer.limit[owners, None]
        gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
    if layer.beta is not None:
        up += layer.beta[owners, None]
    slope = 1 if layer.alpha is None else layer.alpha[owners, None]
    return gate * jax.nn.sigmoid(slope * gate) * up
