"""Tile the experts' work for the Triton kernels, and launch them: on a GPU, or without one in the interpreter."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.backends.target import Gpu
from jaxattn.backends.triton.launch import Launch
from jaxattn.core.rules import power_of_two
from jaxattn.moe.kernels import combining, product, routing, sorting
from jaxattn.moe.layer import ExpertLayer
from jaxattn.moe.matrices import Matrices
from jaxattn.moe.picking import RoutingRule
from jaxattn.quant.launches import INTERPRETED, run_launch


class GroupedTile(NamedTuple):
    inputs: int
    rows: int  # of the matrix. With a gate, half are the gate's.
    k: int
    num_warps: int
    num_stages: int


def grouped_tile(w: Matrices, dtype: np.dtype, num_inputs: int, chip: Gpu) -> GroupedTile:
    """A tile has room for twice an expert's mean share of the inputs, so that most experts are read only once."""
    count, _, depth = w.shape
    inputs = min(max(power_of_two(2 * num_inputs // count), 16), 128)
    block_scaled = w.format == "fp8" and w.block_scales is not None
    if dtype == jnp.float32:  # no tensor cores, so operands and sums all need registers
        tile = GroupedTile(min(inputs, 32), 64, 32, 4, 2)
    elif inputs <= 32:  # bound by memory, so many small programs, with long reads of each row
        tile = GroupedTile(inputs, 128, 128 if w.format != "float" else 64, 4, 4 if chip.roomy else 3)
    elif chip.capability == 90:
        tile = GroupedTile(64 if block_scaled else inputs, 256, 64, 8, 4)
    else:
        tile = GroupedTile(64, 128, 64, 8, 3)
    k = min(tile.k, max(power_of_two(depth), 32))
    return tile._replace(k=math.gcd(k, w.block[1]) if block_scaled else k)


@dataclasses.dataclass(frozen=True)
class Fused:
    """Routing is one launch. The experts are a sort, two products, and a weighted sum."""

    gpu: Gpu | None

    @property
    def _chip(self) -> Gpu:
        return self.gpu or INTERPRETED

    def route(self, rule: RoutingRule, logits: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        num_tokens, run = len(logits), logits.shape[1] // rule.groups
        spec = routing.RoutingSpec(
            capability=self._chip.capability,
            rule=rule,
            run=run,
            block_tokens=4,
            block_groups=power_of_two(rule.groups),
            block_run=power_of_two(run),
            block_picks=power_of_two(rule.top_k),
        )
        shape = num_tokens, rule.top_k
        launch = Launch(
            routing.route_kernel,
            grid=(-(-num_tokens // spec.block_tokens),),
            inputs={"Logits": logits, "Bias": bias},
            outputs={
                "Ids": jax.ShapeDtypeStruct(shape, jnp.int32),
                "Weights": jax.ShapeDtypeStruct(shape, jnp.float32),
            },
            scalars={"num_tokens": np.int32(num_tokens)},
            constants={"S": spec},
            num_warps=spec.block_tokens,
        )
        results = run_launch(launch, self.gpu)
        return results["Ids"], results["Weights"]

    def experts(
        self, dtype: np.dtype, layer: ExpertLayer, x: jax.Array, ids: jax.Array, weights: jax.Array
    ) -> jax.Array:
        picks, starts = self._sort(ids, layer.num_experts)
        inner = self._multiply(
            layer.w_in,
            x,
            starts,
            jax.ShapeDtypeStruct((ids.size, layer.w_out.shape[2]), x.dtype),
            picks=picks,
            gather=ids.shape[1],
            input_weights=weights if layer.weigh_input else None,
            bias=layer.bias_in,
            activate=layer,
        )
        result = jax.ShapeDtypeStruct((ids.size, x.shape[1]), layer.part_dtype)
        parts = self._multiply(layer.w_out, inner, starts, result, picks=picks, bias=layer.bias_out)
        return self._combine(dtype, parts, ids, None if layer.weigh_input else weights, layer.num_experts)

    def grouped_matmul(self, dtype: np.dtype, w: Matrices, x: jax.Array, starts: jax.Array) -> jax.Array:
        out = self._multiply(w, x, starts, jax.ShapeDtypeStruct((len(x), w.shape[1]), dtype))
        return jnp.where(jnp.arange(len(x))[:, None] < starts[-1], out, 0)

    def _sort(self, ids: jax.Array, num_experts: int) -> tuple[jax.Array, jax.Array]:
        block = min(max(power_of_two(ids.size), 128), 4096)
        launch = Launch(
            sorting.sort_kernel,
            grid=(num_experts,),
            inputs={"Ids": ids},
            outputs={
                "Picks": jax.ShapeDtypeStruct((ids.size,), jnp.int32),
                "Starts": jax.ShapeDtypeStruct((num_experts + 1,), jnp.int32),
            },
            scalars={"num_picks": np.int32(ids.size)},
            constants={"S": sorting.SortingSpec(capability=self._chip.capability, block=block)},
            num_warps=max(block // 256, 1),
        )
        results = run_launch(launch, self.gpu)
        return results["Picks"], results["Starts"]

    def _combine(
        self, dtype: np.dtype, parts: jax.Array, ids: jax.Array, weights: jax.Array | None, num_experts: int
    ) -> jax.Array:
        (num_tokens, top_k), hidden = ids.shape, parts.shape[1]
        spec = combining.CombiningSpec(
            capability=self._chip.capability, experts=num_experts, top_k=top_k, hidden=hidden, block=1024
        )
        launch = Launch(
            combining.combine_kernel,
            grid=(num_tokens, -(-hidden // spec.block)),
            inputs={"Parts": parts, "Ids": ids, "Weights": weights},
            outputs={"Out": jax.ShapeDtypeStruct((num_tokens, hidden), dtype)},
            scalars={},
            constants={"S": spec},
            num_warps=4,
        )
        return run_launch(launch, self.gpu)["Out"]

    def _multiply(
        self,
        w: Matrices,
        x: jax.Array,
        starts: jax.Array,
        result: jax.ShapeDtypeStruct,
        *,
        picks: jax.Array | None = None,
        gather: int | None = None,
        input_weights: jax.Array | None = None,
        bias: jax.Array | None = None,
        activate: ExpertLayer | None = None,
    ) -> jax.Array:
        """The result's rows are written only for inputs that are in a group."""
        (count, rows, depth), (num_inputs, outputs) = w.shape, result.shape
        tile = grouped_tile(w, x.dtype, num_inputs, self._chip)
        scale_rows, scale_columns = (0, 0) if w.block_scales is None else w.block_scales.shape[1:]
        spec = product.GroupedSpec(
            capability=self._chip.capability,
            groups=count,
            block_groups=power_of_two(count),
            rows=rows,
            k=depth,
            outputs=outputs,
            tile_inputs=tile.inputs,
            tile_outputs=tile.rows * outputs // rows,
            tile_k=tile.k,
            num_stages=tile.num_stages,
            format=w.format,
            by_column=w.by_column,
            block_rows=w.block[0],
            block=w.block[1],
            scale_rows=scale_rows,
            scale_columns=scale_columns,
            swizzled=w.scale_layout == "128x4",
            scale_runs=1 if w.scale is None else w.scale.shape[1],
            activation=activate.activation if activate else None,
            gather=gather,
        )
        # Each group that has any input may end with a tile that holds only one.
        input_tiles = (num_inputs + min(count, num_inputs) * (tile.inputs - 1)) // tile.inputs
        inputs: dict[str, Any] = {
            "X": x,
            "W": w.values,
            "BlockScales": w.block_scales,
            "Scale": w.scale,
            "Bias": bias,
            "StoredRows": w.stored_rows(activate.order) if activate else w.stored_rows(),
            "Starts": starts,
            "Picks": picks,
            "InputWeights": input_weights,
            "Alpha": activate and activate.alpha,
            "Beta": activate and activate.beta,
            "Limit": activate and activate.limit,
        }
        launch = Launch(
            product.grouped_kernel,
            grid=(input_tiles * -(-outputs // spec.tile_outputs),),
            inputs=inputs,
            outputs={"Out": result},
            scalars={},
            constants={"S": spec},
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )
        return run_launch(launch, self.gpu)["Out"]
