"""What changes on a GPU: the order of the two frameworks' streams, and how they share its memory.

Nothing here waits on the host, except `drain`. DLPack does the ordering: JAX's import makes the new array wait for
Torch's current stream, and its export makes the stream that it is given wait for the array.
"""

import collections
import contextlib
import functools
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import torch

_MEMORY_SETTINGS = ("XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_LEGACY_DEFAULT_STREAM = 1  # DLPack's number for the stream that Torch calls 0

_user_chose_memory = any(name in os.environ for name in _MEMORY_SETTINGS)
_unmarked: collections.deque[tuple[set[torch.cuda.Stream], object]] = collections.deque()
_retired: collections.deque[tuple[list[torch.cuda.Event], object]] = collections.deque()


def leave_memory_for_torch() -> None:
    """JAX reads this when it starts, and otherwise takes 75% of each GPU at once."""
    if not _user_chose_memory:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@functools.cache
def warn_if_preallocated(device: Any) -> None:
    stats = device.memory_stats() or {}
    if not _user_chose_memory and 0 < stats.get("bytes_limit", 0) <= stats.get("pool_bytes", 0) * 1.01:
        warnings.warn(
            f"JAX holds {stats['pool_bytes'] / 2**30:.0f} GiB of {device} that Torch cannot use. Import jaxattn.bridge "
            "before JAX first runs, or set XLA_PYTHON_CLIENT_PREALLOCATE=false or XLA_PYTHON_CLIENT_MEM_FRACTION.",
            RuntimeWarning,
            stacklevel=2,
        )


def refuse_capture(device: torch.device) -> None:
    if device.type == "cuda":
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "JAX runs on its own stream, so a Torch CUDA graph would replay without it; call the bridge "
                    "outside the capture. Under torch.compile, its operators are left out of CUDA graphs."
                )


def retire(memory: object, stream: torch.cuda.Stream) -> None:
    """Keep `memory` until the kernels that Torch has queued are done. XLA would otherwise reuse it at once."""
    _unmarked.append(({stream, torch.cuda.current_stream(stream.device)}, memory))
    release_retired()


def release_retired() -> None:
    """Finalisers run at any time, and during someone else's capture an event may be neither recorded nor queried."""
    if not (_unmarked or _retired) or torch.cuda.is_current_stream_capturing():
        return
    with contextlib.suppress(IndexError):  # the queue is empty
        while True:
            used, memory = _unmarked.popleft()
            _retired.append(([stream.record_event() for stream in used], memory))
    for _ in range(len(_retired)):
        with contextlib.suppress(IndexError):  # another thread took it
            entry = _retired.popleft()
            if not all(event.query() for event in entry[0]):
                _retired.appendleft(entry)
                return


class Order:
    """Keeps the work on one shared allocation in the order in which it was issued.

    Every piece of Torch work is joined into one private stream. JAX waits for that by taking as an argument a small
    array that was imported from it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._joined = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._marker = torch.empty(1, dtype=torch.int32, device=device)
        self._token: jax.Array | None = None

    def current_streams(self) -> list[torch.cuda.Stream]:
        return [] if self._joined is None else [torch.cuda.current_stream(self.device)]

    def before_torch(self, arrays: Sequence[Any], streams: Iterable[torch.cuda.Stream]) -> None:
        """Make `streams` wait for the step that defines `arrays`, and for earlier Torch work."""
        if self._joined is None:
            return
        for stream in streams:
            # One step defines them all. The capsule is dropped at once, or it would forbid the next donation.
            arrays[0].__dlpack__(stream=stream.cuda_stream or _LEGACY_DEFAULT_STREAM)
            stream.wait_stream(self._joined)

    def after_torch(self, streams: Iterable[torch.cuda.Stream]) -> None:
        if self._joined is not None:
            for stream in streams:
                self._joined.wait_stream(stream)
            self._token = None

    def token(self) -> jax.Array | None:
        """A program that takes this argument starts after all the Torch work given to `after_torch`."""
        if self._joined is not None and self._token is None:
            with torch.cuda.device(self.device), torch.cuda.stream(self._joined):
                self._token = jax.dlpack.from_dlpack(self._marker, copy=False)
        return self._token

    def drain(self, memory: object) -> None:
        """Wait for Torch, before `memory` goes back to XLA. A wait would break a capture, so there it is kept."""
        if self._joined is not None and torch.cuda.is_current_stream_capturing():
            retire(memory, self._joined)
        elif self._joined is not None:
            torch.cuda.synchronize(self.device)
