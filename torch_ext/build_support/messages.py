"""How the build talks to whoever started it."""

import sys


class BuildError(Exception):
    """The build cannot go on. The message says what to change."""


def tell(message: str) -> None:
    print(f"mirgemm: {message}", file=sys.stderr, flush=True)
