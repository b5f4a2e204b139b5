"""Converts data to a node's type, and refuses to change a value by more than a float's rounding."""

from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOAT64, FLOATS, Array, DType, as_numbers, conversion_of

_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
_PLAIN = np.ndarray, np.generic, list, tuple, range, int, float


def cast_exactly(array: Array, dtype: DType, copy: bool = False) -> Array:
    """The array in this type. ValueError, which quotes a value, if one would change.

    A float may round to a narrower float, but not to infinity. An integer may not round at all.
    """
    if array.dtype == dtype:
        return array.astype(dtype, copy=copy)
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        changed = _changed(array, result)
    if changed is not None and changed.any():
        old, new = array[changed][0], result[changed][0]
        raise ValueError(f"{dtype} cannot hold the {array.dtype} value {old}, and would give {new}")
    return result


def cast_constant(value: Any, dtype: DType) -> Array:
    """A copy of a value that is written in a graph. An integer type must hold it exactly."""
    array = as_numbers(value)
    return cast_exactly(array, dtype, copy=True) if dtype.kind in "iu" else array.astype(dtype)


def cast_on_the_host(value: Any, dtype: DType) -> Any:
    """`cast_exactly` for what is given to a node. Any number may stand for a bool, as in NumPy.

    An array on another device comes back as it is: to look at its values, the host would wait.
    """
    if type(value) is np.ndarray and value.dtype == dtype:
        return value
    on_host = isinstance(value, _PLAIN) or getattr(value, "is_cpu", False) is True  # PyTorch's
    return cast_exactly(as_numbers(value), dtype) if on_host and dtype.kind != "b" else value


def _changed(old: Array, new: Array) -> Any:
    """Where the two differ by more than rounding; None if their types rule that out."""
    # NumPy calls the cast from 64-bit integers to float64 safe, which it is not.
    if np.can_cast(old.dtype, new.dtype) and (old.itemsize < 8 or old.dtype in FLOATS):
        return None
    if new.dtype in FLOATS and old.dtype.kind not in "iu":
        infinite = np.isinf(new)
        return infinite & np.isfinite(old) if infinite.any() else None
    if new.dtype in FLOATS:
        exact = 2 ** _SIGNIFICANT_BITS[new.dtype.type.__name__]
        if -exact <= int(old.min(initial=0)) and int(old.max(initial=0)) <= exact:
            return None
    if new.dtype.kind == "b":
        return (old != 0) & (old != 1)
    if old.dtype.kind in "iu" and new.dtype.kind in "iu":
        return old != new
    # A float and an integer. Beyond the integer's range, a cast gives what the processor likes.
    real, whole = (new, old) if new.dtype in FLOATS else (old, new)
    real, limits = real.astype(np.float64), np.iinfo(whole.dtype)
    fits = (real >= limits.min) & (real < float(limits.max + 1))
    return ~fits | (real != whole) | (real.astype(whole.dtype) != whole)


def as_samples(data: Any, dtype: DType) -> Array:
    """Data in memory as an array of real numbers, for `cast_exactly`. ValueError if it is not.

    Where the columns or the items differ in type, NumPy's common type could round their integers.
    They are converted to `dtype` instead, each from its own type.
    """
    if hasattr(data, "iloc") and data.ndim == 2 and len(set(map(str, data.dtypes))) > 1:
        columns = []
        for name, column in data.items():
            try:
                columns.append(cast_exactly(as_samples(column, dtype), dtype))
            except ValueError as error:
                raise ValueError(f"column {name!r}: {error}") from None
        return np.stack(columns, axis=1)
    with conversion_of(data):
        array = np.asarray(data)
    if isinstance(data, list | tuple) and array.dtype == FLOAT64 and (abs(array) >= 2**53).any():
        array = np.array(data, object)
    if array.dtype != object or not all(
        isinstance(x, int | float | np.generic) for x in array.flat
    ):
        return as_numbers(array if array.dtype != object else data)
    items, result = array.reshape(-1), np.empty(array.size, dtype)
    kinds = [type(item) for item in items]
    for kind in set(kinds):
        alike = np.array([each is kind for each in kinds])
        result[alike] = cast_exactly(as_numbers(items[alike].tolist()), dtype)
    return result.reshape(array.shape)
