"""Output files that appear whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from ._header import FileError, PathLike


@contextlib.contextmanager
def whole_files(paths: Sequence[PathLike], *, overwrite: bool, size: int) -> Iterator[list[Path]]:
    """Temporary names to write under, which become `paths` if the block ends well. `size` is of all, in bytes."""
    named = [Path(path) for path in paths]
    for path in named:
        _check(path, overwrite, size)
    targets = [path.resolve() for path in named]  # A link stays, and its target is replaced.
    partial = [target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial") for target in targets]
    try:
        yield partial
        for path, temporary in zip(named, partial, strict=True):
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            _check(path, overwrite, 0)  # Another program may have taken the name meanwhile.
        for temporary, target in zip(partial, targets, strict=True):
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
    except OSError as error:
        if error.filename is None or Path(error.filename) in partial:
            raise FileError(named[0], error.strerror or str(error)) from error
        raise
    finally:
        for temporary in partial:
            with contextlib.suppress(OSError):
                temporary.unlink()


def _check(path: Path, overwrite: bool, size: int) -> None:
    if path.exists() and not path.is_file():
        raise FileError(path, "it exists and is not a regular file")
    if path.exists() and not overwrite:
        raise FileError(path, "it exists; --overwrite (overwrite=True) replaces it")
    folder = path.resolve().parent
    if not folder.is_dir():
        raise FileError(path, "its folder does not exist")
    if size > (free := shutil.disk_usage(folder).free):
        cause = f"the output needs {size / 1e9:.3g} GB, and the disk has {free / 1e9:.3g} GB free; integrate for longer"
        raise FileError(path, cause)
