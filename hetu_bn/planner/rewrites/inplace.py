"""Batch norm with `inplace=True`: the gradients read y in place of x, so y can take x's memory."""

from hetu_bn.backends.registry import rank
from hetu_bn.backends.steps import Step, Value
from hetu_bn.graph.builtin import present
from hetu_bn.ops.elementwise import ElementwiseOp
from hetu_bn.ops.norm.batch_norm.inplace import CheckInvertibleOp
from hetu_bn.ops.norm.batch_norm.nodes import BatchNormGradientOp, BatchNormOp
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.rewrite import Rewriter


def recover_inputs(plan: Plan) -> None:
    graph = Rewriter(plan)
    for step in graph.each(BatchNormOp):
        op = step.op
        assert isinstance(op, BatchNormOp)
        if op.inplace and op.layer not in plan.options.keep_input:
            _recover_input(graph, op, step)
    graph.finish()


def _recover_input(graph: Rewriter, op: BatchNormOp, step: Step) -> None:
    given, options = op.by_role(step.inputs), graph.plan.options
    x, y = given["x"], step.outputs[0]
    readers = list(graph.readers[x])
    later = readers[readers.index(step) + 1 :]
    if x.producer is None or x in graph.kept or not later:
        return
    if not all(_is_gradient_of(step, reader) and reader.inputs.count(x) == 1 for reader in later):
        return

    # Fusion would keep only the result of a map that follows, so that must be undone too.
    follower, undo, slope = graph.sole_reader(y), None, 1.0
    if follower is not None and isinstance(follower.op, ElementwiseOp):
        with follower.op.deriving("gradient"):
            inverse = type(follower.op).inverse
            found = inverse and inverse(follower.op, **follower.op.attributes)
        if not found:
            return
        undo, slope = found

    parameters = present(scale=given.get("scale"), bias=given.get("bias"))
    replacements: dict[Step, list[Step]] = {}
    for reader in later:
        assert isinstance(reader.op, BatchNormGradientOp)
        output: Value = y if undo is None else y.sibling(y.layout)
        inputs = {**reader.op.by_role(reader.inputs), **parameters, "x": output}
        inverted = reader.op.variant(roles=tuple(inputs), inverted=True)
        new = Step(inverted, [*inputs.values()], reader.outputs, reader.device, reader.nodes)
        new.needed = reader.needed
        if rank(new, options) > rank(reader, options):
            return
        replacements[reader] = [new]
        if undo is not None and follower is not None:
            replacements[reader].insert(0, Step(undo, follower.results, [output], step.device, []))
    for reader, steps in replacements.items():
        graph.replace(reader, *steps)
    with op.deriving():
        check = CheckInvertibleOp(roles=tuple(parameters), layer=op.layer, slope=slope)
    graph.insert_before(step, Step(check, list(parameters.values()), [], step.device, []))


def _is_gradient_of(forward: Step, backward: Step) -> bool:
    if not isinstance(forward.op, BatchNormOp) or not isinstance(backward.op, BatchNormGradientOp):
        return False
    ours, theirs = forward.op.by_role(forward.inputs), backward.op.by_role(backward.inputs)
    return (
        theirs["stats"] is forward.outputs[1]
        and forward.op.settings == backward.op.settings
        and all(ours.get(role) is theirs.get(role) for role in ("x", "scale"))
    )
