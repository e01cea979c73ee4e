"""Send a real signal at each line that a call runs, in turn."""

import contextlib
import itertools
import os
import signal
import sys
from pathlib import Path

from jaxattn import bridge

# The bridge, the tests' own `with` statements, and what could stand between the two.
OURS = (os.path.dirname(bridge.__file__), str(Path(__file__).parent), contextlib.__file__, "weakref", "_weakrefset")


def is_ours(filename):
    return filename.startswith(OURS) or Path(filename).stem in OURS


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def signal_at(index, action, number, where, kinds):
    """Whether `action` reached an `index`-th event, and what it then raised."""
    events, sent = itertools.count(), []

    def trace(frame, event, _):
        if not where(frame.f_code.co_filename):
            return None
        if event in kinds and next(events) == index:
            sent.append(f"{event} at {frame.f_code.co_filename}:{frame.f_lineno}")
            signal.raise_signal(number)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except BaseException as error:
        return sent, error
    finally:
        sys.settrace(previous)
    return sent, None


def interrupted_everywhere(
    action, number=signal.SIGINT, expected=KeyboardInterrupt, where=is_ours, kinds=("call", "line", "return")
):
    """Yields after each interrupted `action()`, with the exception and its traceback still alive, as at a prompt."""
    handlers = [signal.getsignal(each) for each in signal.valid_signals()]
    for index in itertools.count():
        sent, error = signal_at(index, action, number, where, kinds)
        if not sent:
            assert error is None and index > 20
            return
        assert isinstance(error, expected), f"the signal on the {sent[0]} gave {error!r}"
        assert [signal.getsignal(each) for each in signal.valid_signals()] == handlers, sent[0]
        yield sent[0]
