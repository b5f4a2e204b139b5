"""What every binding takes and gives: arrays in, a bound call out."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Call = Callable[[], object]
# Points a bound call at another array like one that it was bound to, given by its address.
PointerSetter = Callable[[int], object]


def address(array: Array | None) -> int:
    return 0 if array is None else array.ctypes.data


def aligned(nbytes: int) -> int:
    """Round up to a whole cache line."""
    return -(-nbytes // 64) * 64


def chain(calls: Sequence[Call]) -> Call:
    """These calls as one. It runs no Python code between them, so Ctrl-C cannot part them."""
    if len(calls) < 2:
        return calls[0] if calls else tuple
    results = (map(operator.call, itertools.repeat(call)) for call in calls)
    return zip(*results, strict=False).__next__
