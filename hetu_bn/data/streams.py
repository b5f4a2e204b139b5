"""Reading plain or gzipped files without trusting any size that they state."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from hetu_bn.core import formats
from hetu_bn.core.errors import DataError
from hetu_bn.core.files import PathLike

MAX_BYTES = 2**32  # of one file, once unpacked
CHUNK = 2**20


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[io.BufferedIOBase]:
    """The file's contents. Its first bytes, not its name, say whether it is gzipped."""
    with open(Path(path).expanduser(), "rb") as file:
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DataError(f"{path} is a damaged or truncated gzip file: {error}") from None


def head(stream: io.BufferedIOBase) -> bytes:
    """The first bytes, which tell the format. The stream is at its start afterwards."""
    stream.seek(0)
    first = stream.read(formats.HEAD)
    stream.seek(0)
    return first


def chunks(stream: io.BufferedIOBase, most: int) -> Iterator[bytes]:
    """Up to `most` bytes, in pieces."""
    while chunk := stream.read(min(CHUNK, most)):
        most -= len(chunk)
        yield chunk


def bytes_left(stream: io.BufferedIOBase, path: PathLike) -> int:
    """Counts without keeping anything, and goes back to where it was."""
    start = stream.tell()
    if isinstance(stream, gzip.GzipFile):
        count = sum(map(len, chunks(stream, MAX_BYTES + 1)))
    else:
        count = stream.seek(0, io.SEEK_END) - start
    if count > MAX_BYTES:
        raise DataError(f"{path} holds more than the limit of {MAX_BYTES:,} bytes")
    stream.seek(start)
    return count
