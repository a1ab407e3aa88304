"""DADA: one text header of keywords and values, then samples in order of time."""

import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from ._header import FileError, Header, report_cut
from ._observation import DAY, Observation, channel_centres, utc
from ._recording import MAX_CHANNELS, Layout, Recording, Segment

NUMBERED = re.compile(r"(?P<stem>.+)[_.](?P<number>\d{16})\.\d+\.dada")
SIGNATURE = re.compile(rb"^\s*(HDR_SIZE|HDR_VERSION|NBIT)[ \t]+\S", re.MULTILINE)
USUAL_HEADER_BYTES = 4096
MAX_HEADER_BYTES = 2**20
CONSTANT = ("NBIT", "NDIM", "NPOL", "NCHAN", "NANT", "FREQ", "BW", "TSAMP")
# The format leaves the layout of samples to the instrument. These store packets, or another code for numbers.
OWN_LAYOUTS = {"BPSR", "CASPSR", "CPSR2", "GMRT", "KPSR", "MEDUSA", "MKBF", "MKBFRO", "MOPSR", "SKA1", "UWB"}


def open_dada(paths: Sequence[Path], allow_cut: bool, order: str | None) -> Recording:
    headers = sorted(map(_read_header, paths), key=lambda header: header.integer("OBS_OFFSET", 0))
    first = headers[0]
    channels, pols, antennas = (first.integer(key, 1, least=1) for key in ("NCHAN", "NPOL", "NANT"))
    if channels > MAX_CHANNELS:
        raise first.unsupported("NCHAN", f"at most {MAX_CHANNELS}")
    if pols > 2:
        raise first.unsupported("NPOL", "only voltages of 1 or 2 polarisations")
    layout = _layout(first, _order(first, order, {"F": channels, "P": pols, "A": antennas}))
    sample_bytes = channels * pols * antennas * layout.sample_bytes

    segments: list[Segment] = []
    for header in headers:
        header.require_same(first, CONSTANT, f"after {first.path.name}")
        if _epoch(header) != _epoch(first):
            raise header.error(f"its start time differs from that of {first.path.name}: it is another recording")
        start, rest = divmod(header.integer("OBS_OFFSET", 0) - first.integer("OBS_OFFSET", 0), sample_bytes)
        if rest:
            raise header.error(f"OBS_OFFSET falls inside a sample of {sample_bytes} bytes")
        stored = _stored(header, sample_bytes, allow_cut, closes_series=header is headers[-1] is not first)
        repeats = max(0, segments[-1].stop - start) if segments else 0
        if repeats * sample_bytes > header.integer("OBS_OVERLAP", 0):
            raise header.error(f"by its OBS_OFFSET it repeats {repeats} samples of {segments[-1].path.name}")
        if stored > repeats:
            segments.append(
                Segment(header.path, header.integer("HDR_SIZE", USUAL_HEADER_BYTES), start, stored, repeats)
            )
    if not segments:
        raise first.error(f"it holds no whole sample of {sample_bytes} bytes")

    width, sample_time = first.number("BW") * 1e6 / channels, first.positive("TSAMP") * 1e-6
    if abs(width) < 1e-9:
        raise first.error("BW is 0, but needs to be the bandwidth in MHz")
    epoch, elapsed = _epoch(first), first.integer("OBS_OFFSET", 0) // sample_bytes * sample_time
    hours, degrees = first.angle("RA"), first.angle("DEC")
    observation = Observation(
        frequencies=channel_centres(first.number("FREQ") * 1e6, width, channels),
        channel_width=width,
        sample_time=sample_time,
        samples=segments[-1].stop,
        pols=pols,
        antennas=antennas,
        start=None if epoch is None else utc(*epoch, elapsed),
        feed="circular" if first.text("BASIS", "").upper().startswith("CIR") else "linear",
        source=first.text("SOURCE", "unknown"),
        telescope=first.text("TELESCOPE", "unknown"),
        pointing=None if hours is None or degrees is None else (15 * hours, degrees),
    )
    return Recording(observation, layout, tuple(segments), first.values)


