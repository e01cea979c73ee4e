"""Walk a kernel's jaxpr. Each thread is a generator, which yields while it waits at a barrier."""

import functools
import operator
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from jaxattn.backends.interpret.mosaic.arithmetic import ARITHMETIC
from jaxattn.backends.interpret.mosaic.instructions import INSTRUCTIONS, find_barrier
from jaxattn.backends.interpret.mosaic.memory import Accumulator, Global, SharedBuffer
from jaxattn.backends.interpret.mosaic.ordering import Barrier, Block, KernelFault, Thread

type _Running = Generator[None, None, list[Any]]


def run_grid(launch: Any, buffers: list[Global]) -> None:
    """Blocks share nothing but global memory, so they run one after another."""
    (mesh,), (jaxpr,) = launch.params["meshes"], launch.params["jaxprs"]
    (scope,), by_variable = jaxpr.eqns, dict(zip(jaxpr.invars, buffers, strict=True))
    body, arguments = scope.params["jaxpr"], [by_variable[variable] for variable in scope.invars]
    for index in range(*mesh.grid):
        block, shared = Block(), _allocate(len(arguments), **scope.params)
        threads = [
            Thread(block, f"warpgroup {i}", {mesh.grid_names[0]: index, mesh.thread_name: i})
            for i in range(mesh.num_threads)
        ]
        seen = None
        for _ in _together([evaluate(thread, body, [*arguments, *shared]) for thread in threads]):
            if block.progress == seen:
                raise KernelFault("deadlock: every thread that is left waits at a barrier")
            seen = block.progress
        if block.asynchronous & ~functools.reduce(operator.or_, (thread.known for thread in threads)):
            raise KernelFault("the block may exit with a TMA or a wgmma in flight")


def evaluate(thread: Thread, jaxpr: Any, arguments: Sequence[Any]) -> _Running:
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip(_inputs(jaxpr), arguments, strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.aval.dtype.type(v.val) if hasattr(v, "val") else values[v] for v in variables]

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name.removesuffix("_p"), read(eqn.invars)
        if name in ARITHMETIC:
            results = [ARITHMETIC[name](*operands, **eqn.params)]
        elif name in INSTRUCTIONS:
            results = [INSTRUCTIONS[name](thread, *operands, **eqn.params)]
        elif name in _CONTROL:
            results = yield from _CONTROL[name](thread, *operands, **eqn.params)
        else:
            raise NotImplementedError(f"the interpreter does not know the operation {name}")
        values.update(zip(eqn.outvars, results, strict=False))
    return read(jaxpr.outvars)


def _inputs(jaxpr: Any) -> list[Any]:
    return list(dict.fromkeys([*jaxpr.constvars, *jaxpr.invars]))


def _together(running: list[_Running]) -> Generator[None]:
    """Run each until it waits, and yield after every round."""
    while running := [thread for thread in running if next(thread, True) is None]:
        yield


def _allocate(num_arguments: int, *, jaxpr: Any, ref_transforms: Any = None, **_: Any) -> list[Any]:
    avals = [variable.aval for variable in _inputs(jaxpr)[num_arguments:]]
    refs: list[Any] = []
    for aval, transforms in zip(avals, ref_transforms or [()] * len(avals), strict=True):
        if hasattr(aval.dtype, "num_arrivals"):
            refs.append([Barrier(aval.dtype.num_arrivals) for _ in range(*aval.shape)])
        elif aval.memory_space.name == "REGS":
            refs.append(Accumulator(np.zeros(aval.shape, aval.dtype)))
        else:
            refs.append(SharedBuffer(aval.shape, aval.dtype, transforms))
    return refs


def _wait(thread: Thread, barriers: list[Barrier], *leaves: Any, transforms_treedef: Any) -> _Running:
    barrier = find_barrier(barriers, transforms_treedef.unflatten(leaves))
    while not barrier.try_wait(thread):
        yield
    return []


def _while(thread: Thread, *operands: Any, cond_nconsts: int, body_nconsts: int, **params: Any) -> _Running:
    split = cond_nconsts + body_nconsts
    tested, constants, carry = operands[:cond_nconsts], operands[cond_nconsts:split], list(operands[split:])
    while (yield from evaluate(thread, params["cond_jaxpr"], [*tested, *carry]))[0]:
        carry = yield from evaluate(thread, params["body_jaxpr"], [*constants, *carry])
    return carry


def _scan(thread: Thread, *operands: Any, jaxpr: Any, length: int, **_: Any) -> _Running:
    """A loop with fixed bounds, which has no arrays to scan over."""
    split = len(operands) - len(jaxpr.out_avals)
    carry = list(operands[split:])
    for _step in range(length):
        carry = yield from evaluate(thread, jaxpr, [*operands[:split], *carry])
    return carry


def _scoped(thread: Thread, *operands: Any, **params: Any) -> _Running:
    return evaluate(thread, params["jaxpr"], [*operands, *_allocate(len(operands), **params)])


def _warps(thread: Thread, *operands: Any, meshes: Any, jaxprs: Any, **_: Any) -> _Running:
    warps = [thread.warp(meshes[0].axis_name, index) for index in range(4)]
    yield from _together([evaluate(warp, jaxprs[0], operands) for warp in warps])
    thread.known = functools.reduce(operator.or_, (warp.known for warp in warps))
    return []


_CONTROL: dict[str, Callable[..., _Running]] = {
    "barrier_wait": _wait,
    "jit": lambda thread, *operands, jaxpr, **_: evaluate(thread, jaxpr, operands),
    "cond": lambda thread, index, *operands, branches: evaluate(thread, branches[int(index)], operands),
    "while": _while,
    "scan": _scan,
    "run_scoped": _scoped,
    "mpmd_map": _warps,
}
