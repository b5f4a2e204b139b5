"""Max and average pooling in 1 to 3 spatial axes."""

from collections.abc import Sequence
from typing import Any

from gpu_links.cuda import Call
from gpu_links.cudnn import library
from gpu_links.cudnn.api import Constant

MAX = Constant.POOLING_MAX_DETERMINISTIC
AVERAGE_WITH_PADDING = Constant.POOLING_AVERAGE_COUNT_INCLUDE_PADDING
AVERAGE_WITHOUT_PADDING = Constant.POOLING_AVERAGE_COUNT_EXCLUDE_PADDING


class Pooling:
    """The descriptors of one pooling. `mode` is one of this module's three constants."""

    def __init__(
        self,
        mode: int,
        shapes: tuple[Sequence[int], Sequence[int]],  # of the input and the output
        element: str,
        channels_last: bool,
        kernel: Sequence[int],
        padding: Sequence[int],
        stride: Sequence[int],
    ) -> None:
        source, result = (library.tensor(shape, element, channels_last) for shape in shapes)
        window = library.Object("PoolingDescriptor")
        library.call(
            "SetPoolingNdDescriptor",
            poolingDesc=window,
            mode=mode,
            maxpoolingNanOpt=Constant.PROPAGATE_NAN,
            nbDims=max(len(kernel), 2),
            windowDimA=library.spatial(kernel, 1),
            paddingA=library.spatial(padding, 0),
            strideA=library.spatial(stride, 1),
        )
        alpha, beta = library.factors(element)
        self._shared = dict(poolingDesc=window, alpha=alpha, beta=beta, xDesc=source, yDesc=result)

    def forward(self, x: Any, y: Any) -> Call:
        """Binds the pooling of x into y."""
        return library.bind("PoolingForward", **self._shared, x=x, y=y)

    def backward(self, x: Any, y: Any, dy: Any, dx: Any) -> Call:
        """Binds the gradient. An average reads neither x nor y: any arrays of their shapes do."""
        alike = {"dxDesc": self._shared["xDesc"], "dyDesc": self._shared["yDesc"]}
        return library.bind("PoolingBackward", **self._shared, **alike, x=x, y=y, dy=dy, dx=dx)
