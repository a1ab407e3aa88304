"""Finding the files of a recording and telling its format."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from . import _dada, _guppi
from ._header import FileError, PathLike
from ._recording import Recording


def open_recording(
    paths: PathLike | Iterable[PathLike], *, allow_cut: bool = False, order: str | None = None
) -> Recording:
    """Open a GUPPI RAW or DADA recording. This reads its headers and none of its samples.

    Args:
        paths: one path, which brings the files numbered after it (`name.0001.raw` after `name.0000.raw`), or the
            stem of such names. A list stands for just the files in it.
        allow_cut: read what is whole of a file that ends early, with a warning, instead of refusing it.
        order: the axes of a DADA file, slowest first, such as `"TFP"`, where its header does not say.

    Raises:
        FileError: for a file that is corrupt, cut short or of a variant that is not supported.
    """
    files = _series(Path(paths)) if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    if not files:
        raise ValueError("paths is empty, but needs at least one file")
    is_guppi = _is_guppi(files[0])
    for path in files[1:]:
        if _is_guppi(path, if_empty=is_guppi if allow_cut else None) != is_guppi:
            raise FileError(path, f"its format differs from that of {files[0].name}")
    if is_guppi and order:
        raise FileError(files[0], "it is GUPPI RAW, whose order of axes is fixed; an order is for DADA files")
    files = [path for path in files if path.stat().st_size]
    return _guppi.open_guppi(files, allow_cut) if is_guppi else _dada.open_dada(files, allow_cut, order)


def _series(path: Path) -> list[Path]:
    if not path.exists() and Path(f"{path}.0000.raw").exists():
        path = Path(f"{path}.0000.raw")
    for pattern in (_guppi.NUMBERED, _dada.NUMBERED):
        if path.is_file() and (first := pattern.fullmatch(path.name)):
            return [path, *_following(path.parent, pattern, first)]
    return [path]


def _following(folder: Path, pattern: re.Pattern[str], first: re.Match[str]) -> list[Path]:
    matches = filter(None, map(pattern.fullmatch, sorted(os.listdir(folder))))
    return [folder / m.string for m in matches if m["stem"] == first["stem"] and m["number"] > first["number"]]


def _is_guppi(path: Path, if_empty: bool | None = None) -> bool:
    if not path.is_file():
        raise FileError(path, "not a regular file" if path.exists() else "no such file")
    with path.open("rb") as file:
        head = file.read(_dada.USUAL_HEADER_BYTES)
    if not head:
        if if_empty is None:
            raise FileError(path, "it is empty")
        return if_empty
    if _guppi.CARD.match(head) and b"\n" not in head[: _guppi.CARD_BYTES]:
        return True
    if _dada.SIGNATURE.search(head):
        return False
    raise FileError(path, "it starts with neither a GUPPI RAW nor a DADA header")
