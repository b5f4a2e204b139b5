"""Max pooling, and average pooling that counts the padding."""

from collections.abc import Sequence
from typing import Any

from gpu_links.cuda import Call
from gpu_links.cudnn import library
from gpu_links.cudnn.api import Constant


class Pooling:
    def __init__(
        self,
        maximum: bool,
        shapes: tuple[Sequence[int], Sequence[int]],  # of the input and the output
        element: str,
        channels_last: bool,
        kernel: Sequence[int],
        padding: Sequence[int],
        stride: Sequence[int],
    ) -> None:
        if element == "bfloat16":
            raise library.Unsupported("bfloat16 is not supported")
        if max(*kernel, *stride) >= 2**31:
            raise library.Unsupported("the window and the stride must fit in 32 bits")
        source, result = (library.tensor(shape, element, channels_last) for shape in shapes)
        window = library.Object("PoolingDescriptor")
        average = Constant.POOLING_AVERAGE_COUNT_INCLUDE_PADDING
        library.call(
            "SetPooling2dDescriptor",
            poolingDesc=window,
            mode=Constant.POOLING_MAX_DETERMINISTIC if maximum else average,
            maxpoolingNanOpt=Constant.PROPAGATE_NAN,
            windowHeight=kernel[0],
            windowWidth=kernel[1],
            verticalPadding=padding[0],
            horizontalPadding=padding[1],
            verticalStride=stride[0],
            horizontalStride=stride[1],
        )
        alpha, beta = library.factors(element)
        self._shared = dict(poolingDesc=window, alpha=alpha, beta=beta, xDesc=source, yDesc=result)

    def forward(self, x: Any, y: Any) -> Call:
        return library.bind("PoolingForward", **self._shared, x=x, y=y)

    def backward(self, x: Any, y: Any, dy: Any, dx: Any) -> Call:
        """The average reads neither x nor y: any arrays of their shapes will do."""
        alike = {"dxDesc": self._shared["xDesc"], "dyDesc": self._shared["yDesc"]}
        return library.bind("PoolingBackward", **self._shared, **alike, x=x, y=y, dy=dy, dx=dx)
