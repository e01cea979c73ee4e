"""FlashInfer's optional functions. Each is looked up at its first call, so a missing one never fails an import."""

import contextlib
import functools
import importlib
from typing import Any

INSTALL = 'install FlashInfer with pip install "jaxattn[flashinfer]", and put nvcc on the PATH or install its cubins'


class EntryPoint:
    """Forwards its arguments to a function or a class of FlashInfer.

    Args:
        module: The module that has it, such as `"flashinfer.gemm"`.
        name: Its name there.
    """

    def __init__(self, module: str, name: str) -> None:
        self.module, self.name = module, name

    def __repr__(self) -> str:
        return f"{self.module}.{self.name}"

    @functools.cached_property
    def _found(self) -> Any:
        """The function, or the error that looking for it gave."""
        try:
            return getattr(importlib.import_module(self.module), self.name)
        except (ImportError, AttributeError) as error:
            return error

    def resolve(self) -> Any:
        """The function or class itself.

        Raises:
            RuntimeError: FlashInfer is missing, or this version lacks it.
        """
        if isinstance(self._found, Exception):
            raise RuntimeError(f"{self} is not available ({self._found}); {INSTALL}") from self._found
        return self._found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call it, with FlashInfer's own arguments."""
        return self.resolve()(*args, **kwargs)


def exist(*entry_points: EntryPoint) -> bool:
    """Whether the installed FlashInfer has them all. Asking imports their modules.

    Args:
        *entry_points: The entry points to look up.
    """
    return not any(isinstance(entry_point._found, Exception) for entry_point in entry_points)


cutlass_fused_moe = EntryPoint("flashinfer.fused_moe", "cutlass_fused_moe")
trtllm_fp8_block_scale_moe = EntryPoint("flashinfer.fused_moe", "trtllm_fp8_block_scale_moe")
trtllm_fp8_per_tensor_scale_moe = EntryPoint("flashinfer.fused_moe", "trtllm_fp8_per_tensor_scale_moe")
trtllm_fp4_block_scale_moe = EntryPoint("flashinfer.fused_moe", "trtllm_fp4_block_scale_moe")
grouped_gemm_nt_masked = EntryPoint("flashinfer.gemm", "grouped_gemm_nt_masked")
fp4_quantize = EntryPoint("flashinfer", "fp4_quantize")
nvfp4_batched_quantize = EntryPoint("flashinfer", "nvfp4_batched_quantize")
scaled_fp4_grouped_quantize = EntryPoint("flashinfer", "scaled_fp4_grouped_quantize")
silu_and_mul_scaled_nvfp4_experts_quantize = EntryPoint("flashinfer", "silu_and_mul_scaled_nvfp4_experts_quantize")
nvfp4_block_scale_interleave = EntryPoint("flashinfer", "nvfp4_block_scale_interleave")
fp8_blockscale_gemm_sm90 = EntryPoint("flashinfer.gemm", "fp8_blockscale_gemm_sm90")
# The all-to-all exchange among experts, as FlashInfer 0.7.8 has it, and as 0.7.0 has it.
MOE_EP_ALL_TO_ALL = (
    EntryPoint("flashinfer.moe_ep", "BootstrapConfig"),
    EntryPoint("flashinfer.moe_ep", "MoEEpCommParams"),
    EntryPoint("flashinfer.moe_ep", "NVLinkTwoSidedAlltoAll"),
    EntryPoint("flashinfer.moe_ep", "NVLinkTwoSidedConfig"),
    EntryPoint("flashinfer.moe_ep", "create_communication"),
)
ALL_TO_ALL = (
    EntryPoint("flashinfer.comm", "Mapping"),
    EntryPoint("flashinfer.comm.mnnvl", "MnnvlMemory"),
    EntryPoint("flashinfer.comm.trtllm_alltoall", "MnnvlMoe"),
    EntryPoint("flashinfer.comm.trtllm_alltoall", "MoEAlltoallInfo"),
)
_autotune = EntryPoint("flashinfer.autotuner", "autotune")


def autotune(*args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[Any]:
    """FlashInfer's tuning context. Tuning changes no result, so without FlashInfer this does nothing.

    Args:
        *args: Passed to `flashinfer.autotuner.autotune`.
        **kwargs: Passed to it too.
    """
    return _autotune(*args, **kwargs) if exist(_autotune) else contextlib.nullcontext()
