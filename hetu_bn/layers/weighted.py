"""Convolutions, dense layers and embeddings."""

from collections.abc import Iterable
from typing import Any, ClassVar

from hetu_bn import init
from hetu_bn.core.placement import Ctx, context, get_current_context
from hetu_bn.graph.node import Op
from hetu_bn.layers.base import BaseLayer, Layer, Size, checked_padding
from hetu_bn.layers.simple import Identity
from hetu_bn.ops.base.arguments import bad_argument, flag, integer
from hetu_bn.ops.math.matmul import linear_op, matmul_op
from hetu_bn.ops.math.unary import relu_op
from hetu_bn.ops.nn.convolution import conv_op, conv_transpose_op
from hetu_bn.ops.nn.window import Padding, per_axis, sizes
from hetu_bn.ops.shape.indexing import embedding_lookup_op


def _for_each_axis(name: str, value: Any, axes: int, low: int = 1) -> tuple[int, ...]:
    values = per_axis(sizes(name, value, low), axes)
    if len(values) != axes:
        raise bad_argument(name, f"an integer, or one for each of {axes} axes", value)
    return values


def _weight(initializer: init.Factory | Op, shape: tuple[int, ...], name: str) -> Op:
    if isinstance(initializer, Op):
        if initializer.static_shape not in (None, shape):
            raise bad_argument("initializer", f"of shape {shape}", initializer.static_shape)
        return initializer
    if not callable(initializer):
        expected = "a factory such as ht.init.GenHeNormal(), or a node"
        raise bad_argument("initializer", expected, initializer, wrong_type=True)
    return initializer(shape=shape, name=name)


class _Weighted(BaseLayer):
    def __init__(
        self,
        shape: tuple[int, ...],
        inputs: int,
        outputs: int,
        groups: int,
        initializer: init.Factory | Op,
        bias: bool,
        activation: Layer | str | None,
        name: str,
    ) -> None:
        self.name = name
        with init._for_a_layer(shape, inputs // groups, outputs // groups):
            self.weight_var = _weight(initializer, shape, f"{name}_weight")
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
        self.padding = checked_padding(padding, self._axes)
        shape = (*self._channels(), *_for_each_axis("kernel_size", kernel_size, self._axes))
        name = f"conv{self._axes}d" if name is None else name
        channels = self.in_channels, self.out_channels, self.groups
        super().__init__(shape, *channels, initializer, bias, activation, name)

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
        name: By default "conv2d". The variables `<name>_weight` and `<name>_bias` are the
            attributes `weight_var` and `bias_var`.

    >>> images = ht.placeholder_op("images", shape=(None, 3, 8, 8))
    >>> ht.layers.Conv2d(3, 16, 3, padding="same", activation="relu")(images).shape
    (None, 16, 8, 8)
    """

    _axes = 2


class Conv3d(_Conv):
    """`Conv2d` for volumes (N, in_channels, D, H, W)."""

    _axes = 3


class ConvTranspose2d(_Conv):
    """A transposed convolution of images (N, in_channels, H, W): see `conv_transpose_op`.

    The arguments are `Conv2d`'s and `output_padding`. The filter's shape is
    (in_channels, out_channels / groups, *kernel_size).

    >>> images = ht.placeholder_op("images", shape=(None, 16, 5, 5))
    >>> ht.layers.ConvTranspose2d(16, 8, 4, stride=2, padding=1)(images).shape
    (None, 8, 10, 10)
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

    Args:
        initializer, bias, activation, name: As for `Conv2d`.
        weight_transpose: True stores the weight as (out_features, in_features), as PyTorch does.
            An embedding table can then serve as the `initializer`, which ties the two.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        initializer: init.Factory | Op = init.xavier_uniform,
        bias: bool = True,
        activation: Layer | str | None = None,
        name: str = "linear",
        *,
        weight_transpose: bool = False,
    ) -> None:
        self.in_features = integer("in_features", in_features, 1)
        self.out_features = integer("out_features", out_features, 1)
        self.weight_transpose = flag("weight_transpose", weight_transpose)
        shape = (self.in_features, self.out_features)[:: -1 if weight_transpose else 1]
        features = self.in_features, self.out_features
        super().__init__(shape, *features, 1, initializer, bias, activation, name)

    def __call__(self, x: Op) -> Op:
        weight, flip = self.weight_var, self.weight_transpose
        if self.bias_var is None:
            return self.activation(matmul_op(x, weight, trans_B=flip))
        return self.activation(linear_op(x, weight, self.bias_var, trans_B=flip))


class Embedding(BaseLayer):
    """A vector of `embedding_dim` values for each index: see `embedding_lookup_op`.

    The table, `embedding_table`, is a variable called `name`. `initializer` is as for `Conv2d`.

    >>> ht.layers.Embedding(1000, 8)(ht.placeholder_op("words", shape=(None, 20))).shape
    (None, 20, 8)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        initializer: init.Factory | Op = init.xavier_normal,
        name: str = "embedding",
        ctx: Ctx = None,
    ) -> None:
        self.num_embeddings = integer("num_embeddings", num_embeddings, 1)
        self.embedding_dim = integer("embedding_dim", embedding_dim, 1)
        self.name, self.ctx = name, ctx
        with context(ctx or get_current_context()):
            shape = (self.num_embeddings, self.embedding_dim)
            self.embedding_table = _weight(initializer, shape, name)

    def _parts(self) -> Iterable[object]:
        return [self.embedding_table]

    def __call__(self, x: Op) -> Op:
        return embedding_lookup_op(self.embedding_table, x, self.ctx)
