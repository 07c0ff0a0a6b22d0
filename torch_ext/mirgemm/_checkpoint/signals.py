"""What a request to stop does to a save. Python gives signals to the main thread alone."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

_STOPS = (signal.SIGHUP, signal.SIGTERM, signal.SIGINT)


@contextmanager
def signals_held() -> Iterator[None]:
    """Puts them off until the block ends. A mask would not do: another thread could take them."""
    came: list[int] = []
    try:
        # None stands for a handler that C code set, which could not be put back.
        with _handled([n for n in _STOPS if signal.getsignal(n) is not None], came.append):
            yield
    finally:
        for number in came:
            signal.raise_signal(number)


@contextmanager
def exiting_on_signals(*, resend: bool = False) -> Iterator[None]:
    """Turns those that would end the process at once into SystemExit, so that it can clean up.

    With `resend`, the signal still ends the process when the block is left.
    """
    came: list[int] = []

    def unwind(number: int) -> None:
        came.append(number)
        if len(came) == 1:
            raise SystemExit(128 + number)

    try:
        with _handled([n for n in _STOPS if signal.getsignal(n) == signal.SIG_DFL], unwind):
            yield
    finally:
        if came and resend:
            signal.raise_signal(came[0])


@contextmanager
def _handled(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    previous = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                previous[number] = signal.signal(number, lambda sent, _: handler(sent))
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)
