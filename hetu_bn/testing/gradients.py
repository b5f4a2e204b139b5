"""Gradients against finite differences."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hetu_bn.core.dtypes import FLOAT64, FLOATS, Array, as_numbers
from hetu_bn.core.errors import FeedError, GraphError, HetuError, ShapeError
from hetu_bn.debug.graphs import in_creation_order
from hetu_bn.debug.statistics import peek
from hetu_bn.graph.autodiff import gradients
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.names import name_of
from hetu_bn.graph.node import Op, rewired
from hetu_bn.graph.traversal import as_nodes
from hetu_bn.graph.variables import Variable, VariableOp
from hetu_bn.ops.base.arguments import bad_argument, integer, number
from hetu_bn.ops.base.structure import IdentityOp, SelectOp
from hetu_bn.runtime.executor import Executor
from hetu_bn.runtime.replay import widest

# The first suits values near 1. A smaller one stays clear of kinks, a larger one of rounding.
_STEPS = (1e-6, 1e-8, 1e-4)
# How far to move from a kink, relative to the values' size, and how often to try.
_NUDGE, _NUDGES = 1e-2, 3

Shifts = Mapping[Op, Array]


class _Twin:
    """A float64 copy of a graph, in which a feed can shift the value of each node in `wrt`."""

    def __init__(
        self,
        wrt: Sequence[Op],
        feed_dict: Mapping[Op, Any],
        inference: bool,
        backends: Sequence[str] | None,
    ) -> None:
        self.feed_dict, self.inference = feed_dict, inference
        self.executor = Executor([], seed=0, backends=backends)
        self.slots: dict[Op, Op] = {node: Variable("shift", dtype=FLOAT64) for node in wrt}
        self.copies: dict[Op, Op] = {}
        self.shifted: dict[Op, Op] = {}

    def values(self, nodes: Sequence[Op], shifts: Shifts) -> list[Array]:
        if any(node not in self.shifted for node in nodes):
            for node in in_creation_order(nodes):
                if node not in self.shifted:
                    self._copy(node)
        feeds = {slot: shifts.get(node, np.zeros(())) for node, slot in self.slots.items()}
        for node, value in self.feed_dict.items():
            if not isinstance(node, VariableOp):
                feeds[self.copies.get(node, node)] = value
        fetches = [self.shifted[node] for node in nodes]
        return peek(self.executor, "default", fetches, feeds, self.inference)

    def _copy(self, node: Op) -> None:
        changes: dict[str, Any] = {"dtypes": tuple(map(widest, node.dtypes))}
        if isinstance(node, VariableOp) and node in self.feed_dict:
            value = as_numbers(self.feed_dict[node])
            if node.static_shapes and node.static_shapes[0] != value.shape:
                raise node.error(ShapeError, f"expected shape {node.shape}, got {value.shape}")
            changes["sample"] = lambda rng, shape: value
        # A shift applies to output 0, and these read another.
        copy = rewired(node, self.copies if node.output_index else self.shifted, **changes)
        self.copies[node] = copy
        self.shifted[node] = copy + self.slots[node] if node in self.slots else copy


class _Mismatch(NamedTuple):
    node: Op
    problem: str
    at_kink: bool = False


class _Check:
    """The first derivatives of some outputs, in random directions."""

    def __init__(self, twin: _Twin, outputs: Sequence[Op], tolerance: float) -> None:
        self.twin, self.outputs, self.tolerance = twin, outputs, tolerance
        self.rng = np.random.default_rng(len(twin.copies))
        wrt = list(twin.slots)
        values = twin.values([*wrt, *outputs], {})
        self.point = dict(zip(wrt, values, strict=False))
        # Rounded to the node's type here as the seed of the gradient will be.
        self.weights = [
            self.rng.standard_normal(value.shape).astype(node.dtype).astype(FLOAT64)
            for node, value in zip(outputs, values[len(wrt) :], strict=True)
        ]
        seeds: list[Any] = self.weights
        self.grads = gradients(outputs, wrt, seeds)

    def mismatch(self) -> _Mismatch | None:
        """On a kink no gradient is the right one, so a point nearby has to decide."""
        found = self._mismatch_at({n: np.zeros_like(x) for n, x in self.point.items()})
        for _ in range(_NUDGES):
            if found is not None and found.at_kink:
                found = self._mismatch_at({n: self._nudge(x) for n, x in self.point.items()})
        return found

    def _nudge(self, x: Array) -> Any:
        """Away from 0, so that what has to be positive stays so."""
        side = np.where(x == 0, self.rng.choice([-1, 1], x.shape), np.sign(x))
        return side * _NUDGE * (np.abs(x).max(initial=0) or 1) * self.rng.uniform(0.1, 1, x.shape)

    def _total(self, shifts: Shifts) -> float:
        values = self.twin.values(self.outputs, shifts)
        return float(sum((w * y).sum() for w, y in zip(self.weights, values, strict=True)))

    def _mismatch_at(self, shifts: Shifts) -> _Mismatch | None:
        here = self._total(shifts)
        if not np.isfinite(here):
            return _Mismatch(self.outputs[0], "there is NaN or infinity to differentiate")
        for node, grad in zip(self.point, self.twin.values(self.grads, shifts), strict=True):
            if grad.shape != self.point[node].shape:
                expected = self.point[node].shape
                return _Mismatch(node, f"autodiff gives shape {grad.shape}, not {expected}")
            direction = self.rng.standard_normal(grad.shape)
            found = (grad * direction).sum()
            allowed = self.tolerance * max(np.abs(grad * direction).sum(), abs(here), 1e-3)
            sides: list[float] = []
            for step in _STEPS:
                for s in (step, -step):
                    moved = {**shifts, node: shifts[node] + s * direction}
                    sides.append((self._total(moved) - here) / s)
                if np.isfinite(found) and abs(found - np.mean(sides[-2:])) <= allowed:
                    break
            else:
                slope = np.mean(sides[:2])
                problem = f"autodiff gives {found:.8g}; finite differences give {slope:.8g}"
                # On a kink or a jump, the slope depends on the side or on the step.
                kinked = np.isfinite(found) and np.ptp(sides[:4]) >= 0.01 * abs(found - slope)
                return _Mismatch(node, problem, bool(kinked))
        return None


def _culprit(
    outputs: Sequence[Op], wrt: Sequence[Op], check: Callable[[list[Op], list[Op]], _Check]
) -> _Mismatch | None:
    """Checks each op between `wrt` and the outputs on its own, users' ops first."""
    moving, suspects = set(wrt), []
    for node in in_creation_order(outputs):
        if not moving.isdisjoint(node.value_inputs):
            moving.add(node)
            # Saved statistics must move with the input that they were taken from.
            if not isinstance(node, SelectOp) and "stats" not in getattr(node, "roles", ()):
                suspects.append(node)
    for node in sorted(suspects, key=lambda node: isinstance(node, Builtin)):
        sources = [n for n in node.value_inputs if n in moving and n.dtype in FLOATS]
        if not sources or node.dtype not in FLOATS:
            continue
        stand_ins: dict[Op, Op] = {n: IdentityOp(n, name=name_of(n)) for n in sources}
        # An op may refuse a shifted input, such as a class index that is not whole.
        with contextlib.suppress(HetuError):
            if found := check([rewired(node, stand_ins)], list(stand_ins.values())).mismatch():
                problem = f"its gradient for input {found.node.name} is wrong: {found.problem}"
                return _Mismatch(node, problem)
    return None


