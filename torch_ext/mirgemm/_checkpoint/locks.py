"""File locks, by which saves take turns and tell a running save from one that was killed."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # as some network file systems say


@contextmanager
def locked(file: Path, *, wait: bool = True) -> Iterator[bool]:
    """Creates the file, and removes it at the end. The lock ends with its process at the latest.

    Gives whether the lock is held, which is not so on a file system that has none. Without `wait`,
    raises BlockingIOError if another thread or process holds it.
    """
    while True:
        with file.open("ab") as handle:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                is_held = True
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                is_held = False
            try:
                if _is_still_at(file, handle.fileno()):
                    try:
                        yield is_held
                    finally:
                        file.unlink(missing_ok=True)
                    return
            finally:
                if is_held:  # closing is not enough if the process has forked meanwhile
                    fcntl.flock(handle, fcntl.LOCK_UN)


def _is_still_at(file: Path, descriptor: int) -> bool:
    """The last holder may have removed the file while this one waited."""
    with suppress(FileNotFoundError):
        return os.path.samestat(file.stat(), os.fstat(descriptor))
    return False
