"""Makes a graph with its derivatives from a case's ranges, and checks its runs."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from hetu_bn.core.dtypes import FLOATS, Array
from hetu_bn.graph.autodiff import gradients
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import VariableOp
from hetu_bn.planner.plan import Plan
from hetu_bn.runtime.executor import Executor
from hetu_bn.testing.backends import Mismatch, StepChecker, difference
from hetu_bn.testing.draws import Drawing
from hetu_bn.testing.report import Target
from hetu_bn.testing.rounding import default_tolerance
from hetu_bn.testing.values import KINDS, NOT_FINITE, SERIES

Case = Callable[[Drawing], Any]
_TRAINING_RUNS = 2


class Problem:
    """One draw of a case: the nodes to fetch, and how to run them."""

    def __init__(self, case: Case, draw: Drawing) -> None:
        self.draw = d = draw
        made = case(d)
        self.text = d.text(made)
        self.nodes: list[Op] = made if isinstance(made, list) else [made]
        order = topo_sort(self.nodes)
        for node in order:
            d.require_fits(node.static_shape or ())
        self.settings = [*d.ranges]  # the case's own choices, as opposed to those below
        self._updates = not self.nodes[0].dtypes
        if not self._updates and self.nodes[0].dtype in FLOATS:
            weights = [n for n in order if isinstance(n, VariableOp) and n.trainable]
            fed = [each.node for each in d.inputs if each.node.dtype in FLOATS and each.is_free]
            self._differentiate([*fed, *weights])
        self._optimize = d.pick("optimize", [True, False])
        self._earlier_updates = d.pick("earlier updates", [0, 70_000][: 1 + self._updates])
        self.is_large = any(math.prod(each.shape) > 2**14 for each in d.inputs)
        self._threads = d.pick("threads", [3, 1, 2, 7]) if self.is_large else 1
        self._moves = d.pick("other arrays in each run", [False, True])
        free = [i for i, each in enumerate(d.inputs) if each.is_free]
        self._kinds = d.pick_some("values", list(KINDS), SERIES)
        places: list[int | str] = [*free[:1], "all", *free[1:6]]
        self._places = d.pick_some("values in", places, {"each": places})

    def _differentiate(self, sources: list[Op]) -> None:
        d = self.draw
        if not sources or not (order := d.pick("derivatives", [1, 0, 2])):
            return
        # A kernel gets None for an output that nothing reads.
        wanted = d.pick(
            "gradient of", ["all", *range(min(len(sources), 4))][: 9 if sources[1:] else 1]
        )
        sources = sources if wanted == "all" else [sources[int(wanted)]]
        latest = self.nodes
        for _ in range(order):
            seeds = [
                d.argument("gradient", lambda d, y=y: d.tensor(y.shape, y.dtype)) for y in latest
            ]
            latest = gradients(latest, sources, seeds)
            sources = [*sources, *seeds]
            self.nodes = [*self.nodes, *latest]

    def runs(self) -> Iterator[tuple[dict[Op, Array], bool]]:
        """The feeds of each run, and whether it is to write the variables."""
        is_single = len(self._kinds) == len(self._places) == 1
        # A kernel that keeps something from an earlier run must show it in the later ones.
        is_plain = self._kinds == ["usual"] and not self._moves
        for _ in range(_TRAINING_RUNS if self._updates else is_single and not is_plain):
            yield self.draw.feeds(self.draw.run), True
            self.draw.run += 1
        for kind in self._kinds:
            # Try them in the first input and in all. Inf and NaN in all inputs would hide every
            # result, so those go into each input by itself too.
            for place in self._places[: None if kind in NOT_FINITE else 2]:
                yield self.draw.feeds(self.draw.run, kind, place), is_single

    def _executor(self, target: Target) -> Executor:
        executor = target.executor(self.nodes, self._optimize, self._threads)
        executor.subexecutor["default"].inference = False
        if self._earlier_updates:
            counters = (k for k in executor.state_dict() if k.endswith(("/steps", "_updates")))
            executor.load_dict({name: [self._earlier_updates] for name in counters}, strict=False)
        return executor

    def plan(self, target: Target) -> Plan:
        """The steps of the first run, without running them."""
        return self._executor(target).plan(feed_shapes={})

    def check(self, target: Target) -> list[Plan]:
        """Returns the plans that ran, or raises `Mismatch` at the first kernel that is wrong."""
        checker, executor, twin = StepChecker(target.covers), self._executor(target), None
        plans: dict[Plan, None] = {}
        for feeds, commits in self.runs():
            plans[plan := checker.run(executor, feeds, False, commits)] = None
            if plan.writes and commits:
                # Checking a step waits for it, and keeps it from writing a variable in place. So a
                # twin runs as a user's executor would.
                twin = twin or self._executor(target)
                twin.run(feed_dict=feeds)
                _require_same_state(twin, executor, default_tolerance([self.draw.dtype]))
            if self._moves:
                checker = StepChecker(target.covers)
        return list(plans)


def _require_same_state(twin: Executor, checked: Executor, tolerance: float) -> None:
    state = checked.state_dict()
    for name, value in twin.state_dict().items():
        if problem := difference(value, state[name], tolerance * (value.dtype in FLOATS)):
            found = f"each kernel is right alone, but after a whole run {name} holds {problem}"
            raise Mismatch(found)
    twin.load_dict(state)
