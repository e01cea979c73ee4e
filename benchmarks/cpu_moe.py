"""The part of `benchmarks.cpu` for a mixture of experts, beside transformers' block and `lax.ragged_dot`.

Each side is timed from the tokens to the result, router included. `python -m benchmarks.cpu_moe` runs it alone.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import torch

from benchmarks.cpu_targets import Verdict
from benchmarks.cpu_timing import cold_medians, fastest
from benchmarks.torch_baseline import check_agreement
from jaxattn import bridge, moe

HIDDEN, INTERMEDIATE, TOP_K = 1024, 512, 8
FEW, MANY = 8, 64  # experts
PREFILL, DECODES = 256, (1, 16)  # tokens
_CLEAR_GAP = 1 / 32  # between two logits: a few of bfloat16's steps


@dataclasses.dataclass(frozen=True)
class SparseBlock:
    """The weights of one layer, as Qwen3-MoE stores them."""

    router: torch.Tensor  # [E, H]
    w_in: torch.Tensor  # [E, 2I, H]
    w_out: torch.Tensor  # [E, H, I]

    @classmethod
    def random(cls, experts: int, hidden: int, intermediate: int, dtype: torch.dtype) -> Self:
        generator = torch.Generator().manual_seed(0)
        shapes = (experts, hidden), (experts, 2 * intermediate, hidden), (experts, hidden, intermediate)
        return cls(*(torch.randn(shape, generator=generator).mul_(shape[-1] ** -0.5).to(dtype) for shape in shapes))

    def first(self, experts: int) -> Self:
        return type(self)(self.router[:experts], self.w_in[:experts], self.w_out[:experts])

    def tokens(self, count: int) -> torch.Tensor:
        """Random tokens, without those whose last pick is so nearly a tie that rounding would decide it."""
        x = torch.randn(4 * count, self.router.shape[1], generator=torch.Generator().manual_seed(1))
        x = x.to(self.router.dtype)
        best = (x.float() @ self.router.float().T).topk(TOP_K + 1).values
        return x[best[:, -2] - best[:, -1] > _CLEAR_GAP][:count]


def ours(block: SparseBlock, x: torch.Tensor) -> Callable[[], jax.Array]:
    return _waiting(_with_experts, x, block.router, block.w_in, block.w_out)


def ragged_dot(block: SparseBlock, x: torch.Tensor) -> Callable[[], jax.Array]:
    """Its weights are put in the order that it wants beforehand."""
    return _waiting(_with_ragged_dot, x, block.router, block.w_in.mT.contiguous(), block.w_out.mT.contiguous())


def transformers_forms(block: SparseBlock, x: torch.Tensor) -> dict[str, Callable[[], torch.Tensor]]:
    """`Qwen3MoeSparseMoeBlock` on the same memory, with each implementation of its experts that suits a CPU."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeSparseMoeBlock

    experts, hidden, intermediate = block.w_out.shape
    state = {"gate.weight": block.router, "experts.gate_up_proj": block.w_in, "experts.down_proj": block.w_out}
    forms: dict[str, Callable[[], torch.Tensor]] = {}
    for name in "eager", "grouped_mm":
        config = Qwen3MoeConfig(
            hidden_size=hidden,
            moe_intermediate_size=intermediate,
            num_experts=experts,
            num_experts_per_tok=TOP_K,
            norm_topk_prob=True,
            experts_implementation=name,
        )
        with torch.device("meta"):
            module = Qwen3MoeSparseMoeBlock(config).eval()
        module.load_state_dict(state, assign=True)
        forms[name] = functools.partial(_forward, module, x)
    return forms


