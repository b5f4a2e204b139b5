"""Fetching a file whose hash is known, and taking known files out of an archive."""

import hashlib
import http.client
import os
import shutil
import sys
import tarfile
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hetu_bn.core import formats
from hetu_bn.core.errors import DataError, DownloadError
from hetu_bn.core.files import replacing
from hetu_bn.data import streams

MAX_DOWNLOAD = 2**28
TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Source:
    """Where a file is published, and its hash."""

    url: str
    sha256: str

    @property
    def name(self) -> str:
        """The file's name."""
        return self.url.rpartition("/")[2]


def cache_folder() -> Path:
    """Where downloads go if the caller names no folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "hetu_bn"


def fetch(source: Source, folder: Path) -> Path:
    """The file in `folder`, downloaded unless it is there. A bad download leaves nothing."""
    path = folder / source.name
    if path.is_file():
        return path
    try:
        if os.environ.get("HETU_BN_OFFLINE", "0") not in ("", "0"):
            raise OSError("HETU_BN_OFFLINE is set")
        print(f"Downloading {source.url} to {folder}", file=sys.stderr)
        with (
            urllib.request.urlopen(source.url, timeout=TIMEOUT_SECONDS) as response,
            replacing(path) as file,
        ):
            digest = hashlib.sha256()
            for chunk in streams.chunks(response, MAX_DOWNLOAD):
                digest.update(chunk)
                file.write(chunk)
            if response.read(1):
                raise OSError(f"it is larger than the limit of {MAX_DOWNLOAD:,} bytes")
            if digest.hexdigest() != source.sha256:
                raise OSError(f"its SHA-256 is {digest.hexdigest()}, not {source.sha256}")
    except (OSError, http.client.HTTPException) as error:
        raise DownloadError(
            f"{source.name} could not be downloaded: {error}\n"
            f"  Get it from {source.url}\n  and put it at {path.absolute()}"
        ) from error
    return path


def unpack(archive: Path, names: Sequence[str], folder: Path) -> None:
    """Writes these regular files and no others, so the archive has no say in where they go."""
    missing = set(names)
    try:
        with streams.opened(archive) as stream:
            if found := formats.other_format(streams.head(stream), formats.TAR):
                raise DataError(f"it is not a tar archive{found}")
            # Reading to the end first has gzip check its CRC before anything is written.
            size = streams.bytes_left(stream, archive)
            with tarfile.open(fileobj=stream, mode="r:") as tar:
                for member in tar:
                    if not 0 <= member.size <= size:
                        raise tarfile.ReadError(f"{member.name} claims {member.size:,} bytes")
                    name = member.name.removeprefix("./")
                    if name in missing and member.isfile():
                        contents = tar.extractfile(member)
                        assert contents is not None
                        with replacing(folder / name) as file:
                            shutil.copyfileobj(contents, file)
                        missing.remove(name)
    except (tarfile.TarError, DataError) as error:
        raise DataError(f"{archive} is damaged; delete it to download it again: {error}") from None
    if missing:
        raise DataError(f"{archive} has no regular file named {', '.join(sorted(missing))}")
