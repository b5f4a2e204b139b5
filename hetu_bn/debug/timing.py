"""Where the time of a run goes."""

import functools
import json
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hetu_bn.backends.steps import Step, Value
from hetu_bn.core.devices import Call, open_device
from hetu_bn.core.placement import HOST, Context
from hetu_bn.core.tables import Table
from hetu_bn.graph.names import name_of
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.arguments import integer
from hetu_bn.planner.fallbacks import flops
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.table import fused_nodes, subject
from hetu_bn.runtime.executor import Executor
from hetu_bn.runtime.replay import keep_original


@dataclass(frozen=True)
class Timing:
    """The time of one step, or of all the steps of one op type, in a `Profile`.

    Attributes:
        name: The step's, as in the plan, or the op type.
        op_type: That of the step's main op.
        backend: The back end, or several with commas between them.
        seconds: The median time.
        share: Of the time in all steps, from 0 to 1.
        flops: 0 except for convolutions and matrix products.
        bytes: Each input read once and each output written once.
    """

    name: str
    op_type: str
    backend: str
    seconds: float
    share: float
    flops: int
    bytes: int


@dataclass(frozen=True, repr=False)
class Profile:
    """What `profile` returns. Print it for a table of the steps, and one of the op types.

    Attributes:
        steps: In the order they ran.
        op_types: The slowest first.
    """

    steps: list[Timing]
    op_types: list[Timing]
    _events: list[dict[str, Any]]

    @property
    def seconds(self) -> float:
        """The time of all steps of one run."""
        return sum(step.seconds for step in self.steps)

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes every timed run in Chrome's trace event format, which Perfetto opens.

        Each device also gets a track of the bytes that are in use during each step.
        """
        trace = {"traceEvents": self._events, "displayTimeUnit": "ms"}
        Path(path).write_text(json.dumps(trace), encoding="utf-8")

    def __repr__(self) -> str:
        return "\n\n".join(self._tables())

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in self._tables())

    def _tables(self) -> list[Table]:
        figures = ["ms", "share", "GFLOP/s", "GB/s"]
        steps = [[t.name, t.op_type, t.backend, *_figures(t)] for t in self.steps]
        kinds = [[t.op_type, t.backend, *_figures(t)] for t in self.op_types]
        total = f"{self.seconds * 1e3:.3f} ms in {len(self.steps)} steps"
        return [
            Table.of(["name", "op", "back end", *figures], steps, figures, (), ["share", "op"]),
            Table.of(["op", "back end", *figures], kinds, figures, [total]),
        ]


def _figures(timing: Timing) -> list[str]:
    rate = f"{(timing.flops or timing.bytes) / max(timing.seconds, 1e-9) / 1e9:.1f}"
    rates = [rate, ""] if timing.flops else ["", rate]
    return [f"{timing.seconds * 1e3:.3f}", f"{timing.share:.1%}", *rates]


def _bytes(step: Step) -> int:
    return sum(value.nbytes for value in {*step.inputs, *step.results})


class _Clock:
    """An observer that notes when each step starts and ends."""

    def __init__(self) -> None:
        self.spans: list[tuple[Step, float, float]] = []
        self._waits: dict[Context, Call] = {HOST: lambda: None}

    def __call__(self, step: Step, inputs: Sequence[Any], out: Sequence[Any], call: Call) -> None:
        keep_original(step, inputs)
        if step.device not in self._waits:
            # A device works in the background; a copy to the host waits for it.
            device = open_device(step.device)
            self._waits[step.device] = functools.partial(device.to_host, device.allocate(1))
        wait = self._waits[step.device]
        wait()
        start = time.perf_counter()
        call()
        wait()
        self.spans.append((step, start, time.perf_counter()))


def _bytes_in_use(plan: Plan) -> dict[Step, dict[Context, int]]:
    """During each step: its scratch space, and the values computed so far that are still needed."""
    last_use = {v.root: step for step in plan.steps for v in (*step.results, *step.inputs)}
    kept = {value.root for value in plan.kept_values()}
    live: list[Value] = []
    usage = {}
    for step in plan.steps:
        live += [value for value in step.results if value.base is None and value.nbytes]
        during = [*live, *filter(None, [step.scratch])]
        # An output that overwrites an input lies at the same offset.
        places = {(v.device, v.offset if v.storage == "arena" else v): v.nbytes for v in during}
        usage[step] = dict.fromkeys(plan.arena_bytes, 0)
        for (device, _), nbytes in places.items():
            usage[step][device] = usage[step].get(device, 0) + nbytes
        live = [value for value in live if value in kept or last_use[value] is not step]
    return usage


def _events(
    step: Step, start: float, end: float, memory: Mapping[Context, int]
) -> Iterator[dict[str, Any]]:
    details = {
        "op": step.op_type,
        "back end": step.backend,
        "implementation": step.implementation,
        "fused with": ", ".join(map(name_of, fused_nodes(step))),
        "origin": str(subject(step).origin),
    }
    times = {"ph": "X", "ts": start * 1e6, "dur": (end - start) * 1e6, "pid": 1, "tid": 1}
    yield {"name": name_of(subject(step)), "cat": step.part, **times, "args": details}
    for device, nbytes in memory.items():
        counter = {"ph": "C", "ts": start * 1e6, "pid": 1, "args": {"bytes": nbytes}}
        yield {"name": f"memory on {device}", **counter}


def profile(
    executor: Executor,
    name: str = "default",
    feed_dict: Mapping[Op, Any] | None = None,
    *,
    runs: int = 5,
    inference: bool | None = None,
) -> Profile:
    """Times each step of a run. It changes no variable, random state or loader position.

    `name`, `feed_dict` and `inference` are those of `Executor.run`. A step's time is its median
    over `runs` runs, after one to warm up.

    >>> import hetu_bn as ht
    >>> y = ht.matmul_op(ht.init.ones((8, 8)), ht.placeholder_op("x"))
    >>> profile = ht.debug.profile(ht.Executor([y]), feed_dict={y.inputs[1]: [[1]] * 8})
    >>> sum(step.flops for step in profile.steps)
    128
    """
    runs, clock = integer("runs", runs, 1), _Clock()
    with executor._store.lock:
        plan, _ = executor._run(name, None, feed_dict, inference, clock, commit=False)
        clock.spans.clear()
        for _ in range(runs):
            executor._run(name, None, feed_dict, inference, clock, commit=False)
    samples = defaultdict(list)
    for step, start, end in clock.spans:
        samples[step].append(end - start)
    seconds = {step: statistics.median(times) for step, times in samples.items()}
    total = sum(seconds.values()) or 1.0

    def timing(label: str, steps: Sequence[Step]) -> Timing:
        spent = sum(seconds[step] for step in steps)
        backends = ", ".join(dict.fromkeys(step.backend for step in steps))
        work = sum(map(flops, steps)), sum(map(_bytes, steps))
        return Timing(label, steps[0].op_type, backends, spent, spent / total, *work)

    by_type = defaultdict(list)
    for step in seconds:
        by_type[step.op_type].append(step)
    kinds = [timing(op_type, steps) for op_type, steps in by_type.items()]
    first = clock.spans[0][1] if clock.spans else 0.0
    memory, names = _bytes_in_use(plan), plan.names
    with names.in_use():
        events = [
            event
            for step, start, end in clock.spans
            for event in _events(step, start - first, end - first, memory.get(step, {}))
        ]
    return Profile(
        [timing(names[subject(step)], [step]) for step in seconds],
        sorted(kinds, key=lambda kind: -kind.seconds),
        events,
    )
