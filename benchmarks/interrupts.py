"""A run that is stopped from outside still reports what it has measured."""

import signal
import sys


def exit_on_sigterm() -> None:
    """Lets ``finally`` blocks run when ``timeout`` or a job's limit ends the process."""

    def leave(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # timeout signals its child, and then the whole group
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, leave)
