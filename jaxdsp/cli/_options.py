"""The options that `correlate` and `beamform` share, and the objects that they describe."""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .. import io


def add_arguments(parser: argparse.ArgumentParser, *, output: str, seconds: float) -> None:
    add = parser.add_argument
    add("recording", nargs="+", type=Path, help="GUPPI RAW or DADA files; one brings those numbered after it")
    add("-o", "--output", required=True, type=Path, metavar="OUT", help=output)
    add("--overwrite", action="store_true", help="replace output that exists")
    add("-q", "--quiet", action="store_true", help="print only warnings and errors")

    add = parser.add_mutually_exclusive_group().add_argument
    add("--integrate", type=count, metavar="SAMPLES", help="the length of an integration in samples")
    add("--seconds", type=within(1e-12, 1e9), default=seconds, help="or in seconds (default: %(default)g)")

    add = parser.add_argument_group("the array").add_argument
    add("--antennas", type=Path, metavar="CSV", help="a table with the columns east, north and up, in metres")
    add(
        "--site",
        nargs=3,
        type=within(-1e4, 1e4),
        metavar=("LAT", "LON", "HEIGHT"),
        help="the table's origin, in degrees (east is positive) and metres",
    )

    add = parser.add_argument_group("channels").add_argument
    add("--channels", type=_stretch, default=slice(None), metavar="A:B", help="only recorded channels A to B - 1")
    add("--fine-channels", type=count, metavar="N", help="split each channel into N with a polyphase filter bank")
    add("--taps", type=count, default=8, help="of that filter bank (default: %(default)s)")
    add("--devices", type=count, default=1, metavar="N", help="share the channels among N devices")

    add = parser.add_argument_group("reading").add_argument
    add("--only", action="store_true", help="do not go on to files numbered after the one given")
    add("--allow-cut", action="store_true", help="read what is whole of a file that ends early")
    add("--order", metavar="AXES", help="the axes of a DADA file whose header does not say, such as TFP")
    add("--start", type=_utc, metavar="UTC", help="the time of the first sample, such as 2024-06-27T17:32:27.5")


def stream(args: argparse.Namespace, progress: Callable[[float], None]) -> io.Stream:
    paths = args.recording if args.only or len(args.recording) > 1 else args.recording[0]
    recording = io.open_recording(paths, allow_cut=args.allow_cut, order=args.order)
    if args.start is not None:
        recording = replace(recording, observation=replace(recording.observation, start=args.start))
    single = io.Stream(recording, args.channels, args.fine_channels, args.taps, progress=progress)
    if args.devices == 1:
        return single
    devices, channels = jax.local_devices(), recording.observation.select(args.channels).channels
    if args.devices > len(devices) or channels % args.devices:
        raise ValueError(
            f"--devices is {args.devices}, but must divide {channels} channels and be at most {len(devices)}"
        )
    mesh = Mesh(np.array(devices[: args.devices]), "channel")
    return replace(single, sharding=NamedSharding(mesh, PartitionSpec("channel")))


def integration(args: argparse.Namespace, observation: io.Observation) -> int:
    return min(args.integrate or max(1, round(args.seconds / observation.sample_time)), observation.samples)


def placed_site(args: argparse.Namespace, stream: io.Stream, purpose: str) -> io.Site:
    """The site, for a purpose that needs to know where and when the recording was made."""
    if args.site is None:
        raise ValueError(f"{purpose} needs --site LAT LON HEIGHT")
    site = io.Site(*args.site)
    if abs(site.latitude) > 90 or abs(site.longitude) > 360:
        raise ValueError(f"--site has latitude {site.latitude:g} and longitude {site.longitude:g}, which is no place")
    if stream.observation.start is None:
        raise io.FileError(stream.recording.paths[0], f"it has no start time, which {purpose} needs; give --start")
    return site


def antennas(args: argparse.Namespace, stream: io.Stream, purpose: str) -> io.Antennas:
    if args.antennas is not None:
        return io.read_antennas(args.antennas, stream.observation)
    if (number := stream.observation.antennas) > 1:
        raise io.FileError(stream.recording.paths[0], f"it has {number} antennas, so {purpose} needs --antennas CSV")
    return io.Antennas.at(np.zeros((1, 3)))


def protect_inputs(args: argparse.Namespace, stream: io.Stream, outputs: Iterable[Path]) -> None:
    inputs = [path for path in (*stream.recording.paths, *args.recording, args.antennas) if path and path.exists()]
    for output in outputs:
        if output.exists() and any(map(output.samefile, inputs)):
            raise io.FileError(output, "it is an input, which is never replaced")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def within(least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not between {least:g} and {most:g}")
        return float(text)

    return number


def _stretch(text: str) -> slice:
    ends = text.split(":")
    if len(ends) != 2 or not all(end.isdecimal() for end in ends if end):
        raise argparse.ArgumentTypeError(f"{text!r} is not a stretch such as 16:48")
    return slice(*(int(end) if end else None for end in ends))


def _utc(text: str) -> np.datetime64:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        time = datetime.min
    if not 1900 <= time.year < 2200:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 2024-06-27T17:32:27.5")
    return np.datetime64(time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time, "ns")
