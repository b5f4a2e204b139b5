"""IDX, the format of MNIST and its relatives."""

import math
import struct

import numpy as np

from hetu_bn.core import formats
from hetu_bn.core.dtypes import Array
from hetu_bn.core.errors import DataError
from hetu_bn.core.files import PathLike
from hetu_bn.data.streams import bytes_left, head, opened

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: PathLike) -> Array:
    """Reads the array in a plain or gzipped IDX file. A damaged file raises `DataError`."""
    with opened(path) as stream:
        magic = stream.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES:
            found = formats.other_format(head(stream), formats.IDX) or f": it starts with {magic!r}"
            raise DataError(f"{path} is not an IDX file{found}")
        dtype, rank = np.dtype(_TYPES[magic[2]]), magic[3]
        sizes = stream.read(4 * rank)
        if len(sizes) < 4 * rank:
            raise DataError(f"{path} ends inside its header")
        shape = struct.unpack(f">{rank}I", sizes)
        claimed, held = math.prod(shape) * dtype.itemsize, bytes_left(stream, path)
        if claimed != held:
            raise DataError(
                f"{path}: the header claims shape {shape}, or {claimed:,} bytes, "
                f"but {held:,} bytes follow it"
            )
        try:
            array = np.frombuffer(stream.read(held), dtype).reshape(shape)
        except ValueError as error:
            raise DataError(f"{path}: no array can have shape {shape}: {error}") from None
    return array.astype(dtype.newbyteorder("="))
