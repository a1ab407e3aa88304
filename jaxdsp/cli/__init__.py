"""The `jaxdsp` command. Each subcommand is a module with `add_parser`."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator, Sequence

import jax

from . import beamform, correlate, info


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxdsp", description="Low-precision signal processing with JAX.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (correlate, beamform, info):
        command.add_parser(subparsers)
    args = parser.parse_args(arguments)
    try:
        with _interrupted_by(signal.SIGTERM, signal.SIGHUP):
            args.run(args)
    except KeyboardInterrupt:
        print("jaxdsp: interrupted", file=sys.stderr)
        return 130
    except (ValueError, OSError, ImportError, MemoryError, jax.errors.JaxRuntimeError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        print(f"jaxdsp: {(cause or type(error).__name__).splitlines()[0]}", file=sys.stderr)
        return 1
    return 0


@contextlib.contextmanager
def _interrupted_by(*signals: signal.Signals) -> Iterator[None]:
    """Makes signals that would kill the process act as Ctrl-C does, so that partial output is removed."""
    fatal = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
