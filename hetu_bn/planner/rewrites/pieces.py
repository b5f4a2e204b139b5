"""Joins the gradients of many slices of one array in one concatenation.

Autodiff embeds each in zeros of the array's size and adds those up, which would cost that size for
each slice: for a sequence that is read step by step, the square of its length.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

from hetu_bn.backends.steps import Step, Value, plain
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.basic import FillOp
from hetu_bn.ops.math.arithmetic import AddOp
from hetu_bn.ops.shape.slicing import ConcatenateOp, EmbedOp, box
from hetu_bn.ops.shape.take import with_size
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.rewrite import Rewriter

_FEWEST = 3  # with fewer slices there is little to gain

Spans = dict[tuple[int, int], list[Value]]  # the pieces, by where they start and stop on an axis


def join_pieces(plan: Plan) -> None:
    """Rewrites each sum whose embedded terms are slices of one axis that do not partly overlap."""
    if sum(isinstance(step.op, EmbedOp) for step in plan.steps) < _FEWEST:
        return
    graph, seen = Rewriter(plan), set[Step]()
    for root in reversed(list(graph.each(AddOp))):
        # A device from another package need not have a kernel that concatenates.
        if root not in seen and root.device.kind in ("cpu", "gpu"):
            sums = _sums(graph, root)
            seen.update(sums)
            _join(graph, sums)
    graph.finish()


def _is_alike(value: Value, out: Value) -> bool:
    return (value.shape, value.dtype, value.device) == (out.shape, out.dtype, out.device)


def _sums(graph: Rewriter, root: Step) -> list[Step]:
    """The root, then the additions that only lead up to it."""
    sums = [root]
    for step in sums:
        for value in step.inputs:
            source, is_own = value.producer, graph.sole_reader(value) is step
            if not (source and isinstance(source.op, AddOp) and is_own):
                continue
            if all(_is_alike(x, root.outputs[0]) for x in source.inputs):
                sums.append(source)
    return sums


def _spans(embeds: Sequence[Step], full: Shape) -> tuple[int, Spans] | None:
    axes, spans = set[int](), defaultdict[tuple[int, int], list[Value]](list)
    for step in embeds:
        assert isinstance(step.op, EmbedOp)
        for axis, part in enumerate(box(step.op.begin, step.inputs[0].shape)):
            if part.stop - part.start != full[axis]:
                axes.add(axis)
                spans[part.start, part.stop] += step.inputs
    starts, stops = zip(*sorted(spans), strict=True) if spans else ((), ())
    is_apart = all(stop <= start for stop, start in zip(stops, starts[1:], strict=False))
    return (axes.pop(), spans) if len(axes) == 1 and len(spans) >= _FEWEST and is_apart else None


def _join(graph: Rewriter, sums: Sequence[Step]) -> None:
    root, (out,) = sums[0], sums[0].outputs
    terms = [x for step in sums for x in step.inputs]
    embeds = [x.producer for x in terms if x.producer and _is_piece(x.producer, out)]
    if not all(_is_alike(x, out) for x in root.inputs) or not (found := _spans(embeds, out.shape)):
        return
    (axis, spans), new = found, list[Step]()

    def make(op: Op, shape: Shape, *inputs: Value) -> Value:
        result = Value(shape, out.dtype, out.device, out.node, plain(shape))
        new.append(Step(op, list(inputs), [result], out.device, [], like=embeds[0].like))
        return result

    def add(a: Value, b: Value) -> Value:
        return make(root.op, a.shape, a, b)

    # The other terms are added when they were before, so that none stays in memory for longer.
    rest: dict[Value, list[Value]] = {step.outputs[0]: [] for step in embeds}
    for step in reversed(sums):
        left = [value for x in step.inputs for value in rest.get(x, [x])]
        if len(left) == 2 and step is not root:
            step.inputs = left
        else:
            rest[step.outputs[0]] = left
    with root.op.deriving():
        zeros, concatenate = FillOp(root.op, value=0.0), ConcatenateOp(root.op, axis=axis)
    pieces, end = list[Value](), 0
    for start, stop in [*sorted(spans), (out.shape[axis],) * 2]:
        if start > end:
            pieces.append(make(zeros, with_size(out.shape, axis, start - end)))
        if stop > start:
            pieces.append(functools.reduce(add, spans[start, stop]))
        end = stop
    functools.reduce(add, rest[out], make(concatenate, out.shape, *pieces))
    new[-1].outputs, new[-1].nodes = [out], root.nodes
    graph.replace(root, *new)


def _is_piece(step: Step, out: Value) -> bool:
    """Whether the step embeds something smaller in zeros like `out`."""
    is_embedding = isinstance(step.op, EmbedOp) and step.op.fill == 0
    return is_embedding and _is_alike(step.outputs[0], out) and 0 < step.inputs[0].size < out.size
