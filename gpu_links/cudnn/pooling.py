"""Max and average pooling in 1 to 3 spatial axes."""

import math
from collections.abc import Sequence
from typing import Any

from gpu_links import cuda
from gpu_links.cuda import Call
from gpu_links.cudnn import library
from gpu_links.cudnn.api import Constant
from hetu_bn.kernels.ir import size_of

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
        shapes: tuple[Sequence[int], Sequence[int]],  # of the input and the output
        element: str,
        channels_last: bool,
        kernel: Sequence[int],
        padding: Sequence[int],
        stride: Sequence[int],
    ) -> None:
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
        self._shared = dict(poolingDesc=window, alpha=alpha, beta=beta)
        batch, self._pieces = shapes[0][0], list[dict[str, tuple[library.Object, int]]]()
        for first in range(0, max(batch, 1), _MOST_SAMPLES):
            count, piece = min(batch - first, _MOST_SAMPLES), {}
            for name, (_, *sample) in zip("xy", shapes, strict=True):
                described = library.tensor((count, *sample), element, channels_last)
                piece[name] = described, first * math.prod(sample) * size_of(element)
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
        return cuda.chain(calls)