def check_gradients(
    output: Op,
    feed_dict: Mapping[Op, Any],
    wrt: Op | Sequence[Op],
    order: int = 1,
    *,
    inference: bool = False,
    backends: Sequence[str] | None = None,
    tolerance: float = 1e-6,
) -> None:
    """Checks the gradients of a graph against finite differences.

    The graph runs in float64, whatever its types.

    Args:
        output: The node to differentiate.
        feed_dict: An array for each placeholder. Variables have their initial values, unless this
            gives others.
        wrt: The nodes to differentiate for: placeholders, variables or any others.
        order: The highest derivative to check.
        inference: Whether batch norm and dropout act as in inference.
        backends: As for `Executor`.
        tolerance: The relative error that is allowed.

    Raises:
        AssertionError: It names the op whose gradient is wrong.

    >>> import hetu_bn as ht
    >>> x = ht.placeholder_op("x")
    >>> ht.testing.check_gradients(ht.tanh_op(x), {x: [0.5, -1.0]}, x, order=2)
    """
    outputs, targets = as_nodes([output], "output"), list(dict.fromkeys(as_nodes(wrt, "wrt")))
    tolerance = number("tolerance", tolerance, 0, 1)
    if not targets:
        raise bad_argument("wrt", "one node or more", wrt)
    for node in (output, *targets):
        if not node.dtypes or node.dtype not in FLOATS:
            raise node.error(GraphError, "only floating-point values have gradients")
    if not isinstance(feed_dict, Mapping):
        raise FeedError(f"feed_dict must be a dict, got {type(feed_dict).__name__}")
    new_twin = functools.partial(_Twin, feed_dict=feed_dict, inference=inference, backends=backends)

    def alone(nodes: list[Op], inputs: list[Op]) -> _Check:
        return _Check(new_twin(inputs), nodes, tolerance)

    twin = new_twin(targets)
    for level in range(1, integer("order", order, 1) + 1):
        with np.errstate(all="ignore"):
            check = _Check(twin, outputs, tolerance)
            if found := check.mismatch():
                blamed = _culprit(outputs, targets, alone) or found
                raise AssertionError(
                    f"{blamed.node.error(AssertionError, blamed.problem)}\n"
                    f"  found in derivative {level} of {name_of(output)} for {name_of(found.node)}"
                )
        outputs = check.grads
