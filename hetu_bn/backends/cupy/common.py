"""The two tables of the CuPy back end."""

from gpu_links.cuda import chain
from gpu_links.kernels.launch import Launch
from hetu_bn.backends.base import Backend
from hetu_bn.backends.generated import Generator
from hetu_bn.ir import Layout, Step, plain

GENERATOR = Generator(lambda program, tasks, options: Launch(program, tasks), chain)
BACKEND = GENERATOR.backend("cupy", "gpu")
# Asked last, after cuDNN, since it takes every built-in op.
REFERENCE = Backend("cupy", "gpu")


def plain_inputs(step: Step) -> dict[int, Layout]:
    return {index: plain(value.shape) for index, value in enumerate(step.inputs)}
