"""Lets a command that is told to stop tidy up first."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_STOPPING = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class _Stop(BaseException):
    """Unwinds the stack, past any `except Exception`."""


def unwinding() -> contextlib.AbstractContextManager[None]:
    """A signal leaves the block as an exception would, and then ends the process."""
    return _caught(interrupt=True)


def deferred() -> contextlib.AbstractContextManager[None]:
    """A signal takes effect when the block has finished."""
    return _caught(interrupt=False)


@contextlib.contextmanager
def _caught(interrupt: bool) -> Iterator[None]:
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        received.append(number)
        if interrupt and len(received) == 1:
            raise _Stop

    is_main = threading.current_thread() is threading.main_thread()
    heeded = [n for n in _STOPPING if is_main and signal.getsignal(n) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, handle) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:
            if interrupt:  # a KeyboardInterrupt would become status 1, which means "outputs differ"
                signal.signal(received[0], signal.SIG_DFL)
            signal.raise_signal(received[0])
