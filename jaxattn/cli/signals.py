"""Ctrl-C, `kill` and a closed terminal all end a command in the same way: by an exception, so that it can tidy up."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

_STOPPING = [member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_INSISTENT = 3  # signals. Two may be one, since `timeout` and some launchers pass on what the terminal sends too.


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = signal.Signals(number)


def raised() -> contextlib.AbstractContextManager[None]:
    """Within it, a signal raises `Stopped` at once."""

    def stop(number: int, _: object) -> None:
        raise Stopped(number)

    return _handled_by(stop)


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Within it, a signal raises `Stopped` only from the function that this gives, unless the user insists."""
    received: list[int] = []

    def receive(number: int, _: object) -> None:
        received.append(number)
        if len(received) >= _INSISTENT:
            raise Stopped(number)

    def check() -> None:
        if received:
            raise Stopped(received[0])

    with _handled_by(receive):
        yield check


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    """A signal that is ignored, as under `nohup`, stays so. Only the main thread may handle any."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _STOPPING:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
