"""What is known about the kernels on each kind of GPU: the findings of `jaxattn tune`, and their file."""

import functools
import hashlib
import importlib.metadata
import json
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from jaxattn.backends.folder import cache_folder
from jaxattn.backends.target import Target

PASSED, WRONG = "passed", "wrong"  # any other verdict says why the check did not finish
_FORMAT = 1


class Findings(NamedTuple):
    verdicts: dict[str, str]  # by backend
    tiles: dict[str, dict[str, dict[str, int]]]  # by backend and kind of launch: the fields of a tile


def device_key(target: Target) -> str:
    """A slice of a GPU has its name, but fewer SMs."""
    return f"{target.name}, {target.gpu.num_sms} SMs" if target.gpu else target.name


def folder() -> Path:
    return cache_folder()


def path_for(device: str) -> Path:
    return folder() / (re.sub(r"\W+", "-", device).lower() + ".json")


@functools.cache
def versions() -> dict[str, str]:
    """All that a finding depends on, besides the device."""
    found = {}
    for package in "jax", "jaxlib", "triton":
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "none"
    package_root = Path(__file__).parents[1]
    paths = [*package_root.glob("backends/**/*.py"), *package_root.glob("core/*.py")]
    sources = (path.read_bytes() for path in sorted(paths))
    return found | {"kernels": hashlib.sha256(b"".join(sources)).hexdigest()[:16]}


def load(target: Target) -> Findings:
    """The file is read once in a process, so that every program it compiles makes the same choice."""
    return _load(path_for(device_key(target))) if target.gpu else Findings({}, {})


@functools.cache
def _load(path: Path) -> Findings:
    try:
        entries = _read(path)
        for entry in entries:
            if entry["versions"] == versions():
                return Findings(entry["verdicts"], entry["tiles"])
        trouble = "it was made with other versions" if entries else None
    except (OSError, ValueError) as error:
        trouble = f"it cannot be read ({error})"
    if trouble:
        warnings.warn(f"jaxattn is ignoring {path}: {trouble}; run `jaxattn tune`", RuntimeWarning, stacklevel=2)
    return Findings({}, {})


def save(device: str, backend: str, verdict: str, tiles: dict[str, dict[str, int]]) -> Path:
    """Other backends' and other versions' findings stay, and so do earlier winners while the backend still passes."""
    path = path_for(device)
    try:
        entries = _read(path)
    except ValueError as error:
        warnings.warn(f"jaxattn is replacing {path}: it cannot be read ({error})", RuntimeWarning, stacklevel=2)
        entries = []
    if not any(entry["versions"] == versions() for entry in entries):
        entries.append({"versions": versions(), "verdicts": {}, "tiles": {}})
    entry = next(entry for entry in entries if entry["versions"] == versions())
    entry["verdicts"][backend] = verdict
    entry["tiles"][backend] = entry["tiles"].get(backend, {}) | tiles if verdict == PASSED else {}

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # so that a reader never sees half of a file
        draft = Path(scratch, path.name)
        draft.write_text(json.dumps({"format": _FORMAT, "checksum": _checksum(entries), "entries": entries}, indent=2))
        draft.replace(path)
    _load.cache_clear()
    return path


def _read(path: Path) -> list[dict[str, Any]]:
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return []
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ValueError(f"it is not in format {_FORMAT}")
    if content.get("checksum") != _checksum(content.get("entries")):
        raise ValueError("its checksum is wrong")
    return content["entries"]


def _checksum(entries: Any) -> str:
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()[:16]
