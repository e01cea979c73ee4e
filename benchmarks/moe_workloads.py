"""Random layers of experts in each format, what they give in float64, and how FlashInfer takes them."""

import dataclasses
from typing import Any, Self

import jax
import torch

from jaxattn import bridge, moe, quant
from jaxattn.torch_backend.entry_points import EntryPoint

FORMATS = ("bfloat16", "fp8", "fp8-block", "nvfp4", "mxfp4")
_E4M3 = torch.float8_e4m3fn
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_E2M1_RMS, _TYPICAL_FP8 = 3, 64
# Bounds on the inputs of the two products, from which FlashInfer's scales for those are made.
_GREATEST_INPUTS = 8, 64
_interleave_weights = EntryPoint("flashinfer.fused_moe", "interleave_moe_weights_for_sm90_mixed_gemm")
_interleave_scales = EntryPoint("flashinfer.fused_moe", "interleave_moe_scales_for_sm90_mixed_gemm")


@dataclasses.dataclass(frozen=True)
class MixtureSizes:
    experts: int
    hidden: int
    intermediate: int
    top_k: int


QWEN3_30B = MixtureSizes(experts=128, hidden=2048, intermediate=768, top_k=8)
TINY = MixtureSizes(experts=3, hidden=128, intermediate=128, top_k=2)


