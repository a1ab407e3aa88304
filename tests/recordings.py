"""Writers of GUPPI RAW and DADA files and a reader of SIGPROC files, after the formats' descriptions alone."""

import struct

import numpy as np


def guppi_blocks(voltages, samples, **keys):
    """The blocks, as bytes, of int8 `(channel, time, pol, antenna, 2)`. A key that is None is left out."""
    channels, length, pols, antennas, _ = voltages.shape
    width, bits, overlap = keys.get("CHAN_BW") or 1.0, keys.get("NBITS") or 8, keys.get("OVERLAP") or 0
    quoted, padded = keys.pop("quoted", False), keys.pop("pad_samples", False)
    blocks = []
    for start in range(0, length - samples + 1, samples - overlap):
        axes = (1, 3, 0, 2, 4) if keys.get("PKTFMT") == "SIMPLE" else (3, 0, 1, 2, 4)
        data = voltages[:, start : start + samples].transpose(axes)
        data = ((data[..., 0] % 16 * 16 + data[..., 1] % 16) if bits == 4 else data).astype(np.uint8).tobytes()
        header = {
            "TELESCOP": "ATA",
            "SRC_NAME": "B0531+21",
            "NANTS": antennas,
            "OBSNCHAN": antennas * channels,
            "NPOL": pols,
            "NBITS": bits,
            "BLOCSIZE": len(data),
            "OBSFREQ": 100.0,
            "OBSBW": width * channels,
            "CHAN_BW": width,
            "TBIN": 1e-6 / abs(width),
            "STT_IMJD": 60488,
            "STT_SMJD": 63147,
            "PKTIDX": start,
        } | keys
        cards = [
            f"{key:8}= '{value!s:8}'" if quoted or isinstance(value, str) else f"{key:8}= {value:>20} / a comment"
            for key, value in header.items()
            if value is not None
        ]
        text = "".join(card.ljust(80) for card in [*cards, "END"]).encode()
        if keys.get("DIRECTIO"):
            text += bytes(-len(text) % 512)
        blocks.append(text + data + bytes(-len(data) % 512 if padded else 0))
    return blocks


def write_guppi(path, voltages, samples, *, lose=(), **keys):
    path.write_bytes(b"".join(b for i, b in enumerate(guppi_blocks(voltages, samples, **keys)) if i not in lose))
    return path


def write_dada(path, samples, axes=(1, 0, 2, 3), **keys):
    """Writes int8 `(channel, time, pol, antenna[,2])` with its first four axes in the order `axes`."""
    channels, _, pols, antennas = samples.shape[:4]
    data = samples.transpose(*axes, *range(4, samples.ndim)).tobytes()
    header = {
        "HDR_VERSION": 1.0,
        "HDR_SIZE": 4096,
        "FILE_SIZE": len(data),
        "UTC_START": "2024-06-27-17:32:27",
        "OBS_OFFSET": 0,
        "FREQ": 100.0,
        "BW": channels,
        "TSAMP": 1.0 if samples.ndim == 5 else 0.5,
        "NBIT": 8,
        "NDIM": samples.ndim - 3,
        "NPOL": pols,
        "NCHAN": channels,
        "NANT": antennas,
    } | keys
    text = "".join(f"{key:14}{value}  # a comment\n" for key, value in header.items() if value is not None)
    path.write_bytes(text.encode().ljust(min(header["HDR_SIZE"], 8192), b"\0") + data)
    return path


def read_filterbank(path):
    """The header and the `(time, channel)` intensities."""
    integers = {"telescope_id", "machine_id", "data_type", "barycentric", "nbeams", "ibeam", "nchans", "nifs", "nbits"}
    with open(path, "rb") as file:

        def number(code):
            return struct.unpack(code, file.read(struct.calcsize(code)))[0]

        def text():
            return file.read(number("<i")).decode()

        assert text() == "HEADER_START"
        header = {
            key: text() if key == "source_name" else number("<i" if key in integers else "<d")
            for key in iter(text, "HEADER_END")
        }
        return header, np.fromfile(file, "<f4").reshape(-1, header["nchans"])
