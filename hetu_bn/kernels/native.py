"""What the runtime knows of kernels that are bound to their arrays as data, not as Python code."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self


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
    def uninterruptible(self) -> Callable[[], object]:
        """The same as a C callable for this thread, which Ctrl-C cannot stop halfway."""
