"""A plan bound to memory: a flat list of calls."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hetu_bn.devices import Call, open_device
from hetu_bn.dtypes import Array
from hetu_bn.errors import HetuError, OutOfMemoryError
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.ir import Opaque, Step, Value, strides
from hetu_bn.ops.batch_norm.running import RunningStatisticsOp
from hetu_bn.ops.losses import OneHotOp
from hetu_bn.placement import Context
from hetu_bn.planner.plan import Plan
from hetu_bn.runtime.buffers import Arenas, ResultPool
from hetu_bn.runtime.store import Store

# observer(step, inputs, outputs, call) runs in place of each call, and must make that call.
Observer = Callable[[Step, Sequence[Any], Sequence[Any], Call], None]
# warn(warning, whether once is enough)
Warn = Callable[[Warning, bool], None]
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
        self._views: dict[Value, Any] = {}  # of the memory that stays from run to run
        self._prepared_at = -1
        roots = dict.fromkeys(value.root for value in plan.results if value)
        self._fresh = [root for root in roots if root.home == "result"]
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
        self._devices = [open_device(device) for device in {step.device for step in self._steps}]
        self._reports: dict[Context, list[Value]] = {}
        for value in plan.reports:
            self._reports.setdefault(value.device, []).append(value)
        self._fed_labels = [
            step
            for step in self._steps
            if isinstance(step.op, OneHotOp)
            and step.device.kind == "gpu"
            and step.inputs[0].root.node in plan.feeds
        ]

    def array(self, value: Value) -> Any:
        if value in self._views:
            return self._views[value]
        view = self._view(value)
        if value.root.home not in _PER_RUN:
            self._views[value] = view
        return view

    def _view(self, value: Value) -> Any:
        if value.home == "feed":
            return self._buffers[value]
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
        self._check_labels(feeds)
        for node, value in self.plan.feeds.items():
            if value.home == "feed":
                self._buffers[value] = feeds[node]
        for root in self._fresh:
            self._buffers[root] = pool.take(root.device, root.nbytes, 2 * len(self._fresh) + 2)
        for index in self._rebound:
            self._calls[index] = self._bind(self._steps[index])
        for node, value in self.plan.feeds.items():
            if value.home == "arena":
                open_device(value.device).copier(self.array(value), feeds[node])()
        stale = self._prepared_at != self._store.version
        try:
            self._run(0 if stale else len(self.plan.prepare), observer)
        finally:
            for device in self._devices:
                device.finish_checks()
        self._prepared_at = self._store.version
        return [value and self._result(value) for value in self.plan.results]

    def report(self, warn: Warn) -> None:
        """Passes on what the latest run has to say: at once on the CPU, and later from a GPU."""
        for device, values in self._reports.items():
            arrays = [self.array(value) for value in values]
            open_device(device).report(arrays, functools.partial(_read_reports, values, warn))

    def commit_calls(self) -> list[Call]:
        return [*self._calls[self._commit_start :], *self._copies]

    def release(self) -> None:
        """Lets go of this run's feeds and results."""
        for index in self._rebound:
            self._calls[index] = _unbound
        for value in (*self.plan.feeds.values(), *self._fresh):
            self._buffers.pop(value, None)

    def _result(self, value: Value) -> Any:
        if value.root.home == "result":
            return self.array(value)
        with open_device(value.device).current():
            return self.array(value).copy()

    def _check_labels(self, feeds: Mapping[Op, Any]) -> None:
        """A GPU tells of a bad label only after the run, so try the host's copy of them first."""
        for step in self._fed_labels:
            assert isinstance(step.op, OneHotOp)
            fed = self.plan.feeds[step.inputs[0].root.node]
            if (labels := open_device(fed.device).host_source(feeds[fed.node])) is not None:
                step.op.check(labels, step.outputs[0].shape[-1])

    def _arrays(self, step: Step) -> tuple[list[Any], list[Any]]:
        pairs = zip(step.outputs, step.needed, strict=True)
        outputs = [self.array(value) if needed else None for value, needed in pairs]
        return [self.array(value) for value in step.inputs], outputs

    def _bind(self, step: Step) -> Call:
        assert step.kernel is not None
        device, scratch = open_device(step.device), step.scratch and self.array(step.scratch)
        with device.current():
            return device.confine(step.kernel.bind(*self._arrays(step), scratch))

    def _run(self, start: int, observer: Observer | None) -> None:
        calls, index = self._calls, start
        try:
            if observer is None:
                for index in range(start, self._commit_start):
                    calls[index]()
            else:
                for index in range(start, self._commit_start):
                    step = self._steps[index]
                    with open_device(step.device).current():
                        observer(step, *self._arrays(step), calls[index])
        except Exception as error:
            if not isinstance(error, HetuError):
                step = self._steps[index]
                if isinstance(error, MemoryError) and step.device.kind == "gpu":
                    problem = f"{step.device} is out of memory: {error}"
                    raise step.op.error(OutOfMemoryError, problem) from error
                error.add_note(str(step.op.error(HetuError, f"failed on back end {step.backend}")))
            raise


def _read_reports(values: Sequence[Value], warn: Warn, reports: Sequence[Array]) -> None:
    for value, report in zip(values, reports, strict=True):
        if report.tobytes().strip(b"\0"):
            assert value.producer and isinstance(value.producer.op, RunningStatisticsOp)
            for warning, once in value.producer.op.warnings(report):
                warn(warning, once)
