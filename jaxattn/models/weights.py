"""The tensors of a checkpoint. Each is read, refused, reported, or known to change nothing."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from jaxattn.models.caveats import warn

_FLOATS = ("BF16", "F16", "F32", "F64")
# Tables that are computed from the config, the records of Transformer Engine, and scales for another engine's cache.
_HARMLESS = re.compile(r".*\.(rotary_emb\.\w+|_extra_state|(k|v|kv)_scale)")


class StoredTensors:
    """Call it with a tensor's name and the shape that it must have."""

    def __init__(self, model: str, paths: Iterable[Path]) -> None:
        self._model = model
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file = safe_open(path, framework="numpy")
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)
        self._unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __call__(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self:
            raise ValueError(f"model {self._model!r} has no tensor {name}")
        file = self._files[name]
        if (dtype := file.get_slice(name).get_dtype()) not in _FLOATS:
            raise ValueError(f"tensor {name} is quantised to {dtype}; the supported dtypes are {', '.join(_FLOATS)}")
        self._unread.discard(name)
        tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ValueError(f"tensor {name} has shape {tensor.shape}, but config.json implies {shape}")
        return tensor

    def warn_of_unread(self) -> None:
        """Name what the model has no place for, such as a bias that its config denies. Transformers drops it too."""
        if unread := sorted(name for name in self._unread if not _HARMLESS.fullmatch(name)):
            more = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
            warn(f"model {self._model!r} stores tensors for which config.json has no place: {unread[0]}{more}")
