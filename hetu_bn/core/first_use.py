"""Things that are made on first use, and must exist only once even if threads ask together."""

import functools
import os
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_T = TypeVar("_T")

# One lock for everything, so that makers can call each other in any order.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit something half made
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


class MadeOnce(Generic[_T]):
    """A decorator like `functools.cache`, which may call its function twice when threads race."""

    def __init__(self, make: Callable[..., _T]) -> None:
        functools.update_wrapper(self, make)
        self._make, self._made = make, dict[tuple[Hashable, ...], _T]()

    def __call__(self, *arguments: Hashable) -> _T:
        """What the function returned for these arguments."""
        if arguments not in self._made:
            with lock:
                if arguments not in self._made:
                    self._made[arguments] = self._make(*arguments)
        return self._made[arguments]

    def cache_clear(self) -> None:
        """Forgets all that was made."""
        self._made.clear()
