"""What FlashInfer can do in this process, under vLLM's names. Each answer is computed once, with no network."""

import functools
import importlib.machinery
import importlib.util
import logging
import os
import shutil

import torch

from jaxattn.torch_backend import entry_points

_log = logging.getLogger("jaxattn.torch_backend")
_MOST_DECODE_TOKENS = 256


def _setting(name: str) -> int:
    text = os.environ.get(name) or "0"
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{name} must be an integer, got {text!r}") from None


def batch_invariant_mode() -> bool:
    """Whether `VLLM_BATCH_INVARIANT` is on. Unlike the probes, this reads it at each call."""
    return _setting("VLLM_BATCH_INVARIANT") != 0


def _capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)


def _has_submodule(name: str) -> bool:
    """`importlib.util.find_spec` would import FlashInfer itself, which can start CUDA."""
    package = importlib.util.find_spec("flashinfer") if has_flashinfer() else None
    folders = package.submodule_search_locations if package else None
    return bool(folders) and importlib.machinery.PathFinder.find_spec(name, folders) is not None


@functools.cache
def has_flashinfer_cubin() -> bool:
    """Whether `flashinfer_cubin` is installed, or `VLLM_HAS_FLASHINFER_CUBIN=1` says that there are cubins."""
    return _setting("VLLM_HAS_FLASHINFER_CUBIN") == 1 or importlib.util.find_spec("flashinfer_cubin") is not None


@functools.cache
def has_flashinfer() -> bool:
    """Whether FlashInfer is installed, and has cubins or nvcc with which to build them."""
    return importlib.util.find_spec("flashinfer") is not None and (has_flashinfer_cubin() or bool(shutil.which("nvcc")))


@functools.cache
def has_flashinfer_comm() -> bool:
    """Whether FlashInfer is usable, and has its `comm` submodule."""
    return _has_submodule("comm")


@functools.cache
def has_flashinfer_moe() -> bool:
    """Whether FlashInfer is usable, and has its `fused_moe` submodule."""
    return _has_submodule("fused_moe")


@functools.cache
def has_flashinfer_cutedsl() -> bool:
    """Whether FlashInfer is usable, and has its `cute_dsl` submodule."""
    return _has_submodule("cute_dsl")


@functools.cache
def has_flashinfer_all2all() -> bool:
    """Whether FlashInfer has every class that the all-to-all exchange among experts needs, in either of its forms."""
    forms = entry_points.MOE_EP_ALL_TO_ALL, entry_points.ALL_TO_ALL
    return has_flashinfer_comm() and any(entry_points.exist(*form) for form in forms)


@functools.cache
def has_flashinfer_trtllm_fused_moe() -> bool:
    """Whether FlashInfer has the TRT-LLM mixtures of experts, for fp8 and for fp4."""
    return has_flashinfer_moe() and entry_points.exist(
        entry_points.trtllm_fp8_block_scale_moe,
        entry_points.trtllm_fp8_per_tensor_scale_moe,
        entry_points.trtllm_fp4_block_scale_moe,
    )


@functools.cache
def has_flashinfer_cutlass_fused_moe() -> bool:
    """Whether FlashInfer has the CUTLASS mixture of experts, and the fp4 functions that prepare its operands."""
    return has_flashinfer_moe() and entry_points.exist(
        entry_points.cutlass_fused_moe, entry_points.fp4_quantize, entry_points.nvfp4_block_scale_interleave
    )


@functools.cache
def has_flashinfer_cutedsl_grouped_gemm_nt_masked() -> bool:
    """Whether FlashInfer has the masked grouped product, and the quantisers that prepare its operands."""
    return has_flashinfer_cutedsl() and entry_points.exist(
        entry_points.grouped_gemm_nt_masked,
        entry_points.scaled_fp4_grouped_quantize,
        entry_points.silu_and_mul_scaled_nvfp4_experts_quantize,
    )


@functools.cache
def has_flashinfer_fp8_blockscale_gemm() -> bool:
    """Whether FlashInfer has the block-scaled fp8 product, and the compute capability is 9.0."""
    return has_flashinfer() and _capability() == (9, 0) and entry_points.exist(entry_points.fp8_blockscale_gemm_sm90)


