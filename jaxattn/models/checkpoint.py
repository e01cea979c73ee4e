"""Find and read the files of a Hugging Face checkpoint, in a folder or on the Hub."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
from huggingface_hub import errors
from safetensors import SafetensorError, safe_open


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`name` is a folder, or a model on the Hub, whose files are downloaded as they are asked for."""

    name: str

    def find(self, file: str) -> Path | None:
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            return folder / file if (folder / file).is_file() else None
        if folder.exists() or self.name.startswith((".", "/", "~")):
            raise ValueError(f"model {self.name!r} is not a folder")
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file))
        except errors.EntryNotFoundError as error:
            # Without a network, a file that is not in the local cache is all that can be known.
            if file == "config.json" and isinstance(error, errors.LocalEntryNotFoundError):
                raise self._unavailable(error) from error
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise self._unavailable(error) from error

    def _unavailable(self, error: Exception) -> ValueError:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        return ValueError(f"model {self.name!r} is not a folder, and the Hugging Face Hub did not serve it: {reason}")

    def require(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            raise ValueError(f"model {self.name!r} has no {file}")
        return path

    def json(self, file: str, *, optional: bool = False) -> dict[str, Any]:
        path = self.find(file) if optional else self.require(file)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return content

    def stop_tokens(self) -> frozenset[int]:
        ids = self.json("generation_config.json", optional=True).get("eos_token_id")
        if ids is None:
            ids = self.json("config.json").get("eos_token_id")
        return frozenset([] if ids is None else np.ravel(ids).tolist())

    def tensors(self) -> Callable[[str, tuple[int, ...]], np.ndarray]:
        """A function that reads one tensor by name, and checks its shape."""
        files: dict[str, Any] = {}
        for path in self._weight_files():
            try:
                file = safe_open(path, framework="numpy")
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged: {error}") from None
            files |= dict.fromkeys(file.keys(), file)

        def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name not in files:
                raise ValueError(f"model {self.name!r} has no tensor {name}")
            tensor = files[name].get_tensor(name)
            if tensor.shape != shape:
                raise ValueError(f"tensor {name} has shape {tensor.shape}, but config.json implies {shape}")
            return tensor

        return read

    def _weight_files(self) -> list[Path]:
        if single := self.find("model.safetensors"):
            return [single]
        file_of_tensor = self.json("model.safetensors.index.json", optional=True).get("weight_map")
        if not file_of_tensor:
            raise ValueError(f"model {self.name!r} has no weights in the safetensors format")
        return [self.require(file) for file in sorted(set(file_of_tensor.values()))]
