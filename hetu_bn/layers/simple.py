"""Layers that have no variables of their own."""

from collections.abc import Iterable

from hetu_bn.graph.node import Op
from hetu_bn.layers.base import BaseLayer, Layer, Size, checked_padding
from hetu_bn.ops.base.arguments import bad_argument, integers, number, pair
from hetu_bn.ops.math.unary import relu_op
from hetu_bn.ops.nn.dropout import dropout_op
from hetu_bn.ops.nn.pooling import avg_pool2d_op, max_pool2d_op
from hetu_bn.ops.nn.window import Padding
from hetu_bn.ops.shape.reshaping import array_reshape_op


class _Pool(BaseLayer):
    def __init__(self, kernel_size: Size, stride: Size, padding: Padding = 0) -> None:
        self.kernel_size = pair("kernel_size", kernel_size, 1)
        self.stride, self.padding = pair("stride", stride, 1), checked_padding(padding, 2)


class MaxPool2d(_Pool):
    """The maximum of each window of images (N, C, H, W): see `max_pool_op`."""

    def __call__(self, x: Op) -> Op:
        return max_pool2d_op(x, *self.kernel_size, self.padding, self.stride)


class AvgPool2d(_Pool):
    """The mean of each window of images (N, C, H, W), counting the padding: see `avg_pool_op`."""

    def __call__(self, x: Op) -> Op:
        return avg_pool2d_op(x, *self.kernel_size, self.padding, self.stride)


class DropOut(BaseLayer):
    """Dropout. `p` is the share that is dropped, where `dropout_op` takes the share kept."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = number("p", p, 0, 1)
        if self.p == 1:
            raise bad_argument("p", "below 1", p)

    def __call__(self, x: Op) -> Op:
        return dropout_op(x, 1 - self.p) if self.p else x


class Relu(BaseLayer):
    """max(x, 0)."""

    def __call__(self, x: Op) -> Op:
        return relu_op(x)


class Reshape(BaseLayer):
    """Gives its input this shape, in which one size may be -1."""

    def __init__(self, shape: Size) -> None:
        self.shape = integers("shape", shape, -1)

    def __call__(self, x: Op) -> Op:
        return array_reshape_op(x, self.shape)


class Identity(BaseLayer):
    """Returns its input."""

    def __call__(self, x: Op) -> Op:
        return x


class Sequence(BaseLayer):
    """Layers, or any functions from a node to a node, one after the other."""

    def __init__(self, *layers: Layer) -> None:
        for layer in layers:
            if not callable(layer) or isinstance(layer, type):
                raise bad_argument("each layer", "a layer or a function", layer, wrong_type=True)
        self.layers = layers

    def _parts(self) -> Iterable[object]:
        return self.layers

    def __call__(self, x: Op) -> Op:
        for layer in self.layers:
            x = layer(x)
        return x
