"""The pytest plugin behind the `gpu` marker."""

import functools

import pytest


@functools.cache
def why_no_gpu():
    import jax
    import torch

    import jaxattn.bridge  # noqa: F401  (before JAX starts, so that it leaves memory for Torch)

    if not torch.cuda.is_available():
        return "needs an NVIDIA GPU, and Torch sees none"
    if jax.default_backend() != "gpu":
        return "needs JAX on the GPU: pass --backends triton"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(reason)
