"""The position of the largest value."""

from cpu_links.jit import argmax
from hetu_bn.backends.numba.common import BACKEND, GENERATOR
from hetu_bn.backends.shared import argmax as generated
from hetu_bn.backends.steps import Offer, Options, Step, plain
from hetu_bn.ops.math.reduction import ArgmaxOp


@BACKEND.rule(ArgmaxOp)
def search(op: ArgmaxOp, step: Step, options: Options) -> Offer:
    """Along the axis that lies innermost, one pass does. The generated kernel takes two."""
    (x,), (out,) = step.inputs, step.outputs
    axis = op.dim % len(x.shape)
    others = [each for each in x.order if each != axis]
    if not (x.size and x.has_layout((*others, axis)) and x.shape[axis] <= argmax.LONGEST):
        return generated.argmax(GENERATOR, op, step, options)
    order = tuple(each - (each > axis) for each in others) or plain(out.shape)
    return Offer(lambda i, o, _: argmax.bind(i[0], o[0], options.threads), "rows", {}, {0: order})
