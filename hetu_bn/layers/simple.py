"""Layers that have no variables of their own."""

from collections.abc import Iterable

from hetu_bn.graph.node import Op
from hetu_bn.layers.base import BaseLayer, Layer, Size, checked_padding
from hetu_bn.ops.base.arguments import bad_argument, integer, integers, number, pair
from hetu_bn.ops.math.unary import relu_op
from hetu_bn.ops.nn.dropout import dropout_op
from hetu_bn.ops.nn.pooling import adaptive_avg_pool_op, avg_pool2d_op, max_pool2d_op
from hetu_bn.ops.nn.window import Padding
from hetu_bn.ops.shape.flatten import FlattenOp
from hetu_bn.ops.shape.reshaping import array_reshape_op


class _Pool(BaseLayer):
    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Padding = 0) -> None:
        self.kernel_size = pair("kernel_size", kernel_size, 1)
        self.stride = self.kernel_size if stride is None else pair("stride", stride, 1)
        self.padding = checked_padding(padding, 2)


class MaxPool2d(_Pool):
    """The maximum of each window of images (N, C, H, W): see `max_pool_op`.

    The stride defaults to the window, `kernel_size`.

    >>> ht.layers.MaxPool2d(2)(ht.placeholder_op("images", shape=(None, 3, 8, 8))).shape
    (None, 3, 4, 4)
    """

    def __call__(self, x: Op) -> Op:
        return max_pool2d_op(x, *self.kernel_size, self.padding, self.stride)


class AvgPool2d(_Pool):
    """The mean of each window of images (N, C, H, W), counting the padding: see `avg_pool_op`.

    The stride defaults to the window, `kernel_size`.
    """

    def __call__(self, x: Op) -> Op:
        return avg_pool2d_op(x, *self.kernel_size, self.padding, self.stride)


class AdaptiveAvgPool2d(BaseLayer):
    """Averages images (N, C, H, W) of any size down to one size: see `adaptive_avg_pool_op`.

    `output_size` is an integer, or (height, width), where None keeps the input's size.

    >>> ht.layers.AdaptiveAvgPool2d(1)(ht.placeholder_op("images", shape=(None, 3, 8, 5))).shape
    (None, 3, 1, 1)
    """

    def __init__(self, output_size: int | Iterable[int | None]) -> None:
        given = list(output_size) if isinstance(output_size, Iterable) else [output_size] * 2
        if len(given) != 2:
            raise bad_argument("output_size", "an integer or a pair", output_size)
        self.output_size = tuple(n if n is None else integer("output_size", n, 1) for n in given)

    def __call__(self, x: Op) -> Op:
        return adaptive_avg_pool_op(x, self.output_size)


class Flatten(BaseLayer):
    """Joins the axes from `start_dim` to `end_dim` into one: by default, all but the batch's.

    >>> ht.layers.Flatten()(ht.placeholder_op("images", shape=(None, 3, 8, 8))).shape
    (None, 192)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = integer("start_dim", start_dim), integer("end_dim", end_dim)

    def __call__(self, x: Op) -> Op:
        return FlattenOp(x, start=self.start_dim, end=self.end_dim)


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
    """Layers, or any functions from a node to a node, one after the other.

    >>> ht.layers.Sequence(ht.layers.Conv2d(3, 8, 3, padding=1), ht.tanh_op, ht.layers.Flatten())
    Sequence(
        Conv2d(3, 8, kernel_size=3, padding=1),
        tanh_op,
        Flatten(),
    )
    """

    def __init__(self, *layers: Layer) -> None:
        for layer in layers:
            if not callable(layer) or isinstance(layer, type):
                raise bad_argument("each layer", "a layer or a function", layer, wrong_type=True)
        self.layers = layers

    def _title(self) -> str:
        return ""

    def __call__(self, x: Op) -> Op:
        for layer in self.layers:
            x = layer(x)
        return x
