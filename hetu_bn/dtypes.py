"""Element types, and the aliases that the whole package shares."""

from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hetu_bn.errors import GraphTypeError

Array = NDArray[Any]
DType = np.dtype[Any]

FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
HALVES = (FLOAT16, BFLOAT16)
FLOATS = (FLOAT32, FLOAT64, *HALVES)


def is_number(dtype: DType) -> bool:
    return dtype.kind in "fiub" or dtype == BFLOAT16


def as_dtype(dtype: Any) -> DType:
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
    floats = distinct.intersection(FLOATS)
    if len(floats) > 1:
        return FLOAT64 if FLOAT64 in floats else FLOAT32
    if floats:
        return floats.pop()
    return np.result_type(*distinct) if distinct else FLOAT32


def floating(dtype: DType) -> DType:
    return dtype if dtype in FLOATS else FLOAT32


def widened(dtype: DType) -> DType:
    """The type that goes with data of this type for parameters, statistics and sums."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def as_numbers(value: object) -> Array:
    """`value` as a host array of real numbers; ValueError if it is anything else."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"expected an array of numbers, got {type(value).__name__}") from error
    if not is_number(array.dtype):
        found = f"{type(value).__name__} with elements of type {array.dtype}"
        raise ValueError(f"expected an array of real numbers, got {found}")
    return array
