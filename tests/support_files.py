"""Making data files, whole and damaged."""

import gzip
import random
import struct

import numpy as np

IDX_CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}


def mutations(data, count, seed):
    """Copies with bytes changed, made huge, dropped, repeated or cut off."""
    rng = random.Random(seed)
    for _ in range(count):
        copy = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at, width = rng.randrange(len(copy) + 1), rng.choice([1, 1, 2, 4, 8])
            part = slice(at, at + width)
            changes = [rng.randbytes(width), b"\x7f" * width, bytes(width), b"", copy[part] * 2]
            copy[part] = rng.choice(changes)
        yield bytes(copy[: rng.randrange(len(copy) + 1)] if rng.random() < 0.1 else copy)


def idx_bytes(array, zipped=False):
    array = np.asarray(array)
    code = IDX_CODES[array.dtype.str[1:]]
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    data = header + array.astype(array.dtype.newbyteorder(">")).tobytes()
    return gzip.compress(data, mtime=0) if zipped else data


def python2_pickle(value, protocol=2):
    """As Python 2 and NumPy 1 wrote them: bytes are `str`, and the modules have their old names."""

    def text(data):
        if protocol == 0:
            return b"S" + repr(data)[1:].encode() + b"\n"
        return b"T" + struct.pack("<i", len(data)) + data

    def dump(item):
        if item is None:
            return b"N"
        if isinstance(item, int):
            return b"I%d\n" % item
        if isinstance(item, str | bytes):
            return text(item.encode() if isinstance(item, str) else item)
        if isinstance(item, dict):
            return b"(d" + b"".join(dump(k) + dump(v) + b"s" for k, v in item.items())
        if isinstance(item, tuple | list):
            return b"(" + b"".join(map(dump, item)) + (b"t" if isinstance(item, tuple) else b"l")
        if isinstance(item, np.dtype):
            state = (3, item.str[0], None, None, None, -1, -1, 0)
            return b"cnumpy\ndtype\n" + dump((item.str[1:], 0, 1)) + b"R" + dump(state) + b"b"
        empty = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR"
        return empty + dump((1, item.shape, item.dtype, 0, item.tobytes())) + b"b"

    return (b"\x80\x02" if protocol else b"") + dump(value) + b"."