def _read_header(path: Path) -> Header:
    with path.open("rb") as file:
        head = file.read(MAX_HEADER_BYTES)
    header = _parse(path, head[:USUAL_HEADER_BYTES])
    size = header.integer("HDR_SIZE", USUAL_HEADER_BYTES, least=1)
    if size > MAX_HEADER_BYTES:
        raise header.unsupported("HDR_SIZE", f"at most {MAX_HEADER_BYTES}")
    if size > len(head):
        raise FileError(path, f"cut short: it ends after {len(head)} of its header's {size} bytes")
    return _parse(path, head[:size])


def _parse(path: Path, head: bytes) -> Header:
    values: dict[str, str] = {}
    for line in head.partition(b"\0")[0].decode("latin-1").splitlines():
        match line.partition("#")[0].strip().split(maxsplit=1):
            case [key, value] if value != "unset":
                values.setdefault(key, value)
    return Header(path, values)


def _layout(header: Header, order: str) -> Layout:
    if header.text("INSTRUMENT", "").upper() in OWN_LAYOUTS:
        raise header.unsupported("INSTRUMENT", "it stores samples in a layout of its own")
    if header.integer("NBIT") != 8:
        raise header.unsupported("NBIT", "only 8")
    if header.integer("NDIM", 1) not in (1, 2):
        raise header.unsupported("NDIM", "only real or complex voltages, 1 or 2")
    if header.text("STATE", "Analytic").upper() not in ("ANALYTIC", "NYQUIST"):
        raise header.unsupported("STATE", "only voltages, Analytic or Nyquist")
    if not header.text("ENCODING", "TWOS").upper().startswith("TWOS"):
        raise header.unsupported("ENCODING", "only two's complement")
    real = header.integer("NDIM", 1) == 1
    return Layout(order, real=real, centred=not real and header.integer("DSB", 1) != 0)


def _order(header: Header, given: str | None, sizes: dict[str, int]) -> str:
    """The order of all four axes. Those of size 1 can go anywhere."""
    long = [axis for axis, size in sizes.items() if size > 1]
    stated = (given or header.text("ORDER", "")).upper()
    if not stated and len(long) > 1:
        cause = "the header has no ORDER, and programs differ: DSPSR reads TFP (time, channel, pol), baseband TPF"
        raise header.error(f"{cause}; give the order with --order (order=), with A for antennas")
    order = stated.replace("S", "A") or "T" + "".join(long)
    order = "".join(axis for axis in order + "P" * ("P" not in order) if sizes.get(axis) != 1)
    if not order.startswith("T") or sorted(order[1:]) != sorted(long):
        needed = "".join(long)
        raise header.error(f"ORDER = {stated!a} is not supported (only T first, then {needed} in any order)")
    return order + "".join(axis for axis in sizes if axis not in long)


def _stored(header: Header, sample_bytes: int, allow_cut: bool, closes_series: bool) -> int:
    """The number of whole samples in a file. The last of a series is as long as the observation left it."""
    total, promised = header.path.stat().st_size, header.integer("FILE_SIZE", 0)
    held = total - header.integer("HDR_SIZE", USUAL_HEADER_BYTES)
    # Some recorders count the header in FILE_SIZE.
    if held < promised != total and not closes_series:
        report_cut(header.path, f"it has {held} of its FILE_SIZE = {promised} bytes", allow_cut)
    elif held % sample_bytes:
        report_cut(header.path, f"its {held} bytes end inside a sample of {sample_bytes} bytes", allow_cut)
    return held // sample_bytes


def _epoch(header: Header) -> tuple[int, float, float] | None:
    """The time at OBS_OFFSET 0: a modified Julian day, and whole and further seconds."""
    if "UTC_START" in header:
        whole, _, fraction = header.text("UTC_START").partition(".")
        try:
            since = datetime.strptime(whole.replace("T", "-"), "%Y-%m-%d-%H:%M:%S") - datetime(1858, 11, 17)
            return since.days, since.seconds, header.number("PICOSECONDS", 0) * 1e-12 or float(f"0.{fraction}")
        except ValueError:
            raise header.unsupported("UTC_START", "only yyyy-mm-dd-hh:mm:ss[.fraction]") from None
    if "MJD_START" in header:
        day, part = divmod(header.number("MJD_START"), 1)
        return int(day), 0, part * DAY
    return None
