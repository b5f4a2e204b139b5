"""Places values in one arena per device, reusing the memory of those that are dead."""

import bisect
import functools
from collections import defaultdict

import numpy as np

from hetu_bn.devices import ALIGNMENT, open_device
from hetu_bn.errors import OutOfMemoryError
from hetu_bn.ir import Step, Value
from hetu_bn.placement import Context
from hetu_bn.planner.plan import Plan

# Copying this much in or out costs less than binding kernels to a new array for each run.
_SMALL_BYTES = 16384


def is_small(value: Value) -> bool:
    return value.nbytes <= _SMALL_BYTES


@functools.cache
def _capacity(device: Context) -> int:
    return open_device(device).capacity()


def require_fits(largest: Value, total: int | None = None) -> None:
    needed, capacity = total or largest.nbytes, _capacity(largest.device)
    if needed > capacity:
        raise largest.node.error(
            OutOfMemoryError,
            f"the plan needs {needed:,} bytes of memory, but {largest.device} has {capacity:,}; "
            f"its largest value is this one, of shape {largest.shape}",
        )


class _Arena:
    """Best fit over the free gaps, which merge with their neighbours."""

    def __init__(self) -> None:
        self.size = 0
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, nbytes: int) -> int:
        if not nbytes:
            return 0
        index = bisect.bisect_left(self._by_size, (nbytes, 0))
        if index < len(self._by_size):
            start = self._by_size[index][1]
            end = self._claim(start)
            self.give(start + nbytes, end - start - nbytes)
            return start
        start = self._start_of.get(self.size, self.size)
        if start != self.size:
            self._claim(start)
        self.size = start + nbytes
        return start

    def give(self, start: int, nbytes: int) -> None:
        if not nbytes:
            return
        end = start + nbytes
        if end in self._end_of:
            end = self._claim(end)
        if start in self._start_of:
            start = self._start_of[start]
            self._claim(start)
        self._end_of[start], self._start_of[end] = end, start
        bisect.insort(self._by_size, (end - start, start))

    def _claim(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._by_size[bisect.bisect_left(self._by_size, (end - start, start))]
        return end


def _padded(value: Value) -> int:
    return -(-value.nbytes // ALIGNMENT) * ALIGNMENT


def place(plan: Plan) -> None:
    steps = [*plan.prepare, *plan.steps]
    kept = {value.root for value in plan.kept_values()}
    # What only other preparing steps read need not outlive them.
    lasting = kept | {value.root for step in plan.steps for value in step.inputs}
    for step in plan.prepare:
        for value in step.outputs:
            value.storage = "prepared" if value in lasting else "arena"
    last_use = {value.root: step for step in steps for value in (*step.results, *step.inputs)}
    arenas: defaultdict[Context, _Arena] = defaultdict(_Arena)
    placed: list[Value] = []

    def take(value: Value) -> None:
        value.offset = arenas[value.device].take(_padded(value))

    for value in plan.feeds.values():
        if is_small(value):
            value.storage = "arena"
            take(value)
    for step in steps:
        assert step.kernel is not None
        dying = {
            value.root: None
            for value in (*step.inputs, *step.results)
            if plan.options.optimize
            and value.root.storage == "arena"
            and last_use[value.root] is step
            and value.root not in kept
        }
        for index, value in enumerate(step.outputs):
            if not step.needed[index] or value.base is not None:
                continue
            placed.append(value)
            if value.storage != "arena":
                continue
            if (donor := _donor(step, index, dying)) is not None:
                value.offset = donor.offset
                del dying[donor]
            else:
                take(value)
        if nbytes := step.kernel.scratch_bytes:
            step.scratch = Value((nbytes,), np.dtype(np.uint8), step.device, step.op, (0,))
            take(step.scratch)
            dying[step.scratch] = None
        for value in dying:
            arenas[value.device].give(value.offset, _padded(value))
    plan.arena_bytes = {device: arena.size for device, arena in arenas.items()}
    for device in {value.device for value in placed}:
        here = [value for value in placed if value.device == device]
        total = arenas[device].size + sum(
            value.nbytes for value in here if value.storage != "arena"
        )
        require_fits(max(here, key=lambda value: value.nbytes), total)
        plan.peak_bytes += total


def _donor(step: Step, index: int, dying: dict[Value, None]) -> Value | None:
    """An input whose memory this output can take: each element is read where it is then written."""
    assert step.kernel is not None
    out, allowed = step.outputs[index], step.kernel.overwrites.get(index, ())
    for candidate in allowed:
        root = step.inputs[candidate].root
        if root in dying and all(
            position in allowed
            and (value.shape, value.dtype) == (out.shape, out.dtype)
            and value.has_layout(out.layout)
            for position, value in enumerate(step.inputs)
            if value.root is root
        ):
            return root
    return None
