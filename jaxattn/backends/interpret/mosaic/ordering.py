"""What is ordered before what, in one block.

Every access and arrival is an *event*, with a bit of its own. A thread knows the set of events that are certain to be
over, whatever the timing, and learns more only from a synchronisation. So one run stands for every interleaving.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Self


class KernelFault(RuntimeError):
    """The kernel did something whose result a GPU does not define."""


@dataclasses.dataclass
class Block:
    next_event: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    asynchronous: int = 0  # events that someone must see end before the block exits
    progress: int = 0

    def event(self, *, asynchronous: bool = False) -> int:
        bit = 1 << next(self.next_event)
        if asynchronous:
            self.asynchronous |= bit
        return bit


@dataclasses.dataclass
class Thread:
    """A warpgroup, or a warp of one."""

    block: Block
    name: str
    axes: dict[object, int]
    known: int = 0
    unfenced: int = 0  # its loads and stores, which TMA and wgmma are not ordered after until it fences
    products: list[int] = dataclasses.field(default_factory=list)  # the events of each wgmma in flight, oldest first
    stores: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # each TMA store's read and write
    phases: collections.Counter["Barrier"] = dataclasses.field(default_factory=collections.Counter)

    def knows(self, events: int) -> bool:
        return self.known & events == events

    def act(self) -> int:
        """An event that is over at once."""
        self.known |= (event := self.block.event())
        return event

    def fence(self) -> None:
        self.known, self.unfenced = self.known | self.unfenced, 0

    def await_products(self, leave: int) -> None:
        while len(self.products) > leave:
            self.known |= self.products.pop(0)

    def warp(self, axis: object, index: int) -> Self:
        name, axes = f"{self.name}, warp {index}", self.axes | {axis: index}
        return type(self)(self.block, name, axes, self.known, phases=self.phases.copy())


@dataclasses.dataclass(eq=False)
class Barrier:
    """An mbarrier. It remembers only the parity of its phase, so nobody may run a whole phase ahead of another."""

    num_arrivals: int
    phase: int = 0
    arrivals: int = 0
    gathered: int = 0  # what the arrivals of this phase know
    released: int = 0  # and those of the last
    arrived: int = 0  # the arrivals themselves: of this phase,
    arrived_before: int = 0  # and of the last
    waits: int = 0

    def arrive(self, thread: Thread, transfer: int = 0) -> None:
        if not thread.knows(self.arrived_before):
            raise KernelFault("an arrival on a barrier may be counted in the phase before its own")
        self.arrived |= thread.act()
        self.gathered |= thread.known | transfer
        self.arrivals += 1
        thread.block.progress += 1
        if self.arrivals == self.num_arrivals:
            if self.waits & ~self.gathered:
                raise KernelFault("a barrier may complete again before a thread has seen its last phase")
            self.released, self.arrived_before = self.gathered, self.arrived
            self.phase, self.arrivals, self.gathered, self.arrived = self.phase + 1, 0, 0, 0

    def try_wait(self, thread: Thread) -> bool:
        behind = self.phase - thread.phases[self]
        if behind > 1:
            raise KernelFault("a thread has missed a phase of a barrier")
        if behind:
            thread.phases[self] += 1
            thread.known |= self.released
            self.waits |= thread.act()
        return bool(behind)
