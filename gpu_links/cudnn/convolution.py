"""Convolution in 1 to 3 spatial axes, and its two gradients."""

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

from gpu_links import cuda
from gpu_links.cuda import Call
from gpu_links.cudnn import library
from gpu_links.cudnn.api import AlgoPerf, Constant
from gpu_links.cudnn.library import Object, Unsupported

Sizes = tuple[int, ...]
# By pass, cuDNN's names for the input, the filter and the output of the forward convolution.
PASSES = {
    "Forward": ("x", "w", "y"),
    "BackwardData": ("dx", "w", "dy"),
    "BackwardFilter": ("x", "dw", "dy"),
}
WORKSPACE_LIMIT = 2**30
_MOST_RESULTS = 32


@dataclass(frozen=True)
class Convolution:
    """One of PASSES. The three tensors, filter included, are all channels-last or all not."""

    direction: str
    shapes: tuple[Sizes, Sizes, Sizes]  # of the input, the filter and the output
    element: str
    channels_last: bool
    padding: Sizes
    stride: Sizes
    dilation: Sizes
    groups: int
    allow_tf32: bool = False

    @property
    def math(self) -> int:
        """cuDNN's math type, which says whether tensor cores may be used."""
        if self.element == "float32":  # the default allows TF32
            return Constant.DEFAULT_MATH if self.allow_tf32 else Constant.FMA_MATH
        return Constant.DEFAULT_MATH if self.element == "float64" else Constant.TENSOR_OP_MATH

    def descriptors(self, math: int) -> dict[str, Object]:
        """New descriptors of the tensors and the window, by cuDNN's parameter names."""
        makers = library.tensor, library.filters, library.tensor
        described = {
            f"{name}Desc": make(shape, self.element, self.channels_last)
            for name, make, shape in zip(PASSES[self.direction], makers, self.shapes, strict=True)
        }
        window = described["convDesc"] = Object("ConvolutionDescriptor")
        library.call(
            "SetConvolutionNdDescriptor",
            convDesc=window,
            arrayLength=max(len(self.stride), 2),
            padA=library.spatial(self.padding, 0),
            filterStrideA=library.spatial(self.stride, 1),
            dilationA=library.spatial(self.dilation, 1),
            mode=Constant.CROSS_CORRELATION,
            computeType=Constant.DATA_DOUBLE if self.element == "float64" else Constant.DATA_FLOAT,
        )
        library.call("SetConvolutionGroupCount", convDesc=window, groupCount=self.groups)
        library.call("SetConvolutionMathType", convDesc=window, mathType=math)
        return described

    def fastest(self) -> "Algorithm":
        """Times cuDNN's algorithms on the current device, once for each problem."""
        return _fastest(self, cuda.current_device())


@dataclass(frozen=True)
class Algorithm:
    """One of cuDNN's algorithms for a convolution, with the workspace that it needs."""

    problem: Convolution
    number: int
    descriptors: dict[str, Object]
    scratch_bytes: int

    def bind(self, source: Any, weight: Any, result: Any, scratch: Any) -> Call:
        """Binds the pass. The arrays are the forward pass's, whichever of them this one writes."""
        direction = self.problem.direction
        alpha, beta = library.factors(self.problem.element)
        return library.bind(
            f"Convolution{direction}",
            **dict(zip(PASSES[direction], (source, weight, result), strict=True)),
            **self.descriptors,
            alpha=alpha,
            beta=beta,
            algo=self.number,
            workSpace=scratch if self.scratch_bytes else None,
            workSpaceSizeInBytes=self.scratch_bytes,
        )


def search(problem: Convolution) -> list[AlgoPerf]:
    """Has cuDNN time its algorithms, and returns the results, fastest first."""
    results, count = (AlgoPerf * _MOST_RESULTS)(), ctypes.c_int()
    library.bind(
        f"FindConvolution{problem.direction}Algorithm",
        **problem.descriptors(problem.math),
        requestedAlgoCount=len(results),
        returnedAlgoCount=ctypes.byref(count),
        perfResults=results,
    )()
    return results[: count.value]


def workspace_size(problem: Convolution, number: int, descriptors: dict[str, Object]) -> int:
    """The bytes of scratch memory that this algorithm needs."""
    size = ctypes.c_size_t()
    named = {"gradDesc" if name == "dwDesc" else name: d for name, d in descriptors.items()}
    function = f"GetConvolution{problem.direction}WorkspaceSize"
    library.bind(function, **named, algo=number, sizeInBytes=ctypes.byref(size))()
    return size.value


@functools.lru_cache(4096)
def _fastest(problem: Convolution, device_id: int) -> Algorithm:
    strict = problem.math == Constant.FMA_MATH
    barred = [Constant.TENSOR_OP_MATH_ALLOW_CONVERSION, *[Constant.TENSOR_OP_MATH] * strict]
    for result in search(problem):  # fastest first
        if result.status != Constant.STATUS_SUCCESS or result.mathType in barred:
            continue
        # A result may name the default math, and adopting that would let TF32 back in.
        descriptors = problem.descriptors(problem.math if strict else result.mathType)
        try:
            size = workspace_size(problem, result.algo, descriptors)
        except Unsupported:
            continue
        if size <= WORKSPACE_LIMIT:
            return Algorithm(problem, result.algo, descriptors, size)
    raise Unsupported("it has no algorithm for this convolution")
