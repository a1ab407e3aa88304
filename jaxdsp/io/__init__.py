"""Telescope recordings in, visibilities and beams out."""

from ._antenna_table import read_antennas
from ._antennas import Antennas, Site
from ._filterbank import write_filterbanks
from ._header import FileError, FileWarning
from ._npz import write_npz
from ._observation import Integrations, Observation
from ._open import open_recording
from ._recording import Recording
from ._reduce import beamform_stream, correlate_stream
from ._sky import Equatorial, Horizontal
from ._stream import Chunk, Stream
from ._uvh5 import write_uvh5

__all__ = [
    "Antennas",
    "Chunk",
    "Equatorial",
    "FileError",
    "FileWarning",
    "Horizontal",
    "Integrations",
    "Observation",
    "Recording",
    "Site",
    "Stream",
    "beamform_stream",
    "correlate_stream",
    "open_recording",
    "read_antennas",
    "write_filterbanks",
    "write_npz",
    "write_uvh5",
]
