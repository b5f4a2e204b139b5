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
from hetu_bn.kernels.convolution import Convolution

# By direction, cuDNN's names for the pass, and for x, the weight and y in it.
PASSES = {
    "forward": ("Forward", ("x", "w", "y")),
    "data": ("BackwardData", ("dx", "w", "dy")),
    "filter": ("BackwardFilter", ("x", "dw", "dy")),
}
WORKSPACE_LIMIT = 2**30
_MOST_RESULTS = 32


@dataclass(frozen=True)
class Request:
    """What cuDNN is asked for. It pads both ends of an axis alike, and so must the problem."""

    problem: Convolution
    element: str
    channels_last: bool  # for all three tensors, the filter included
    allow_tf32: bool = False

    @property
    def name(self) -> str:
        """The pass's part of the names of cuDNN's functions."""
        return PASSES[self.problem.direction][0]

    @property
    def tensors(self) -> tuple[str, str, str]:
        """The names of the parameters that take x, the weight and y, or their gradients."""
        return PASSES[self.problem.direction][1]

    @property
    def math(self) -> int:
        """cuDNN's math type, which says whether tensor cores may be used."""
        if self.element == "float32":  # the default allows TF32
            return Constant.DEFAULT_MATH if self.allow_tf32 else Constant.FMA_MATH
        return Constant.DEFAULT_MATH if self.element == "float64" else Constant.TENSOR_OP_MATH

    def descriptors(self, math: int) -> dict[str, Object]:
        """New descriptors of the tensors and the window, by cuDNN's parameter names."""
        problem, makers = self.problem, (library.tensor, library.filters, library.tensor)
        shapes = problem.x_shape, problem.weight_shape, problem.y_shape
        described = {
            f"{name}Desc": make(shape, self.element, self.channels_last)
            for name, make, shape in zip(self.tensors, makers, shapes, strict=True)
        }
        window = described["convDesc"] = Object("ConvolutionDescriptor")
        library.call(
            "SetConvolutionNdDescriptor",
            convDesc=window,
            arrayLength=max(len(problem.axes), 2),
            padA=library.spatial([axis.low for axis in problem.axes], 0),
            filterStrideA=library.spatial(problem.stride, 1),
            dilationA=library.spatial(problem.dilation, 1),
            mode=Constant.CROSS_CORRELATION,
            computeType=Constant.DATA_DOUBLE if self.element == "float64" else Constant.DATA_FLOAT,
        )
        library.call("SetConvolutionGroupCount", convDesc=window, groupCount=problem.groups)
        library.call("SetConvolutionMathType", convDesc=window, mathType=math)
        return described

    def fastest(self) -> "Algorithm":
        """Times cuDNN's algorithms on the current device, once for each request."""
        return _fastest(self, cuda.current_device())


@dataclass(frozen=True)
class Algorithm:
    """One of cuDNN's algorithms for a convolution, with the workspace that it needs."""

    request: Request
    number: int
    descriptors: dict[str, Object]
    scratch_bytes: int

    def bind(self, x: Any, weight: Any, y: Any, scratch: Any) -> Call:
        """Binds the pass. The arrays are the forward pass's, whichever of them this one writes."""
        alpha, beta = library.factors(self.request.element)
        return library.bind(
            f"Convolution{self.request.name}",
            **dict(zip(self.request.tensors, (x, weight, y), strict=True)),
            **self.descriptors,
            alpha=alpha,
            beta=beta,
            algo=self.number,
            workSpace=scratch if self.scratch_bytes else None,
            workSpaceSizeInBytes=self.scratch_bytes,
        )


def search(request: Request) -> list[AlgoPerf]:
    """Has cuDNN time its algorithms, and returns the results, fastest first."""
    results, count = (AlgoPerf * _MOST_RESULTS)(), ctypes.c_int()
    library.bind(
        f"FindConvolution{request.name}Algorithm",
        **request.descriptors(request.math),
        requestedAlgoCount=len(results),
        returnedAlgoCount=ctypes.byref(count),
        perfResults=results,
    )()
    return results[: count.value]


def workspace_size(request: Request, number: int, descriptors: dict[str, Object]) -> int:
    """The bytes of scratch memory that this algorithm needs."""
    size = ctypes.c_size_t()
    named = {"gradDesc" if name == "dwDesc" else name: d for name, d in descriptors.items()}
    function = f"GetConvolution{request.name}WorkspaceSize"
    library.bind(function, **named, algo=number, sizeInBytes=ctypes.byref(size))()
    return size.value


@functools.lru_cache(4096)
def _fastest(request: Request, device_id: int) -> Algorithm:
    strict = request.math == Constant.FMA_MATH
    barred = [Constant.TENSOR_OP_MATH_ALLOW_CONVERSION]
    if strict:
        barred.append(Constant.TENSOR_OP_MATH)
    for result in search(request):  # fastest first
        if result.status != Constant.STATUS_SUCCESS or result.mathType in barred:
            continue
        # A result may name the default math, and adopting that would let TF32 back in.
        descriptors = request.descriptors(request.math if strict else result.mathType)
        try:
            size = workspace_size(request, result.algo, descriptors)
        except Unsupported:
            continue
        if size <= WORKSPACE_LIMIT:
            return Algorithm(request, result.algo, descriptors, size)
    raise Unsupported("it has no algorithm for this convolution")
