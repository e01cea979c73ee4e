"""The Torch operators for experts: the same bytes as JAX, no copy of a weight, and `torch.compile`."""

import inspect
from unittest import mock

import pytest
import torch

import jaxattn.moe
from benchmarks.gpu_quant import TOLERANCE, difference
from jaxattn import bridge, torch_backend
from jaxattn.bridge import dlpack, moe
from tests.moe.torch_layers import E4M3, EXPERTS, HIDDEN, gpt_oss_options, layer, normal, weights

MODULES = pytest.mark.parametrize("module", [moe, torch_backend.moe], ids=["bridge", "torch_backend"])


@MODULES
def test_every_call_has_the_parameters_of_its_jax_twin(module):
    def parameters(fn):
        return [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values() if p.name != "sharding"]

    assert set(module.__all__) == set(jaxattn.moe.__all__) - {"ExpertSharding"}
    for name in "route", "experts", "grouped_matmul":
        assert parameters(getattr(module, name)) == parameters(getattr(jaxattn.moe, name)), name
    for name in "fp8", "nvfp4", "mxfp4":
        twin = getattr(jaxattn.moe.QuantizedWeights, name)
        assert parameters(getattr(module.QuantizedWeights, name)) == parameters(twin), name


def test_the_same_bytes_as_jax():
    given = layer("float")
    assert torch.equal(moe.experts(*given), bridge.to_torch(jaxattn.moe.experts(*bridge.to_jax(given))))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = torch.nn.Linear(HIDDEN, EXPERTS, dtype=torch.bfloat16)
        self.w_in, self.w_out = map(torch.nn.Parameter, layer("float")[1:3])
        self.last = weights("nvfp4", 2, 32, HIDDEN)

    def forward(self, x, sizes):
        ids, shares = moe.route(self.router(x), 2, scale=2.5)
        hidden = moe.experts(x, self.w_in, self.w_out, ids.long(), shares)
        return moe.grouped_matmul(hidden, self.last, sizes, transposed=True)


@pytest.mark.floor
def test_a_module_of_parameters_compiles_once_for_any_number_of_tokens():
    block = Block()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in (7, "default"), (9, "fail_on_recompile"):
        given = normal(tokens, HIDDEN).bfloat16(), torch.tensor([3, tokens - 3])
        with torch.compiler.set_stance(stance):
            out = compiled(*given)
        assert out.any() and torch.equal(out, block(*given))
    for result in out, block(*given):
        with pytest.raises(NotImplementedError, match="forward only"):
            result.sum().backward()


def test_the_fakes_are_true():
    x, w_in, w_out, ids, shares = layer("float")
    with mock.patch.object(moe, "_ops") as recorded:
        moe.route(normal(7, EXPERTS).bfloat16(), 2, scale=2.5)
        moe.experts(x, w_in, w_out, ids, shares)
        moe.grouped_matmul(x, w_out, [2, 0, 4, 1], out_dtype=torch.float32)
    assert len(recorded.method_calls) == 3
    for name, _, keywords in recorded.method_calls:
        operator = getattr(torch.ops.jaxattn, name)
        torch.library.opcheck(operator, (), keywords, test_utils=["test_schema", "test_faketensor"])


def test_no_weight_is_copied():
    x, w_in, w_out, ids, shares = layer("float")
    quantised, sizes = weights("nvfp4", 2, 32, HIDDEN), [2, 0, 4, 1]
    column_major = w_out.mT.contiguous().mT
    with mock.patch.object(dlpack, "borrow", wraps=dlpack.borrow) as borrow:
        moe.experts(x, torch.nn.Parameter(w_in), w_out, ids, shares)
        moe.grouped_matmul(x, quantised, [3, 4], transposed=True)
        out = moe.grouped_matmul(x, column_major, sizes, out_dtype=torch.float32)
    lent = {call.args[1].data_ptr() for call in borrow.call_args_list}
    assert {w.data_ptr() for w in (w_in, w_out, quantised.values, quantised.block_scales, column_major)} <= lent
    assert difference(out, torch_backend.moe.grouped_matmul(x, w_out, sizes, out_dtype=torch.float32)) < 1e-6

    with pytest.raises(ValueError, match="w_out must be contiguous"):
        moe.experts(x, w_in, column_major, ids, shares)
    with pytest.raises(ValueError, match="w_in must be aligned"):
        moe.experts(x, w_in.new_zeros(w_in.numel() + 1)[1:].view_as(w_in), w_out, ids, shares)


