"""Catch the Mosaic kernels of a program as it is compiled. This file adapts to Mosaic GPU's debugging output."""

import contextlib
import ctypes
import dataclasses
import hashlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

from jax.interpreters import mlir
from jaxlib.mlir import ir

from jaxattn.offline.machine_code import KernelReport, assemble

_STDOUT_LOCK = threading.Lock()


@contextlib.contextmanager
def capture(module: ir.Module) -> Iterator[list[KernelReport]]:
    """Compile the lowered `module` inside the block. Afterwards the list holds its kernels."""
    kernels: list[KernelReport] = []
    shared_bytes = _prepare(module)
    if not shared_bytes:
        yield kernels
        return
    with tempfile.TemporaryFile("w+") as log:
        with _printing_to(log), mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_PTXAS="1"):
            yield kernels
        log.seek(0)
        printed = log.read()
    listings = re.findall(r"(?ms)^\.version.*?^\}$", printed)
    for name, size in shared_bytes.items():
        ptx = next((text for text in listings if f".entry {name}_" in text), None)
        if ptx is None:
            raise RuntimeError(f"Mosaic GPU did not print {name}; unset MOSAIC_GPU_DUMP_TO")
        ptx = re.sub(r"(?m)^\s*\.loc\s.*", "", ptx)  # these name files that are listed after the kernel
        (threads,) = re.findall(r"\.maxntid (\d+)", ptx)
        kernel = assemble(name.rpartition("_")[0], ptx, int(threads) // 32, size)
        # Mosaic may have used another version of ptxas, with other complaints.
        warnings = re.findall(rf"\(C7\d+\).*{name}.*", printed)
        kernels.append(dataclasses.replace(kernel, warnings=(*kernel.warnings, *warnings)))


def _prepare(module: ir.Module) -> dict[str, int]:
    """Each kernel's shared memory, by name. Their hashes are changed, or one that is cached would not be printed."""
    found: dict[str, int] = {}
    salt = os.urandom(8)

    def visit(operation: Any) -> ir.WalkResult:
        attributes = operation.attributes
        if "call_target_name" in attributes and attributes["call_target_name"].value == "mosaic_gpu_v2":
            config = {entry.name: entry.attr for entry in attributes["mhlo.backend_config"]}
            code = config["module"].value_bytes
            config["kernel_hash"] = ir.StringAttr.get(hashlib.sha256(code + salt).digest())
            attributes["mhlo.backend_config"] = ir.DictAttr.get(config)
            found.update(_shared_bytes(code))
        return ir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(visit)
    return found


def _shared_bytes(code: bytes) -> dict[str, int]:
    """The size is a constant, and the last operand of the launch."""
    found: dict[str, int] = {}

    def visit(operation: Any) -> ir.WalkResult:
        if operation.name.endswith("gpu.launch"):
            found[name] = list(operation.operands)[-1].owner.attributes["value"].value
        return ir.WalkResult.ADVANCE

    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        kernel = ir.Module.parse(code)
        name = kernel.operation.attributes["sym_name"].value
        kernel.operation.walk(visit)
    return found


@contextlib.contextmanager
def _printing_to(file: Any) -> Iterator[None]:
    """Mosaic prints from C++. Its only other outlet also takes a log of every pass, of about 100 MB."""
    with _STDOUT_LOCK:
        sys.stdout.flush()
        saved = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            yield
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(saved, 1)
            os.close(saved)
