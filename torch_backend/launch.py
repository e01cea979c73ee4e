"""Make a translated call on FlashInfer's kernels."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from jaxattn.torch_backend import translate
from jaxattn.torch_backend.translate import Call

_WORKSPACE_BYTES = 256 * 2**20
_WORKSPACE_NAMES = {
    translate.PREFILL: "float_workspace_buffer",
    translate.DECODE: "float_workspace_buffer",
    translate.TRTLLM_CONTEXT: "workspace_buffer",
    translate.TRTLLM_DECODE: "workspace_buffer",
}


def require_gpu(device: torch.device) -> None:
    if device.type != "cuda":
        translate.refuse(f"it needs an NVIDIA GPU, and the tensors are on {device}")


@functools.lru_cache(maxsize=8)
def _workspace(stream: torch.cuda.Stream, name: str) -> torch.Tensor:
    """Streams must not share one, and the TRT-LLM kernels need theirs to start as zeros."""
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=stream.device)


def with_workspace(call: Call, make: Callable[[str], torch.Tensor]) -> dict[str, Any]:
    name = _WORKSPACE_NAMES.get(call.function)
    return call.arguments | ({name: make(name)} if name else {})


@contextlib.contextmanager
def _running_on(device: torch.device) -> Iterator[None]:
    try:
        with torch.cuda.device(device):
            yield
    except ValueError as error:
        if type(error).__name__ == "BatchInvariantUnsupportedError":  # a class that older versions lack
            translate.refuse(str(error))
        raise


def prepare(call: Call, device: torch.device) -> Callable[[], Any]:
    """Plan, and return a function that only launches."""
    function, stream = call.function.resolve(), torch.cuda.current_stream(device)
    if "batch_invariant" in call.arguments and "batch_invariant" not in inspect.signature(function).parameters:
        translate.refuse("this version has no batch-invariant mode, which 0.7.8 has")
    arguments = with_workspace(call, functools.partial(_workspace, stream))
    with _running_on(device):
        if call.plan is not None and call.run is not None:
            wrapper = function(**arguments)
            wrapper.plan(**call.plan)
            stream.synchronize()  # the plan travels from pinned memory that is freed with the wrapper
            function, arguments = wrapper.run, call.run

    def launch() -> Any:
        with _running_on(device):
            return function(**arguments)

    return launch
