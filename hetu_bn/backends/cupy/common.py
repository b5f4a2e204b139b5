"""The two tables of the CuPy back end."""

from hetu_bn.backends.base import Backend
from hetu_bn.ir import Layout, Step, plain

BACKEND = Backend("cupy", "gpu")
# Asked last, after cuDNN, since it takes every built-in op.
REFERENCE = Backend("cupy", "gpu")


def plain_inputs(step: Step) -> dict[int, Layout]:
    return {index: plain(value.shape) for index, value in enumerate(step.inputs)}
