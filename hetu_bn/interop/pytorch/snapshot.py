"""The Python state that a module can reach, to tell what a call changed and to put it back.

A graph holds tensors alone, so a counter or a random generator would stay as the trace found it.
"""

import argparse
import functools
import numbers
import pickle
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

_INSTALLED = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen "
_MACHINERY = {*sys.stdlib_module_names, "torch", "numpy", "hetu_bn"}
_RECORDS = torch.nn.Module, types.SimpleNamespace, argparse.Namespace
# Code that uses these names can give another result each time, yet change no state.
_STATELESS_SOURCES = {
    *("default_rng", "Generator", "RandomState", "Random", "SystemRandom"),
    *("secrets", "urandom", "uuid", "time", "datetime"),
}
_LARGEST_ARRAY = 2**16  # elements; a larger one is taken for data, and is not copied
RANDOM = "Python's or NumPy's random numbers"


class _Holder(NamedTuple):
    """Something that can change: how to read its entries, and how to set them."""

    place: str
    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], Any]


class Snapshot:
    """The attributes of a module and of its parts, and the closures and globals of the user's code.

    Attributes:
        may_vary: Whether there is a source of values whose state cannot be read, such as a clock.
        generators: PyTorch's random generators among all this.
    """

    def __init__(self, module: Any) -> None:
        self.may_vary = False
        self.generators: list[Any] = []
        self._saved: list[tuple[_Holder, dict[Any, Any]]] = []
        self._keep(_generator(RANDOM, random.getstate, random.setstate))
        self._keep(_generator(RANDOM, np.random.get_state, np.random.set_state))
        seen, pending = {}, deque([("self", module)])
        while pending:
            place, x = pending.popleft()
            if id(x) not in seen and not isinstance(x, numbers.Number | str | bytes | None):
                seen[id(x)] = x
                pending += self._visit(place, x)

    def changed(self) -> str:
        """The place of something that is not as it was, or ""."""
        keys = ((h.place, key) for h, old in self._saved for key in _changed_keys(h, old))
        return next((_entry(place, key) or "a global" for place, key in keys), "")

    def moved(self, growth: bool = True) -> str:
        """The place of a number that has changed, or of an attribute that has grown; else ""."""
        for holder, old in self._saved:
            if keys := _changed_keys(holder, old):
                new = holder.read()
                if growth and len(new) != len(old) and holder.place.startswith("self"):
                    return holder.place
                for key in keys:
                    if key in old and _plain(old[key]) != _plain(new.get(key)):
                        return _entry(holder.place, key)
        return ""

    def restore(self) -> None:
        """Undoes all changes."""
        for holder, old in self._saved:
            if _changed_keys(holder, old):
                holder.write(old)

    def _keep(self, holder: _Holder) -> list[tuple[str, Any]]:
        entries = holder.read()
        self._saved.append((holder, entries))
        return [(_entry(holder.place, key), x) for key, x in entries.items()]

    def _visit(self, place: str, x: Any) -> Iterator[tuple[str, Any]]:
        """Saves what is in `x`, and gives the objects that it leads to."""
        if isinstance(x, torch.Generator):
            self.generators.append(x)
        elif isinstance(x, Iterator | random.SystemRandom):
            self.may_vary = True
        elif isinstance(x, random.Random | np.random.RandomState | np.random.Generator):
            self._keep(_generator(f"{RANDOM} ({place})", *_state_methods(x)))
        elif holder := _holder(place, x):
            yield from self._keep(holder)
        elif isinstance(x, tuple):
            yield from ((f"{place}[{i}]", entry) for i, entry in enumerate(x))
        elif isinstance(x, functools.partial):
            yield place, (x.func, x.args, x.keywords)
        elif isinstance(x, types.MethodType | types.BuiltinMethodType):
            yield place, (x.__self__, getattr(x, "__func__", None))
        elif isinstance(x, staticmethod | classmethod | property):
            yield place, x.fget if isinstance(x, property) else x.__func__
        elif isinstance(x, types.FunctionType):
            yield from self._function(x)
        elif isinstance(x, type) and _is_users(sys.modules.get(x.__module__)):
            names = [name for name in vars(x) if name == "__call__" or not name.startswith("__")]
            yield from self._keep(_attributes(x.__name__, x, names))
            yield place, x.__bases__
        if isinstance(x, _RECORDS) or type(x).__module__.partition(".")[0] not in _MACHINERY:
            yield from ((place, getattr(x, "__dict__", None)), (place, type(x)))

    def _function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        yield from zip(code.co_freevars, function.__closure__ or (), strict=True)
        if code.co_filename.startswith(_INSTALLED):
            return
        yield function.__name__, function.__defaults__
        names = list(dict.fromkeys(_names(code)))
        self.may_vary |= not _STATELESS_SOURCES.isdisjoint(names)
        for place, x in self._keep(_mapping("", function.__globals__, names)):
            if isinstance(x, types.ModuleType) and _is_users(x):
                yield from self._keep(_mapping(place, vars(x), names))
            yield place, x


