"""What the calls refuse, and how they choose a backend."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import moe
from jaxattn.backends.cpu import build
from tests.moe.cases import BF16, E4M3, F16, F32, Layer

Quantized = moe.QuantizedWeights
CODES = np.zeros((5, 64, 32), np.uint8)
GOOD = {
    moe.route: {"logits": np.zeros((3, 8), F32), "top_k": 2},
    moe.experts: dict(zip(("x", "w_in", "w_out", "ids", "weights"), Layer().arguments, strict=True)),
    moe.grouped_matmul: {"x": np.zeros((6, 4), F32), "w": np.zeros((2, 4, 3), F32), "group_sizes": [1, 2]},
    Quantized.fp8: {"values": CODES.view(E4M3), "scale": 1.0},
    Quantized.nvfp4: {"values": CODES, "block_scales": CODES[..., :4], "scale": 1.0},
    Quantized.mxfp4: {"values": CODES, "block_scales": CODES[..., :2]},
}
MXFP4 = Quantized.mxfp4(**GOOD[Quantized.mxfp4])
HALVES = Quantized.fp8(np.zeros((5, 64, 64), E4M3), np.ones((5, 2)))
BAD = [
    (moe.route, {"logits": np.zeros(8, F32)}, "logits must have shape [T, E]"),
    (moe.route, {"top_k": 9}, "top_k must be at most the 8 experts"),
    (moe.route, {"top_k": 0}, "top_k must be at least 1"),
    (moe.route, {"top_k": 3, "groups": 4, "top_groups": 1}, "top_k must be at most the 2 experts"),
    (moe.route, {"groups": 3, "top_groups": 1}, "groups must divide the 8 experts"),
    (moe.route, {"groups": 8, "top_groups": 4}, "into runs of at least 2"),
    (moe.route, {"groups": 2, "top_groups": 3}, "top_groups must be at most groups"),
    (moe.route, {"groups": 2}, "groups and top_groups go together"),
    (moe.route, {"scoring": "tanh"}, "scoring must be one of"),
    (moe.route, {"scoring": "none"}, "needs normalize=False"),
    (moe.route, {"bias": np.zeros(7)}, "bias must have shape (8,)"),
    (moe.route, {"bias_on": "logits"}, "needs a bias"),
    (moe.route, {"scale": np.inf}, "scale must be finite"),
    (moe.experts, {"x": np.zeros((1, 9, 64), BF16)}, "x must have shape [T, H]"),
    (moe.experts, {"x": np.zeros((9, 64), F16)}, "x must be float32 or have the dtype of w_in"),
    (moe.experts, {"x": np.zeros((9, 64), F16), "w_in": MXFP4}, "cannot hold the MXFP4 weights of w_in"),
    (moe.experts, {"w_in": np.zeros((5, 63, 64), BF16)}, "w_in must be [E, 2I, H]"),
    (moe.experts, {"w_in": np.zeros((5, 64, 48), BF16)}, "the H of x, 64; got (5, 64, 48)"),
    (moe.experts, {"w_in": np.zeros((5, 64, 64), E4M3)}, "w_in is float8_e4m3fn, which needs its scales"),
    (
        moe.experts,
        {"w_in": jax.tree.map(lambda x: x[:, :, :16], MXFP4)},
        "w_in.block_scales must have shape (5, 64, 1)",
    ),
    (moe.experts, {"w_out": np.zeros((5, 32, 64), BF16)}, "w_out must be [E, H, I] = (5, 64, 32)"),
    (moe.experts, {"ids": np.zeros((8, 2), np.int32)}, "a row for each of the 9 tokens"),
    (moe.experts, {"ids": np.zeros((9, 2), F32)}, "ids must hold integers"),
    (moe.experts, {"weights": np.zeros((9, 3), F32)}, "weights must have"),
    (moe.experts, {"bias_in": np.zeros((5, 32), F32)}, "bias_in must have a value for each row of w_in"),
    (
        moe.experts,
        {"w_in": HALVES, "order": "gate_up_interleaved"},
        "w_in.scale must be for each expert or for each row",
    ),
    (moe.experts, {"activation": "silu"}, "activation must be one of"),
    (moe.experts, {"activation": "geglu", "alpha": 2.0}, "alpha is a setting of 'swiglu'"),
    (moe.experts, {"activation": "relu2"}, "w_out must be [E, H, I] = (5, 64, 64)"),
    (moe.experts, {"limit": 0.0}, "limit must be positive"),
    (moe.experts, {"beta": np.zeros(4)}, "beta must have shape () or (5,)"),
    (moe.experts, {"first_expert": -1}, "first_expert must be at least 0"),
    (moe.experts, {"sharding": "ep"}, "sharding must be an ExpertSharding"),
    (moe.experts, {"backend": "tritn"}, "backend must be 'auto' or one of"),
    (moe.grouped_matmul, {"w": np.zeros((2, 3, 4), F32)}, "w must be [G, K, N] with the K of x"),
    (moe.grouped_matmul, {"w": MXFP4}, "pass transposed=True"),
    (moe.grouped_matmul, {"group_sizes": [1]}, "a size for each of the 2 matrices"),
    (moe.grouped_matmul, {"group_sizes": [3, -1]}, "got -1 for group 1"),
    (moe.grouped_matmul, {"group_sizes": [3, 4]}, "group_sizes add up to 7, but x has 6 rows"),
    (Quantized.fp8, {"scale": None}, "need scale or block_scales"),
    (Quantized.fp8, {"scale": np.ones(4)}, "scale must have shape"),
    (Quantized.fp8, {"scale": np.ones((5, 3))}, "with runs that divide 64 rows"),
    (Quantized.fp8, {"block_scales": np.ones((5, 2, 1), F32)}, "block_scales must have shape (5, 1, 1)"),
    (Quantized.fp8, {"block": (1, 32)}, "block describes block_scales"),
    (Quantized.fp8, {"block_scales": np.ones((5, 64, 2), F32), "block": (1, 16)}, "a multiple of 32 columns"),
    (Quantized.fp8, {"shuffle": 8}, "shuffle must be 16, 32 or None"),
    (Quantized.nvfp4, {"scale_layout": "128x4"}, "block_scales must have shape (5, 128, 4)"),
    (Quantized.nvfp4, {"block_scales": np.ones((5, 64, 4), F32)}, "block_scales.dtype must be one of"),
    (Quantized.mxfp4, {"values": CODES[..., :24]}, "values must hold a multiple of 32 values in a row"),
]


@pytest.mark.parametrize(("call", "changes", "message"), BAD, ids=[message for *_, message in BAD])
def test_an_error_names_the_argument(call, changes, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        call(**GOOD[call] | changes)


def test_traced_group_sizes_are_checked_on_request(monkeypatch):
    monkeypatch.setenv("JAXATTN_CHECK", "1")
    run = jax.jit(functools.partial(moe.grouped_matmul, np.zeros((6, 4), F32), np.zeros((2, 4, 3), F32)))
    with pytest.raises(Exception, match="group_sizes add up to 7"):
        run(np.array([3, 4], np.int32)).block_until_ready()


def test_there_is_no_gradient():
    x, *others = Layer(F32, F32).arguments
    with pytest.raises(NotImplementedError, match=r"moe\.experts is forward only"):
        jax.grad(lambda x: moe.experts(x, *others).sum())(x)


def test_mosaic_is_refused_by_name_and_passed_over_as_a_default(monkeypatch):
    with pytest.raises(NotImplementedError, match='no kernels for experts; use "triton-interpret"'):
        moe.route(**GOOD[moe.route], backend="mosaic-interpret")
    monkeypatch.setenv("JAXATTN_BACKEND", "mosaic-interpret")
    assert "buffer_callback" in str(jax.make_jaxpr(lambda logits: moe.route(logits, 2))(jnp.zeros((3, 8))))


def test_auto_is_the_native_kernel_except_in_an_exported_function():
    layer, run = Layer(), jax.jit(moe.experts)
    assert build.GROUPED_TARGET in run.lower(*layer.arguments).as_text()
    exported = jax.export.export(run)(*layer.arguments)
    assert build.GROUPED_TARGET not in exported.mlir_module()
    layer.verify(exported.call(*layer.arguments))


@pytest.mark.parametrize("name", ["cpu", "xla"])
@pytest.mark.parametrize("kind", [BF16, "fp8 blocks", "mxfp4"], ids=str)
def test_on_a_cpu_the_weights_are_not_copied(name, kind):
    layer = Layer(kind, count=64, hidden=128, inner=128)
    memory = jax.jit(functools.partial(moe.experts, backend=name)).lower(*layer.arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < layer.second.size / 2


def test_strict_promotion_and_64_bit_mode_change_nothing():
    layer = Layer("fp8 blocks", biases=True, options={"alpha": 2, "limit": 3})
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        ids, weights = moe.route(layer.x, 2, groups=4, top_groups=2)
        assert (ids.dtype, weights.dtype) == (np.int32, F32)
        for name in "cpu", "xla":
            layer.check(name)
            assert moe.grouped_matmul(layer.x, layer.w_in, [4, 0, 5, 0, 0], transposed=True, backend=name).dtype == BF16
