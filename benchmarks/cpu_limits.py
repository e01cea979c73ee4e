"""What bounds attention on a CPU: reading its bytes once, and multiplying matrices. Each comes in several forms."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.cpu_timing import Call
from jaxattn.offline.workloads import Workload

_SIDE = 2048
MATRIX_FLOPS = 2 * _SIDE**3


def needed_bytes(workload: Workload) -> int:
    """The keys and values that some query sees, the queries and the output."""
    elements = int(workload.query_lens.sum()) * workload.num_heads * workload.head_dim
    return workload.kv_bytes + 2 * elements * jnp.dtype(workload.dtype).itemsize


def reads(size: int) -> dict[str, Call]:
    """Ways to read `size` contiguous bytes on every core. They differ in how many streams a core follows at once."""
    data = torch.from_numpy(np.ones(size // 4, np.float32))  # NumPy asks for huge pages, which are faster to read
    halves = data.view(2, -1)
    rows = data.view(-1, math.gcd(len(data), 4096))
    vector = torch.ones(rows.shape[1])
    return {"sum": data.sum, "dot": lambda: halves[0] @ halves[1], "matrix by vector": lambda: rows @ vector}


def matrix_products(dtype: str) -> dict[str, Call]:
    """XLA's product of two large squares, in each pair of types in which attention in `dtype` could multiply."""
    pairs = dict.fromkeys([("float32", "float32"), (dtype, "float32"), (dtype, dtype)])
    return {f"{operands} to {result}": _product(operands, result) for operands, result in pairs}


def _product(operands: str, result: str) -> Call:
    square = jnp.asarray(np.random.default_rng(0).standard_normal((_SIDE, _SIDE), np.float32), operands)
    multiply = jax.jit(functools.partial(jnp.matmul, preferred_element_type=result))
    return lambda: multiply(square, square).block_until_ready()
