"""Layers. One makes its variables once; each call on a node builds graph that shares them."""

import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from hetu_bn import init, unsupported
from hetu_bn.dtypes import widened
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import ConstantSampler, VariableOp, parameters
from hetu_bn.ops.arguments import bad_argument, integer, integers, number, pair
from hetu_bn.ops.batch_norm.functions import batch_normalization_op
from hetu_bn.ops.convolution import conv_op, conv_transpose_op
from hetu_bn.ops.dropout import dropout_op
from hetu_bn.ops.matmul import linear_op, matmul_op
from hetu_bn.ops.pooling import avg_pool2d_op, max_pool2d_op
from hetu_bn.ops.reshaping import array_reshape_op
from hetu_bn.ops.unary import relu_op
from hetu_bn.ops.window import Padding, make_window, per_axis, sizes
from hetu_bn.placement import Ctx

__all__ = [
    "AvgPool2d",
    "BatchNorm",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose2d",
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


class _Layer:
    def _parts(self) -> Iterable[object]:
        """The nodes and layers that this one holds."""
        return ()

    def parameters(self) -> list[VariableOp]:
        """The trainable variables, each once and in order, as for `minimize(loss, var_list)`."""
        found: list[VariableOp] = []
        for part in self._parts():
            if isinstance(part, Op):
                found += parameters(topo_sort([part]))
            elif hasattr(part, "parameters"):
                found += part.parameters()
        return list({variable.id: variable for variable in found}.values())


def _for_each_axis(name: str, value: Any, axes: int, low: int = 1) -> tuple[int, ...]:
    values = per_axis(sizes(name, value, low), axes)
    if len(values) != axes:
        raise bad_argument(name, f"an integer, or one for each of {axes} axes", value)
    return values


def _padding(padding: Padding, axes: int) -> Padding:
    """Checked, with an integer or a (low, high) pair for each axis, unless it is "same"."""
    sides = make_window(padding, 1, axes=axes).padding
    if isinstance(sides, str):
        return sides
    if len(sides) != axes:
        raise bad_argument("padding", "an integer, or [(low, high)] for the one axis", padding)
    return tuple(low if low == high else (low, high) for low, high in sides)


class _Weighted(_Layer):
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

    def _parts(self) -> Iterable[object]:
        return self.weight_var, self.bias_var, self.activation


class _Conv(_Weighted):
    _axes: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Padding = 0,
        initializer: init.Factory | Op = init.xavier_uniform,
        bias: bool = True,
        activation: Layer | str | None = None,
        name: str | None = None,
        *,
        dilation: Size = 1,
        groups: int = 1,
    ) -> None:
        self.in_channels = integer("in_channels", in_channels, 1)
        self.out_channels = integer("out_channels", out_channels, 1)
        self.groups = integer("groups", groups, 1)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise bad_argument("groups", f"a divisor of {in_channels} and {out_channels}", groups)
        self.stride = _for_each_axis("stride", stride, self._axes)
        self.dilation = _for_each_axis("dilation", dilation, self._axes)
        self.padding = _padding(padding, self._axes)
        shape = (*self._channels(), *_for_each_axis("kernel_size", kernel_size, self._axes))
        name = f"conv{self._axes}d" if name is None else name
        super().__init__(shape, self.out_channels, initializer, bias, activation, name)

    def _channels(self) -> tuple[int, int]:
        """The filter's first two axes."""
        return self.out_channels, self.in_channels // self.groups

    def _settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("stride", "padding", "dilation", "groups")}

    def __call__(self, x: Op) -> Op:
        return self.activation(conv_op(x, self.weight_var, self.bias_var, **self._settings()))


class Conv1d(_Conv):
    """`Conv2d` for sequences (N, in_channels, L). Uneven padding is `[(low, high)]`."""

    _axes = 1


