"""Fast back ends against the NumPy reference."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hetu_bn.debug.statistics import peek
from hetu_bn.debug.tables import in_creation_order
from hetu_bn.devices import Call
from hetu_bn.dtypes import FLOAT64, FLOATS, Array, DType, is_bfloat16, widened
from hetu_bn.errors import BackendWarning
from hetu_bn.graph.node import Op, rewired
from hetu_bn.graph.traversal import as_nodes
from hetu_bn.ir import Step
from hetu_bn.ndarray import accept
from hetu_bn.ops.arguments import number
from hetu_bn.placement import HOST, Ctx
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.table import fused_nodes, subject
from hetu_bn.runtime.executor import Executor
from hetu_bn.runtime.feeds import require_slots
from hetu_bn.runtime.replay import host_copies, host_copy, keep_original, overwritten, reference


def _epsilon(dtype: DType) -> float:
    return 2**-7 if is_bfloat16(dtype) else float(np.finfo(dtype).eps)


def largest_number(dtype: DType) -> float:
    """The largest finite value of a floating-point type."""
    return (2 - 2**-7) * 2.0**127 if is_bfloat16(dtype) else float(np.finfo(dtype).max)


def default_tolerance(dtypes: Sequence[DType]) -> float:
    """For values computed from these types, relative to the largest of them."""
    floats = [dtype for dtype in dtypes if dtype in FLOATS]
    return max((1e-10 if d == FLOAT64 else max(1e-4, 2 * _epsilon(d)) for d in floats), default=0)


def difference(got: Array, exact: Array, tolerance: float, slack: Any = 0) -> str | None:
    """How `got` differs, if that is by more than tolerance * max |exact| + slack."""
    if got.shape != exact.shape:
        return f"shape {got.shape} where the reference has {exact.shape}"
    with np.errstate(all="ignore"):
        rounded = exact.astype(got.dtype).astype(FLOAT64)  # it may overflow or underflow
        got, exact = got.astype(FLOAT64), exact.astype(FLOAT64)
        allowed = tolerance * np.abs(exact[np.isfinite(exact)]).max(initial=0) + slack
        error = np.abs(got - exact)
    wrong = ~((error <= allowed) | (got == rounded) | (np.isnan(got) & np.isnan(exact)))
    if not wrong.any():
        return None
    worst = tuple(map(int, np.unravel_index(np.argmax(np.where(wrong, error, -1)), got.shape)))
    return (
        f"{got[worst]:.8g} at {worst} where the reference has {exact[worst]:.8g}; "
        f"{wrong.sum()} of {wrong.size} values differ"
    )


def _shaken(x: Array, noise: float, rng: np.random.Generator) -> tuple[Array, Array]:
    """Each value moved up or down by this share of itself, and moved the other way."""
    wide = x.astype(FLOAT64)
    # Whole numbers are exact, and may be class indices.
    fractions = np.where(np.isfinite(wide) & (wide != np.round(wide)), wide, 0)
    move = noise * fractions * rng.choice([-1, 1], x.shape)
    return (wide + move, wide - move) if move.any() else (x, x)


def _first_difference(
    outputs: Sequence[Any],
    evaluate: Callable[[Sequence[Array], np.random.Generator | None], Sequence[Any]],
    inputs: Sequence[Array],
    tolerance: float,
    noise: float,
) -> tuple[int, str] | None:
    """The first output that `evaluate` contradicts.

    A sum that cancels, or a ReLU's gradient near 0, magnifies rounding without limit. So an output
    may also be off by about as much as relative `noise` in the inputs moves the reference. On those
    noisy runs `evaluate` gets a generator, for rounding errors of its own.
    """
    exact = evaluate(inputs, None)

    @functools.cache
    def shaken() -> list[Sequence[Any]]:
        rng = np.random.default_rng(0)
        draws = [[_shaken(x, noise, rng) for x in inputs] for _ in range(3)]
        return [evaluate([x[side] for x in draw], rng) for draw in draws for side in (0, 1)]

    for index, got in enumerate(outputs):
        if got is not None and difference(got, exact[index], tolerance):
            with np.errstate(all="ignore"):
                moved = [np.abs(r[index].astype(FLOAT64) - exact[index]) for r in shaken()]
            spread = np.nan_to_num(np.max(moved, axis=0), posinf=0)
            slack = 4 * (spread + spread.mean())
            if got.dtype in FLOATS:  # a device may flush subnormal numbers to zero
                slack += np.finfo(widened(got.dtype)).tiny
            if problem := difference(got, exact[index], tolerance, slack):
                return index, problem
    return None


def _spoil(outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    """Fills a host kernel's outputs with NaN, so that it cannot pass on what they held before."""
    on_host = [x for x in inputs if isinstance(x, np.ndarray)]
    for out in outputs:
        is_float = isinstance(out, np.ndarray) and out.dtype in FLOATS
        if is_float and not any(np.may_share_memory(out, x) for x in on_host):
            out[...] = np.nan


