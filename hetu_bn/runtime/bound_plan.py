"""A plan whose kernels are bound to memory, so that a run is a loop over calls."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hetu_bn.backends.steps import Opaque, PointerSetter, Step, Value, strides
from hetu_bn.core.devices import BYTE, Call, open_device
from hetu_bn.core.dtypes import Array
from hetu_bn.core.errors import HetuError, OutOfMemoryError
from hetu_bn.core.placement import HOST, Context
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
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


def _moves(step: Step) -> list[tuple[Value, PointerSetter | None]]:
    """The step's large feeds and results, each with what points its kernel at them."""
    assert step.kernel is not None
    used = [*(True for _ in step.inputs), *step.needed]
    return [
        (value.root, step.kernel.pointer_setters.get(position))
        for position, value in enumerate((*step.inputs, *step.outputs))
        if used[position] and value.root.storage in _PER_RUN
    ]


class BoundPlan:
    """Runs one plan.

    Large feeds and results are not copied. Before each run, the kernels that use them get their new
    addresses, or are bound again.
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
        self._calls: list[Call] = []
        self._pointer_setters: dict[Value, list[PointerSetter]] = {}
        self._to_bind: list[int] = []  # for the next run
        self._rebound: list[int] = []  # for every run
        for index, step in enumerate(self._steps):
            moves = _moves(step)
            self._calls.append(_unbound if moves else self._bind(step))
            if moves:
                self._to_bind.append(index)
            if not all(pointer_setter for _, pointer_setter in moves):
                self._rebound.append(index)
            for root, pointer_setter in moves:
                if pointer_setter:
                    self._pointer_setters.setdefault(root, []).append(pointer_setter)
        for statistic in plan.spared:
            self.array(statistic)
        self._results = [self._result(value) for value in plan.results]
        self._commit_start = sum(step.phase != "commit" for step in self._steps)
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
        root = value.root
        device, offset = open_device(root.device), root.offset if root.storage == "arena" else 0
        if isinstance(value.layout, Opaque):
            return device.view(buffer, offset, (value.nbytes,), BYTE, (1,))
        steps = strides(value.shape, value.layout, value.dtype.itemsize)
        return device.view(buffer, offset, value.shape, value.dtype, steps)

    def compute(
        self, feeds: Mapping[Op, Any], pool: ResultPool, observer: Observer | None = None
    ) -> list[Any]:
        """Returns the results, and changes no variable. Call `release` afterwards."""
        for device in self._accelerators:
            device.deliver_reports()
        buffers = self._buffers
        for node, value in self.plan.feeds.items():
            if value.storage == "feed":
                buffers[value] = feeds[node]
            else:
                open_device(value.device).copier(self.array(value), feeds[node])()
        for root, nbytes in self._fresh:
            buffers[root] = pool.take(root.device, nbytes, 2 * len(self._fresh) + 2)
        for root, pointer_setters in self._pointer_setters.items():
            address = buffers[root].ctypes.data
            for move in pointer_setters:
                move(address)
        for index in self._to_bind:
            self._calls[index] = self._bind(self._steps[index])
        self._to_bind = self._rebound
        store = self._store
        try:
            if self._feed_checks:
                self._check_feeds(feeds)
            if self._prepared and (
                self._prepared_at != store.version or store.prepared.being_written
            ):
                self._prepare(observer)
            self._run(len(self.plan.prepare), self._commit_start, observer)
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
            self._run(0, len(self.plan.prepare), observer)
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
        return [*self._calls[self._commit_start :], *self._copies]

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
            view = value.shape, value.dtype, strides(value.shape, value.order, value.dtype.itemsize)
            return lambda: device.view(buffers[root], 0, *view)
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

    def _run(self, start: int, stop: int, observer: Observer | None) -> None:
        calls, index = self._calls, start
        try:
            if observer is None:
                for index in range(start, stop):
                    calls[index]()
            else:
                for index in range(start, stop):
                    step = self._steps[index]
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
