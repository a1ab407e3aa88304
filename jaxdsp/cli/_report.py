"""What a long run prints: warnings, progress and a summary, all on standard error."""

import contextlib
import sys
import time
import warnings
from collections.abc import Iterator

from .. import io

TERMINAL_SECONDS, LOG_SECONDS = 0.5, 10.0  # Between reports of progress.


class Report:
    """Warnings wait until the work is under way, so that a refusal is the only line.

    Attributes:
        duration: of the recording in seconds, to which the speed is compared.
    """

    def __init__(self, caught: list[warnings.WarningMessage], quiet: bool) -> None:
        self.duration = 0.0
        self._caught, self._quiet, self._terminal = caught, quiet, sys.stderr.isatty()
        self._shown: set[str] = set()
        self._began = self._reported = time.monotonic()
        self._line_open = False

    def progress(self, share: float) -> None:
        self._warn()
        now = time.monotonic()
        if self._quiet or now - self._reported < (TERMINAL_SECONDS if self._terminal else LOG_SECONDS):
            return
        self._reported = now
        self.clear()
        line = f"{share:4.0%}, {self._speed(share)}, {(now - self._began) * (1 / share - 1):.0f} s to go"
        print(line, end="" if self._terminal else "\n", file=sys.stderr, flush=True)
        self._line_open = self._terminal

    def done(self, stream: io.Stream, wrote: str) -> None:
        self._warn()
        self.clear()
        if not self._quiet:
            read = f"{self.duration:.4g} s of recording in {plural(len(stream.recording.paths), 'file')}"
            print(f"Wrote {wrote}, from {read}, at {self._speed(1)}.", file=sys.stderr)

    def clear(self) -> None:
        if self._line_open:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._line_open = False

    def _speed(self, share: float) -> str:
        return f"{share * self.duration / (time.monotonic() - self._began):.3g} times real time"

    def _warn(self) -> None:
        while self._caught:
            message = str(self._caught.pop(0).message)
            if message not in self._shown:
                self._shown.add(message)
                self.clear()
                print(f"jaxdsp: warning: {message}", file=sys.stderr)


@contextlib.contextmanager
def reporting(quiet: bool) -> Iterator[Report]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", io.FileWarning)
        report = Report(caught, quiet)
        try:
            yield report
        finally:
            report.clear()


def plural(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
