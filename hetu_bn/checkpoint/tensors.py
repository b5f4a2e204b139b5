"""The safetensors format: a JSON header, then the bytes of each array.

The library of that name builds a whole file in memory, and ends the process if that fails. Here the
bytes go straight between the file and the arrays, and a lack of memory is a `MemoryError`.
"""

import json
import math
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from hetu_bn.core.dtypes import Array, DType, as_dtype

METADATA = "__metadata__"
_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_NAMES = {code: name for name, code in _CODES.items()}
_LARGEST_HEADER = 100_000_000  # that other readers take


def bytes_of(array: Array) -> memoryview:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def write(file: BinaryIO, arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """Writes C-contiguous, little-endian arrays. ValueError if the format cannot hold them."""
    # With the widest types first, every array is aligned.
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))
    header: dict[str, Any] = {METADATA: dict(metadata)}
    end = 0
    for name in names:
        if name == METADATA or name.encode(errors="replace").decode() != name:
            raise ValueError(f"safetensors cannot hold a variable named {name!r}")
        array, start, end = arrays[name], end, end + arrays[name].nbytes
        code = _CODES[array.dtype.name]
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER:
        raise ValueError(f"safetensors cannot hold a header of {len(text):,} bytes")
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(bytes_of(arrays[name]))


def read_header(file: BinaryIO) -> tuple[dict[str, str], dict[str, Any]]:
    """The metadata, and what `read_arrays` needs. ValueError if the file is damaged."""
    length = int.from_bytes(file.read(8), "little")
    if length > min(_bytes_left(file), _LARGEST_HEADER):
        raise ValueError("its header is too long")
    try:
        header = json.loads(file.read(length).decode())
        metadata = header.pop(METADATA, {})
        if all(isinstance(value, str) for value in metadata.values()):
            return metadata, header
    except (AttributeError, TypeError, RecursionError):
        pass
    raise ValueError("its header is not that of safetensors")


def read_arrays(file: BinaryIO, header: Mapping[str, Any]) -> dict[str, Array]:
    """The rest of the file. ValueError, before any array is made, if the header does not fit it."""
    forms: dict[str, tuple[list[int], DType]] = {}
    end = 0
    try:
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            shape, dtype = forms[name] = entry["shape"], as_dtype(_NAMES[entry["dtype"]])
            if not isinstance(shape, list) or any(type(n) is not int or n < 0 for n in shape):
                raise ValueError(f"{name!r} has no shape")
            start, end = end, end + math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [start, end]:
                raise ValueError(f"{name!r} is not where its header says")
    except (KeyError, TypeError):
        raise ValueError("its header is not that of safetensors") from None
    if end != (left := _bytes_left(file)):
        raise ValueError(f"it should have {end:,} bytes of arrays, and has {left:,}")
    arrays = {name: np.empty(shape, dtype) for name, (shape, dtype) in forms.items()}
    for array in arrays.values():
        file.readinto(bytes_of(array))  # type: ignore[attr-defined]
    return arrays


def _bytes_left(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size - file.tell()
