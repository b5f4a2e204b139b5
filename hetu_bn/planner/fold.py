"""Folds a frozen batch norm into the convolution before it."""

from hetu_bn.dtypes import HALVES
from hetu_bn.graph.builtin import present
from hetu_bn.ir import Step, Value, plain
from hetu_bn.ops.basic import CastOp, ConstantOp
from hetu_bn.ops.batch_norm.nodes import BatchNormOp
from hetu_bn.ops.convolution import ConvolutionLayer
from hetu_bn.ops.planned import FoldBatchNormOp
from hetu_bn.ops.reshaping import ReshapeOp, TransposeOp
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.rewrite import Rewriter


def fold_batch_norms(plan: Plan) -> None:
    if plan.writes:  # the folded filter would have to be made again for each run
        return
    graph = Rewriter(plan)
    for step in graph.each(BatchNormOp):
        _fold(graph, step)
    graph.finish()


def _is_stored(value: Value) -> bool:
    """Whether it is a variable or a constant, in any shape or type, and so outlasts a run."""
    step = value.producer
    if step is None:
        return value.storage == "variable"
    kinds = CastOp, ConstantOp, ReshapeOp, TransposeOp
    return isinstance(step.op, kinds) and all(map(_is_stored, step.inputs))


def _fold(graph: Rewriter, step: Step) -> None:
    assert isinstance(step.op, BatchNormOp)
    given, settings = step.op.by_role(step.inputs), step.op.settings
    x = given.pop("x")
    conv = x.producer
    if settings.training or settings.axis != 1 or step.needed[1] or x.dtype in HALVES:
        return
    if (
        conv is None
        or not isinstance(conv.op, ConvolutionLayer)
        or graph.sole_reader(x) is not step
    ):
        return
    old = conv.op.by_role(conv.inputs)
    sources = present(weight=old["weight"], conv_bias=old.get("bias"), **given)
    if conv.device != step.device or not all(map(_is_stored, sources.values())):
        return
    with step.op.deriving():
        along = conv.op.filter_outputs()
        op = FoldBatchNormOp(roles=tuple(sources), eps=settings.eps, filter_outputs=along)
    shapes = old["weight"].shape, x.shape[1:2]
    weight, bias = (Value(shape, x.dtype, x.device, step.op, plain(shape)) for shape in shapes)
    folded, nodes = conv.op.variant(roles=("x", "weight", "bias")), conv.nodes + step.nodes
    graph.replace(step)
    graph.replace(
        conv,
        Step(op, list(sources.values()), [weight, bias], x.device, [], derived=True),
        Step(folded, [old["x"], weight, bias], step.outputs[:1], x.device, nodes),
    )
