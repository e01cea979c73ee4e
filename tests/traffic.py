"""Counts of what the interpreted kernels ask of a GPU."""

import collections
import contextlib
from unittest import mock

from benchmarks.workloads import with_wide_table
from jaxattn.backends.interpret import triton
from jaxattn.backends.interpret.mosaic import instructions
from jaxattn.backends.interpret.mosaic.memory import Global


@contextlib.contextmanager
def count_traffic():
    """Totals for the kernels that finish inside the block.

    Bytes are listed by `("load" | "store", argument name)`, and flops as `("multiply", "dot" | "wgmma")`.
    """
    traffic = collections.Counter()
    resolve, read, write, multiply = triton._Memory._resolve, Global.read, Global.write, instructions._multiply
    dot = triton._dot

    def counted_resolve(memory, access, pointers, mask):
        name, values, index, mask = resolve(memory, access, pointers, mask)
        traffic[access, name] += index.size * values.itemsize
        return name, values, index, mask

    def counted_dot(a, b, *rest):
        traffic["multiply", "dot"] += 2 * a.data.size * b.data.shape[-1]
        return dot(a, b, *rest)

    def counted_read(buffer, where):
        values = read(buffer, where)
        traffic["load", buffer.name] += values.nbytes
        return values

    def counted_write(buffer, where, values):
        write(buffer, where, values)
        traffic["store", buffer.name] += values.nbytes

    def counted_multiply(a, b):
        traffic["multiply", "wgmma"] += 2 * a.size * b.shape[1]
        return multiply(a, b)

    with (
        mock.patch.object(triton._Memory, "_resolve", counted_resolve),
        mock.patch.object(triton, "_dot", counted_dot),
        mock.patch.multiple(Global, read=counted_read, write=counted_write),
        mock.patch.object(instructions, "_multiply", counted_multiply),
    ):
        yield traffic


def traffic_of(workload, backend):
    """Of one attention call, whose block table is far wider than it needs."""
    arguments = with_wide_table(workload, max_pages=max(1000, 2 * int(workload.page_counts.max())))
    with count_traffic() as traffic:
        workload.attend(*arguments, backend=backend).block_until_ready()
    return traffic


def total(traffic, kind):
    """Of all the loads, stores or products."""
    return sum(count for (each, _), count in traffic.items() if each == kind)