@MODULES
def test_an_int64_id_does_not_wrap_round_to_an_expert(module):
    x, w_in, w_out, ids, shares = layer("float")
    for offset in 2**32, -(2**32):
        assert not module.experts(x, w_in, w_out, ids + offset, shares).any()


def test_torchs_own_fp4_dtypes_and_gpt_oss_blocks():
    w = weights("mxfp4", 2, 8, 64)
    codes, scales = w.values.view(2, 8, 2, 16), w.block_scales.view(torch.float8_e8m0fnu)
    typed = moe.QuantizedWeights.mxfp4(codes.view(torch.float4_e2m1fn_x2), scales)
    assert typed.values.data_ptr() == w.values.data_ptr() and typed.shape == (2, 8, 64)
    assert torch.equal(typed.values, w.values) and torch.equal(typed.block_scales, w.block_scales)


@MODULES
def test_bad_input_names_the_argument(module):
    x, w_in, w_out, ids, shares = given = layer("float")
    logits, make = normal(7, EXPERTS), module.QuantizedWeights
    for error, message, call in [
        (TypeError, "x.dtype must be", lambda: module.experts(x.double(), *given[1:])),
        (TypeError, "w_in is .* needs its scales", lambda: module.experts(x, w_in.to(E4M3), w_out, ids, shares)),
        (ValueError, r"w_out must be \[E, H, I\]", lambda: module.experts(x, w_in, w_out[:2], ids, shares)),
        (TypeError, "ids.dtype must be", lambda: module.experts(x, w_in, w_out, shares, ids.float())),
        (ValueError, "limit must be positive", lambda: module.experts(*given, limit=0.0)),
        (ValueError, "alpha is a setting of", lambda: module.experts(*given, activation="geglu", alpha=2.0)),
        (TypeError, "weigh_input must be True or False", lambda: module.experts(*given, weigh_input=1)),
        (ValueError, "first_expert must be at least 0", lambda: module.experts(*given, first_expert=torch.tensor(-1))),
        (ValueError, "backend", lambda: module.experts(*given, backend="tritn")),
        (ValueError, "top_k must be at most", lambda: module.route(logits, 5)),
        (ValueError, "bias must be finite", lambda: module.route(logits, 2, bias=[0, 0, 0, torch.nan])),
        (ValueError, "group_sizes add up to 8", lambda: module.grouped_matmul(x, w_out, [2, 2, 2, 2])),
        (ValueError, "block_scales must have shape", lambda: make.fp8(w_in.to(E4M3), block_scales=torch.ones(4, 1, 1))),
        (ValueError, "scale must be finite", lambda: make.fp8(w_in.to(E4M3), torch.inf)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["float", "fp8", "block", "nvfp4", "mxfp4"])
def test_on_a_gpu_with_inductor_and_a_side_stream(gpu, kind):
    x, w_in, w_out, ids, shares = layer(kind, "cuda", tokens=200)
    options = gpt_oss_options("cuda")

    def block(module, x, **backend):
        return module.experts(x * 2, w_in, w_out, ids, shares, **options, **backend) / 2

    want = block(torch_backend.moe, x, backend="reference")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for call in block, torch.compile(block, fullgraph=True):
            # The values between the products, and each expert's result, are rounded to bfloat16 too.
            assert difference(call(moe, x), want) < 2 * TOLERANCE
