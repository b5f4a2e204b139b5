"""Runs the halves of plans on the CPU, for a caller who owns all state. They share one arena."""

import sys
import weakref
from collections.abc import Mapping

import numpy as np

from hetu_bn.backends.threads import sharing_openmp
from hetu_bn.core.devices import aligned, open_device
from hetu_bn.core.dtypes import Array
from hetu_bn.core.placement import HOST
from hetu_bn.graph.node import Op
from hetu_bn.planner.halves import Halves
from hetu_bn.planner.plan import Plan
from hetu_bn.runtime.bound_plan import BoundPlan
from hetu_bn.runtime.buffers import Arenas, ResultPool
from hetu_bn.runtime.store import VariableStore

_store = VariableStore(HOST, 0)  # it has no variables, only the lock and the prepared constants
_arenas = Arenas()
_results = ResultPool()
_blocks: list[tuple[Array, int]] = []  # each with the references to its memory when it is idle


class BoundHalves:
    """Any number of first halves may be waiting for their second: each has its own `block`."""

    def __init__(self, halves: Halves) -> None:
        self.plans = halves.first, halves.second
        self._bound: dict[Plan, BoundPlan] = {}
        self._spans: dict[Op, slice] = {}
        self._nbytes = 0
        for slot, nbytes in halves.saved.items():
            self._spans[slot] = slice(self._nbytes, self._nbytes + nbytes)
            self._nbytes += aligned(nbytes)
        _everyone.add(self)

    def block(self) -> Array:
        """Memory for what the first half saves. It is recycled once the caller has dropped it."""
        if not self._nbytes:
            return np.empty(0, np.uint8)
        with _store.lock:
            idle = [block for block, count in _blocks if sys.getrefcount(block.base) == count]
            fitting = [block for block in idle if self._nbytes <= block.size <= 2 * self._nbytes]
            if fitting:
                return min(fitting, key=len)[: self._nbytes]
            # Letting the idle ones go first keeps their total at what was once in use together.
            _blocks[:] = [entry for entry in _blocks if not any(entry[0] is x for x in idle)]
            idle.clear()
            new: Array = open_device(HOST).allocate(self._nbytes)
            _blocks.append((new, sys.getrefcount(new.base)))
            return new[:]

    def run(self, half: int, feeds: Mapping[Op, Array], block: Array) -> list[Array]:
        """The results of half 0 or 1."""
        plan = self.plans[half]
        feeds = {**feeds, **{slot: block[span] for slot, span in self._spans.items()}}
        with _store.lock, sharing_openmp(plan.options.threads):
            bound = self._bound.get(plan) or self._bind(plan)
            try:
                return bound.compute(feeds, _results)
            finally:
                bound.release()

    def _bind(self, plan: Plan) -> BoundPlan:
        # Room for both halves at once, which spares binding the first again.
        size = {HOST: max(each.arena_bytes.get(HOST, 0) for each in self.plans)}
        if not _arenas.fits(size):
            for other in _everyone:
                other._bound.clear()
            _arenas.grow(size, spare=0.25)
        self._bound[plan] = BoundPlan(plan, _store, _arenas, _store.prepared.of(plan))
        return self._bound[plan]


_everyone: weakref.WeakSet[BoundHalves] = weakref.WeakSet()
