"""The `jaxdsp` command. Each subcommand is a module with `add_parser`."""

import argparse
from collections.abc import Sequence

from . import info


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxdsp", description="Low-precision signal processing with JAX.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (info,):
        command.add_parser(subparsers)
    args = parser.parse_args(arguments)
    args.run(args)
    return 0
