"""Writing a file so that it appears whole or not at all."""

import contextlib
import os
import platform
import secrets
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block has ended and it is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    partial = path.with_name(f"{_partial_prefix()}{os.getpid()}-{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    # Makes the new name survive a power cut. Not every system can sync a directory.
    with contextlib.suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _partial_prefix() -> str:
    """Names the machine: in a shared folder, another one's process numbers mean nothing here."""
    return f".hetu_bn-{zlib.crc32(os.fsencode(platform.node())):08x}-"


def _remove_abandoned(folder: Path) -> None:
    """Deletes the partial files of processes that were killed while writing."""
    if os.name != "posix":  # Elsewhere, signal 0 is more than a question.
        return
    for partial in folder.glob(f"{_partial_prefix()}*-*.partial"):
        with contextlib.suppress(OSError, ValueError, OverflowError):
            try:
                os.kill(int(partial.name.split("-")[2]), 0)
            except ProcessLookupError:
                partial.unlink()
