"""Max and average pooling in 1 to 3 spatial axes."""

import math
from collections.abc import Sequence
from typing import Any

from gpu_links import cuda
from gpu_links.cuda import Call
from gpu_links.cudnn import library
from gpu_links.cudnn.api import Constant
from hetu_bn.kernels.convolution import Axis
from hetu_bn.kernels.ir import size_of
from hetu_bn.kernels.native import chain

MAX = Constant.POOLING_MAX_DETERMINISTIC
AVERAGE_WITH_PADDING = Constant.POOLING_AVERAGE_COUNT_INCLUDE_PADDING
AVERAGE_WITHOUT_PADDING = Constant.POOLING_AVERAGE_COUNT_EXCLUDE_PADDING
# In one call. cuDNN refuses 65,536, and this number keeps each piece as aligned as the first.
_MOST_SAMPLES = 65536 - 16


class Pooling:
    """The descriptors of one pooling. `mode` is one of this module's three constants."""

    def __init__(
        self,
        mode: int,
        batch: int,
        channels: int,
        axes: Sequence[Axis],  # padded alike at both ends
        element: str,
        channels_last: bool,
    ) -> None:
        window = library.Object("PoolingDescriptor")
        library.call(
            "SetPoolingNdDescriptor",
            poolingDesc=window,
            mode=mode,
            maxpoolingNanOpt=Constant.PROPAGATE_NAN,
            nbDims=max(len(axes), 2),
            windowDimA=library.spatial([axis.kernel for axis in axes], 1),
            paddingA=library.spatial([axis.low for axis in axes], 0),
            strideA=library.spatial([axis.stride for axis in axes], 1),
        )
        alpha, beta = library.factors(element)
        self._shared = dict(poolingDesc=window, alpha=alpha, beta=beta)
        samples = {"x": [axis.size for axis in axes], "y": [axis.output for axis in axes]}
        # For each call, the descriptor and the offset of its samples of x and of y.
        self._pieces: list[dict[str, tuple[library.Object, int]]] = []
        for first in range(0, max(batch, 1), _MOST_SAMPLES):
            count, piece = min(batch - first, _MOST_SAMPLES), {}
            for name, sizes in samples.items():
                described = library.tensor((count, channels, *sizes), element, channels_last)
                piece[name] = described, first * channels * math.prod(sizes) * size_of(element)
            self._pieces.append(piece)

    def forward(self, x: Any, y: Any) -> Call:
        """Binds the pooling of x into y. The caller keeps the arrays alive."""
        return self._bind("PoolingForward", x=x, y=y)

    def backward(self, x: Any, y: Any, dy: Any, dx: Any) -> Call:
        """Binds the gradient. An average reads neither x nor y: any arrays of their shapes do."""
        return self._bind("PoolingBackward", x=x, y=y, dy=dy, dx=dx)

    def _bind(self, function: str, **arrays: Any) -> Call:
        calls = []
        for piece in self._pieces:
            arguments: dict[str, Any] = {}
            for name, array in arrays.items():
                arguments[f"{name}Desc"], offset = piece[name.removeprefix("d")]
                arguments[name] = cuda.address(array) + offset
            calls.append(library.bind(function, **self._shared, **arguments))
        return chain(calls)
