"""Pickles of arrays and plain containers, read without importing or calling what they name."""

import io
import math
import pickle
import re
import struct
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import numpy as np

from hetu_bn.core import formats
from hetu_bn.core.dtypes import Array, DType
from hetu_bn.core.errors import DataError
from hetu_bn.core.files import PathLike
from hetu_bn.data.streams import bytes_left, head, opened


class _ElementType:
    """Stands in for a dtype, whose own `__setstate__` would let a file pass bytes as pointers."""

    def __init__(self, code: str, align: object = False, copy: object = True) -> None:
        if not re.fullmatch(r"[biufcSU]\d{1,6}", code):
            raise ValueError(f"arrays of type {code!r} are not allowed, only numbers and text")
        self.dtype: DType = np.dtype(code)


def _raw(data: object) -> bytes | bytearray:
    if isinstance(data, str):  # Python 2's bytes
        return data.encode("latin1")
    if not isinstance(data, bytes | bytearray):
        raise ValueError(f"expected bytes, got {type(data).__name__}")
    return data


def _view(data: object, element: _ElementType, shape: Any, order: Any, axes: Any = None) -> Array:
    raw = _raw(data)
    if not isinstance(element, _ElementType) or not all(type(size) is int for size in shape):
        raise ValueError("an array has no valid type or shape")
    if math.prod(shape) * element.dtype.itemsize != len(raw):
        raise ValueError(f"an array claims shape {shape} but holds {len(raw):,} bytes")
    flat = np.frombuffer(raw, element.dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _refuse_bare_array(*arguments: object) -> NoReturn:
    raise ValueError("an array comes without its data")


# What each name that a file may use stands for. None of them allocates from a stated size.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": _refuse_bare_array,
    "numpy.dtype": _ElementType,
    "numpy.core.multiarray._reconstruct": lambda *ignored: np.empty(0),
    "numpy.core.multiarray.scalar": lambda element, data: _view(data, element, (), "C")[()],
    "numpy.core.numeric._frombuffer": lambda *parts: _view(*parts).copy("K"),
    "_codecs.encode": lambda text, encoding: _raw(text),
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"", encoding=None: bytearray(_raw(data)),
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "collections.OrderedDict": dict,
}


def _refuse_object(unpickler: object) -> NoReturn:
    raise ValueError("it holds an object that is neither an array nor a plain container")


class _Unpickler(pickle._Unpickler):
    """The one written in Python: the C one allocates whatever size a file states."""

    stack: list[Any]
    read: Callable[[int], bytes]

    def find_class(self, module: str, name: str) -> Any:
        known = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if f"{known}.{name}" not in _STAND_INS:
            raise ValueError(f"it asks for {module}.{name}; only arrays and plain containers load")
        return _STAND_INS[f"{known}.{name}"]

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, _ElementType):
            target.dtype = target.dtype.newbyteorder(state[1])
        elif isinstance(target, np.ndarray):
            shape, element, fortran, data = state[-4:]
            raw = bytes(_raw(data))
            checked = _view(raw, element, shape, "C")
            # Any, because NumPy's stubs ask for a numpy.bool, which NumPy refuses.
            vetted: Any = 1, checked.shape, checked.dtype, bool(fortran), raw
            target.__setstate__(vetted)
        else:
            _refuse_object(self)

    def _bytearray(self) -> None:
        (size,) = struct.unpack("<Q", self.read(8))
        self.stack.append(bytearray(self.read(size)))

    dispatch: ClassVar[Any] = {
        **pickle._Unpickler.dispatch,
        **dict.fromkeys(
            pickle.INST + pickle.OBJ + pickle.NEWOBJ + pickle.NEWOBJ_EX, _refuse_object
        ),
        # These take objects from a cache that the whole process shares, without find_class.
        **dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _refuse_object),
        pickle.BUILD[0]: _build,
        pickle.BYTEARRAY8[0]: _bytearray,
    }


def read_pickle(path: PathLike) -> Any:
    """Reads a plain or gzipped pickle from Python 2 or 3, without running any code from it.

    Only numbers, text, bytes, plain containers and NumPy arrays load; anything else raises
    `DataError`. Python 2's `str` becomes text.
    """
    with opened(path) as stream:
        # Ask first, since some other formats start like a whole pickle. Protocol 0 is text.
        if found := formats.other_format(first := head(stream), formats.PICKLE, formats.TEXT):
            raise DataError(f"{path} is not a pickle{found}")
        # From memory, a read gives what there is; from a file, it allocates what was asked for.
        contents = io.BytesIO(stream.read(bytes_left(stream, path)))
    try:
        return _Unpickler(contents, encoding="latin1").load()
    except MemoryError:
        raise
    except EOFError:
        problem = "is truncated: it ends before its pickle does"
    except KeyError:
        problem = "is not a pickle, or is damaged"
    except Exception as error:  # A damaged pickle can raise nearly anything.
        problem = f"cannot be read as a pickle: {error}"
    raise DataError(f"{path} {problem}{formats.other_format(first, formats.PICKLE)}")
