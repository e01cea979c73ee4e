"""A stand-in for a CUDA graph capture, on a CPU."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch._dynamo  # a custom operator imports this on first use, which needs the real functions

from jaxattn.bridge import private, streams

# What imports, allocates in JAX or reads a value on the host.
SPOILERS = [
    (private, "import_from_host"),
    (jax, "device_put"),
    (jnp, "zeros"),
    (np, "array"),
    (torch, "from_dlpack"),
    (torch, "equal"),
    *[(torch.Tensor, name) for name in ("tolist", "item", "cpu", "numpy", "to", "__int__", "__bool__")],
]


@contextlib.contextmanager
def refused_first():
    """The block must raise the refusal, and use none of `SPOILERS` before that."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(streams, "is_capturing", return_value=True))
        for owner, name in SPOILERS:
            stack.enter_context(mock.patch.object(owner, name, side_effect=AssertionError(f"{name} came first")))
        with pytest.raises(RuntimeError, match="outside the capture"):
            yield
