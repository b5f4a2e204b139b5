"""Winograd convolution over oneDNN's matmul, where it pays. Its transforms need Numba."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cpu_links.jit.winograd.bindings import Convolve, FilterGradient, Problem, TransformFilter
from cpu_links.onednn.memory import Desc
from hetu_bn.backends.onednn.common import described, kernel
from hetu_bn.devices import Call
from hetu_bn.ir import CHANNELS_LAST, Kernel, Layout, Opaque, Options, Value
from hetu_bn.ops.convolution import Conv2dGradientOfFilterOp, Conv2dOp, ConvolutionPass

_TAPS_FIRST = (2, 3, 1, 0)


@dataclass(frozen=True)
class Transformed:
    desc: Desc
    for_data: bool


def offer(op: ConvolutionPass, options: Options, x: Value, weight: Value) -> Kernel | None:
    """x is what the forward convolution would read."""
    if weight.shape[2:] != (3, 3) or op.groups != 1:
        return None
    axes = op.window.resolve(x.shape, (3, 3))
    if not all(a.stride == a.dilation == 1 and a.low == a.high <= 2 for a in axes):
        return None
    batch, channels, height, width = x.shape
    problem = Problem(batch, height, width, channels, weight.shape[0], axes[0].low, axes[1].low)
    if isinstance(op, Conv2dOp):
        return _convolve(problem, options, op.roles, op.slope, for_data=False)
    if not isinstance(op, Conv2dGradientOfFilterOp):  # a transposed convolution may have a bias
        return _convolve(problem.transposed(), options, op.roles, None, for_data=True)
    if not problem.pays(options.threads, gradient=True):
        return None
    layouts = {
        "input_layouts": {0: CHANNELS_LAST, 1: CHANNELS_LAST},
        "output_layouts": {0: _TAPS_FIRST},
    }
    return kernel(FilterGradient(problem, options.threads), **layouts)


def _convolve(
    problem: Problem, options: Options, roles: Sequence[str], slope: float | None, for_data: bool
) -> Kernel | None:
    if not problem.pays(options.threads):
        return None
    convolve = Convolve(problem, options.threads, slope)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        extras = dict(zip(roles[2:], inputs[2:], strict=True))
        return convolve.bind(inputs[0], inputs[1], outputs[0], scratch, **extras)

    desc = convolve.filter_desc
    residual = [index for index, role in enumerate(roles) if role == "residual"]
    layouts: dict[int, Layout] = dict.fromkeys([0, *residual], CHANNELS_LAST)
    layouts[1] = Opaque("winograd", desc.nbytes, Transformed(desc, for_data))
    details = layouts, {0: CHANNELS_LAST}, convolve.scratch_bytes, {0: residual}
    return Kernel(bind, convolve.implementation, *details)


def transform_filter(weight: Value, to: Transformed, options: Options) -> Kernel:
    source = described(weight)
    return kernel(TransformFilter(weight.shape, source, to.desc, to.for_data, options.threads))
