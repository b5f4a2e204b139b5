"""Element types, and the aliases that the whole package shares."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hetu_bn.core.errors import GraphTypeError

Array = NDArray[Any]
DType = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT64: DType = np.dtype(np.int64)


class _Family:
    """Types, known by name: naming bfloat16's own would import ml_dtypes, which takes a second."""

    def __init__(self, *names: str) -> None:
        self._names = frozenset(names)

    def __contains__(self, dtype: DType) -> bool:
        return dtype.type.__name__ in self._names and dtype.isnative


HALVES = _Family("float16", "bfloat16")
FLOATS = _Family("float16", "bfloat16", "float32", "float64")


def bfloat16() -> DType:
    """The type itself, for which this imports ml_dtypes."""
    dtype: DType = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    return dtype


def is_bfloat16(dtype: DType) -> bool:
    """Whether it is bfloat16, without importing ml_dtypes."""
    return dtype.type.__name__ == "bfloat16"


def is_number(dtype: DType) -> bool:
    """Whether it is a real number's type, or bool."""
    return dtype.kind in "fiub" or is_bfloat16(dtype)


def as_dtype(dtype: Any) -> DType:
    """A user's type or its name as a NumPy type. One that no op takes raises GraphTypeError."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        return bfloat16()
    try:
        result: DType = np.dtype(dtype)
    except TypeError:
        raise GraphTypeError(f"dtype must be a NumPy type, got {dtype!r}") from None
    if result not in FLOATS and result.kind not in "iub":
        raise GraphTypeError(f"dtype must be a float, integer or bool type, got {result}")
    return result


def promote(dtypes: Iterable[DType]) -> DType:
    """The widest float among them. Unlike in NumPy, an integer never widens a float."""
    distinct = set(dtypes)
    if len(distinct) == 1:
        return distinct.pop()
    floats = {dtype for dtype in distinct if dtype in FLOATS}
    if len(floats) > 1:
        return FLOAT64 if FLOAT64 in floats else FLOAT32
    if floats:
        return floats.pop()
    return np.result_type(*distinct) if distinct else FLOAT32


def floating(dtype: DType) -> DType:
    """The type itself if it is a float, and float32 otherwise."""
    return dtype if dtype in FLOATS else FLOAT32


def widened(dtype: DType) -> DType:
    """The type that goes with data of this type for parameters, statistics and sums."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def summed(dtype: DType) -> DType:
    """The type of a sum or a product of many: int64 for every integer type that fits in it."""
    return dtype if dtype in FLOATS or dtype == np.uint64 else INT64


def limits(dtype: DType) -> tuple[int, int]:
    """The lowest and the highest value of an integer type, or of bool."""
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


@contextmanager
def conversion_of(value: object) -> Iterator[None]:
    """Turns whatever another library raises about `value` into a ValueError that quotes it."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        found = f"{type(value).__name__} ({type(error).__name__}: {error})"
        raise ValueError(f"expected an array of numbers, got {found}") from error


def as_numbers(value: object) -> Array:
    """`value` as a host array of real numbers; ValueError if it is anything else."""
    if type(value) is np.ndarray:
        array = value
    else:
        with conversion_of(value):
            array = np.asarray(value)
    if not is_number(array.dtype):
        found = f"{type(value).__name__} with elements of type {array.dtype}"
        raise ValueError(f"expected an array of real numbers, got {found}")
    return array
