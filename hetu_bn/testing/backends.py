"""Fast back ends against the NumPy reference."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hetu_bn.backends.steps import Step
from hetu_bn.core.devices import Call
from hetu_bn.core.dtypes import FLOAT64, FLOATS, Array, widened
from hetu_bn.core.errors import BackendWarning
from hetu_bn.core.placement import HOST, Ctx
from hetu_bn.debug.graphs import in_creation_order
from hetu_bn.debug.statistics import peek
from hetu_bn.graph.names import name_of
from hetu_bn.graph.node import Op, rewired
from hetu_bn.graph.traversal import as_nodes
from hetu_bn.ndarray import accept
from hetu_bn.ops.base.arguments import number
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.table import fused_nodes, subject
from hetu_bn.runtime.executor import Executor
from hetu_bn.runtime.feeds import require_slots
from hetu_bn.runtime.replay import host_copies, keep_original
from hetu_bn.testing.answers import first_problem, mismatch
from hetu_bn.testing.guards import Guarded
from hetu_bn.testing.rounding import default_tolerance


class Mismatch(AssertionError):
    """What a check found, as opposed to an assertion in the code that it checks."""


def difference(got: Array, exact: Array, tolerance: float, slack: Any = 0) -> str | None:
    """How `got` differs, if that is by more than tolerance * max |exact| + slack."""
    if got.shape != exact.shape:
        return f"shape {got.shape} where the reference has {exact.shape}"
    with np.errstate(all="ignore"):
        same = got == exact.astype(got.dtype)  # it may overflow or underflow
        found, right = got.astype(FLOAT64), exact.astype(FLOAT64)
        allowed = tolerance * np.abs(right[np.isfinite(right)]).max(initial=0) + slack
        close = (np.abs(found - right) <= allowed) | (np.isnan(found) & np.isnan(right))
        return mismatch(got, exact, ~(same | close))


class StepChecker:
    """An observer that holds each kernel against NumPy.

    The reference gets the step's own inputs, so earlier rounding cannot add up.
    """

    def __init__(self, covers: Callable[[Step], bool], tolerance: float | None = None) -> None:
        self._covers, self._tolerance = covers, tolerance
        self._memory: dict[Step, Guarded] = {}

    def __call__(
        self, step: Step, inputs: Sequence[Any], outputs: Sequence[Any], call: Call
    ) -> None:
        """Runs the step, and raises `Mismatch` if its kernel is wrong."""
        keep_original(step, inputs)
        if not self._covers(step):
            call()
            return
        if step not in self._memory:
            self._memory[step] = Guarded(step)
        before = host_copies(step.inputs, inputs)
        problem = self._memory[step].run(inputs, outputs)
        results = host_copies(step.outputs, outputs)
        if found := first_problem(step, before, results, self._tolerance):
            problem = f"{problem}, and gives {found}" if problem else f"gives {found}"
        if problem:
            kernel = step.backend + (f" ({step.implementation})" if step.implementation else "")
            if fused := fused_nodes(step):
                kernel += f", fusing it with {', '.join(map(name_of, fused))},"
            raise subject(step).error(Mismatch, f"back end {kernel} {problem}")

    def run(
        self, executor: Executor, feeds: Mapping[Op, Any], inference: bool | None, commit: bool
    ) -> Plan:
        """Checks the steps of one run, and returns its plan."""
        try:
            return executor._run("default", None, feeds, inference, self, commit)[0]
        except Mismatch as found:
            raise Mismatch(*found.args) from None  # without the note that a step has failed


def _shaken(x: Array, noise: float, rng: np.random.Generator) -> tuple[Array, Array]:
    """Each value moved up or down by this share of itself, and moved the other way."""
    wide = x.astype(FLOAT64)
    # Whole numbers are exact, and may be class indices.
    fractions = np.where(np.isfinite(wide) & (wide != np.round(wide)), wide, 0)
    move = noise * fractions * rng.choice([-1, 1], x.shape)
    return (wide + move, wide - move) if move.any() else (x, x)


def _check_results(
    executor: Executor,
    nodes: Sequence[Op],
    feed_dict: Mapping[Op, Any],
    inference: bool | None,
    tolerance: float | None,
) -> None:
    """Right kernels can still be wired wrongly, so this holds the whole plan against the graph."""
    twins: dict[Op, Op] = {}
    for node in in_creation_order(nodes):
        twins[node] = rewired(node, twins, ctx=None)
    fetches = [twins[node] for node in nodes]
    plain = Executor(fetches, ctx=HOST, seed=0, backends=["numpy"], optimize=False)
    results = peek(executor, "default", None, feed_dict, inference)
    feeds = {twins[n]: accept(x, HOST, n.dtype) for n, x in feed_dict.items() if n in twins}
    state = plain.state_dict()

    def evaluate(inputs: Sequence[Array]) -> list[Any]:
        plain.load_dict(dict(zip(state, inputs[len(feeds) :], strict=True)), strict=False)
        return peek(plain, "default", None, dict(zip(feeds, inputs, strict=False)), inference)

    if tolerance is None:
        tolerance = default_tolerance([node.dtype for node in twins if node.dtypes])
    inputs, rng = [*feeds.values(), *state.values()], np.random.default_rng(0)
    shaken: list[list[Any]] = []
    for index, (got, exact) in enumerate(zip(results, evaluate(inputs), strict=True)):
        if got is None or not difference(got, exact, tolerance):
            continue
        # A sum that cancels, or a ReLU's gradient near 0, magnifies rounding without limit. So a
        # result may also be off by about as much as noise in the inputs moves the reference.
        if not shaken:
            draws = [[_shaken(x, tolerance, rng) for x in inputs] for _ in range(3)]
            shaken = [evaluate([x[side] for x in draw]) for draw in draws for side in (0, 1)]
        with np.errstate(all="ignore"):
            moved = [np.abs(each[index].astype(FLOAT64) - exact) for each in shaken]
        spread = np.nan_to_num(np.max(moved, axis=0), posinf=0)
        slack = 4 * (spread + spread.mean())
        if got.dtype in FLOATS:  # a device may flush subnormal numbers to zero
            slack += np.finfo(widened(got.dtype)).tiny
        if found := difference(got, exact, tolerance, slack):
            problem = f"each kernel agrees with NumPy, but the plan as a whole gives {found}"
            raise nodes[index].error(Mismatch, problem)


def compare_backends(
    nodes: Op | Sequence[Op],
    feed_dict: Mapping[Op, Any],
    *,
    backends: Sequence[str] | None = None,
    ctx: Ctx = None,
    inference: bool | None = None,
    tolerance: float | None = None,
) -> Plan:
    """Checks a graph on some back ends against NumPy in float64, kernel by kernel.

    Returns the plan that was checked, whose steps say which back ends ran.

    Args:
        nodes: One node or several.
        feed_dict: An array for each placeholder.
        backends: As for `Executor`; by default, those of the device.
        ctx: The device.
        inference: As for `Executor.run`.
        tolerance: Allows each value this share of its output's largest, on top of what rounding
            explains.

    Raises:
        AssertionError: It names the first node on which the back ends and NumPy disagree.
    """
    fetches, feed_dict = as_nodes(nodes, "nodes"), require_slots(feed_dict)
    tolerance = None if tolerance is None else number("tolerance", tolerance, 0, 1)
    # The returned plan tells which steps fell back.
    with warnings.catch_warnings(action="ignore", category=BackendWarning):
        # Unfused first, so that a fused kernel is blamed only for what its parts get right.
        for optimize in (False, True):
            executor = Executor(fetches, ctx=ctx, seed=0, backends=backends, optimize=optimize)
            checker = StepChecker(lambda step: step.backend != "numpy", tolerance)
            plan = checker.run(executor, feed_dict, inference, commit=False)
        _check_results(executor, fetches, feed_dict, inference, tolerance)
    return plan
