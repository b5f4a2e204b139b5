"""What every binding takes and gives: arrays in, a bound call out."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Call = Callable[[], object]


class Address(int):
    """A place in an array, which remembers the array that owns the memory."""

    owner: object

    def __new__(cls, value: int, owner: object) -> "Address":
        self = super().__new__(cls, value)
        self.owner = owner
        return self

    def __add__(self, offset: int) -> "Address":
        return Address(int(self) + offset, self.owner) if offset else self

    __radd__ = __add__


def address(array: Array | None) -> int:
    if array is None:
        return 0
    return Address(array.ctypes.data, array if array.base is None else array.base)


def aligned(nbytes: int) -> int:
    """Round up to a whole cache line."""
    return -(-nbytes // 64) * 64
