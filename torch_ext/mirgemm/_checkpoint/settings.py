"""JSON objects whose values are checked as they are read."""

import json
import os
import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mirgemm._checkpoint.errors import check_not_pointer, fault
from mirgemm._ops import Block

T = TypeVar("T")

_KINDS: dict[type, str] = {
    bool: "true or false",
    dict: "an object",
    int: "a whole number",
    list: "a list",
    str: "a string",
}
_SMALLEST_FLOAT32, _LARGEST_FLOAT32 = 2.0**-126, 3.4e38


@dataclass(frozen=True)
class Settings:
    """An object that knows where it came from. As in the formats, null is the same as absent."""

    values: dict[str, Any]
    file: Path
    prefix: str = ""  # the keys that lead here, as in "quantization_config."

    @classmethod
    def read(cls, file: Path, *, may_be_blank: bool = False) -> "Settings":
        try:
            text = file.read_bytes()
        except OSError as error:
            raise fault(file, f"cannot be read: {error.strerror}") from None
        check_not_pointer(file, text)
        return cls({}, file) if may_be_blank and not text.strip() else cls.parse(text, file)

    @classmethod
    def read_optional(cls, file: Path, *, may_be_blank: bool = False) -> "Settings":
        """Empty if there is no such file. A link that leads nowhere is still an error."""
        return cls.read(file, may_be_blank=may_be_blank) if os.path.lexists(file) else cls({}, file)

    @classmethod
    def parse(cls, text: str | bytes, file: Path, key: str = "") -> "Settings":
        """`key` names the text, where it is only a part of the file."""
        subject = f"{key} is" if key else "is"
        try:
            values = json.loads(text)  # from bytes, this deals with byte-order marks
        except (ValueError, RecursionError) as error:
            raise fault(file, f"{subject} not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise fault(file, f"{subject} not a JSON object")
        return cls(values, file, f"{key}." if key else "")

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def wrong(self, key: str, expected: str) -> RuntimeError:
        found = f"got {reprlib.repr(self.values[key])}" if key in self else "but it is missing"
        return fault(self.file, f"{self.prefix}{key} must be {expected}, {found}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Without a default, the key is required."""
        value = self.values[key] if key in self else default
        if type(value) is not kind:  # isinstance would take true for a number
            raise self.wrong(key, _KINDS[kind])
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, dict), self.file, f"{self.prefix}{key}.")

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        """Ignores case, as the formats' own readers mostly do."""
        value = self.values[key] if key in self else default
        for choice in choices:
            if isinstance(value, str) and value.lower() == choice.lower():
                return choice
        raise self.wrong(key, " or ".join(map(repr, choices)))

    def size(self, key: str) -> int:
        if not _is_size(self.values.get(key)):
            raise self.wrong(key, "a positive whole number")
        return self.get(key, int)

    def block(self, key: str) -> Block:
        match self.values.get(key):
            case [rows, cols] if _is_size(rows) and _is_size(cols):
                return rows, cols
        raise self.wrong(key, "two positive whole numbers")

    def limit(self, key: str) -> float:
        value: Any = self.values.get(key)
        if type(value) not in (int, float) or not _SMALLEST_FLOAT32 <= value <= _LARGEST_FLOAT32:
            raise self.wrong(key, "a positive number that float32 can hold")
        return float(value)


def _is_size(value: object) -> bool:
    return type(value) is int and 0 < value < 2**31