@functools.cache
def is_flashinfer_fp8_blockscale_gemm_supported() -> bool:
    """Whether the block-scaled fp8 product is there, and `VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER=1` turns it on."""
    return _setting("VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER") == 1 and has_flashinfer_fp8_blockscale_gemm()


@functools.cache
def supports_trtllm_attention() -> bool:
    """Whether the compute capability is 10.x, there are cubins, and `VLLM_BATCH_INVARIANT` is off."""
    return not batch_invariant_mode() and has_flashinfer_cubin() and _capability()[0] == 10


def can_use_trtllm_attention(num_qo_heads: int, num_kv_heads: int, force_use_trtllm: bool | None = None) -> bool:
    """Whether the TRT-LLM kernels can run a model with these heads here.

    Args:
        num_qo_heads: The number of query heads.
        num_kv_heads: The number of KV heads, which must divide that for the answer to be yes.
        force_use_trtllm: `False` forces the answer to no.

    Examples:
        >>> from jaxattn.torch_backend import probes
        >>> probes.can_use_trtllm_attention(8, 3)
        False
    """
    if num_qo_heads < 1 or num_kv_heads < 1:
        raise ValueError(f"num_qo_heads and num_kv_heads must be positive, got {num_qo_heads} and {num_kv_heads}")
    forced_off = force_use_trtllm is not None and not force_use_trtllm
    return not forced_off and supports_trtllm_attention() and num_qo_heads % num_kv_heads == 0


def use_trtllm_attention(
    num_qo_heads: int,
    num_kv_heads: int,
    num_tokens: int,
    max_seq_len: int,
    dcp_world_size: int,
    kv_cache_dtype: str,
    q_dtype: torch.dtype,
    is_prefill: bool,
    force_use_trtllm: bool | None = None,
    has_sinks: bool = False,
    has_spec: bool = False,
) -> bool:
    """Whether vLLM would run a call on the TRT-LLM kernels. Each reason is logged once.

    Where the kernels can run, they are used for speculative decoding, fp8 queries and sinks. With
    `kv_cache_dtype="auto"` they are also used in prefill, and in a decode of up to 256 tokens.

    Args:
        num_qo_heads: The number of query heads.
        num_kv_heads: The number of KV heads, which must divide that for the answer to be yes.
        num_tokens: The number of query tokens in the call.
        max_seq_len: As in vLLM, it plays no part.
        dcp_world_size: The number of devices in context-parallel decode. With more than one, the answer is no.
        kv_cache_dtype: vLLM's name for the format of the cache, such as `"auto"` or `"fp8"`.
        q_dtype: The queries' dtype.
        is_prefill: Whether the call is a prefill.
        force_use_trtllm: `False` forces no, `True` forces yes where the kernels can run, and `None` leaves it open.
        has_sinks: Whether the call has attention sinks.
        has_spec: Whether speculative decoding is on.
    """
    if force_use_trtllm is not None and not force_use_trtllm:
        return False
    if dcp_world_size > 1:
        _log_once(logging.WARNING, "Not using TRT-LLM attention: context-parallel decode needs an LSE.")
        return False
    if not can_use_trtllm_attention(num_qo_heads, num_kv_heads):
        if force_use_trtllm:
            supported = supports_trtllm_attention()
            why = "the KV heads do not divide the query heads" if supported else "this platform does not support it"
            _log_once(logging.WARNING, f"Not using TRT-LLM attention, although it is forced on: {why}.")
        return False
    reasons = {
        "speculative decoding needs it": has_spec and not is_prefill,
        "the queries are fp8": q_dtype in (torch.float8_e4m3fn, torch.float8_e5m2),
        "there are sinks": has_sinks,
        "it is forced on": force_use_trtllm,
        "it suits this prefill": is_prefill and kv_cache_dtype == "auto",
        "it suits this decode": not is_prefill and kv_cache_dtype == "auto" and num_tokens <= _MOST_DECODE_TOKENS,
    }
    reason = next((reason for reason, holds in reasons.items() if holds), None)
    if reason:
        _log_once(logging.INFO, f"Using TRT-LLM attention: {reason}.")
    return reason is not None


@functools.cache
def _log_once(level: int, message: str) -> None:
    _log.log(level, message)
