"""Checked access to the keywords of a recording's header."""

import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path

type PathLike = str | os.PathLike[str]


class FileError(ValueError):
    """A file that cannot be read or written as asked. The message is one line: the file, then the cause."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class FileWarning(UserWarning):
    """Something odd in a file that was read nevertheless."""


def warn(path: Path, cause: str) -> None:
    warnings.warn(f"{path}: {cause}", FileWarning, stacklevel=2)


def report_cut(path: Path, cause: str, allowed: bool) -> None:
    """Refuse a file that ends early or, if that is allowed, warn of it."""
    if not allowed:
        raise FileError(path, f"cut short: {cause}; --allow-cut (allow_cut=True) reads what is whole")
    warn(path, f"cut short: {cause}; reading what is whole")


@dataclass(frozen=True)
class Header:
    """Keywords and their values as text. A getter with no default refuses a header that lacks the keyword."""

    path: Path
    values: dict[str, str]

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def error(self, cause: str) -> FileError:
        return FileError(self.path, cause)

    def unsupported(self, key: str, supported: str) -> FileError:
        return self.error(f"{key} = {self.values[key]!a} is not supported ({supported})")

    def text(self, key: str, default: str | None = None) -> str:
        value = self.values.get(key, default)
        if value is None:
            raise self.error(f"the header has no {key}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if key not in self and default is not None:
            return default
        text = self.text(key)
        try:
            value = float(text.upper().replace("D", "E"))  # FITS allows Fortran's exponent.
        except ValueError:
            value = math.nan
        if not abs(value) < 1e30:
            raise self.error(f"{key} is {text!a}, but needs to be a finite number")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.number(key, default)
        if value < 1e-30:
            raise self.error(f"{key} is {value:g}, but needs to be positive")
        return value

    def integer(self, key: str, default: int | None = None, *, least: int = 0) -> int:
        value = self.number(key, default)
        if value != int(value) or value < least:
            raise self.error(f"{key} is {self.text(key)!a}, but needs to be a whole number of at least {least}")
        return int(self.text(key)) if self.text(key, "").isdecimal() else int(value)

    def angle(self, key: str) -> float | None:
        """A value written as `dd:mm:ss.s` or as a decimal, or None: recorders fill these in carelessly."""
        try:
            return sexagesimal(self.text(key, ""))
        except ValueError:
            return None

    def require_same(self, first: "Header", keys: tuple[str, ...], where: str) -> None:
        for key in keys:
            here, there = self.values.get(key), first.values.get(key)
            if here is not None and here != there and (there is None or self.number(key) != first.number(key)):
                raise self.error(f"{key} changes from {there!a} to {here!a} {where}")


def sexagesimal(text: str) -> float:
    """`dd:mm:ss.s`, `dd:mm` or `dd.d` as a number."""
    whole, *parts = map(float, text.split(":"))
    if not abs(whole) <= 360 or len(parts) > 2 or not all(0 <= part <= 60 for part in parts):
        raise ValueError(f"{text!r} is no angle")
    return math.copysign(abs(whole) + sum(part / 60**place for place, part in enumerate(parts, 1)), whole)
