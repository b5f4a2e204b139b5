"""Kernels that are bound to their arrays, and how to join them with no Python code in between."""

import abc
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

Call = Callable[[], object]


class Place(NamedTuple):
    """A word among a kernel's arguments that holds an address."""

    words: memoryview
    position: int


class NativeCall(abc.ABC):
    """Kernels that run one after the other within one call into machine code."""

    @abc.abstractmethod
    def __call__(self) -> None: ...

    @classmethod
    @abc.abstractmethod
    def joined(cls, calls: Sequence[Self]) -> Self:
        """All of these as one call."""

    @abc.abstractmethod
    def detach(self, owner: object) -> list[Place]:
        """Lets go of the NumPy array that owns some memory. The caller must fill these words."""

    @abc.abstractmethod
    def uninterruptible(self) -> Call:
        """The same as a C callable for this thread, which Ctrl-C cannot stop halfway."""


def repeated(call: Call) -> Iterator[Any]:
    """The results of making the call again and again."""
    return map(operator.call, itertools.repeat(call))


def chain(calls: Sequence[Call]) -> Call:
    """These calls as one. No Python code runs between them, so Ctrl-C cannot split them."""
    if len(calls) < 2:
        return calls[0] if calls else tuple
    native = [call for call in calls if isinstance(call, NativeCall)]
    if len(native) == len(calls):
        return native[0].joined(native)
    return zip(*map(repeated, calls), strict=False).__next__
