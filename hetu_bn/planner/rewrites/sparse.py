"""Updates only those rows of an embedding table that a run has looked up.

The table's gradient is never made. The rows' gradients are merged, the optimizer's rule is applied
to copies of those rows, and the commit puts them back.
"""

from collections.abc import Sequence

import numpy as np

from hetu_bn.backends.steps import Step, Value, plain
from hetu_bn.core.dtypes import widened
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.basic import CastOp, ConstantOp
from hetu_bn.ops.math.arithmetic import AddOp
from hetu_bn.ops.math.unary import rsqrt_op
from hetu_bn.ops.shape.slicing import ConcatenateOp
from hetu_bn.ops.shape.take import MergeRowsOp, PutRowsOp, ScatterAddOp, TakeOp
from hetu_bn.ops.state.optimizer import ClippedUpdateOp, SquaredNormsOp, UpdateOp
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.rewrite import Rewriter

# A row that is looked up takes about this many times the work of a row in a dense update.
_COST_PER_ROW = 2


def update_used_rows(plan: Plan) -> None:
    """Splits each table that gains by it off its optimizer's update."""
    graph = Rewriter(plan)
    norms = {step.op: step for step in graph.each(SquaredNormsOp)}
    for step in graph.each(UpdateOp):
        op = step.op
        assert isinstance(op, UpdateOp)
        # A device from another package need not have the kernels, and the table would travel.
        if not op.rule.spares_unused_rows or step.device.kind not in ("cpu", "gpu"):
            continue
        lookups = {n: _lookups(step.inputs[i]) for n, i in enumerate(op.gradient_inputs)}
        states = op.per_parameter(step.inputs)
        tables = [n for n, found in lookups.items() if _is_sparse(found, states[n][0])]
        if not tables:
            continue
        clipping = norms[op.norms] if isinstance(op, ClippedUpdateOp) else None
        for number in tables:
            with op.deriving():
                _update_rows(graph, step, number, lookups[number], clipping)
        dense = [number for number in lookups if number not in tables]
        graph.replace(step, *([_update_of(step, dense)] if dense else []))
    graph.finish()


def _lookups(gradient: Value) -> list[Step]:
    """The steps that each add rows to zeros, if the gradient is their sum; else none."""
    pending, found = [gradient], list[Step]()
    while pending:
        step = pending.pop().producer
        if step is None or step.outputs[0].shape != gradient.shape:
            return []
        op, source = step.op, step.inputs[:1]
        if isinstance(op, ScatterAddOp) and op.axis == 0 and len(step.inputs[1].shape) == 1:
            found.append(step)
        elif type(op) is AddOp or (isinstance(op, CastOp) and source[0].dtype == widened(op.to)):
            pending += step.inputs
        else:
            return []
    return found


def _is_sparse(lookups: Sequence[Step], table: Value) -> bool:
    picks = sum(step.inputs[1].size for step in lookups)
    alike = all(step.inputs[0].dtype == widened(table.dtype) for step in lookups)
    return alike and picks > 0 and table.size > 0 and _COST_PER_ROW * picks < table.shape[0]


def _update_of(update: Step, numbers: Sequence[int]) -> Step:
    """The update of some of the step's parameters. Its rule counts no steps."""
    op = update.op
    assert isinstance(op, UpdateOp)
    each = op.per_parameter(op.writes)
    writes = [index for number in numbers for index in each[number]]
    gradients = [op.gradient_inputs[number] for number in numbers]
    kept = [*writes, *gradients, *range(op.gradient_inputs.stop, len(op.inputs))]
    nodes = [op.inputs[index] for index in kept]
    part = op.variant(nodes, count=len(numbers), writes=tuple(range(len(writes))))
    inputs, outputs = [update.inputs[i] for i in kept], [update.outputs[i] for i in writes]
    return Step(part, inputs, outputs, update.device, [*update.nodes])


def _update_rows(
    graph: Rewriter, update: Step, number: int, lookups: Sequence[Step], clipping: Step | None
) -> None:
    step, values = _update_of(update, [number]), dict[Op, Value]()
    for given in (step, *lookups):
        values.update(zip(given.op.value_inputs, given.inputs, strict=True))

    def value_of(node: Op, before: Step) -> Value:
        """Adds the steps that the node still needs."""
        if node not in values:
            inputs = [value_of(source, before) for source in node.inputs]
            (shape,) = node.output_shapes([value.shape for value in inputs])
            values[node] = Value(shape, node.dtype, step.device, node, plain(shape))
            graph.insert_before(before, Step(node, inputs, [values[node]], step.device, []))
        return values[node]

    rows, positions = (_joined([each.op.inputs[i] for each in lookups]) for i in (0, 1))
    size = step.inputs[0].shape[0]
    merged = MergeRowsOp(rows, positions, size=size)
    if clipping is not None:  # the norm must count a row once, however often it was looked up
        picks, *row = value_of(merged, clipping).shape
        ones = ConstantOp(value=np.ones((picks, *[1] * len(row)), merged.dtype))
        shares = merged * rsqrt_op(MergeRowsOp(ones, positions, size=size))
        clipping.inputs[number] = value_of(shares, clipping)
    count = len(step.outputs)
    tables, written = step.inputs[:count], step.outputs
    copies = [TakeOp(variable, positions, axis=0) for variable in step.op.inputs[:count]]
    step.inputs[: count + 1] = [value_of(node, update) for node in (*copies, merged)]
    step.outputs = [value.sibling(value.layout) for value in step.inputs[:count]]
    graph.insert_before(update, step)
    for table, new_rows, out in zip(tables, step.outputs, written, strict=True):
        put = PutRowsOp(name=table.node.name)
        inputs = [table, new_rows, values[positions]]
        graph.insert_before(update, Step(put, inputs, [out], step.device, []))


def _joined(nodes: Sequence[Op]) -> Op:
    return ConcatenateOp(*nodes, axis=0) if nodes[1:] else nodes[0]
