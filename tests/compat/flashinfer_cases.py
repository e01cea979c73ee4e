"""What the tests of FlashInfer's calls share. They have few shapes, so that little is compiled."""

import math

import jax
import numpy as np

from tests.cases import F16, Case, arrange

HEADS, KV_HEADS, DIM, PAGE = SIZES = 6, 2, 16, 4
MIXED = [(5, 9), (1, 14), (3, 3)]
DECODE = [(1, 9), (1, 14), (1, 3)]


def make_case(lengths, **options):
    sizes = {"heads": HEADS, "kv_heads": KV_HEADS, "dim": DIM, "page": PAGE, "dtype": F16, "num_pages": 40}
    return Case(lengths, **sizes | options)


def pool(case):
    """fp8 has its own dtype here, as in the engines."""
    data = arrange(case.pool[0], case.layout, case.kv_axis)
    return tuple(x.view(case.kv_dtype) for x in data) if case.kv_axis is None else data.view(case.kv_dtype)


def page_lists(case, lengths=None):
    """`indptr`, `indices` and `last_page_len`, for all of each request's keys or for its first `lengths`."""
    lengths = np.array([keys for _, keys in case.lengths] if lengths is None else lengths)
    counts = -(-lengths // case.page)
    indices = np.concatenate([row[:count] for row, count in zip(case.table, counts, strict=True)])
    return np.cumsum([0, *counts]), indices, np.where(lengths > 0, (lengths - 1) % case.page + 1, 0)


def ragged(case):
    """The keys, the values and their offsets."""
    k, v = (np.concatenate([request[i] for request in case.requests]) for i in (1, 2))
    return k, v, np.cumsum([0, *(keys for _, keys in case.lengths)])


def natural(result):
    out, lse = result
    return out, np.asarray(lse) * np.float32(math.log(2))


@jax.jit
def run(wrapper, *arrays, **options):
    return wrapper.run(*arrays, return_lse=True, **options)
