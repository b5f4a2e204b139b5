"""The two tables of the CuPy back end."""

import dataclasses

from gpu_links import cuda
from gpu_links.kernels.launch import Launch
from hetu_bn.backends import numpy as on_numpy
from hetu_bn.backends.base import Backend, require
from hetu_bn.backends.shared.batching import BatchingGenerator
from hetu_bn.backends.steps import Layout, Offer, Options, Step, plain
from hetu_bn.core.devices import open_device
from hetu_bn.core.dtypes import is_bfloat16
from hetu_bn.graph.builtin import Builtin

GENERATOR = BatchingGenerator(lambda program, tasks, options: Launch(program, tasks))
BACKEND = GENERATOR.backend("cupy", "gpu")
# Asked last, after cuDNN, since it takes every built-in op.
REFERENCE = Backend("cupy", "gpu")


@REFERENCE.rule(Builtin)
def reference(op: Builtin, step: Step, options: Options) -> Offer:
    """The slow way to run any op: its NumPy code, whose calls NumPy hands on to CuPy."""
    return dataclasses.replace(on_numpy.reference(op, step, options), implementation="reference")


def plain_inputs(step: Step) -> dict[int, Layout]:
    """Asks for every input in row-major order."""
    return {index: plain(value.shape) for index, value in enumerate(step.inputs)}


def require_bfloat16_support(step: Step) -> None:
    """Declines a step that cuDNN or cuBLAS would refuse only when it runs."""
    if is_bfloat16(step.outputs[0].dtype):
        with open_device(step.device).current():
            require(cuda.libraries_take_bfloat16(), "this GPU is too old for bfloat16")
