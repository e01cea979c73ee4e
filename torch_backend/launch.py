"""Make a translated call on FlashInfer's kernels."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from jaxattn.torch_backend import translate, translate_latent
from jaxattn.torch_backend.translate import Call

_WORKSPACE_UNIT = 256 * 2**20  # bytes; few sizes mean few workspaces
_UNSUPPORTED = ("BatchInvariantUnsupportedError", "_BackendPlanUnsupportedError")  # classes that older versions lack
_WORKSPACE_NAMES = {
    translate.PREFILL: "float_workspace_buffer",
    translate.DECODE: "float_workspace_buffer",
    translate_latent.MLA: "float_workspace_buffer",
    translate.TRTLLM_CONTEXT: "workspace_buffer",
    translate.TRTLLM_DECODE: "workspace_buffer",
}

type TorchBackendName = Literal["auto", "flashinfer", "reference"]


def on_flashinfer(backend: str, device: torch.device) -> bool:
    if backend not in ("auto", "flashinfer", "reference"):
        raise ValueError(f"backend must be 'auto', 'flashinfer' or 'reference', got {backend!r}")
    return backend == "flashinfer" or (backend == "auto" and device.type == "cuda")


def require_gpu(device: torch.device) -> None:
    """Refuse a device on which FlashInfer's kernels cannot run."""
    if device.type != "cuda":
        translate.refuse(f"it needs an NVIDIA GPU, and the tensors are on {device}")


def dense(x: torch.Tensor) -> torch.Tensor:
    """FlashInfer's kernels load 32 bytes at a time, and do not check the address."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 32 else x


def check_gpu(call: Call, major: int) -> None:
    """Refuse what FlashInfer has only for other compute capabilities than this one."""
    if call.function is translate_latent.MLA and "ckv_scale" in (call.run or {}) and major != 9:
        translate.refuse(f"its fp8 latents need compute capability 9, and this GPU has {major}")


def workspace_bytes(call: Call, num_sms: int) -> int:
    """Enough for the partial results of a wrapper that splits the keys.

    It splits into at most two blocks for each SM. For each, FlashInfer 0.7.0 reserves a tile of float32 outputs and
    LSEs for every query head of a group, although the tile's rows already include those heads. The latent wrapper
    reserves two 16-bit tiles for each SM, which one unit holds.
    """
    if call.plan is None or call.run is None or call.function is translate_latent.MLA:
        return _WORKSPACE_UNIT
    tokens, heads, head_dim = call.run["q"].shape
    group = heads // call.plan["num_kv_heads"]
    requests = len(call.plan["qo_indptr"]) - 1 if "qo_indptr" in call.plan else tokens
    tile_rows = 128 if tokens * group > 64 * requests and head_dim < 256 else 64
    needed = 2 * num_sms * group * tile_rows * (head_dim + 1) * 4
    return (needed // _WORKSPACE_UNIT + 1) * _WORKSPACE_UNIT


@functools.lru_cache(maxsize=8)
def _workspace(stream: torch.cuda.Stream, size: int, name: str) -> torch.Tensor:
    """Streams must not share one, and the TRT-LLM kernels need theirs to start as zeros."""
    return torch.zeros(size, dtype=torch.uint8, device=stream.device)


def with_workspace(call: Call, make: Callable[[str], torch.Tensor]) -> dict[str, Any]:
    """The call's arguments, with `make(name)` as the workspace if its function takes one under that name."""
    name = _WORKSPACE_NAMES.get(call.function)
    return call.arguments | ({name: make(name)} if name else {})


def with_results(keywords: dict[str, Any]) -> dict[str, Any]:
    """With each `Call` among the values made."""
    return {name: x.function(**x.arguments) if isinstance(x, Call) else x for name, x in keywords.items()}


@contextlib.contextmanager
def _running_on(device: torch.device) -> Iterator[None]:
    try:
        with torch.cuda.device(device):
            yield
    except ValueError as error:
        if type(error).__name__ in _UNSUPPORTED:
            translate.refuse(str(error))
        raise


def resolve(call: Call) -> Any:
    """The installed FlashInfer's function or wrapper class, if it has what the call needs."""
    function = call.function.resolve()
    if "batch_invariant" in call.arguments and "batch_invariant" not in inspect.signature(function).parameters:
        translate.refuse("this version has no batch-invariant mode, which 0.7.8 has")
    return function


def prepare(call: Call, device: torch.device) -> Callable[..., Any]:
    """Plan, and return a function that only launches. Keywords given to it replace the call's, or add to them."""
    function, stream = resolve(call), torch.cuda.current_stream(device)
    gpu = torch.cuda.get_device_properties(device)
    check_gpu(call, gpu.major)
    size = workspace_bytes(call, gpu.multi_processor_count)
    arguments = with_workspace(call, functools.partial(_workspace, stream, size))
    with _running_on(device):
        if call.plan is not None and call.run is not None:
            wrapper = function(**arguments)
            wrapper.plan(**with_results(call.plan))
            stream.synchronize()  # the plan travels from pinned memory that is freed with the wrapper
            function, arguments = wrapper.run, call.run

    def launch(**changes: Any) -> Any:
        with _running_on(device):
            return function(**arguments | changes)

    return launch
