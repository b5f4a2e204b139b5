"""A least-recently-used cache."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from typing import Generic, TypeVar

_V = TypeVar("_V")


class Cache(Generic[_V]):
    """Drops the entry used longest ago for as long as `too_many(values)` is true."""

    def __init__(self, too_many: Callable[[Collection[_V]], bool]) -> None:
        self._too_many = too_many
        self.entries: OrderedDict[Hashable, _V] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], _V]) -> _V:
        """The value for `key`, from `make()` if there is none yet."""
        try:
            self.entries.move_to_end(key)
        except KeyError:
            pass
        else:
            return self.entries[key]
        value = self.entries[key] = make()
        while self._too_many(self.entries.values()):
            self.entries.popitem(last=False)
        return value
