"""GUPPI RAW: blocks of samples, each behind a header of 80-byte FITS cards."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ._header import FileError, Header, report_cut, warn
from ._observation import UNIX_MJD, Observation, channel_centres, utc
from ._recording import MAX_CHANNELS, Layout, Recording, Segment

NUMBERED = re.compile(r"(?P<stem>.+)\.(?P<number>\d{4})\.raw")
CARD = re.compile(rb"[A-Za-z][\w -]{7}=|COMMENT |HISTORY ")
CARD_BYTES = 80
MAX_CARDS = 2560
DIRECT_IO_BYTES = 512
CONSTANT = ("BLOCSIZE", "OBSNCHAN", "NANTS", "NPOL", "NBITS", "OVERLAP", "OBSFREQ", "OBSBW", "TBIN")


class Block(NamedTuple):
    path: Path
    offset: int
    packet: int | None


def open_guppi(paths: Sequence[Path], allow_cut: bool) -> Recording:
    first, blocks = None, []
    for path in paths:
        for header, offset in _scan(path, allow_cut):
            first = first or header
            header.require_same(first, CONSTANT, f"in the block at byte {offset}")
            blocks.append(Block(path, offset, header.integer("PKTIDX") if "PKTIDX" in header else None))
    if first is None:
        raise FileError(paths[0], "it holds no whole block")

    antennas, streams = first.integer("NANTS", 1, least=1), first.integer("OBSNCHAN", least=1)
    if streams % antennas:
        raise first.error(f"OBSNCHAN = {streams} counts the channels of all antennas, but NANTS = {antennas}")
    if streams > MAX_CHANNELS:
        raise first.unsupported("OBSNCHAN", f"at most {MAX_CHANNELS}")
    if first.integer("NPOL") not in (1, 2, 4):
        raise first.unsupported("NPOL", "1 for one polarisation, 2 or 4 for two")
    channels, pols = streams // antennas, min(first.integer("NPOL"), 2)
    width = _channel_width(first, channels)
    sample_time = first.positive("TBIN", 1 / abs(width))
    layout = _layout(first, real=streams == 1 and math.isclose(abs(width) * sample_time, 0.5, rel_tol=1e-3))

    size, sample_bytes = first.integer("BLOCSIZE"), streams * pols * layout.sample_bytes
    if size % sample_bytes:
        cause = f"OBSNCHAN, NPOL and NBITS make samples of {sample_bytes} bytes, which do not fill BLOCSIZE = {size}"
        raise first.error(cause)
    stored, overlap = size // sample_bytes, first.integer("OVERLAP", 0)
    if overlap >= stored:
        raise first.error(f"OVERLAP is {overlap}, but a block has only {stored} samples")
    hop = stored - overlap
    places, step = _places(first, blocks, hop * sample_bytes)
    segments = tuple(
        Segment(block.path, block.offset, place * hop, stored, overlap if place else 0)
        for block, place in zip(blocks, places, strict=True)
    )
    names = ",".join(value for key, value in sorted(first.values.items()) if re.fullmatch(r"ANTNMS\d+", key))
    hours, degrees = first.angle("RA_STR"), first.angle("DEC_STR")
    observation = Observation(
        frequencies=channel_centres(first.number("OBSFREQ") * 1e6, width, channels),
        channel_width=width,
        sample_time=sample_time,
        samples=segments[-1].stop,
        pols=pols,
        antennas=antennas,
        start=_start(first, hop * sample_time / step if step else None),
        feed="circular" if first.text("FD_POLN", "").upper().startswith("CIR") else "linear",
        source=first.text("SRC_NAME", "unknown"),
        telescope=first.text("TELESCOP", "unknown"),
        pointing=None if hours is None or degrees is None else (15 * hours, degrees),
        antenna_names=tuple(name.strip() for name in names.split(",") if name.strip()),
    )
    return Recording(observation, layout, segments, first.values)


def _scan(path: Path, allow_cut: bool) -> Iterator[tuple[Header, int]]:
    """The header of each whole block in a file, and the offset of its samples."""
    end, position = path.stat().st_size, 0
    with path.open("rb") as file:
        while position < end:
            file.seek(position)
            header = _read_header(path, file)
            if header is None:
                return report_cut(path, f"it ends inside the header at byte {position}", allow_cut)
            size, direct = header.integer("BLOCSIZE", least=1), header.integer("DIRECTIO", 0)
            offset = file.tell() + (-(file.tell() - position) % DIRECT_IO_BYTES if direct else 0)
            if offset + size > end:
                cause = f"the block at byte {position} has {max(0, end - offset)} of its BLOCSIZE = {size} bytes"
                return report_cut(path, cause, allow_cut)
            yield header, offset
            position = file.seek(offset + size)
            if direct and not CARD.match(file.read(CARD_BYTES)):  # Some recorders pad the samples too.
                position += -size % DIRECT_IO_BYTES


def _read_header(path: Path, file: BinaryIO) -> Header | None:
    """The header at the file's position, or None if the file ends first."""
    position = file.tell()
    values: dict[str, str] = {}
    for index in range(MAX_CARDS):
        card = file.read(CARD_BYTES)
        if len(card) < CARD_BYTES:
            return None
        if index == 0 and not CARD.match(card):
            raise FileError(path, f"no header at byte {position}; BLOCSIZE or DIRECTIO is wrong, or it is corrupt")
        key, text = card[:8].decode("latin-1").strip(" \0"), card[9:].decode("latin-1").strip(" \0")
        if key == "END":
            return Header(path, values)
        if card[8:9] == b"=":
            value = (text[1:].partition("'") if text.startswith("'") else text.partition("/"))[0].strip()
            if value:
                values[key] = value
        elif key not in ("", "COMMENT", "HISTORY", "CONTINUE", "HIERARCH"):
            break
    raise FileError(path, f"the header at byte {position} has no END card")


