"""What the tests of FlashInfer's expert calls share: random quantised operands, and a layer of experts in float64."""

import functools
import math
import os
from typing import NamedTuple

import jax
import numpy as np
import torch

os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"
import flashinfer
from flashinfer.trace.templates import moe as references

from tests.cases import BF16, E4M3, F32, assert_close

__all__ = ["flashinfer", "references"]

TOKENS, EXPERTS, HIDDEN, INNER = 5, 3, 256, 128
ROUNDED_ONCE = 2.0**-8  # the relative error of rounding to bfloat16
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_ACTIVATIONS = {
    "geglu": lambda g: g * (1 + np.vectorize(math.erf)(g / math.sqrt(2))) / 2,
    "geglu_tanh": lambda g: g * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2,
}


class Operand(NamedTuple):
    stored: np.ndarray
    scales: np.ndarray | None  # linear
    exact: np.ndarray


def operand(kind, *shape, seed=0):
    """Values of about 1, before any scale of a whole tensor."""
    rng = np.random.default_rng([seed, *shape])
    *batch, columns = shape
    if kind in ("nvfp4", "mxfp4"):
        codes = rng.integers(0, 16, shape, np.uint8)
        stored, values = codes[..., ::2] | codes[..., 1::2] << 4, _E2M1[codes]
    else:
        stored = rng.normal(size=shape).astype({"f32": F32, "bf16": BF16}.get(kind, E4M3))
        values = stored.astype(np.float64)
    if kind == "nvfp4":
        scales = rng.uniform(0.1, 0.6, (*batch, columns // 16)).astype(E4M3)
        return Operand(stored, scales.view(np.uint8), values * scales.astype(np.float64).repeat(16, -1))
    if kind in ("mxfp4", "mxfp8"):
        scales = rng.integers(124, 128, (*batch, columns // 32), np.uint8)
        return Operand(stored, scales, values * np.exp2(scales - 127.0).repeat(32, -1))
    if kind == "fp8 blocks":
        scales = rng.uniform(0.03, 0.1, (shape[0], shape[1] // 128, columns // 128)).astype(F32)
        return Operand(stored, scales, values * scales.repeat(128, 1).repeat(128, 2))
    return Operand(stored, None, values)


def weights_of(kind, gated=True):
    return operand(kind, EXPERTS, (1 + gated) * INNER, HIDDEN), operand(kind, EXPERTS, HIDDEN, INNER)


def uniform(low, high, *shape):
    return np.random.default_rng([int(1000 * high), *shape]).uniform(low, high, shape or EXPERTS).astype(F32)


def swizzled(scales):
    """The 128x4 layout, by each scale's offset."""
    *batch, rows, blocks = scales.shape
    height, width = rows + -rows % 128, blocks + -blocks % 4
    row, block = np.indices((rows, blocks))
    buffer = np.zeros((*batch, height * width), scales.dtype)
    buffer[..., row // 128 * 128 * width + block // 4 * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4] = scales
    return buffer.reshape(*batch, height, width)


def shuffled(x, *, alternate=False, tile=128):
    """Each expert's rows, in the order that FlashInfer's own functions give."""
    rows = torch.arange(x.shape[1])[:, None]
    if alternate:
        rows = flashinfer.reorder_rows_for_gated_act_gemm(rows)
    return x[:, flashinfer.shuffle_matrix_a(rows, tile)[:, 0].numpy()]


def activate(inner, activation="swiglu", alpha=1.0, beta=0.0, limit=np.inf):
    if activation == "relu2":
        return np.maximum(inner, 0) ** 2
    up, gate = np.split(inner, 2)
    if activation != "swiglu":
        return _ACTIVATIONS[activation](gate) * up
    gate = np.minimum(gate, limit)
    return gate / (1 + np.exp(-alpha * gate)) * (np.clip(up, -limit, limit) + beta)


def mixture(expert, x, ids, weights, first=0):
    """`expert(e, token)` is the result of this rank's expert `e`."""
    out = np.zeros(x.shape)
    for (token, pick), chosen in np.ndenumerate(np.asarray(ids) - first):
        if 0 <= chosen < EXPERTS:
            out[token] += weights[token, pick] * expert(chosen, x[token])
    assert out.any()
    return out


def assert_rows_close(got, want, tolerance):
    assert_close(np.asarray(got)[:, None], np.asarray(want, np.float64)[:, None], tolerance)


def tensor(x):
    """The same values in Torch, in the same dtype."""
    x = np.ascontiguousarray(x)
    dtype = {BF16: torch.bfloat16, E4M3: torch.float8_e4m3fn}.get(x.dtype)
    return torch.tensor(x) if dtype is None else torch.tensor(x.view(np.uint8)).view(dtype)


def jitted(call, **arguments):
    """Call under `jax.jit`, with every array traced."""
    traced = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray | list)}
    return jax.jit(functools.partial(call, **{name: arguments[name] for name in arguments.keys() - traced}))(**traced)
