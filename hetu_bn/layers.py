"""Layers. One makes its variables once; each call on a node builds graph that shares them."""

import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from hetu_bn import init, unsupported
from hetu_bn.dtypes import widened
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import ConstantSampler, VariableOp
from hetu_bn.ops.arguments import bad_argument, integer, integers, number, pair
from hetu_bn.ops.batch_norm.functions import batch_normalization_op
from hetu_bn.ops.convolution import conv2d_add_bias_op, conv2d_op
from hetu_bn.ops.dropout import dropout_op
from hetu_bn.ops.matmul import linear_op, matmul_op
from hetu_bn.ops.pooling import avg_pool2d_op, max_pool2d_op
from hetu_bn.ops.reshaping import array_reshape_op
from hetu_bn.ops.unary import relu_op
from hetu_bn.placement import Ctx

__all__ = [
    "AvgPool2d",
    "BatchNorm",
    "Conv2d",
    "DropOut",
    "Identity",
    "Linear",
    "MaxPool2d",
    "Relu",
    "Reshape",
    "Sequence",
]

Layer = Callable[[Op], Op]
Size = int | Iterable[int]


class _Weighted:
    def __init__(
        self,
        shape: tuple[int, ...],
        outputs: int,
        initializer: init.Factory | Op,
        bias: bool,
        activation: Layer | str | None,
        name: str,
    ) -> None:
        self.name = name
        if isinstance(initializer, Op):
            if initializer.static_shape not in (None, shape):
                raise bad_argument("initializer", f"of shape {shape}", initializer.static_shape)
            self.weight_var = initializer
        elif callable(initializer):
            self.weight_var = initializer(shape=shape, name=f"{name}_weight")
        else:
            expected = "a factory such as ht.init.GenHeNormal(), or a node"
            raise bad_argument("initializer", expected, initializer, wrong_type=True)
        self.bias_var = init.zeros((outputs,), name=f"{name}_bias") if bias else None
        if callable(activation):
            self.activation: Layer = activation
        elif activation in (None, "relu"):
            self.activation = relu_op if activation else Identity()
        else:
            raise bad_argument("activation", "None, 'relu' or a function of a node", activation)


class Conv2d(_Weighted):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        initializer: init.Factory | Op = init.xavier_uniform,
        bias: bool = True,
        activation: Layer | str | None = None,
        name: str = "conv2d",
    ) -> None:
        self.in_channels = integer("in_channels", in_channels, 1)
        self.out_channels = integer("out_channels", out_channels, 1)
        self.stride, self.padding = pair("stride", stride, 1), pair("padding", padding, 0)
        shape = (self.out_channels, self.in_channels, *pair("kernel_size", kernel_size, 1))
        super().__init__(shape, self.out_channels, initializer, bias, activation, name)

    def __call__(self, x: Op) -> Op:
        if self.bias_var is None:
            return self.activation(conv2d_op(x, self.weight_var, self.padding, self.stride))
        y = conv2d_add_bias_op(x, self.weight_var, self.bias_var, self.padding, self.stride)
        return self.activation(y)


class Linear(_Weighted):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        initializer: init.Factory | Op = init.xavier_uniform,
        bias: bool = True,
        activation: Layer | str | None = None,
        name: str = "linear",
    ) -> None:
        self.in_features = integer("in_features", in_features, 1)
        self.out_features = integer("out_features", out_features, 1)
        shape = (self.in_features, self.out_features)
        super().__init__(shape, self.out_features, initializer, bias, activation, name)

    def __call__(self, x: Op) -> Op:
        if self.bias_var is None:
            return self.activation(matmul_op(x, self.weight_var))
        return self.activation(linear_op(x, self.weight_var, self.bias_var))


class BatchNorm:
    """Keywords are `batch_normalization_op`'s; those given in a call hold for that call."""

    def __init__(
        self,
        num_channels: int,
        scale: bool = True,
        bias: bool = True,
        name: str = "batchnorm",
        **options: Any,
    ) -> None:
        inspect.signature(batch_normalization_op).bind(None, None, None, **options)
        if isinstance(scale, str):  # Early Hetu took the name second.
            raise bad_argument("scale", "True or False (pass the name as name=)", scale)
        self.num_channels = integer("num_channels", num_channels, 1)
        self.name = name
        shape, ctx = (self.num_channels,), options.get("ctx")
        self.scale_var = init.ones(shape, name=f"{name}_weight", ctx=ctx) if scale else None
        self.bias_var = init.zeros(shape, name=f"{name}_bias", ctx=ctx) if bias else None
        # Unless they are given, the first call makes them, in the type that suits its input.
        self.running_mean: Op | None = options.pop("running_mean", None)
        self.running_var: Op | None = options.pop("running_var", None)
        self._options = options

    def __call__(self, x: Op, **options: Any) -> Op:
        chosen = {"name": self.name, **self._options, **options}
        if isinstance(x, Op):
            self._make_statistics(x, chosen.get("ctx"))
        statistics = {"running_mean": self.running_mean, "running_var": self.running_var}
        return batch_normalization_op(x, self.scale_var, self.bias_var, **{**statistics, **chosen})

    def _make_statistics(self, x: Op, ctx: Ctx) -> None:
        def statistic(suffix: str, start: float) -> Op:
            return VariableOp(
                ctx=ctx,
                name=f"{self.name}_running_{suffix}",
                kind="statistic",
                element_type=widened(x.dtype),
                declared_shape=(self.num_channels,),
                sample=ConstantSampler(start),
            )

        if self.running_mean is None:
            self.running_mean = statistic("mean", 0)
        if self.running_var is None:
            self.running_var = statistic("var", 1)


class _Pool:
    def __init__(self, kernel_size: Size, stride: Size, padding: Size = 0) -> None:
        self.kernel_size = pair("kernel_size", kernel_size, 1)
        self.stride, self.padding = pair("stride", stride, 1), pair("padding", padding, 0)


class MaxPool2d(_Pool):
    def __call__(self, x: Op) -> Op:
        return max_pool2d_op(x, *self.kernel_size, self.padding, self.stride)


class AvgPool2d(_Pool):
    def __call__(self, x: Op) -> Op:
        return avg_pool2d_op(x, *self.kernel_size, self.padding, self.stride)


class DropOut:
    """`p` is the share that is dropped, where `dropout_op` takes the share that is kept."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = number("p", p, 0, 1)
        if self.p == 1:
            raise bad_argument("p", "below 1", p)

    def __call__(self, x: Op) -> Op:
        return dropout_op(x, 1 - self.p) if self.p else x


class Relu:
    def __call__(self, x: Op) -> Op:
        return relu_op(x)


class Reshape:
    def __init__(self, shape: Size) -> None:
        self.shape = integers("shape", shape, -1)

    def __call__(self, x: Op) -> Op:
        return array_reshape_op(x, self.shape)


class Identity:
    def __call__(self, x: Op) -> Op:
        return x


class Sequence:
    """Layers, or any functions from a node to a node, one after the other."""

    def __init__(self, *layers: Layer) -> None:
        for layer in layers:
            if not callable(layer) or isinstance(layer, type):
                raise bad_argument("each layer", "a layer or a function", layer, wrong_type=True)
        self.layers = layers

    def __call__(self, x: Op) -> Op:
        for layer in self.layers:
            x = layer(x)
        return x


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unsupported.missing_attribute(__name__, name)
