"""Compile the kernel for this CPU, keep the result, and register it with XLA."""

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
from pathlib import Path

import jax
import jaxlib

from jaxattn.backends.folder import cache_folder

TARGET = "jaxattn_attention"  # the function's name, in the library and for XLA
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
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library[TARGET]), platform="cpu")
    return None


def load() -> ctypes.CDLL:
    """The library from the cache. If it is missing or damaged, a new build takes its place."""
    command = _command()
    path = cache_folder() / "cpu" / f"attention-{_fingerprint(command)}.so"
    try:
        return ctypes.CDLL(str(path))
    except OSError:
        pass
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=path.parent)
    except OSError:  # the cache is read-only, so the build serves this process alone
        scratch = tempfile.TemporaryDirectory()
        path = Path(scratch.name, path.name)
    with scratch:  # other processes may be building too, and none must see half of a file
        draft = Path(scratch.name, "draft.so")
        _run([*command, "-shared", "-I", jax.ffi.include_dir(), str(SOURCES / "attention.cc"), "-o", str(draft)])
        draft.replace(path)
        return ctypes.CDLL(str(path))


def _command() -> list[str]:
    compiler, *own_flags = shlex.split(os.environ.get("CXX", "")) or ["c++"]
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
