"""A plan whose kernels are bound to memory, so that a run is one call or a loop over a few."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hetu_bn.backends.steps import Step, Value
from hetu_bn.core.devices import Call, open_device
from hetu_bn.core.dtypes import Array
from hetu_bn.core.errors import HetuError, OutOfMemoryError
from hetu_bn.core.placement import HOST, Context
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.kernels.native import NativeCall
from hetu_bn.planner.plan import Plan
from hetu_bn.runtime.buffers import Arenas, ResultPool
from hetu_bn.runtime.prepared import Prepared
from hetu_bn.runtime.store import VariableStore

# observer(step, inputs, outputs, call) runs in place of each call, and must make that call.
Observer = Callable[[Step, Sequence[Any], Sequence[Any], Call], None]
# warn(warning, whether once is enough)
Warn = Callable[[Warning, bool], None]
_PER_RUN = ("feed", "result")


def _unbound() -> None:
    raise RuntimeError("this step is bound for one run at a time")


def _per_run(step: Step) -> list[Value]:
    """The roots of the step's large feeds and results."""
    roots = dict.fromkeys(value.root for value in (*step.inputs, *step.results))
    return [root for root in roots if root.storage in _PER_RUN]


class BoundPlan:
    """Runs one plan.

    Neighbouring native calls are joined, so a plan of our own CPU kernels is one call. Large feeds
    and results are not copied. Before each run, native calls get their addresses, and other calls
    are bound again.
    """

    def __init__(
        self, plan: Plan, store: VariableStore, arenas: Arenas, prepared: Mapping[Value, Prepared]
    ) -> None:
        self.plan = plan
        self._store = store
        self._arenas = arenas
        self._steps = [*plan.prepare, *plan.steps]
        self._buffers: dict[Value, Any] = {}  # of this run's large feeds and results, by root
        self._prepared = prepared
        self._views: dict[Value, Any] = {}  # of the memory that stays from run to run
        self._prepared_at = -1
        roots = dict.fromkeys(value.root for value in plan.results if value)
        self._fresh = [(root, root.nbytes) for root in roots if root.storage == "result"]
        # For each large feed or result: the words that point into it, each with its offset there.
        self._places: dict[Value, list[tuple[memoryview, int, int]]] = {}
        self._calls = [self._bind_for_good(step) for step in self._steps]
        self._buffers.clear()
        self._rebound = [index for index, call in enumerate(self._calls) if call is _unbound]
        self._joined: dict[int, NativeCall] = {}  # by the first of their steps
        self._phases = {phase: self._join(phase) for phase in ("prepare", "run", "commit")}
        # Most plans on the CPU are one native call, which raises only errors that name their node.
        starts = self._phases["run"]
        self._whole = self._joined.get(starts[0]) if len(starts) == 1 else None
        self._large_feeds = [
            (node, value) for node, value in plan.feeds.items() if value.storage == "feed"
        ]
        self._small_feeds = [
            (node, open_device(v.device).copy, self.array(v))
            for node, v in plan.feeds.items()
            if v.storage != "feed"
        ]
        for statistic in plan.spared:
            self.array(statistic)
        self._results = [self._result(value) for value in plan.results]
        self._copies = [
            open_device(variable.device).copier(self.array(variable), self.array(value))
            for variable, value in plan.writes.items()
            if value.root is not variable
        ]
        self.commits_in_python = any(open_device(v.device).copies_in_python for v in plan.writes)
        self._accelerators = [open_device(d) for d in {s.device for s in self._steps} - {HOST}]
        reports: dict[Context, list[Value]] = {}
        for value in plan.reports:
            reports.setdefault(value.device, []).append(value)
        self._reports = [
            (open_device(device), values, [self.array(value) for value in values])
            for device, values in reports.items()
        ]
        # A check of a feed is made before the run, and any other when its step has been queued.
        self._feed_checks = [
            (fed, step.kernel.input_check)
            for step in self._steps
            if step.kernel and step.kernel.input_check and (fed := self._feed_of(step))
        ]

    def array(self, value: Value) -> Any:
        """The array that holds this value."""
        if value in self._views:
            return self._views[value]
        root = value.root
        if root.storage in _PER_RUN:
            buffer = self._buffers[root]
            return buffer if value.storage == "feed" else self._view(value, buffer)
        if root.storage == "arena":
            buffer = self._arenas.blocks[root.device]
        elif root.storage == "variable":
            assert isinstance(root.node, VariableOp)
            buffer = self._store.array(root.node, root.shape)
        else:
            buffer = self._prepared[root].buffer
        self._views[value] = self._view(value, buffer)
        return self._views[value]

    def _view(self, value: Value, buffer: Any) -> Any:
        offset = value.root.offset if value.root.storage == "arena" else 0
        return open_device(value.root.device).view(buffer, offset, *value.form)

    def compute(
        self, feeds: Mapping[Op, Any], pool: ResultPool, observer: Observer | None = None
    ) -> list[Any]:
        """Returns the results, and changes no variable. Call `release` afterwards."""
        for device in self._accelerators:
            device.deliver_reports()
        buffers = self._buffers
        for node, value in self._large_feeds:
            buffers[value] = feeds[node]
        for node, copy, array in self._small_feeds:
            copy(array, feeds[node])
        for root, nbytes in self._fresh:
            buffers[root] = pool.take(root.device, nbytes, 2 * len(self._fresh) + 2)
        for root, places in self._places.items():
            start = buffers[root].ctypes.data
            for words, position, offset in places:
                words[position] = start + offset
        for index in self._rebound:
            self._calls[index] = self._bind(self._steps[index])
        store = self._store
        try:
            if self._feed_checks:
                self._check_feeds(feeds)
            if self._prepared and (
                self._prepared_at != store.version or store.prepared.being_written
            ):
                self._prepare(observer)
            if self._whole and observer is None:
                self._whole()
            else:
                self._run("run", observer)
        finally:
            for device in self._accelerators:
                device.finish_checks()
        return [result() for result in self._results]

    def _prepare(self, observer: Observer | None) -> None:
        """Brings the prepared weights up to date, unless other plans have."""
        store, buffers = self._store, self._prepared.values()
        if store.prepared.being_written:  # some run stopped halfway through a shared buffer
            store.version += 1
        store.prepared.being_written = True
        # An observer has to see how this plan's own values come about.
        if observer is not None or any(buffer.version != store.version for buffer in buffers):
            self._run("prepare", observer)
            for buffer in buffers:
                buffer.version = store.version
        store.prepared.being_written = False
        self._prepared_at = store.version

    def report(self, warn: Warn) -> None:
        """Passes on the latest run's warnings: at once on the CPU, and later from a GPU."""
        for device, values, arrays in self._reports:
            device.report(arrays, functools.partial(_read_reports, values, warn))

    def commit_calls(self) -> list[Call]:
        """The calls that write the run's new values into the variables."""
        joined, calls = self._joined, self._calls
        writes = [
            joined[i].uninterruptible() if i in joined else calls[i] for i in self._phases["commit"]
        ]
        return [*writes, *self._copies]

    def release(self) -> None:
        """Lets go of this run's feeds and results."""
        for index in self._rebound:
            self._calls[index] = _unbound
        self._buffers.clear()

    def _result(self, value: Value | None) -> Call:
        """What gives the caller this value, after a run."""
        if value is None:
            return lambda: None
        device, root, buffers = open_device(value.device), value.root, self._buffers
        if root.storage == "result":
            form = value.form
            return lambda: device.view(buffers[root], 0, *form)
        array = self.array(value)

        def copy() -> Any:
            result = device.empty(value.shape, value.dtype)
            device.copy(result, array)
            return result

        return array.copy if value.device == HOST else copy

    def _feed_of(self, step: Step) -> Value | None:
        """The feed that the step's first input is, or is a view or a copy of."""
        return self.plan.feeds.get(step.inputs[0].root.node)

    def _check_feeds(self, feeds: Mapping[Op, Any]) -> None:
        """Where the host still has the values, it need not wait for the device."""
        for fed, check in self._feed_checks:
            device, array = open_device(fed.device), feeds[fed.node]
            if (source := device.host_source(array)) is not None:
                check([source])
            else:
                device.check([array], check)

    def _arrays(self, step: Step) -> tuple[list[Any], list[Any]]:
        pairs = zip(step.outputs, step.needed, strict=True)
        outputs = [self.array(value) if needed else None for value, needed in pairs]
        return [self.array(value) for value in step.inputs], outputs

    def _bind_for_good(self, step: Step) -> Call:
        """The step's call for all runs, or else `_unbound`."""
        roots = _per_run(step)
        if not roots:
            return self._bind(step)
        if step.device != HOST:
            return _unbound
        for root in roots:
            if root not in self._buffers:  # a stand-in, whose pages are never touched
                buffer = open_device(HOST).allocate(root.nbytes)
                self._buffers[root] = self._view(root, buffer) if root.storage == "feed" else buffer
        if not isinstance(call := self._bind(step), NativeCall):
            return _unbound
        for root in roots:
            places, stand_in = self._places.setdefault(root, []), self._buffers[root]
            start = stand_in.ctypes.data
            places += [(words, i, words[i] - start) for words, i in call.detach(stand_in.base)]
        return call

    def _join(self, phase: str) -> list[int]:
        """The steps at which the phase's calls start, once native neighbours are joined."""
        own, starts = [i for i, step in enumerate(self._steps) if step.phase == phase], []
        for kind, group in itertools.groupby(own, lambda index: type(self._calls[index])):
            indices: list[int] = list(group)
            if issubclass(kind, NativeCall):
                calls: list[Any] = [self._calls[index] for index in indices]
                self._joined[indices[0]], indices = kind.joined(calls), indices[:1]
            starts += indices
        return starts

    def _bind(self, step: Step) -> Call:
        assert step.kernel is not None
        device, scratch = open_device(step.device), step.scratch and self.array(step.scratch)
        inputs, outputs = self._arrays(step)
        with device.current():
            call = device.confine(step.kernel.bind(inputs, outputs, scratch))
        if (check := step.kernel.input_check) is None or self._feed_of(step):
            return call

        def checked() -> None:
            call()
            device.check(inputs[:1], check)

        return checked

    @np.errstate(all="ignore")  # NaN and inf are values here, as on the other back ends
    def _run(self, phase: str, observer: Observer | None) -> None:
        calls, joined, index = self._calls, self._joined, 0
        try:
            if observer is None:
                for index in self._phases[phase]:
                    (joined.get(index) or calls[index])()
            else:
                for index, step in enumerate(self._steps):
                    if step.phase == phase:
                        with open_device(step.device).current():
                            observer(step, *self._arrays(step), calls[index])
        except Exception as error:
            if not isinstance(error, HetuError):
                step = self._steps[index]
                if isinstance(error, MemoryError) and step.device != HOST:
                    problem = f"{step.device} is out of memory: {error}"
                    raise step.op.error(OutOfMemoryError, problem) from error
                error.add_note(str(step.op.error(HetuError, f"failed on back end {step.backend}")))
            raise


def _read_reports(values: Sequence[Value], warn: Warn, reports: Sequence[Array]) -> None:
    for value, report in zip(values, reports, strict=True):
        if report.tobytes().strip(b"\0"):
            assert isinstance(value.node, Builtin)
            for warning, once in value.node.warnings(report):
                warn(warning, once)
