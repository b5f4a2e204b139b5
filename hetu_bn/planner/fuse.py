"""Merges neighbouring steps into one kernel, where no slower back end has to take them for it."""

from collections.abc import Mapping, Sequence
from typing import Any

from hetu_bn.backends.registry import rank
from hetu_bn.dtypes import HALVES
from hetu_bn.graph.builtin import Builtin, present
from hetu_bn.ir import Step, Value, plain
from hetu_bn.ops.arithmetic import AddOp
from hetu_bn.ops.batch_norm.inplace import CheckInvertibleOp
from hetu_bn.ops.batch_norm.nodes import BatchNormGradientOp, BatchNormOp
from hetu_bn.ops.convolution import Conv2dOp, Convolution
from hetu_bn.ops.planned import FoldBatchNormOp
from hetu_bn.ops.unary import ReluGradientOp, ReluOp
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.rewrite import Rewriter

_GATED_DY = 3  # an output of BatchNormGradientOp


def fuse(plan: Plan) -> None:
    graph = Rewriter(plan)
    if not plan.writes:
        for step in graph.each(BatchNormOp):
            _fold_into_convolution(graph, step)
    for step in graph.each(BatchNormOp, Conv2dOp):
        _absorb_add_and_relu(graph, step)
    for step in graph.each(BatchNormGradientOp):
        _absorb_relu_gradient(graph, step)
    for step in graph.each(BatchNormOp):
        _recover_input_from_output(graph, step)
    graph.finish()


def _given(step: Step) -> dict[str, Value]:
    assert isinstance(step.op, Builtin)
    return step.op.by_role(step.inputs)


def _variant(
    step: Step, given: Mapping[str, Value], outputs: Sequence[Value], **attributes: Any
) -> Step:
    assert isinstance(step.op, Builtin)
    op = step.op.variant(roles=tuple(given), **attributes)
    return Step(op, list(given.values()), list(outputs), step.device, step.nodes, step.position)


def _no_slower(graph: Rewriter, new: Step, old: Step) -> bool:
    return rank(new, graph.plan.options) <= rank(old, graph.plan.options)


def _is_plain_add(step: Step) -> bool:
    out = step.outputs[0]
    alike = all((value.shape, value.dtype) == (out.shape, out.dtype) for value in step.inputs)
    return isinstance(step.op, AddOp) and alike


def _fold_into_convolution(graph: Rewriter, step: Step) -> None:
    assert isinstance(step.op, BatchNormOp)
    given, settings = _given(step), step.op.settings
    x = given.pop("x")
    conv = x.producer
    if settings.training or settings.axis != 1 or step.needed[1] or x.dtype in HALVES:
        return
    if conv is None or not isinstance(conv.op, Convolution) or graph.sole_reader(x) is not step:
        return
    old = _given(conv)
    sources = present(weight=old["weight"], conv_bias=old.get("bias"), **given)
    if any(value.home != "variable" for value in sources.values()):
        return
    with step.op.deriving():
        along = conv.op.filter_outputs()
        op = FoldBatchNormOp(roles=tuple(sources), eps=settings.eps, filter_outputs=along)
    shapes = old["weight"].shape, x.shape[1:2]
    weight, bias = (Value(shape, x.dtype, x.device, step.op, plain(shape)) for shape in shapes)
    folded = _variant(conv, {"x": old["x"], "weight": weight, "bias": bias}, step.outputs[:1])
    if graph.merge([conv, step], folded):
        inputs, position = list(sources.values()), conv.position - 0.5
        graph.add(Step(op, inputs, [weight, bias], x.device, [], position, derived=True))


