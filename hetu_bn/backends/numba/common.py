"""What the Numba rules share."""

from hetu_bn.backends.base import Backend
from hetu_bn.ir import Layout, Step, plain

BACKEND = Backend("numba")


def plain_inputs(step: Step) -> dict[int, Layout]:
    return {index: plain(value.shape) for index, value in enumerate(step.inputs)}