def _layout(header: Header, real: bool) -> Layout:
    packets, bits = header.text("PKTFMT", "").upper(), header.integer("NBITS", 8)
    if packets in ("VDIF", "FAST4K"):
        raise header.unsupported("PKTFMT", "only signed voltages")
    if header.text("DATATYPE", "INTEGER").upper() != "INTEGER":
        raise header.unsupported("DATATYPE", "only INTEGER")
    if bits != 8 and (real or bits != 4):
        raise header.unsupported("NBITS", "only 8, or 4 for complex samples")
    return Layout("TAFP" if packets == "SIMPLE" else "AFTP", bits, real, centred=not real)


def _channel_width(header: Header, channels: int) -> float:
    """Hz, from OBSBW or CHAN_BW. Where they disagree, TBIN decides."""
    widths = {key: header.number(key, 0) * 1e6 / share for key, share in (("OBSBW", channels), ("CHAN_BW", 1))}
    widths = {key: width for key, width in widths.items() if abs(width) > 1e-9}
    if not widths:
        raise header.error("the header gives no bandwidth in OBSBW or CHAN_BW")
    fitting = (key for key in widths if math.isclose(abs(widths[key]) * header.number("TBIN", 0), 1, rel_tol=1e-3))
    chosen = next(itertools.chain(fitting, widths))
    for key, width in widths.items():
        if not math.isclose(width, widths[chosen], rel_tol=1e-3):
            cause = f"{key} makes channels of {width:g} Hz, but {chosen} of {widths[chosen]:g} Hz; using {chosen}"
            warn(header.path, cause)
    return widths[chosen]


def _places(first: Header, blocks: list[Block], hop_bytes: int) -> tuple[Sequence[int], float | None]:
    """Each block's place in an unbroken sequence, and the step of PKTIDX from one place to the next, if known."""
    packet_bytes = first.integer("PKTSIZE", 0)
    stated = first.integer("PIPERBLK", 0) or (hop_bytes / packet_bytes if packet_bytes else None)
    packets = [block.packet for block in blocks if block.packet is not None]
    if len(packets) < len(blocks) or len(set(packets)) == 1:
        if len(blocks) > 1:
            warn(first.path, "PKTIDX does not count the blocks, so they are taken to follow each other without gaps")
        return range(len(blocks)), stated

    steps = [later - earlier for earlier, later in itertools.pairwise(packets)]
    step = min((step for step in steps if step > 0), default=1)
    # Recorders leave stale values in PKTSIZE, so a steady step that the blocks show counts for more.
    if stated and stated < step and stated % 1 == step % stated == 0:
        if "PIPERBLK" in first or len(steps) == 1:
            step = int(stated)
        else:
            warn(first.path, f"PKTSIZE makes PKTIDX step by {stated:g}, but no step is below {step}; taking that")
    for block, found in zip(blocks[1:], steps, strict=True):
        if found <= 0 or found % step:
            fault = "repeated or out of order" if found <= 0 else f"not a whole number of blocks of {step}"
            raise FileError(block.path, f"PKTIDX moves by {found} at byte {block.offset}, which is {fault}")
    return [(packet - packets[0]) // step for packet in packets], step


def _start(header: Header, packet_seconds: float | None) -> np.datetime64 | None:
    packets = header.integer("PKTIDX", 0)
    if header.number("SYNCTIME", 0) > 0 and "PIPERBLK" in header:
        day, seconds = UNIX_MJD, [header.number("SYNCTIME")]
    elif "STT_IMJD" in header:
        day, seconds = header.integer("STT_IMJD"), [header.number("STT_SMJD", 0), header.number("STT_OFFS", 0)]
        packets -= header.integer("PKTSTART", 0)
    else:
        return None
    if packets and packet_seconds is None:
        warn(header.path, "with no PIPERBLK or PKTSIZE, PKTIDX gives no time; taking the start of the scan")
    return utc(day, *seconds, packets * (packet_seconds or 0))
