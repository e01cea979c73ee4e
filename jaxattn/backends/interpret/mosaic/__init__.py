"""Run a Mosaic kernel on a CPU, inside `jax.jit`, from the same jaxpr that is compiled for a GPU.

Pallas has an interpreter of its own, but it does not see what wgmma reads, treats wgmma as synchronous, hangs on a
deadlock, and compiles each warpgroup anew for every call. This one walks the jaxpr in NumPy, and knows only the
operations that these kernels use. It depends on their private parameters, which `instructions` and `memory` read.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import subjaxprs

from jaxattn.backends.interpret.mosaic.evaluate import run_grid
from jaxattn.backends.interpret.mosaic.memory import Global


def run[R](kernel: Callable[[Any, R], R], operands: Any, results: Any) -> R:
    """`kernel(operands, results)`, for named tuples of arrays. Results that are arrays are updated in place."""
    inputs = {name: x for name, x in operands._asdict().items() if x is not None}
    updated = {name: x for name, x in results._asdict().items() if isinstance(x, jax.Array)}
    outputs = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in results._asdict().items() if x is not None}

    def traced(operands: Any, arrays: list[jax.Array]) -> R:
        return kernel(operands, results._replace(**dict(zip(updated, arrays, strict=True))))

    launch = _find_launch(jax.make_jaxpr(traced)(operands, list(updated.values())).jaxpr)

    def callback(_: Any, written: Any, *read: Any) -> None:
        buffers = [Global(name, np.asarray(x), writable=False) for name, x in zip(inputs, read, strict=False)]
        for name, x in zip(outputs, written, strict=True):
            buffers.append(Global(name, np.asarray(x), writable=True))
            if name not in updated:
                np.asarray(x).fill(np.nan)  # so that a value which is never written shows
        with np.errstate(all="ignore"):
            run_grid(launch, buffers)

    aliases = {len(inputs) + i: list(outputs).index(name) for i, name in enumerate(updated)}
    call = buffer_callback(callback, list(outputs.values()), input_output_aliases=aliases, vmap_method="sequential")
    return results._replace(**dict(zip(outputs, call(*inputs.values(), *updated.values()), strict=True)))


def _find_launch(jaxpr: Any) -> Any:
    """The equation that launches the grid, which lies inside a few others."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "mpmd_map":
            return eqn
    return next(filter(None, map(_find_launch, subjaxprs(jaxpr))), None)
