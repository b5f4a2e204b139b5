"""What every binding takes and gives: arrays in, a bound call out."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from hetu_bn.kernels.native import NativeCall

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


def chain(calls: Sequence[Call]) -> Call:
    """These calls as one, with no Python code between them."""
    if len(calls) < 2:
        return calls[0] if calls else tuple
    native = [call for call in calls if isinstance(call, NativeCall)]
    if len(native) == len(calls):
        return native[0].joined(native)
    results = (map(operator.call, itertools.repeat(call)) for call in calls)
    return zip(*results, strict=False).__next__