def _reference(
    step: Step, inputs: Sequence[Array], rng: np.random.Generator | None, overflows: bool = False
) -> list[Any]:
    """The step in float64.

    A value inside a fused step may act as its own type would: with `rng` it gets a rounding error,
    and with `overflows` it becomes infinite beyond the type's range.
    """
    if step.parts and (rng or overflows):
        arrays = dict(zip(step.inputs, inputs, strict=True))
        for part in step.parts:
            results = _reference(part, [arrays[x] for x in part.inputs], None)
            for value, y in zip(part.outputs, results, strict=True):
                if y is not None and value.dtype in FLOATS:
                    if overflows:
                        beyond = abs(y) > largest_number(value.dtype)
                        y = np.where(beyond, np.copysign(np.inf, y), y)
                    if rng:
                        y = _shaken(y, _epsilon(value.dtype) / 2, rng)[0]
                arrays[value] = y
        return [arrays[value] for value in step.outputs]
    if step.op_type == "RunningStatisticsOp":
        # It skips a batch that would overflow the variables, which here are widened.
        *state, batch = inputs
        fits = np.abs(batch) <= np.finfo(step.outputs[0].dtype).max
        inputs = [*state, np.where(fits, batch, np.inf)]
    return reference(step, inputs)


def _settled(step: Step, inputs: Sequence[Array], outputs: list[Any]) -> list[Any]:
    """The outputs, with the reference's value where right algorithms differ on NaN and infinity."""
    ruined = [not np.isfinite(x).all() for x in inputs]
    is_norm, is_conv = "Norm" in step.op_type and any(ruined), "Conv" in step.op_type
    if is_norm or (is_conv and any(ruined[1:])):
        for got, exact in zip(outputs, reference(step, inputs), strict=True):
            if got is None or np.isfinite(got).all():
                continue
            if is_norm:
                # Centring turns infinity into NaN, which a fused ReLU then does not clip to 0.
                clipped = (exact == 0) & any(ruined[1:])
                either = ~np.isfinite(got) & (~np.isfinite(exact) | clipped)
            else:
                # A convolution may skip its padding, or multiply those zeros by an infinite weight.
                planes = ~np.isfinite(exact).all(tuple(range(2, exact.ndim)), keepdims=True)
                either = planes & (np.isnan(got) | np.isnan(exact))
            got[either] = exact[either]
    if step.op_type == "MaxPool2dGradientOp" and ruined[0]:
        # A maximum that is NaN has no derivative, and cuDNN does not say which input gets it.
        planes = np.isnan(inputs[0]).any(tuple(range(2, inputs[0].ndim)))
        outputs[0][planes] = reference(step, inputs)[0][planes]
    return outputs


def _check_step(
    tolerance: float | None, step: Step, inputs: Sequence[Any], outputs: Sequence[Any], call: Call
) -> None:
    """An observer. The reference gets the step's own inputs, so earlier rounding cannot add up."""
    keep_original(step, inputs)
    if step.backend == "numpy":
        call()
        return
    before = host_copies(step.inputs, inputs)
    _spoil(outputs, inputs)
    call()
    dtypes = [value.dtype for value in (*step.inputs, *step.results)]
    results = _settled(step, before, host_copies(step.outputs, outputs))

    def compare(overflows: bool) -> tuple[int, str] | None:
        return _first_difference(
            results,
            functools.partial(_reference, step, overflows=overflows),
            before,
            default_tolerance(dtypes) if tolerance is None else tolerance,
            noise=16 * max(_epsilon(widened(dtype)) for dtype in dtypes or [FLOAT64]),
        )

    # A fused kernel may keep its inner values wide, or overflow where its ops alone would.
    if (found := compare(overflows=False)) and (not step.parts or compare(overflows=True)):
        raise _Diverged(step, f"gives {found[1]}" + (f" in output {found[0]}" if found[0] else ""))
    reused = {step.inputs[index].root for index in overwritten(step)}
    for value, array, old in zip(step.inputs, inputs, before, strict=True):
        if value.root not in reused and host_copy(value, array).tobytes() != old.tobytes():
            raise _Diverged(step, f"wrote into its input {value.node.name}")


class _Diverged(Exception):
    def __init__(self, step: Step, problem: str) -> None:
        self.step, self.problem = step, problem

    def report(self) -> AssertionError:
        kernel = self.step.backend
        if self.step.implementation:
            kernel += f" ({self.step.implementation})"
        if fused := fused_nodes(self.step):
            kernel += f", fusing it with {', '.join(node.name for node in fused)},"
        return subject(self.step).error(AssertionError, f"back end {kernel} {self.problem}")


def check_steps(
    executor: Executor,
    feed_dict: Mapping[Op, Any],
    inference: bool | None,
    tolerance: float | None = None,
) -> Plan:
    """Holds each kernel of a run against NumPy, and returns the plan. No state changes."""
    observer = functools.partial(_check_step, tolerance)
    try:
        return executor._run("default", None, feed_dict, inference, observer, commit=False)[0]
    except _Diverged as diverged:
        raise diverged.report() from None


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

    def evaluate(inputs: Sequence[Array], rng: object) -> list[Any]:
        plain.load_dict(dict(zip(state, inputs[len(feeds) :], strict=True)), strict=False)
        return peek(plain, "default", None, dict(zip(feeds, inputs, strict=False)), inference)

    if tolerance is None:
        tolerance = default_tolerance([node.dtype for node in twins if node.dtypes])
    inputs = [*feeds.values(), *state.values()]
    if found := _first_difference(results, evaluate, inputs, tolerance, noise=tolerance):
        problem = f"each kernel agrees with NumPy, but the plan as a whole gives {found[1]}"
        raise nodes[found[0]].error(AssertionError, problem)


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
        tolerance: Relative to an output's largest value. By default 1e-4 for float32, 1e-10 for
            float64, and twice the type's epsilon for half precision.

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
            plan = check_steps(executor, feed_dict, inference, tolerance)
        _check_results(executor, fetches, feed_dict, inference, tolerance)
    return plan
