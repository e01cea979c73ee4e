"""The Torch operators: the same bytes as JAX, true fakes, and `torch.compile`."""

import inspect
from unittest import mock

import jax
import numpy as np
import pytest
import torch

from jaxattn import bridge, quant
from jaxattn.bridge import dlpack
from jaxattn.bridge import quant as ops
from tests.quant.formats import BF16, E4M3, normal


def tensor(x):
    return bridge.to_torch(jax.numpy.array(x)).clone() if isinstance(x, np.ndarray) else x


def bytes_like(*shape):
    return np.random.default_rng(shape).integers(0x20, 0x50, shape, np.uint8)


X, GROUPS, G, MASK = normal(5, 128), normal(2, 5, 64), np.array(3, np.float32), np.array([5, 2], np.int32)
X8, W8, A4, W4 = X.astype(E4M3), normal(64, 128, dtype=E4M3), bytes_like(5, 48), bytes_like(32, 48)
CASES = {
    "nvfp4_global_scale": (GROUPS,),
    "nvfp4_quantize": (X, G, "8x4", False),
    "nvfp4_batched_quantize": (GROUPS, G, "linear"),
    "scaled_fp4_grouped_quantize": (GROUPS, MASK, G, "128x4"),
    "silu_and_mul_scaled_nvfp4_experts_quantize": (GROUPS, MASK, G, "8x4"),
    "mxfp4_quantize": (X, "linear"),
    "nvfp4_dequantize": (W4, bytes_like(128, 8), G, "128x4", True, torch.float16),
    "mxfp4_dequantize": (A4, bytes_like(5, 3), "linear", torch.float32),
    "swizzle_scales": (A4, "linear"),  # which changes nothing, but must not return its input
    "unswizzle_scales": (bytes_like(8, 8), 5, 6, "8x4"),
    "shuffle_rows": (W4,),
    "unshuffle_rows": (W4,),
    "bmm_fp8": (X8[None], W8.T[None], G, G, torch.float16, "auto"),
    "scaled_fp8_mm": (X8, W8.T, G, G, torch.bfloat16, normal(64)),
    "mm_fp4": (A4, W4.T, bytes_like(8, 8), bytes_like(8, 128), G, torch.bfloat16, 16, True, "trtllm"),
    "scaled_fp4_mm": (A4, W4, bytes_like(128, 8), bytes_like(128, 8), G, torch.float32, "triton-interpret"),
    "fp8_blockscale_quantize": (X,),
    "fp8_blockscale_gemm": (X, W8, None, np.full((1, 1), 0.3, np.float32), torch.bfloat16, "auto"),
}


def test_every_function_has_the_parameters_of_its_jax_twin():
    def parameters(fn):
        return [(p.name, p.kind, p.default is p.empty) for p in inspect.signature(fn).parameters.values()]

    assert set(quant.__all__) - set(CASES) == {"fp8_blockscale_eligible", "nvfp4_block_scale_interleave"}
    for name in quant.__all__:
        assert parameters(getattr(ops, name)) == parameters(getattr(quant, name)), name


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.floor] * (name == "mm_fp4")) for name in CASES])
def test_operator(name):
    arguments = dict(zip(inspect.signature(getattr(quant, name)).parameters, CASES[name], strict=True))
    tensors = {key: tensor(x) for key, x in arguments.items()}
    arrays = {key: str(x).removeprefix("torch.") if isinstance(x, torch.dtype) else x for key, x in arguments.items()}
    results = jax.tree.leaves(getattr(ops, name)(**tensors))
    for got, want in zip(results, jax.tree.leaves(getattr(quant, name)(**arrays)), strict=True):
        got = np.asarray(bridge.to_jax(got))
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, np.asarray(want).tobytes())
    assert not {x.data_ptr() for x in results} & {x.data_ptr() for x in tensors.values() if torch.is_tensor(x)}
    # Torch's own schema check cannot compare fp8 inputs.
    has_fp8 = any(getattr(x, "dtype", None) == E4M3 for x in CASES[name])
    checks = ["test_faketensor", "test_autograd_registration"] + ["test_schema"] * (not has_fp8)
    torch.library.opcheck(getattr(torch.ops.jaxattn, name), tuple(tensors.values()), test_utils=checks)


def test_a_quantised_layer_compiles_once_for_any_number_of_rows():
    weight, weight_scales = ops.nvfp4_quantize(tensor(normal(64, 128)), 8.0)

    def layer(x):
        codes, scales = ops.nvfp4_quantize(x, 4.0)
        hidden = ops.mm_fp4(codes, weight.T, scales, weight_scales.T, 1 / 32)
        return ops.scaled_fp8_mm(hidden.clamp(-448, 448).to(torch.float8_e4m3fn), w8, 1.0, 0.5)

    w8 = tensor(W8)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in (5, "default"), (131, "fail_on_recompile"):
        x = tensor(normal(rows, 128))
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(x), layer(x))


def test_a_scale_that_is_a_python_number_is_data():
    x = tensor(normal(4, 128))
    compiled = torch.compile(ops.nvfp4_quantize, fullgraph=True, backend="aot_eager")
    for scale, stance in (2.0, "default"), (3.0, "default"), (5.0, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(x, scale)[1], ops.nvfp4_quantize(x, scale)[1])
    with pytest.raises(TypeError, match="global_scale must be a real number"):
        ops.nvfp4_quantize(x, None)


def test_a_column_major_weight_is_not_copied():
    weight = tensor(W8)
    with mock.patch.object(dlpack, "borrow", wraps=dlpack.borrow) as borrow:
        out = ops.scaled_fp8_mm(tensor(X8), weight.T, 1.0, 1.0)
    assert weight.data_ptr() in [call.args[1].data_ptr() for call in borrow.call_args_list]
    assert torch.equal(out, ops.scaled_fp8_mm(tensor(X8), weight.T.contiguous(), 1.0, 1.0))


def test_torchs_own_fp4_dtypes():
    codes, scales = ops.mxfp4_quantize(tensor(X))
    typed = codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    assert torch.equal(ops.mxfp4_dequantize(*typed), ops.mxfp4_dequantize(codes, scales))


def test_eligibility_is_that_of_jax():
    for x, w in (X, W8), (X8, W8), (X, W8[:32]), (X, W8[:, :64]), (X, W8.astype(BF16)):
        assert ops.fp8_blockscale_eligible(tensor(x), tensor(w)) == quant.fp8_blockscale_eligible(x, w)


def test_bad_input_names_the_argument():
    x, groups = tensor(X), tensor(GROUPS)
    for error, message, call in [
        (ValueError, "axis 1 of a", lambda: ops.nvfp4_quantize(x[:, :24], 1.0)),
        (ValueError, "global_scale must be positive", lambda: ops.nvfp4_quantize(x, 0.0)),
        (TypeError, "a must not be torch.float64", lambda: ops.mxfp4_quantize(x.double())),
        (ValueError, "mask must hold", lambda: ops.scaled_fp4_grouped_quantize(groups, [1, 6], 1.0)),
        (ValueError, "scale_b must be finite", lambda: ops.scaled_fp8_mm(tensor(X8), tensor(W8).T, 1.0, np.inf)),
    ]:
        with pytest.raises(error, match=message):
            call()
