"""Correlate a recording into visibilities."""

import argparse
from typing import Any

from .. import io
from ..io._header import warn
from . import _options
from ._report import plural, reporting


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("correlate", help="turn a recording into visibilities", description=__doc__)
    _options.add_arguments(parser, output="a .npz file, or a .uvh5 file, which needs --antennas and --site", seconds=1)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    suffix = args.output.suffix.lower()
    if suffix not in (".npz", ".uvh5"):
        raise io.FileError(args.output, "its name needs to end in .npz or .uvh5, which chooses the format")
    with reporting(args.quiet) as report:
        stream = _options.stream(args, report.progress)
        _options.protect_inputs(args, stream, [args.output])
        observation, report.duration = stream.observation, stream.observation.duration
        integrate = _options.integration(args, observation)
        sums = io.correlate_stream(stream, integrate)
        if suffix == ".npz":
            if args.antennas:
                warn(args.antennas, "a .npz file holds the recorded samples' sums, so this table is not used")
            io.write_npz(args.output, sums, observation, integrate=integrate, overwrite=args.overwrite)
        else:
            array = _options.antennas(args, stream, "UVH5"), _options.placed_site(args, stream, "UVH5")
            io.write_uvh5(args.output, sums, observation, *array, integrate=integrate, overwrite=args.overwrite)
        times, channels = plural(observation.window_count(integrate), "integration"), observation.channels
        report.done(stream, f"{args.output}: {times} of {plural(channels, 'channel')}")
