"""What the convolution rules of all back ends start from."""

from hetu_bn.backends.steps import Step
from hetu_bn.kernels.convolution import Convolution
from hetu_bn.ops.nn.convolution import ConvolutionPass


def convolution_of(step: Step) -> Convolution:
    """The pass that a step computes, before its bias and its epilogue."""
    call = step.unfused[0]
    assert isinstance(call.op, ConvolutionPass)
    return call.op.problem(call.inputs[0].shape, call.inputs[1].shape, call.outputs[0].shape)
