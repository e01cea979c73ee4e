"""Compile the kernel for this CPU, keep the result, and register it with XLA."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jaxlib

from jaxattn.backends.folder import cache_folder

# The functions' names, in the library and for XLA.
TARGET = "jaxattn_attention"
GROUPED_TARGET = "jaxattn_grouped_product"
SOURCES = Path(__file__).with_name("kernel")

_FLAGS = (
    "-std=c++17",
    "-O2",
    "-ftree-vectorize",
    "-ffp-contract=fast",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
    "-fPIC",
    "-DNDEBUG",
    "-w",
    "-march=native" if platform.machine() == "x86_64" else "-mcpu=native",
)
_first_use = threading.Lock()


class BuildError(Exception):
    """Why there is no kernel, with the remedy."""


def failure() -> str | None:
    """Make the kernel ready, once in a process. The result says why that failed, or is None."""
    with _first_use:
        return _register()


@functools.cache
def _register() -> str | None:
    try:
        library = load()
    except BuildError as error:
        return str(error)
    except OSError as error:
        return f"its kernel cannot be built or loaded ({error})"
    for name in TARGET, GROUPED_TARGET:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    return None


def load() -> ctypes.CDLL:
    """The library from the cache. If it is missing or damaged, a new build takes its place.

    A file's name ends with a digest of its bytes, because loading one that was cut short kills the process.
    """
    command = _command()
    folder, stem = cache_folder() / "cpu", f"attention-{_fingerprint(command)}"
    if kept := _find(folder, stem):
        return ctypes.CDLL(str(kept))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=folder)
    except OSError:  # the cache is read-only, so the build serves this process alone
        scratch = tempfile.TemporaryDirectory()
        folder = Path(scratch.name)
    with scratch:  # other processes may be building too, and none must see half of a file
        draft = _build(command, Path(scratch.name))
        # Another machine may have a finished build mapped, and on a network file system replacing it would harm that.
        return ctypes.CDLL(str(_find(folder, stem) or draft.replace(folder / _name(stem, draft))))


def _find(folder: Path, stem: str) -> Path | None:
    with contextlib.suppress(OSError):
        for path in folder.glob(f"{stem}-*.so"):
            if path.name == _name(stem, path):
                return path
    return None


def _build(command: list[str], folder: Path) -> Path:
    def compile_one(source: Path) -> str:
        result = str(folder / f"{source.stem}.o")
        _run([*command, "-c", "-I", jax.ffi.include_dir(), str(source), "-o", result])
        return result

    with ThreadPoolExecutor() as threads:
        objects = list(threads.map(compile_one, sorted(SOURCES.glob("*.cc"))))
    library = folder / "draft.so"
    link = ["-shared", *objects, "-o", str(library)]
    try:  # the process may have loaded an older C++ library than the compiler's, as conda's Python does
        _run([*command, "-static-libstdc++", "-Wl,--exclude-libs,ALL", *link])
    except BuildError:  # some systems have no static one
        _run([*command, *link])
    return library


def _name(stem: str, library: Path) -> str:
    return f"{stem}-{hashlib.sha256(library.read_bytes()).hexdigest()[:8]}.so"


def _command() -> list[str]:
    try:
        compiler, *own_flags = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise BuildError(f"CXX cannot be read as a command ({error})") from None
    if not shutil.which(compiler):
        raise BuildError(f"it needs a C++ compiler, and {compiler!r} was not found; install g++ or clang++, or set CXX")
    return [compiler, *own_flags, *_FLAGS]


def _fingerprint(command: list[str]) -> str:
    """The compiler's macros name its version, and each instruction set that it finds on this CPU."""
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    sources = [path.read_bytes() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cc")])]
    return hashlib.sha256(repr((command, macros, sources, jaxlib.__version__)).encode()).hexdigest()[:24]


def _run(command: list[str]) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise BuildError(f"{command[0]} could not build its kernel ({cause}); set CXX to a recent g++ or clang++")
    return done.stdout