def _absorb_add_and_relu(graph: Rewriter, step: Step) -> None:
    members, given, out = [step], _given(step), step.outputs[0]
    candidates = []
    reader = graph.sole_reader(out)
    if reader is not None and _is_plain_add(reader):
        given = {**given, "residual": reader.inputs[1 - reader.inputs.index(out)]}
        members, out = [*members, reader], reader.outputs[0]
        candidates.append((members, _variant(step, given, [out, *step.outputs[1:]])))
        reader = graph.sole_reader(out)
    if reader is not None and isinstance(reader.op, ReluOp) and reader.op.slope >= 0:
        outputs = [reader.outputs[0], *step.outputs[1:]]
        candidates.append(
            ([*members, reader], _variant(step, given, outputs, slope=reader.op.slope))
        )
    for group, merged in reversed(candidates):
        if _no_slower(graph, merged, step) and graph.merge(group, merged):
            return


def _absorb_relu_gradient(graph: Rewriter, step: Step) -> None:
    """Takes in the ReLU's gradient, and before it the sum of gradients where two branches join."""
    given = _given(step)
    gated = given["dy"]
    gate = gated.producer
    if gate is None or not isinstance(gate.op, ReluGradientOp) or step.inputs.count(gated) != 1:
        return
    y, dy = gate.inputs
    if "sums" in given or {y.dtype, dy.dtype} != {gated.dtype}:
        return
    given["dy"] = dy
    forward = y.producer
    if forward is not None and _is_forward_of(forward, step) and "residual" not in _given(forward):
        given.update(present(bias=_given(forward).get("bias")))  # the sign is cheaper to recompute
    else:
        given["y"] = y
    outputs = list(step.outputs)
    outputs[_GATED_DY] = gated
    candidates = [([gate, step], given)]
    join = dy.producer
    if join is not None and _is_plain_add(join) and graph.sole_reader(dy) is gate:
        candidates.append(
            ([join, gate, step], {**given, "dy": join.inputs[0], "dy2": join.inputs[1]})
        )
    for group, inputs in reversed(candidates):
        merged = _variant(step, inputs, outputs, slope=gate.op.slope)
        if _no_slower(graph, merged, step) and graph.merge(group, merged):
            return


def _is_forward_of(forward: Step, backward: Step) -> bool:
    """Whether `backward` is the gradient of just this step, with the ReLU that it has absorbed."""
    if not isinstance(forward.op, BatchNormOp) or not isinstance(backward.op, BatchNormGradientOp):
        return False
    ours, theirs = _given(forward), _given(backward)
    return (
        theirs["stats"] is ours.get("stats", forward.outputs[1])
        and forward.op.settings == backward.op.settings
        and all(ours.get(role) is theirs.get(role) for role in ("x", "scale"))
    )


def _recover_input_from_output(graph: Rewriter, step: Step) -> None:
    """`inplace=True`: the gradients read y in place of x, so that y can take x's memory."""
    op, given = step.op, _given(step)
    assert isinstance(op, BatchNormOp) and op.layer is not None
    x, y = given["x"], step.outputs[0]
    if not op.inplace or op.layer in graph.plan.options.keep_input or op.slope == 0:
        return
    if "residual" in given or x.producer is None or x in graph.kept:
        return
    parameters = present(scale=given.get("scale"), bias=given.get("bias"))
    replacements = {}
    for reader in graph.readers[x]:
        if reader.position <= step.position:
            continue
        if not _is_forward_of(step, reader) or reader.inputs.count(x) != 1:
            return
        assert isinstance(reader.op, BatchNormGradientOp)
        if reader.op.slope != op.slope or "y" in _given(reader):
            return
        inputs = {**_given(reader), **parameters, "x": y}
        replacements[reader] = _variant(reader, inputs, reader.outputs, inverted=True)
    if not replacements or not all(
        _no_slower(graph, new, old) for old, new in replacements.items()
    ):
        return
    for old, new in replacements.items():
        graph.remove(old)
        graph.add(new)
    with op.deriving():
        check = CheckInvertibleOp(roles=tuple(parameters), layer=op.layer, slope=op.slope or 1.0)
    graph.add(Step(check, list(parameters.values()), [], step.device, [], step.position + 0.25))
