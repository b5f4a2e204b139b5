"""Plans, binds and runs one list of nodes, keeping each stage for the next time."""

import dataclasses
import functools
import traceback
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hetu_bn.backends.steps import Options, Value
from hetu_bn.backends.threads import sharing_openmp, usable_threads, uses_openmp
from hetu_bn.core.devices import Call, Host
from hetu_bn.core.errors import BatchNormWarning, HetuError
from hetu_bn.core.placement import Context
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.planned import NotInvertible
from hetu_bn.ops.base.writes import EffectOp
from hetu_bn.planner.pipeline import make_plan
from hetu_bn.planner.plan import Plan
from hetu_bn.runtime.bound_plan import BoundPlan, Observer
from hetu_bn.runtime.buffers import Arenas, ResultPool
from hetu_bn.runtime.cache import Cache
from hetu_bn.runtime.commit import run_atomically
from hetu_bn.runtime.prepared import Prepared
from hetu_bn.runtime.store import VariableStore

# An executor keeps the plans used last: up to PLAN_LIMIT of them, and fewer if they pass STEP_LIMIT
# steps in all. A bound step takes about 20 kB, so that is an eighth of the machine's memory.
PLAN_LIMIT = 512
STEP_LIMIT = Host().capacity() // 8 // 20_000
_ALWAYS_KEPT = 32
_NONE: frozenset[Op] = frozenset()


@dataclass(eq=False)
class _Entry:
    plan: Plan
    on_openmp: bool
    prepared: Mapping[Value, Prepared] | None = None
    bound: BoundPlan | None = None


def _too_many(entries: Collection[_Entry]) -> bool:
    if len(entries) <= _ALWAYS_KEPT:
        return False
    return len(entries) > PLAN_LIMIT or sum(len(e.plan.steps) for e in entries) > STEP_LIMIT


def _warn(said: set[str], warning: Warning, once: bool) -> None:
    if str(warning) not in said:
        warnings.warn(warning, stacklevel=9)  # on the CPU, the caller of Executor.run
        if once:
            said.add(str(warning))


class Runner:
    """Makes and caches an executor's plans, and runs them. The caller holds the store's lock."""

    def __init__(self, store: VariableStore, options: Options) -> None:
        self.store = store
        self.options = options
        self._entries: Cache[_Entry] = Cache(_too_many)
        self._arenas = Arenas()
        self._pool = ResultPool()
        self._said: set[str] = set()
        self._running = False

    def plan(
        self, fetches: tuple[Op, ...], shapes: Mapping[Op, Shape], inference: bool | None
    ) -> Plan:
        """The plan for these nodes, feed shapes and mode."""
        return self._entry(fetches, shapes, inference, staged=False).plan

    def run(
        self,
        fetches: tuple[Op, ...],
        feeds: Mapping[Op, Any],
        inference: bool | None,
        observer: Observer | None = None,
        commit: Sequence[Call] | None = (),
    ) -> tuple[Plan, list[Any]]:
        """Returns the plan and its results.

        `commit` lists more writes to make together with the variables'. None: write nothing at all.
        """
        if self._running and self._is_on_the_stack():
            raise HetuError("an executor cannot be run from inside one of its own steps")
        shapes = {node: array.shape for node, array in feeds.items()}
        try:
            self._running = True
            while True:
                entry = self._entry(fetches, shapes, inference, staged=observer is not None)
                if self.store.lent and commit is not None:
                    self.store.require_writable(value.node for value in entry.plan.writes)
                try:
                    bound, threads = entry.bound or self._bind(entry), entry.plan.options.threads
                    if not entry.on_openmp:
                        return entry.plan, self._execute(bound, feeds, observer, commit)
                    if usable_threads(threads) == threads:
                        with sharing_openmp(threads):
                            return entry.plan, self._execute(bound, feeds, observer, commit)
                    self._entries.entries.clear()  # oneDNN has to divide its work for fewer
                except NotInvertible as unsafe:
                    kept = self.options.keep_input | {unsafe.layer}
                    self.options = dataclasses.replace(self.options, keep_input=kept)
                    self._entries.entries.clear()
                    warnings.warn(unsafe.layer.error(BatchNormWarning, str(unsafe)), stacklevel=3)
        finally:
            self._running = False

    def _is_on_the_stack(self) -> bool:
        """`_running` alone can be left over, by an interrupt just before it was cleared."""
        return any(
            frame.f_code is Runner._execute.__code__ and frame.f_locals["self"] is self
            for frame, _ in traceback.walk_stack(None)
        )

    def _entry(
        self,
        fetches: tuple[Op, ...],
        shapes: Mapping[Op, Shape],
        inference: bool | None,
        staged: bool,
    ) -> _Entry:
        def make() -> _Entry:
            known = dict(shapes)
            known.update((node, array.shape) for node, array in self.store.arrays.items())
            threads = usable_threads(self.options.threads)  # fewer in a forked child
            options = dataclasses.replace(
                self.options, threads=threads, staged=staged, accumulating=accumulating
            )
            with sharing_openmp(threads):
                plan = make_plan(fetches, known, inference, options)
            return _Entry(plan, uses_openmp([*plan.prepare, *plan.steps]))

        arrays = self.store.arrays
        updates = [node for node in fetches if isinstance(node, EffectOp)]
        accumulating, rules = _NONE, None
        if updates:
            accumulating = frozenset(node for node in updates if node.accumulates(arrays))
            rules = tuple(optimizer._rule for node in updates for optimizer in node.optimizers)
        key = fetches, tuple(shapes.items()), inference, staged, accumulating, rules, len(arrays)
        return self._entries.get(key, make)

    def _bind(self, entry: _Entry) -> BoundPlan:
        if entry.bound is None:
            if not self._arenas.fits(entry.plan.arena_bytes):
                self._grow_arenas(entry.plan.arena_bytes)
            if entry.prepared is None:
                entry.prepared = self.store.prepared.of(entry.plan)
            with sharing_openmp(usable_threads(entry.plan.options.threads)):
                entry.bound = BoundPlan(entry.plan, self.store, self._arenas, entry.prepared)
        return entry.bound

    def _grow_arenas(self, sizes: dict[Context, int]) -> None:
        """Moves the bound plans to larger arenas, so that their next runs are no slower."""
        entries = [entry for entry in self._entries.entries.values() if entry.bound]
        for entry in entries:
            entry.bound = None
        # With many shapes more are likely to come, and room to spare makes such moves rare.
        self._arenas.grow(sizes, spare=0.25 if len(entries) >= 8 else 0)
        for entry in entries:
            # After a failed allocation, an arena may be too small for an earlier plan.
            if self._arenas.fits(entry.plan.arena_bytes):
                self._bind(entry)

    def _execute(
        self,
        bound: BoundPlan,
        feeds: Mapping[Op, Any],
        observer: Observer | None,
        commit: Sequence[Call] | None,
    ) -> list[Any]:
        try:
            results = bound.compute(feeds, self._pool, observer)
            if commit is not None and (commit or bound.plan.writes or bound.plan.reports):
                # Before the commit, since a warning filter can make these raise.
                bound.report(functools.partial(_warn, self._said))
                self.store.version += bool(bound.plan.writes)
                run_atomically([*bound.commit_calls(), *commit], bound.commits_in_python)
            return results
        finally:
            bound.release()