def _names(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that the code mentions."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _is_users(module: Any) -> bool:
    file = getattr(module, "__file__", None)
    return not file.startswith(_INSTALLED) if file else module is sys.modules["__main__"]


def _entry(place: str, key: Any) -> str:
    if key in ("", "_modules", "_buffers", "_parameters"):
        return place
    return f"{place}.{key}".lstrip(".") if isinstance(key, str) else f"{place}[{key!r}]"


def _plain(x: Any) -> Any:
    """What compares as the numbers in `x` do. Anything else counts as None."""
    if isinstance(x, np.ndarray):
        return x.tobytes()
    if isinstance(x, tuple | list):
        return [_plain(entry) for entry in x]
    if isinstance(x, numbers.Number | torch.SymInt | torch.SymFloat | str | bytes):
        return repr(x)
    return None


def _changed_keys(holder: _Holder, old: Mapping[Any, Any]) -> list[Any]:
    def is_same(a: Any, b: Any) -> bool:
        return a is b or (type(a) is type(b) is bytes and a == b)

    new = holder.read()
    return [k for k in {**old, **new} if not (k in old and k in new and is_same(old[k], new[k]))]


def _holder(place: str, x: Any) -> _Holder | None:
    if isinstance(x, dict):
        return _mapping(place, x)
    if isinstance(x, list | deque | set):

        def refill(old: dict[Any, Any]) -> None:
            x.clear()
            (x.update if isinstance(x, set) else x.extend)(old.values())

        return _Holder(place, lambda: dict(enumerate(x)), refill)
    if isinstance(x, types.CellType):
        with suppress(ValueError):  # it is still empty
            _ = x.cell_contents
            return _Holder(
                place,
                lambda: {"": x.cell_contents},
                lambda old: setattr(x, "cell_contents", old[""]),
            )
    if isinstance(x, np.ndarray) and x.size <= _LARGEST_ARRAY and not x.dtype.hasobject:
        return _Holder(
            place,
            lambda: {"": x.tobytes()},
            lambda old: np.copyto(x, np.frombuffer(old[""], x.dtype).reshape(x.shape)),
        )
    if isinstance(x, torch.nn.Parameter):
        return _attributes(place, x, ["requires_grad"])
    return None


def _mapping(place: str, mapping: dict[Any, Any], keys: Iterable[str] | None = None) -> _Holder:
    def read() -> dict[Any, Any]:
        return {k: x for k, x in dict.items(mapping) if keys is None or k in keys}

    def write(old: dict[Any, Any]) -> None:
        for key in read().keys() - old.keys():
            del mapping[key]
        for key, x in old.items():
            mapping[key] = x

    return _Holder(place, read, write)


def _attributes(place: str, owner: Any, names: Iterable[str]) -> _Holder:
    def read() -> dict[Any, Any]:
        return {k: vars(owner)[k] if k in vars(owner) else getattr(owner, k) for k in names}

    def write(old: dict[Any, Any]) -> None:
        for name, x in read().items():
            if x is not old[name]:
                setattr(owner, name, old[name])

    return _Holder(place, read, write)


def _state_methods(rng: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    if isinstance(rng, random.Random):
        return rng.getstate, rng.setstate
    if isinstance(rng, np.random.RandomState):
        return rng.get_state, rng.set_state
    bits = rng.bit_generator
    return lambda: bits.state, functools.partial(setattr, bits, "state")


def _generator(place: str, get: Callable[[], Any], put: Callable[[Any], Any]) -> _Holder:
    return _Holder(place, lambda: {"": pickle.dumps(get())}, lambda old: put(pickle.loads(old[""])))