def compare(dtype: str, rounds: int | None) -> list[Verdict]:
    print(f"\ntop {TOP_K} of {MANY} experts of {INTERMEDIATE}, with a hidden size of {HIDDEN}")
    columns = {"ours": "jaxattn", "transformers": "transformers", "few": f"{FEW} experts", "ragged_dot": "ragged_dot"}
    print(f"{dtype + ', ms':14}" + "".join(f"{column:>14}" for column in columns.values()))
    block = SparseBlock.random(MANY, HIDDEN, INTERMEDIATE, getattr(torch, dtype))
    x, seconds = block.tokens(PREFILL), {}
    for count in *DECODES, PREFILL:
        row, form = _measure(block, x[:count], rounds)
        cells = "".join(f"{row[key] * 1e3:14.2f}" if key in row else f"{'-':>14}" for key in columns)
        print(f"{_batch(count):14}{cells}  transformers with {form}", flush=True)
        seconds[count] = row
    return verdicts(seconds)


def verdicts(seconds: Mapping[int, Mapping[str, float]]) -> list[Verdict]:
    """From each contender's seconds, by the number of tokens."""
    found = [
        Verdict(f"MoE, {_batch(count)}: speed over transformers", row["transformers"] / row["ours"], at_least=1)
        for count, row in seconds.items()
    ]
    row, name = seconds[PREFILL], f"MoE, {_batch(PREFILL)}"
    return [
        *found,
        Verdict(f"{name}: speed over ragged_dot", row["ragged_dot"] / row["ours"], at_least=4),
        Verdict(f"{name}: time of {MANY} experts over {FEW}", row["ours"] / row["few"], at_most=2),
    ]


def _measure(block: SparseBlock, x: torch.Tensor, rounds: int | None) -> tuple[dict[str, float], str]:
    """Returns the seconds, and the name of transformers' faster form."""
    default, forms = ours(block, x), transformers_forms(block, x)
    for name, call in forms.items():
        check_agreement(default(), call(), f"transformers' {name}")
    form = fastest(forms, trials=1 if len(x) == PREFILL else 2)
    calls = {"ours": default, "transformers": forms[form]}
    if len(x) < PREFILL:
        return cold_medians(calls, rounds), form

    few, ragged = ours(block.first(FEW), x), ragged_dot(block, x)
    check_agreement(few(), transformers_forms(block.first(FEW), x)[form](), f"transformers with {FEW} experts")
    check_agreement(default(), bridge.to_torch(ragged()), "ragged_dot")
    # On a CPU `ragged_dot` multiplies every row by every expert. That takes seconds, and would cost the others rounds.
    return cold_medians(calls | {"few": few}, rounds) | cold_medians({"ragged_dot": ragged}, rounds or 1), form


@jax.jit
def _with_experts(x: jax.Array, router: jax.Array, w_in: jax.Array, w_out: jax.Array) -> jax.Array:
    return moe.experts(x, w_in, w_out, *moe.route(x @ router.T, TOP_K))


@jax.jit
def _with_ragged_dot(x: jax.Array, router: jax.Array, w_in: jax.Array, w_out: jax.Array) -> jax.Array:
    logits, ids = jax.lax.top_k((x @ router.T).astype(jnp.float32), TOP_K)
    picks, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(router))
    multiply = functools.partial(jax.lax.ragged_dot, group_sizes=sizes, preferred_element_type=jnp.float32)
    gate, up = jnp.split(multiply(x[picks // TOP_K], w_in), 2, axis=1)
    parts = multiply((jax.nn.silu(gate) * up).astype(x.dtype), w_out)[jnp.argsort(picks)]
    return jnp.einsum("tk,tkh->th", jax.nn.softmax(logits), parts.reshape(*ids.shape, -1)).astype(x.dtype)


def _waiting(layer: Callable[..., jax.Array], *tensors: torch.Tensor) -> Callable[[], jax.Array]:
    arrays = [bridge.to_jax(tensor) for tensor in tensors]
    return lambda: layer(*arrays).block_until_ready()


@torch.inference_mode()
def _forward(module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    return module(x[None])[0]


def _batch(count: int) -> str:
    return "1 token" if count == 1 else f"{count} tokens"


if __name__ == "__main__":
    from benchmarks import cpu

    sys.exit(cpu.main(["--only", "moe", *sys.argv[1:]]))
