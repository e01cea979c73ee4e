"""Threads take turns with a shared cache, and no exception can leave a turn open.

A lock would not do. An interrupt can arrive just after it is acquired, or as `__exit__` is called, before any `try`.
So a turn is a ticket in a queue, which is over once it has been ended, or once its `with` statement has been left.
"""

import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Literal

type TurnKind = Literal["step", "torch"]

_POLL_SECONDS = 0.05  # nothing wakes the thread that waits behind a ticket that was never ended


class _Ticket:
    def __init__(self, kind: TurnKind, witness: object) -> None:
        self.kind, self.thread = kind, threading.get_ident()
        self._witness, self._ended = weakref.ref(witness), False
        self._gate = threading.Lock()
        self._gate.acquire()

    def is_over(self) -> bool:
        return self._ended or self._witness() is None

    def end(self) -> None:
        if not self._ended:
            self._ended = True
            self._gate.release()

    def wait_briefly(self) -> None:
        if self._gate.acquire(timeout=_POLL_SECONDS):
            self._gate.release()


class TurnQueue:
    """First come, first served. `timeout` limits the wait for each `torch` block; a step always ends."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._tickets: list[_Ticket] = []

    def wait(self, ticket: _Ticket) -> None:
        for other in self._tickets.copy():
            if other.thread != ticket.thread or other.is_over():
                continue
            if other.kind == "step":
                raise RuntimeError(f"shared.{ticket.kind}() was called inside fn; use its argument")
            raise RuntimeError(
                f"shared.{ticket.kind}() was called inside a `with shared.torch()` block; leave it first"
            )
        self._tickets.append(ticket)
        tickets = self._tickets.copy()
        for earlier in tickets[: tickets.index(ticket)]:
            self._wait_for(earlier)
        del self._tickets[: self._tickets.index(ticket)]  # only the thread whose turn it is removes any

    def _wait_for(self, earlier: _Ticket) -> None:
        deadline = time.monotonic() + self._timeout
        while not earlier.is_over():
            if earlier.kind == "torch" and time.monotonic() > deadline:
                raise RuntimeError(
                    f"another thread has been inside `with shared.torch()` for {self._timeout} seconds; have it leave "
                    "the block, or give SharedKVCache a longer timeout"
                )
            earlier.wait_briefly()


class _WitnessedExit:
    """An `__exit__` whose lifetime shows whether the `with` statement is still running.

    The statement looks `__exit__` up before it calls `__enter__`, and drops it when it is left, in whatever way.
    Nothing else refers to this callable, whereas a traceback may keep the `Turn` alive indefinitely.
    """

    def __get__(self, turn: "Turn | None", owner: "type[Turn]") -> Callable[..., None]:
        if turn is None:  # as from an ExitStack
            return owner._leave
        leave = functools.partial(turn._leave)
        turn._exit = weakref.ref(leave)
        return leave


class Turn:
    """A context manager that waits for its turn, and gives what `begin()` returns.

    `finish(completed)` runs before the turn passes on. An interrupt can skip it or cut it short, so the next turn's
    `begin` must make up for that.
    """

    def __init__(
        self, queue: TurnQueue, kind: TurnKind, begin: Callable[[], Any], finish: Callable[[bool], None] | None = None
    ) -> None:
        self._queue, self._kind, self._begin, self._finish = queue, kind, begin, finish
        self._exit: Callable[[], object] = lambda: None

    def __enter__(self) -> Any:
        ticket = _Ticket(self._kind, witness=self._exit() or self)
        try:
            self._queue.wait(ticket)
            self._ticket = ticket
            return self._begin()
        except BaseException:
            ticket.end()
            raise

    def _leave(self, error_type: type[BaseException] | None, *error: object) -> None:
        try:
            if self._finish:
                self._finish(error_type is None)
        finally:
            self._ticket.end()

    __exit__ = _WitnessedExit()

    def __call__[**P, T](self, fn: Callable[P, T]) -> Callable[P, T]:
        """As a decorator, it takes a new turn for each call."""

        @functools.wraps(fn)
        def in_turn(*args: P.args, **kwargs: P.kwargs) -> T:
            with Turn(self._queue, self._kind, self._begin, self._finish):
                return fn(*args, **kwargs)

        return in_turn
