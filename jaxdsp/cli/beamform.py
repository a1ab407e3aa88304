"""Form beams from a recording, and write the total intensity of each as a SIGPROC filterbank file."""

import argparse
from pathlib import Path
from typing import Any

from .. import io
from ..io._header import sexagesimal
from . import _options
from ._report import plural, reporting


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("beamform", help="turn a recording into filterbank files", description=__doc__)
    _options.add_arguments(parser, output="a .fil file; several beams are numbered, as in OUT_000.fil", seconds=1e-4)
    add = parser.add_argument_group("beams, one for each of these").add_argument
    add(
        "--radec",
        dest="directions",
        action="append",
        type=_equatorial,
        metavar="RA,DEC",
        help="track this J2000 position, as hh:mm:ss,dd:mm:ss or in degrees; needs --site",
    )
    add(
        "--azel",
        dest="directions",
        action="append",
        type=_horizontal,
        metavar="AZ,EL",
        help="point at this azimuth (from north through east) and elevation, in degrees",
    )
    parser.add_argument("--dut1", type=_options.within(-1, 1), help="UT1 - UTC in seconds (default: the header's)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    with reporting(args.quiet) as report:
        stream = _options.stream(args, report.progress)
        observation, report.duration = stream.observation, stream.observation.duration
        antennas = _options.antennas(args, stream, "beamforming")
        if not args.directions and observation.antennas > 1:
            raise ValueError("beamforming needs at least one --radec or --azel")
        directions = args.directions or [None]  # One antenna has only the beam that it points.
        tracking = any(isinstance(direction, io.Equatorial) for direction in directions)
        site = _options.placed_site(args, stream, "--radec") if tracking else None
        paths = _numbered(args.output, len(directions))
        _options.protect_inputs(args, stream, paths)

        integrate = _options.integration(args, observation)
        steered = args.directions or [io.Horizontal(0, 90)]
        powers = io.beamform_stream(stream, antennas, steered, integrate, site=site, dut1=args.dut1)
        io.write_filterbanks(paths, powers, observation, directions, integrate=integrate, overwrite=args.overwrite)
        names = f"{paths[0]}" if len(paths) == 1 else f"{paths[0]} to {paths[-1].name}"
        times, channels = plural(observation.window_count(integrate), "integration"), observation.channels
        report.done(stream, f"{names}: {times} of {plural(channels, 'channel')}")


def _numbered(path: Path, beams: int) -> list[Path]:
    if path.suffix.lower() != ".fil":
        raise io.FileError(path, "its name needs to end in .fil")
    return [path] if beams == 1 else [path.with_stem(f"{path.stem}_{beam:03}") for beam in range(beams)]


def _angles(text: str, example: str) -> tuple[float, float]:
    try:
        around, above = map(sexagesimal, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not two angles such as {example}") from None
    if abs(above) > 90:
        raise argparse.ArgumentTypeError(f"the second angle of {text!r} is not between -90 and 90 degrees")
    return around, above


def _horizontal(text: str) -> io.Horizontal:
    return io.Horizontal(*_angles(text, "180,45.5"))


def _equatorial(text: str) -> io.Equatorial:
    around, declination = _angles(text, "05:34:31.9,+22:00:52 or 83.633,22.014")
    degrees = 15 * around if ":" in text.split(",")[0] else around
    if not 0 <= degrees <= 360:
        raise argparse.ArgumentTypeError(f"the right ascension of {text!r} is not within 24 hours, or 360 degrees")
    return io.Equatorial(degrees, declination)
