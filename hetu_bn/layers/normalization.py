"""Batch, group and layer normalization."""

import inspect
from collections.abc import Iterable
from typing import Any

from hetu_bn import init
from hetu_bn.core.dtypes import widened
from hetu_bn.core.placement import Ctx
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import ConstantSampler, VariableOp
from hetu_bn.layers.base import BaseLayer
from hetu_bn.ops.base.arguments import bad_argument, flag, integer, number
from hetu_bn.ops.norm.batch_norm.functions import batch_normalization_op
from hetu_bn.ops.norm.group_norm import group_normalization_op
from hetu_bn.ops.norm.normalization import layer_normalization_op


class BatchNorm(BaseLayer):
    """Batch normalization, with its scale, bias and running statistics.

    `scale` and `bias` say whether to have them. Other keywords are `batch_normalization_op`'s;
    those given in a call hold for that call. A string in place of `scale` is the name.

    Attributes:
        scale_var, bias_var: The variables `<name>_weight` and `<name>_bias`, or None.
        running_mean, running_var: The statistics that all calls share. The first call makes them.
    """

    def __init__(
        self,
        num_channels: int,
        scale: bool | str = True,
        bias: bool = True,
        name: str = "batchnorm",
        **options: Any,
    ) -> None:
        inspect.signature(batch_normalization_op).bind(None, None, None, **options)
        if isinstance(scale, str):  # Early Hetu took the name second.
            name = scale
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


class GroupNorm(BaseLayer):
    """Group normalization of (N, num_channels, ...): see `group_normalization_op`.

    With `affine`, it has a scale `<name>_weight` and a bias `<name>_bias` for each channel.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        name: str = "groupnorm",
    ) -> None:
        self.num_groups = integer("num_groups", num_groups, 1)
        self.num_channels = integer("num_channels", num_channels, 1)
        if self.num_channels % self.num_groups:
            raise bad_argument("num_groups", f"a divisor of {num_channels} channels", num_groups)
        self.eps, self.name = number("eps", eps, low=0), name
        shape, affine = (self.num_channels,), flag("affine", affine)
        self.scale_var = init.ones(shape, name=f"{name}_weight") if affine else None
        self.bias_var = init.zeros(shape, name=f"{name}_bias") if affine else None

    def _parts(self) -> Iterable[object]:
        return self.scale_var, self.bias_var

    def __call__(self, x: Op) -> Op:
        return group_normalization_op(x, self.num_groups, self.scale_var, self.bias_var, self.eps)


class LayerNorm(BaseLayer):
    """Layer normalization of (..., num_channels): see `layer_normalization_op`.

    It always has the variables `<name>_weight` and `<name>_bias`. `scale` and `bias` say whether
    they train. As for `BatchNorm`, a string in place of `scale` is the name.
    """

    def __init__(
        self,
        num_channels: int,
        scale: bool | str = True,
        bias: bool = True,
        name: str = "layernorm",
        eps: float = 1e-12,
    ) -> None:
        name = scale if isinstance(scale, str) else name
        trains = isinstance(scale, str) or flag("scale", scale)
        self.num_channels = integer("num_channels", num_channels, 1)
        self.eps, self.name = number("eps", eps, low=0), name
        shape = (self.num_channels,)
        self.scale_var = init.ones(shape, f"{name}_weight", trainable=trains)
        self.bias_var = init.zeros(shape, f"{name}_bias", trainable=flag("bias", bias))

    def _parts(self) -> Iterable[object]:
        return self.scale_var, self.bias_var

    def __call__(self, x: Op) -> Op:
        return layer_normalization_op(x, self.scale_var, self.bias_var, self.eps)