@dataclasses.dataclass(frozen=True)
class Projection:
    """Matrices `[E, N, K]` as a checkpoint stores them."""

    format: str
    values: torch.Tensor
    scale: torch.Tensor | None = None  # [E]
    block_scales: torch.Tensor | None = None  # linear

    @classmethod
    def random(cls, format: str, shape: tuple[int, int, int], generator: torch.Generator) -> Self:
        """The codes and the scales are drawn directly, such that a product is about as large as its input."""
        count, rows, columns = shape
        size, device = columns**-0.5, generator.device

        def near(value: float, *shape: int) -> torch.Tensor:
            return (torch.rand(shape, generator=generator, device=device) + 0.5) * value

        if format in ("nvfp4", "mxfp4"):
            codes = torch.randint(
                256, (count, rows, columns // 2), generator=generator, device=device, dtype=torch.uint8
            )
            if format == "nvfp4":
                scales = near(_TYPICAL_FP8, count, rows, columns // 16).to(_E4M3).view(torch.uint8)
                return cls(format, codes, near(size / _E2M1_RMS / _TYPICAL_FP8, count), scales)
            exponents = near(size / _E2M1_RMS, count, rows, columns // 32).log2().round()
            return cls(format, codes, block_scales=(exponents + 127).to(torch.uint8))
        normal = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
        if format == "bfloat16":
            return cls(format, normal.mul_(size))
        values = normal.mul_(_TYPICAL_FP8).clamp_(-448, 448).to(_E4M3)
        if format == "fp8":
            return cls(format, values, near(size / _TYPICAL_FP8, count))
        return cls(format, values, block_scales=near(size / _TYPICAL_FP8, count, rows // 128, columns // 128))

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.values, self.scale, self.block_scales) if x is not None)

    def decoded(self, expert: int) -> torch.Tensor:
        """One matrix in float64, by none of the code that is being checked."""
        w = self.values[expert]
        if w.dtype == torch.uint8:
            table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=w.device)
            w = table[torch.stack([w & 15, w >> 4], dim=-1).flatten(1).long()]
        w = w.double()
        if self.block_scales is not None:
            scales = self.block_scales[expert]
            scales = (scales.view(_E4M3) if self.format == "nvfp4" else scales).double()
            if self.format == "mxfp4":
                scales = 2 ** (scales - 127)
            for axis in 0, 1:
                scales = scales.repeat_interleave(w.shape[axis] // scales.shape[axis], axis)
            w = w * scales
        return w if self.scale is None else w * self.scale[expert]

    def in_jax(self) -> jax.Array | moe.QuantizedWeights:
        values, scale, block_scales = (
            None if x is None else bridge.to_jax(x) for x in (self.values, self.scale, self.block_scales)
        )
        if self.format == "bfloat16":
            return bridge.to_jax(self.values)
        constructor = getattr(moe.QuantizedWeights, self.format.removesuffix("-block"))
        return constructor(values, scale=scale, block_scales=block_scales)


@dataclasses.dataclass(frozen=True)
class Mixture:
    """A layer of SwiGLU experts. As in FlashInfer, the up projection comes before the gate."""

    w_in: Projection
    w_out: Projection

    @classmethod
    def random(cls, format: str, sizes: MixtureSizes, device: str) -> Self:
        generator = torch.Generator(device).manual_seed(0)
        w_in = Projection.random(format, (sizes.experts, 2 * sizes.intermediate, sizes.hidden), generator)
        return cls(w_in, Projection.random(format, (sizes.experts, sizes.hidden, sizes.intermediate), generator))

    def bytes_read(self, ids: torch.Tensor) -> int:
        """Of the weights of the experts that were picked."""
        return (self.w_in.nbytes + self.w_out.nbytes) * len(ids.unique()) // len(self.w_in.values)

    def reference(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        out = torch.zeros_like(x, dtype=torch.float64)
        for expert in ids.unique().tolist():
            tokens, picks = torch.where(ids == expert)
            up, gate = (x[tokens].double() @ self.w_in.decoded(expert).T).chunk(2, dim=1)
            parts = (torch.nn.functional.silu(gate) * up) @ self.w_out.decoded(expert).T
            out.index_add_(0, tokens, parts * weights[tokens, picks, None])
        return out

    def flashinfer_arguments(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> dict[str, Any]:
        """For `cutlass_fused_moe`. Whatever it wants rearranged or quantised is so already, and is not timed."""
        both, format = (self.w_in, self.w_out), self.w_in.format
        matrices = [w.values for w in both]
        by_expert = [w.scale for w in both if w.scale is not None]
        scales: list[Any] = []
        options = {}
        if format == "fp8":
            a1, a2 = (torch.tensor(greatest / 448, device=x.device) for greatest in _GREATEST_INPUTS)
            x, scales = (x / a1).to(_E4M3), [a1 * by_expert[0], 1 / a2, a2 * by_expert[1], a1]
        elif format == "fp8-block":
            scales, options = [w.block_scales for w in both], {"use_deepseek_fp8_block_scale": True}
        elif format == "nvfp4":
            matrices = [values.view(torch.int64) for values in matrices]
            for w, scale, greatest in zip(both, by_expert, _GREATEST_INPUTS, strict=True):
                a = torch.tensor(greatest / (448 * 6), device=x.device)
                swizzled = bridge.to_torch(quant.swizzle_scales(bridge.to_jax(w.block_scales)))
                scales += [1 / a, swizzled.view(torch.int32), a * scale]
        elif format == "mxfp4":
            matrices = [_interleave_weights(values) for values in matrices]
            scales = [_interleave_scales(w.block_scales).view(torch.int32) for w in both]
            options = {"use_w4_group_scaling": True}
        return {
            "input": x,
            "token_selected_experts": ids,
            "token_final_scales": weights,
            "fc1_expert_weights": matrices[0],
            "fc2_expert_weights": matrices[1],
            "output_dtype": torch.bfloat16,
            "quant_scales": scales,
            "tune_max_num_tokens": len(x),
            **options,
        }


def routed_tokens(count: int, sizes: MixtureSizes, device: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Tokens, their ids and their weights, from a router that favours no expert."""
    generator = torch.Generator(device).manual_seed(1)
    x = torch.randn(count, sizes.hidden, generator=generator, device=device, dtype=torch.bfloat16)
    logits, ids = torch.randn(count, sizes.experts, generator=generator, device=device).topk(sizes.top_k)
    return x, ids.int(), logits.softmax(1)
