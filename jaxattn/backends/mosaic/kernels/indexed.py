"""Gather and scatter one value per query row, which Pallas cannot express. This file adapts to Mosaic's registers."""

from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref, vector

from jaxattn.backends.mosaic.kernels.spec import Ref

# Older versions do not ask how a reference is used.
_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def gather(ref: Ref, index: jax.Array, layout: Any) -> jax.Array:
    """`ref[index]`, for indices in range."""
    result = plgpu.ShapeDtypeStruct(index.shape, ref.dtype, layout)
    return plgpu.inline_mgpu(arg_types=(_READ_ONLY, layout), return_type=result)(emit_gather)(ref, index)


def scatter(ref: Ref, index: jax.Array, values: jax.Array, layout: Any) -> None:
    """`ref[index] = values`, except where the index is negative."""
    plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))(emit_scatter)(ref, index, values)


def emit_gather(_: Any, ref: ir.Value, index: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
    element = ir.MemRefType(ref.type).element_type
    registers = np.empty_like(index.registers)
    for place, register in np.ndenumerate(index.registers):
        values = [memref.load(ref, [arith.index_cast(ir.IndexType.get(), at)]) for at in _elements(register)]
        registers[place] = vector.from_elements(ir.VectorType.get((len(values),), element), values)
    return mgpu.FragmentedArray(
        _registers=registers, _layout=index.layout, _is_signed=isinstance(element, ir.IntegerType) or None
    )


def emit_scatter(_: Any, ref: ir.Value, index: mgpu.FragmentedArray, values: mgpu.FragmentedArray) -> None:
    """Every thread that holds a row stores it, and they all hold the same bits."""
    for indices, register in zip(index.registers.flat, values.registers.flat, strict=True):
        for at, value in zip(_elements(indices), _elements(register), strict=True):
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, at, mgpu.c(0, at.type))):
                memref.store(value, ref, [arith.index_cast(ir.IndexType.get(), at)])


def _elements(register: ir.Value) -> list[ir.Value]:
    (count,) = ir.VectorType(register.type).shape
    return [vector.extract(register, [], ir.DenseI64ArrayAttr.get([i])) for i in range(count)]
