"""A plan bound to memory: a flat list of calls."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hetu_bn.devices import Call, open_device
from hetu_bn.errors import HetuError
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.ir import Opaque, Step, Value, strides
from hetu_bn.ops.batch_norm.running import RunningStatisticsOp
from hetu_bn.planner.plan import Plan
from hetu_bn.runtime.buffers import Arenas, ResultPool
from hetu_bn.runtime.store import Store

# observer(step, inputs, outputs, call) runs in place of each call, and must make that call.
Observer = Callable[[Step, Sequence[Any], Sequence[Any], Call], None]
_PER_RUN = ("feed", "result")


def _unbound() -> None:
    raise RuntimeError("this step is bound for one run at a time")


class Program:
    """Only steps that touch a large feed or result are bound again for each run."""

    def __init__(self, plan: Plan, store: Store, arenas: Arenas) -> None:
        self.plan = plan
        self._store = store
        self._arenas = arenas
        self._steps = [*plan.prepare, *plan.steps]
        self._buffers: dict[Value, Any] = {}  # by root, for all that is not in the arena
        self._prepared_at = -1
        self._fresh = [
            value.root for value in plan.results if value and value.root.home == "result"
        ]
        self._fresh = list(dict.fromkeys(self._fresh))
        self._rebound = [
            index
            for index, step in enumerate(self._steps)
            if any(value.root.home in _PER_RUN for value in (*step.inputs, *step.results))
        ]
        rebound = set(self._rebound)
        self._calls = [
            _unbound if i in rebound else self._bind(s) for i, s in enumerate(self._steps)
        ]
        self._commit_start = sum(step.phase != "commit" for step in self._steps)
        self._copies = [
            open_device(variable.device).copier(self.array(variable), self.array(value))
            for variable, value in plan.writes.items()
            if value.root is not variable
        ]
        self._fixed = {
            value: self.array(value)
            for value in (*plan.feeds.values(), *plan.kept_values())
            if value.root.home not in _PER_RUN
        }

    def array(self, value: Value) -> Any:
        root, offset = value.root, 0
        if root.home == "arena":
            buffer, offset = self._arenas.blocks[root.device], root.offset
        elif root.home == "variable":
            assert isinstance(root.node, VariableOp)
            buffer = self._store.array(root.node, root.shape)
        else:
            if root.home == "prepared" and root not in self._buffers:
                self._buffers[root] = open_device(root.device).allocate(root.nbytes)
            buffer = self._buffers[root]
        if isinstance(value.layout, Opaque):
            return buffer[offset : offset + value.nbytes]
        steps = strides(value.shape, value.layout, value.dtype.itemsize)
        return open_device(root.device).view(buffer, offset, value.shape, value.dtype, steps)

    def compute(
        self, feeds: Mapping[Op, Any], pool: ResultPool, observer: Observer | None = None
    ) -> list[Any]:
        """Runs all but the commit, so no variable changes. Call `release` afterwards."""
        for node, value in self.plan.feeds.items():
            if value.home == "feed":
                self._buffers[value] = feeds[node]
        for root in self._fresh:
            self._buffers[root] = pool.take(root.device, root.nbytes, 2 * len(self._fresh) + 2)
        for index in self._rebound:
            self._calls[index] = self._bind(self._steps[index])
        for node, value in self.plan.feeds.items():
            if value.home == "arena":
                self._fixed[value][...] = feeds[node]
        stale = self._prepared_at != self._store.version
        self._run(0 if stale else len(self.plan.prepare), observer)
        self._prepared_at = self._store.version
        return [value and self._result(value) for value in self.plan.results]

    def warnings(self) -> Iterator[tuple[Warning, bool]]:
        """What the latest run has to say, and for each whether once is enough."""
        for value in self.plan.reports:
            report = self._fixed[value]
            if any(report.tobytes().strip(b"\0")):
                assert value.producer and isinstance(value.producer.op, RunningStatisticsOp)
                yield from value.producer.op.warnings(open_device(value.device).to_host(report))

    def commit_calls(self) -> list[Call]:
        return [*self._calls[self._commit_start :], *self._copies]

    def release(self) -> None:
        """Lets go of this run's feeds and results."""
        for index in self._rebound:
            self._calls[index] = _unbound
        for value in (*self.plan.feeds.values(), *self._fresh):
            self._buffers.pop(value, None)

    def _result(self, value: Value) -> Any:
        return self._fixed[value].copy() if value in self._fixed else self.array(value)

    def _arrays(self, step: Step) -> tuple[list[Any], list[Any]]:
        pairs = zip(step.outputs, step.needed, strict=True)
        outputs = [self.array(value) if needed else None for value, needed in pairs]
        return [self.array(value) for value in step.inputs], outputs

    def _bind(self, step: Step) -> Call:
        assert step.kernel is not None
        return step.kernel.bind(*self._arrays(step), step.scratch and self.array(step.scratch))

    def _run(self, start: int, observer: Observer | None) -> None:
        calls, index = self._calls, start
        try:
            if observer is None:
                for index in range(start, self._commit_start):
                    calls[index]()
            else:
                for index in range(start, self._commit_start):
                    observer(self._steps[index], *self._arrays(self._steps[index]), calls[index])
        except Exception as error:
            if not isinstance(error, HetuError):
                step = self._steps[index]
                error.add_note(str(step.op.error(HetuError, f"failed on back end {step.backend}")))
            raise