class Conv2d(_Conv):
    """A convolution of images (N, in_channels, H, W), with its filter and bias.

    Args:
        kernel_size: One integer, or one for each spatial axis.
        stride, padding, dilation, groups: As for `conv_op`.
        initializer: A factory such as `ht.init.GenHeNormal()`, or the filter itself, of shape
            (out_channels, in_channels / groups, *kernel_size).
        bias: Whether to add one. It starts at 0.
        activation: None, "relu", or a function of a node.
        name: The variables are `<name>_weight` and `<name>_bias`. By default "conv2d".

    Example:
        y = layers.Conv2d(3, 16, 3, padding="same", activation="relu")(images)
    """

    _axes = 2


class Conv3d(_Conv):
    """`Conv2d` for volumes (N, in_channels, D, H, W)."""

    _axes = 3


class ConvTranspose2d(_Conv):
    """A transposed convolution of images (N, in_channels, H, W): see `conv_transpose_op`.

    The arguments are `Conv2d`'s and `output_padding`. The filter's shape is
    (in_channels, out_channels / groups, *kernel_size).

    Example:
        doubled = layers.ConvTranspose2d(16, 8, 4, stride=2, padding=1)(images)
    """

    _axes = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Padding = 0,
        initializer: init.Factory | Op = init.xavier_uniform,
        bias: bool = True,
        activation: Layer | str | None = None,
        name: str = "conv_transpose2d",
        *,
        output_padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
    ) -> None:
        self.output_padding = _for_each_axis("output_padding", output_padding, self._axes, 0)
        geometry = in_channels, out_channels, kernel_size, stride, padding
        super().__init__(
            *geometry, initializer, bias, activation, name, dilation=dilation, groups=groups
        )

    def _channels(self) -> tuple[int, int]:
        return self.in_channels, self.out_channels // self.groups

    def __call__(self, x: Op) -> Op:
        settings: dict[str, Any] = {**self._settings(), "output_padding": self.output_padding}
        return self.activation(conv_transpose_op(x, self.weight_var, self.bias_var, **settings))


class Linear(_Weighted):
    """`x @ weight + bias` for x (N, in_features), with a weight (in_features, out_features).

    `initializer`, `bias`, `activation` and `name` are as for `Conv2d`.
    """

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


class BatchNorm(_Layer):
    """Batch normalization, with its scale, bias and running statistics.

    `scale` and `bias` say whether to have them. Other keywords are `batch_normalization_op`'s;
    those given in a call hold for that call.
    """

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

    def _parts(self) -> Iterable[object]:
        return self.scale_var, self.bias_var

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


class _Pool(_Layer):
    def __init__(self, kernel_size: Size, stride: Size, padding: Padding = 0) -> None:
        self.kernel_size = pair("kernel_size", kernel_size, 1)
        self.stride, self.padding = pair("stride", stride, 1), _padding(padding, 2)


class MaxPool2d(_Pool):
    """The maximum of each window of images (N, C, H, W): see `max_pool_op`."""

    def __call__(self, x: Op) -> Op:
        return max_pool2d_op(x, *self.kernel_size, self.padding, self.stride)


class AvgPool2d(_Pool):
    """The mean of each window of images (N, C, H, W), counting the padding: see `avg_pool_op`."""

    def __call__(self, x: Op) -> Op:
        return avg_pool2d_op(x, *self.kernel_size, self.padding, self.stride)


class DropOut(_Layer):
    """Dropout. `p` is the share that is dropped, where `dropout_op` takes the share kept."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = number("p", p, 0, 1)
        if self.p == 1:
            raise bad_argument("p", "below 1", p)

    def __call__(self, x: Op) -> Op:
        return dropout_op(x, 1 - self.p) if self.p else x


class Relu(_Layer):
    """max(x, 0)."""

    def __call__(self, x: Op) -> Op:
        return relu_op(x)


class Reshape(_Layer):
    """Gives its input this shape, in which one size may be -1."""

    def __init__(self, shape: Size) -> None:
        self.shape = integers("shape", shape, -1)

    def __call__(self, x: Op) -> Op:
        return array_reshape_op(x, self.shape)


class Identity(_Layer):
    """Returns its input."""

    def __call__(self, x: Op) -> Op:
        return x


class Sequence(_Layer):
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


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unsupported.missing_attribute(__name__, name)
