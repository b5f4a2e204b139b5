"""The variables' values, under names that depend only on the graph's structure."""

import functools
import hashlib
import itertools
import math
import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hetu_bn.core.casting import cast_on_the_host
from hetu_bn.core.devices import Call, open_device
from hetu_bn.core.dtypes import Array
from hetu_bn.core.errors import OutOfMemoryError, StateError
from hetu_bn.core.placement import Context, device_of
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.names import VariableNames
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp, known_shape
from hetu_bn.ndarray import accept, unwrapped
from hetu_bn.runtime.commit import run_atomically
from hetu_bn.runtime.migration import migrated
from hetu_bn.runtime.prepared import PreparedWeights


def _no_match(given: Iterable[str], known: Iterable[str]) -> str:
    theirs, ours = (list(itertools.islice(names, 3)) for names in (given, known))
    return (
        f"nothing was loaded, since no name matches: got names such as {theirs}, "
        f"and the variables here have names such as {ours}"
    )


class VariableStore:
    """Holds the variables' arrays and names.

    Hold `lock` to read or write. An array is never replaced, since kernels are bound to it.
    """

    def __init__(self, device: Context, seed: int) -> None:
        self.device = device
        self.seed = seed
        self.lock = threading.RLock()
        self.names = VariableNames()
        # A variable whose size only a feed can tell has a name here before it has an array.
        self.arrays: dict[VariableOp, Any] = {}
        # Grows with each write, so that whatever was derived from the variables can tell.
        self.version = 0
        self.prepared = PreparedWeights()
        # The variables that hold their moving averages for now, and those averages. What was
        # written to the first would be lost when they get their own values back.
        self.lent: Mapping[VariableOp, VariableOp] = {}
        _stores.add(self)

    def device_of(self, variable: VariableOp) -> Context:
        """The device that holds this variable."""
        return device_of(variable.ctx or self.device)

    def declare(self, variables: Iterable[VariableOp]) -> None:
        """Names the new ones in the order given, and fills those whose shape is known."""
        for variable in variables:
            self.names.add(variable)
            if (shape := known_shape(variable)) is not None:
                self.array(variable, shape)

    def array(self, variable: VariableOp, shape: Shape) -> Any:
        """The variable's array, which is allocated and initialized on first use."""
        if variable not in self.arrays:
            array, device = self._allocate(variable, shape), self.device_of(variable)
            first = accept(self.first_value(variable, shape), device, variable.dtype)
            open_device(device).copier(array, first)()
            self.arrays[variable] = array
        return self.arrays[variable]

    def first_value(self, variable: VariableOp, shape: Shape) -> Any:
        """The variable's initial value, from the seed and its name."""
        # A stream per name: one variable's values do not depend on which others exist.
        digest = hashlib.sha256(self.names[variable].encode(errors="replace")).digest()
        rng = np.random.default_rng([self.seed, int.from_bytes(digest[:8])])
        return variable.sample(rng, shape)

    def to_host(self, variable: VariableOp) -> Array:
        """A NumPy copy of the variable."""
        return open_device(self.device_of(variable)).to_host(self.arrays[variable])

    def read(self, variables: Iterable[VariableOp]) -> dict[str, Array]:
        """NumPy copies by name, of those variables that have an array."""
        return {self.names[v]: self.to_host(v) for v in variables if v in self.arrays}

    def write(
        self,
        variables: Iterable[VariableOp],
        values: Mapping[str, Any],
        strict: bool,
        problems: Iterable[str] = (),
        also: Iterable[Call] = (),
    ) -> None:
        """Sets variables by name: all of `values`, or none if there is any problem.

        Unless `strict`, missing and extra names are passed over. An optional variable may always be
        missing. It then goes back to its first value, unless the load is not `strict` and leaves
        its owner alone.

        `problems` are the caller's own, and join the error. The calls in `also` are made together
        with the writes.
        """
        by_name = {self.names[variable]: variable for variable in variables}
        problems = list(problems)
        if strict:
            values = migrated(values, by_name.values(), self.names)
            sized = (name for name, variable in by_name.items() if variable in self.arrays)
            missing = (name for name in sized if name not in values)
            problems += [f"{n!r} is missing" for n in missing if not by_name[n].optional]
            problems += [f"{name!r} is no variable here" for name in values if name not in by_name]
        staged = {}
        for name, variable in by_name.items():
            if name in values:
                try:
                    staged[variable] = self._checked(variable, values[name])
                except ValueError as error:
                    problems.append(f"{name!r}: {error}")
        if problems:
            raise StateError("nothing was loaded:\n  " + "\n  ".join(problems))
        if values and not staged:
            warnings.warn(_no_match(values, by_name), stacklevel=3)
        # Also those of other executors over this store: none may outlive its owner's value.
        expected = set(by_name.values() if strict else ())
        for variable, array in self.arrays.items():
            outdated = variable in expected or variable.owner in staged
            if outdated and variable.optional and variable not in staged:
                first = np.broadcast_to(self.first_value(variable, array.shape), array.shape)
                staged[variable] = self._checked(variable, first)
        self.require_writable(staged)
        self._commit(staged, also)

    def require_writable(self, variables: Iterable[Op]) -> None:
        """Raises `StateError` if one of them is lent to a moving average, or is that average."""
        taken: set[Op] = {*self.lent, *self.lent.values()}
        for variable in filter(taken.__contains__, variables):
            assert isinstance(variable, VariableOp)
            raise StateError(
                f"{self.names[variable]!r} cannot be written inside MovingAverage.applied, whose "
                "end puts the variables' own values back; train or load outside the block"
            )

    def overwrite(self, values: Mapping[VariableOp, Any]) -> None:
        """Sets exactly these variables, all at once, even if they are `lent`."""
        self._commit({variable: self._checked(variable, new) for variable, new in values.items()})

    def _commit(self, staged: Mapping[VariableOp, Any], also: Iterable[Call] = ()) -> None:
        fresh = {
            v: self._allocate(v, new.shape) for v, new in staged.items() if v not in self.arrays
        }
        targets = {**self.arrays, **fresh}
        copies = [
            open_device(self.device_of(v)).copier(targets[v], new) for v, new in staged.items()
        ]
        self.version += 1
        in_python = any(open_device(self.device_of(v)).copies_in_python for v in staged)
        run_atomically([*copies, functools.partial(self.arrays.update, fresh), *also], in_python)

    def _checked(self, variable: VariableOp, value: object) -> Any:
        value = cast_on_the_host(unwrapped(value), variable.dtype)
        array = accept(value, self.device_of(variable), variable.dtype)
        if variable not in self.arrays and len(array.shape) != 1:
            raise ValueError(f"expected a vector, got shape {array.shape}")
        if variable in self.arrays and array.shape != self.arrays[variable].shape:
            raise ValueError(f"expected shape {self.arrays[variable].shape}, got {array.shape}")
        return array

    def _allocate(self, variable: VariableOp, shape: Shape) -> Any:
        device = open_device(self.device_of(variable))
        nbytes = math.prod(shape) * variable.dtype.itemsize
        if nbytes > 2**28 and nbytes > device.capacity():
            raise variable.error(
                OutOfMemoryError, f"shape {shape} needs {nbytes:,} bytes of memory"
            )
        return device.empty(shape, variable.dtype)


# A fork waits for runs in other threads, so that the child gets whole variables and free locks.
_stores: weakref.WeakSet[VariableStore] = weakref.WeakSet()
_forking = threading.Lock()
_held: list[Any] = []


def _hold_locks() -> None:
    _forking.acquire()
    for store in list(_stores):
        store.lock.acquire()
        _held.append(store.lock)


def _release_locks() -> None:
    while _held:
        _held.pop().release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_locks, after_in_parent=_release_locks, after_in_child=_release_locks
    )
