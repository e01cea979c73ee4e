"""What routing and experts become on an H100 at Qwen3-30B-A3B's sizes, and what they ask of its memory."""

import functools
import math
import re

import jax
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxattn import moe, offline
from tests.moe.cases import BF16, E4M3, F32
from tests.traffic import count_traffic, total

HIDDEN, INNER, COUNT, TOP_K = 2048, 768, 128, 8
KINDS = "bf16", "fp8", "fp8 blocks", "nvfp4", "mxfp4"


def weight_shapes(kind, count, rows, depth):
    def per(values, dtype):
        return Shape((count, rows, depth // values), dtype)

    quantized, scale = moe.QuantizedWeights, Shape((count,), F32)
    if kind == "fp8":
        return jax.eval_shape(quantized.fp8, per(1, E4M3), scale)
    if kind == "fp8 blocks":
        return jax.eval_shape(quantized.fp8, per(1, E4M3), block_scales=Shape((count, rows // 128, depth // 128), F32))
    if kind == "nvfp4":
        return jax.eval_shape(quantized.nvfp4, per(2, np.uint8), per(16, np.uint8), scale)
    if kind == "mxfp4":
        return jax.eval_shape(quantized.mxfp4, per(2, np.uint8), per(32, np.uint8))
    return per(1, BF16)


def layer_shapes(kind, tokens, count=COUNT):
    weights = weight_shapes(kind, count, 2 * INNER, HIDDEN), weight_shapes(kind, count, HIDDEN, INNER)
    return Shape((tokens, HIDDEN), BF16), Shape((tokens, count), BF16), *weights


def block(x, logits, w_in, w_out, sharding=None):
    return moe.experts(x, w_in, w_out, *moe.route(logits, TOP_K), sharding=sharding)


@pytest.mark.machine_code
@pytest.mark.parametrize("tokens", [16, 4096])
@pytest.mark.parametrize("kind", [pytest.param("mxfp4", marks=pytest.mark.floor), *KINDS[:-1]])
def test_five_launches_with_tensor_cores_no_spill_and_no_copy_of_a_weight(kind, tokens):
    report = offline.report(block, *layer_shapes(kind, tokens))
    assert (report.launches, report.uncaptured) == (5, ())
    assert [(kernel.spill_bytes, kernel.warnings) for kernel in report.kernels] == [(0, ())] * 5
    products = [kernel for kernel in report.kernels if kernel.name == "grouped_kernel"]
    assert len(products) == 2
    for kernel in products:
        assert any(opcode.startswith("HGMMA") for opcode in kernel.instructions)
        assert not kernel.main_loop["F2F"]  # a slow kind of conversion
        # Loads are staged, except for fp4's scales where a thread has fewer than the 4 bytes of the smallest copy.
        assert kernel.main_loop["LDG"] <= (2 if "fp4" in kind else 0)
        if kind != "bf16":  # no product is left running while its registers are given the next weights
            assert set(re.findall(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", kernel.sass)) == {"0x0"}
    between_products = 2 * tokens * TOP_K * (INNER + HIDDEN)
    assert report.temp_bytes < 1.01 * between_products


@pytest.mark.machine_code
def test_xla_makes_a_dense_product_of_ragged_dot():
    """The reason that we do not stand on it."""
    rows, groups = 256, 16
    shapes = Shape((rows, HIDDEN), BF16), Shape((groups, HIDDEN, INNER), BF16), Shape((groups,), np.int32)
    assert offline.report(jax.lax.ragged_dot, *shapes).temp_bytes >= 2 * groups * rows * HIDDEN


@pytest.mark.machine_code
@pytest.mark.parametrize("tokens_axis", ["ep", None])
def test_on_eight_h100s_only_tokens_travel(tokens_axis):
    mesh, tokens = Mesh(offline.describe_gpus(8), ("ep",)), 128
    sharding = moe.ExpertSharding(mesh, experts="ep", tokens=tokens_axis)
    shardings = [NamedSharding(mesh, P(axis)) for axis in (tokens_axis, tokens_axis, "ep", "ep")]
    with jax.default_device(mesh.devices[0]):
        run = jax.jit(functools.partial(block, sharding=sharding), in_shardings=shardings)
        compiled = run.lower(*layer_shapes("mxfp4", tokens)).compile()
    text = compiled.as_text()
    assert "grouped_kernel" in text
    moved = re.findall(r" = (.*?) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)\S*?\(", text)
    sizes = [math.prod(map(int, shape.split(","))) for found in moved for shape in re.findall(r"\[([\d,]+)\]", found)]
    assert sizes and max(sizes) <= tokens * HIDDEN
    assert compiled.memory_analysis().temp_size_in_bytes < COUNT // 8 * HIDDEN * INNER // 2  # a device's smaller weight


def bytes_over_those_of_the_picked(kind, ids, count):
    """All that the interpreted kernels load, with the tiles that an H100 has for so few tokens."""
    x, _, *matrices = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), layer_shapes(kind, len(ids), count))
    with count_traffic() as traffic:
        moe.experts(x, *matrices, ids, np.ones(ids.shape, F32), backend="triton-interpret").block_until_ready()
    return total(traffic, "load") / (len(np.unique(ids)) * sum(each[0].nbytes for each in jax.tree.leaves(matrices)))


@pytest.mark.long
def test_a_few_tokens_request_little_more_than_the_experts_that_they_picked():
    """16 tokens give a picked expert 1.55 on average. Here it has 2, and MXFP4's weights are the smallest."""
    assert 1 <= bytes_over_those_of_the_picked("mxfp4", np.array([[2], [2]]), count=4) <= 1.1
