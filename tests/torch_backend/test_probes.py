import importlib
import importlib.util
import logging
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from jaxattn.torch_backend import entry_points, probes, quant, translate
from jaxattn.torch_backend.entry_points import EntryPoint

CUBINS = {"VLLM_HAS_FLASHINFER_CUBIN": "1"}


@pytest.fixture
def machine(monkeypatch):
    """Start afresh, as a process with this GPU, compiler and environment would."""

    def forget():
        for value in vars(probes).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()

    def describe(capability=(10, 0), nvcc=False, missing=(), **environment):
        forget()
        find, hidden = importlib.util.find_spec, {"flashinfer_cubin", *missing}
        monkeypatch.setattr(importlib.util, "find_spec", lambda name, *a: None if name in hidden else find(name, *a))
        monkeypatch.setattr(probes, "_capability", lambda: capability)
        monkeypatch.setattr(probes.shutil, "which", lambda name: name if nvcc else None)
        for name in *CUBINS, "VLLM_BATCH_INVARIANT", "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER":
            monkeypatch.setenv(name, environment.get(name, ""))

    yield describe
    forget()


@pytest.mark.long
def test_importing_starts_nothing():
    script = """
import sys
sys.addaudithook(lambda event, args: event.startswith(("socket.connect", "socket.getaddr")) and print(event))
import torch
from jax._src import xla_bridge
from jaxattn import bridge, torch_backend
torch_backend.probes.has_flashinfer_moe()
torch_backend.paged_attention(torch.ones(1, 1, 16), torch.ones(1, 2, 1, 1, 16), [0, 1], [1], [[0]])
print(torch.cuda.is_initialized(), xla_bridge.backends_are_initialized(), "flashinfer" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False"] * 3


@pytest.mark.parametrize(
    ("description", "want"),
    [({}, False), ({"nvcc": True}, True), (CUBINS, True), ({"missing": ["flashinfer"], **CUBINS}, False)],
)
def test_flashinfer_counts_if_it_has_kernels_or_can_build_them(machine, description, want):
    machine(**description)
    for name in "", "_comm", "_moe", "_cutedsl", "_trtllm_fused_moe", "_cutlass_fused_moe":
        assert getattr(probes, f"has_flashinfer{name}")() is want


@pytest.mark.parametrize(
    ("probe", "needed"),
    [
        (probes.has_flashinfer_trtllm_fused_moe, entry_points.trtllm_fp4_block_scale_moe),
        (probes.has_flashinfer_cutlass_fused_moe, entry_points.fp4_quantize),
        (probes.has_flashinfer_cutedsl_grouped_gemm_nt_masked, entry_points.silu_and_mul_scaled_nvfp4_experts_quantize),
    ],
)
def test_a_feature_needs_every_entry_point(machine, monkeypatch, probe, needed):
    for each in vars(entry_points).values():
        if isinstance(each, EntryPoint):
            monkeypatch.setitem(vars(each), "_found", print)
    machine(nvcc=True)
    assert probe()
    monkeypatch.setitem(vars(needed), "_found", AttributeError())
    assert probe()  # remembered
    machine(nvcc=True)
    assert not probe()


@pytest.mark.parametrize(
    ("capability", "setting", "want"),
    [((9, 0), "1", (True, True)), ((9, 0), "", (True, False)), ((10, 0), "1", (False, False))],
)
def test_block_scaled_products(machine, capability, setting, want):
    machine(capability, nvcc=True, VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER=setting)
    assert (probes.has_flashinfer_fp8_blockscale_gemm(), probes.is_flashinfer_fp8_blockscale_gemm_supported()) == want


def test_where_trtllm_is_supported(machine):
    for description, want in [
        ({"capability": (10, 3), **CUBINS}, True),
        ({"capability": (9, 0), **CUBINS}, False),
        ({"capability": (12, 0), **CUBINS}, False),
        ({"nvcc": True}, False),
        ({"VLLM_BATCH_INVARIANT": "2", **CUBINS}, False),
    ]:
        machine(**description)
        assert probes.supports_trtllm_attention() is probes.can_use_trtllm_attention(8, 2) is want
        assert not probes.can_use_trtllm_attention(8, 3) and not probes.can_use_trtllm_attention(8, 2, False)
    machine(VLLM_BATCH_INVARIANT="yes")
    with pytest.raises(ValueError, match="VLLM_BATCH_INVARIANT must be an integer"):
        probes.supports_trtllm_attention()


FP8 = {"kv_cache_dtype": "fp8"}


@pytest.mark.parametrize(
    ("change", "want", "warns"),
    [
        ({"force_use_trtllm": False, "has_sinks": True, "dcp_world_size": 2}, False, False),
        ({"dcp_world_size": 2, "force_use_trtllm": True}, False, True),
        ({"num_kv_heads": 3, "has_sinks": True}, False, False),
        ({"num_kv_heads": 3, "force_use_trtllm": True}, False, True),
        ({"has_spec": True, **FP8}, True, False),
        ({"has_spec": True, "is_prefill": True, **FP8}, False, False),
        ({"q_dtype": torch.float8_e4m3fn, **FP8}, True, False),
        ({"has_sinks": True, **FP8}, True, False),
        ({"force_use_trtllm": True, **FP8}, True, False),
        ({"is_prefill": True, "num_tokens": 9999}, True, False),
        ({"is_prefill": True, **FP8}, False, False),
        ({}, True, False),
        ({"num_tokens": 257}, False, False),
        (FP8, False, False),
    ],
)
def test_the_trtllm_table(machine, caplog, change, want, warns):
    machine(**CUBINS)
    given = {"num_qo_heads": 8, "num_kv_heads": 2, "num_tokens": 256, "max_seq_len": 10**7, "dcp_world_size": 1}
    given |= {"kv_cache_dtype": "auto", "q_dtype": torch.bfloat16, "is_prefill": False} | change
    with caplog.at_level(logging.INFO, "jaxattn.torch_backend"):
        assert probes.use_trtllm_attention(**given) is probes.use_trtllm_attention(**given) is want
    assert [record.levelname for record in caplog.records] == ["WARNING"] * warns + ["INFO"] * want


@pytest.mark.floor
def test_the_entry_points_are_in_the_installed_flashinfer():
    for each in *vars(entry_points).values(), *vars(quant).values(), *vars(translate).values():
        if each is entry_points.grouped_gemm_nt_masked:  # exported only if CUTLASS's Python package is installed too
            assert f'"{each.name}"' in Path(importlib.import_module(each.module).__file__).read_text()
        elif isinstance(each, EntryPoint):
            assert callable(each.resolve())


@pytest.mark.floor
def test_each_probe_is_true_of_the_installed_flashinfer(machine):
    machine((9, 0), **CUBINS)
    answers = {name: probe() for name, probe in vars(probes).items() if name.startswith("has_")}
    has_cutlass = importlib.util.find_spec("cutlass") is not None
    assert answers.pop("has_flashinfer_cutedsl_grouped_gemm_nt_masked") is has_cutlass
    assert answers == dict.fromkeys(answers, True) and "has_flashinfer_all2all" in answers


@pytest.mark.parametrize(("old", "new"), [(False, False), (False, True), (True, False)])
def test_all_to_all_needs_the_whole_of_either_form(machine, monkeypatch, old, new):
    for form, whole in (entry_points.ALL_TO_ALL, old), (entry_points.MOE_EP_ALL_TO_ALL, new):
        for each in form:
            monkeypatch.setitem(vars(each), "_found", print if whole or each is not form[-1] else AttributeError())
    machine(nvcc=True)
    assert probes.has_flashinfer_all2all() is (old or new)


def test_a_missing_entry_point_fails_only_when_called(monkeypatch):
    assert EntryPoint("math", "hypot")(3, 4) == 5
    for missing in EntryPoint("math", "absent"), EntryPoint("no_such_package", "autotune"):
        with pytest.raises(RuntimeError, match=r"jaxattn\[flashinfer\]"):
            missing()
    monkeypatch.setattr(entry_points, "_autotune", missing)
    with entry_points.autotune(True) as context:
        assert context is None
