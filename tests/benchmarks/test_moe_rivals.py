"""The rivals beside which the experts are timed compute what we do, and a missing one costs nothing."""

import inspect
from unittest import mock

import pytest
import torch

from benchmarks import cpu_moe, gpu_moe
from benchmarks.gpu_quant import difference
from benchmarks.moe_workloads import FORMATS, TINY, Mixture, routed_tokens
from benchmarks.torch_baseline import check_agreement
from jaxattn import bridge, moe
from tests import peers  # noqa: F401  (it keeps FlashInfer from downloading)


def missed(tokens=cpu_moe.PREFILL, **changes):
    seconds = {count: {"ours": 2, "transformers": 2} for count in cpu_moe.DECODES}
    seconds[cpu_moe.PREFILL] = {"ours": 2, "transformers": 2, "few": 1, "ragged_dot": 8}  # each is met exactly
    seconds[tokens] |= changes
    return [verdict.name for verdict in cpu_moe.verdicts(seconds) if verdict.missed]


def test_each_target_can_be_missed():
    assert missed() == []
    assert missed(1, transformers=1.9) == ["MoE, 1 token: speed over transformers"]
    assert missed(transformers=1.9) == ["MoE, 256 tokens: speed over transformers"]
    assert missed(ragged_dot=7.9) == ["MoE, 256 tokens: speed over ragged_dot"]
    assert missed(few=0.9) == ["MoE, 256 tokens: time of 64 experts over 8"]


@pytest.mark.long
def test_the_rivals_on_a_cpu_give_our_result_and_only_one_form_of_transformers_is_grouped(monkeypatch):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    grouped = mock.Mock(wraps=ALL_EXPERTS_FUNCTIONS["grouped_mm"])
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "grouped_mm", grouped)
    block = cpu_moe.SparseBlock.random(16, 64, 32, torch.float32)
    x = block.tokens(8)
    got = cpu_moe.ours(block, x)()
    check_agreement(got, bridge.to_torch(cpu_moe.ragged_dot(block, x)()))
    for form in cpu_moe.transformers_forms(block, x).values():
        check_agreement(got, form())
    assert len(x) == 8 and grouped.call_count == 1


@pytest.mark.long
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_means_the_same_to_us_and_to_the_reference(format):
    mixture, inputs = Mixture.random(format, TINY, "cpu"), routed_tokens(4, TINY, "cpu")
    x, ids, weights = bridge.to_jax(inputs)
    got = moe.experts(x, mixture.w_in.in_jax(), mixture.w_out.in_jax(), ids, weights, order="up_gate")
    want = mixture.reference(*inputs)
    assert difference(bridge.to_torch(got), want) < gpu_moe.TOLERANCE
    assert 0.1 < want.std() < 1  # or FlashInfer's scales for its inputs would not fit


@pytest.mark.floor
@pytest.mark.long
def test_flashinfers_arguments_fit_its_function_and_its_reference_gives_ours():
    from flashinfer.fused_moe import cutlass_fused_moe
    from flashinfer.trace.templates.moe import cutlass_fused_moe_trace

    inputs = routed_tokens(4, TINY, "cpu")
    for format in "nvfp4", "fp8", "fp8-block", "bfloat16":  # MXFP4's weights are rearranged on a GPU
        mixture = Mixture.random(format, TINY, "cpu")
        arguments = mixture.flashinfer_arguments(*inputs)
        inspect.signature(cutlass_fused_moe).bind(**arguments, output=None)
    got = cutlass_fused_moe_trace.reference(**arguments)  # it takes no scales
    assert difference(got, mixture.reference(*inputs)) < gpu_moe.TOLERANCE


@pytest.mark.floor
@pytest.mark.long
@pytest.mark.parametrize("built", [False, True])
def test_flashinfers_module_is_never_built_and_is_used_if_it_was(tmp_path, monkeypatch, built):
    from flashinfer.fused_moe import core
    from flashinfer.jit import core as jit

    monkeypatch.setattr(jit.jit_env, "FLASHINFER_JIT_DIR", tmp_path)
    monkeypatch.setattr(jit, "check_cuda_arch", lambda: None)
    monkeypatch.setattr(jit, "run_ninja", lambda *_, **__: pytest.fail("it began to build"))
    module = jit.gen_jit_spec("some_experts", [])
    monkeypatch.setattr(core, "gen_cutlass_fused_moe_sm90_module", lambda _: module)
    if built:
        module.jit_library_path.parent.mkdir(parents=True, exist_ok=True)
        module.jit_library_path.touch()
        assert gpu_moe.why_no_peer((9, 0)) is None
    else:
        assert "some_experts is not built" in gpu_moe.why_no_peer((9, 0))
    assert "80" in gpu_moe.why_no_peer((8, 0))
