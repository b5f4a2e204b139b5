"""The batch norm nodes. Their optional inputs are named by `roles`.

The second output of the forward node is `stats`: float64 rows of mean, biased variance and count.
The derivative nodes read it as a cache of what they could compute from x, so it gets no gradient.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from hetu_bn.core.dtypes import FLOAT64, Array, DType, widened
from hetu_bn.core.errors import ShapeError
from hetu_bn.core.shapes import Shape, require_broadcasts_to
from hetu_bn.graph.autodiff import pull_back_through
from hetu_bn.graph.builtin import Builtin, present
from hetu_bn.graph.node import Op
from hetu_bn.kernels import normalization
from hetu_bn.kernels.ir import Expr, constant, parameter
from hetu_bn.kernels.normalization import Statistics
from hetu_bn.ops.base.basic import cast_op
from hetu_bn.ops.base.described import DescribedOp, Domain, per_channel
from hetu_bn.ops.base.structure import BundleOp, SecondOutputOp, SelectOp, ThirdOutputOp
from hetu_bn.ops.base.views import ReshapeLikeOp
from hetu_bn.ops.norm import blocks
from hetu_bn.ops.norm.batch_norm import decomposition, ghost, reference
from hetu_bn.ops.norm.batch_norm.running import RunningStatisticsOp
from hetu_bn.ops.norm.batch_norm.settings import ARGUMENT_NAMES, FULL_SIZE_ROLES, Settings
from hetu_bn.ops.shape.reshaping import array_reshape_op
from hetu_bn.ops.shape.slicing import slice_op

_RUNNING_ROLES = ("mean", "var", "mean_batches", "var_batches")
_Node = TypeVar("_Node", bound=Op)


class _made_once(functools.cached_property[_Node]):
    """Threads that plan at once all get the same node, which `cached_property` does not promise."""

    def __get__(self, node: Any, owner: type | None = None) -> Any:
        return self if node is None else vars(node).setdefault(self.attrname, self.func(node))


class BatchNormPass(DescribedOp):
    """The base of batch norm and its first two derivatives."""

    leads = reduces = is_heavy = True
    settings: Settings
    output_roles: ClassVar[tuple[str, ...]]
    decompose: ClassVar[Callable[[Settings, Mapping[str, Op]], list[Op | None]]]

    def __init__(self, given: Mapping[str, Op], **attributes: Any) -> None:
        super().__init__(*given.values(), roles=tuple(given), **attributes)

    @property
    def given(self) -> dict[str, Op]:
        """The inputs, by role."""
        return self.by_role(self.inputs)

    def _checked(self, input_shapes: Sequence[Shape]) -> tuple[Shape, int]:
        """The shape of x and its channel count, once every input fits them."""
        shapes = self.by_role(input_shapes)
        x = shapes["x"]
        channels = self.settings.channels(x)
        for role, shape in shapes.items():
            if role in ("stats", "sums"):
                if shape[1] != channels:
                    raise ShapeError(f"forward_node has {shape[1]} channels, but in_node is {x}")
            elif role not in FULL_SIZE_ROLES:
                self.settings.require_per_channel(role, shape, x)
            elif shape != x:
                name = ARGUMENT_NAMES.get(role, role)
                raise ShapeError(f"{name} must have the input's shape {x}, got {shape}")
        return x, channels

    def domain(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Domain:
        x = inputs[0]
        reduced = tuple(axis for axis in range(len(x)) if axis != self.settings.axis % len(x))
        vector = per_channel(x, reduced)

        def form(role: str, shape: Shape) -> Shape:
            if role in ("stats", "sums"):
                return (shape[0], *vector)
            return x if role in FULL_SIZE_ROLES else vector

        forms = list(map(form, self.roles, inputs)), list(map(form, self.output_roles, outputs))
        return Domain(x, reduced, *forms)

    def _arguments(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """By role, as the formulas take them."""
        given = self.by_role(inputs)
        for role in given.keys() - {*FULL_SIZE_ROLES, "stats", "sums"}:
            given[role] = given[role].wide
        if "stats" in given:
            given["stats"] = Statistics(*given["stats"])
        return {**given, "eps": parameter(self.settings.eps)}

    def _parameter_dtype(self, role: str) -> DType:
        return widened(self.given.get(role, self.given["x"]).dtype)

    def _without(self, roles: Sequence[str], training: bool, **attributes: Any) -> Op:
        kept = {role: node for role, node in self.given.items() if role not in roles}
        settings = dataclasses.replace(self.settings, training=training)
        return self.variant(list(kept.values()), roles=tuple(kept), settings=settings, **attributes)

    def _trains(self, training: bool) -> bool:
        return training if self.settings.training is None else self.settings.training

    def trains_in_runs(self, training: bool) -> bool:
        """Whether it is ghost batch norm on the batch's statistics, in a run of this mode."""
        return bool(self.settings.virtual_batch_size) and self._trains(training)

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        if "mean" not in self.roles:
            return self
        return self._without(_RUNNING_ROLES, self._trains(training))

    def _decomposed_pullback(
        self, grads: Sequence[Op | None], wanted: Sequence[bool]
    ) -> list[Op | None]:
        def plain(inputs: list[Op]) -> list[Op | None]:
            return type(self).decompose(self.settings, self.by_role(inputs))

        return pull_back_through(plain, self.inputs, grads, wanted)

    def _wants_running(self, wanted: Sequence[bool]) -> bool:
        """The fused kernels give no gradient for the running statistics."""
        by_role = self.by_role(wanted)
        return by_role["mean"] or by_role["var"]

    @staticmethod
    def _store(outputs: Sequence[Array | None], results: Sequence[Array]) -> None:
        for out, result in zip(outputs, results, strict=True):
            if out is not None:
                out[...] = result


class BatchNormOp(BatchNormPass):
    """The node that `batch_normalization_op` builds. Outputs: y, stats."""

    output_roles = ("y", "stats")
    decompose = decomposition.forward
    momentum: float | None
    unbiased_running_var: bool
    inplace: bool
    # On the planner's resolved copy: the node that the user holds.
    layer: "BatchNormOp | None" = None

    @property
    def eps(self) -> float:
        """The number that is added to the variance."""
        return self.settings.eps

    @property
    def running_mean(self) -> Op:
        """The variable that holds the running mean of each channel."""
        return self.given["mean"]

    @property
    def running_var(self) -> Op:
        """The variable that holds the running variance of each channel."""
        return self.given["var"]

    @_made_once
    def stats(self) -> Op:
        """A float64 node (3, C) of the mean, biased variance and count, as in `Statistics`."""
        with self.deriving():
            return SecondOutputOp(self)

    @_made_once
    def save_mean(self) -> Op:
        """A node (C,) of the mean that the run used: the batch's, or the running one."""
        return self._saved(0)

    @_made_once
    def save_var(self) -> Op:
        """Like `save_mean`, for the variance. The batch's is the biased one."""
        return self._saved(1)

    def _saved(self, row: int) -> Op:
        with self.deriving():
            values = array_reshape_op(slice_op(self.stats, (row, 0), (1, -1)), (-1,))
            if row and self.dtype == FLOAT64:
                values = blocks.plain_variance(values)
            return cast_op(values, widened(self.dtype))

    def output_dtypes(self) -> tuple[DType, ...]:
        return self.inputs[0].dtype, FLOAT64

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        x, channels = self._checked(input_shapes)
        if self.trains_in_runs(False) and x[0] % (size := self.settings.blocks.samples) != 0:
            raise ShapeError(f"virtual_batch_size={size} must divide the batch, got shape {x}")
        return x, (3, channels)

    @_made_once
    def _ghost_moments(self) -> ghost.GhostMomentsOp:
        """One node for both passes, so that the running statistics move once."""
        with self.deriving():
            return ghost.GhostMomentsOp(self.inputs[0], blocks=self.settings.blocks, layer=self)

    def pullback(self, grads: Sequence[Op | None], wanted: Sequence[bool]) -> Sequence[Op | None]:
        dy, dstats = grads
        if dy is None or self._wants_running(wanted):
            return self._decomposed_pullback(grads, wanted)
        given = self.given
        fused = gradient_node(self, dy, given["x"], given.get("scale"), self.settings)
        found: dict[str, Op] = {"x": BatchNormGradientOfDataOp(fused, given["x"])}
        if "scale" in given:
            found["scale"] = BatchNormGradientOfScaleOp(fused, given["scale"])
        if "bias" in given:
            found["bias"] = BatchNormGradientOfBiasOp(fused, given["bias"])
        if dstats is not None and wanted[0]:
            found["x"] += self._decomposed_pullback([None, dstats], wanted)[0]
        return [found.get(role) for role in self.roles]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        if self.layer is not None:
            return self
        trains = self._trains(training)
        if self.trains_in_runs(training):
            self._without((), training=True).checked_shapes(input_shapes)
            moments, given = self._ghost_moments, self.given
            y = blocks.forward(moments, given["x"], given.get("scale"), given.get("bias"), self.eps)
            return BundleOp(y, moments.averaged())
        unused = _RUNNING_ROLES if trains else ("mask", *_RUNNING_ROLES[2:])
        return self._without(unused, trains, layer=self)

    def updates(self) -> Builtin | None:
        layer = self.layer
        if layer is None or not self.settings.training:
            return None
        return layer.running_update(layer.stats)

    def running_update(self, stats: Op) -> Builtin:
        """The op that blends these statistics into the running ones."""
        variables = [node for role, node in self.given.items() if role in _RUNNING_ROLES]
        return RunningStatisticsOp(
            *variables,
            stats,
            writes=tuple(range(len(variables))),
            momentum=self.momentum,
            unbiased=self.unbiased_running_var,
            layer=self,
        )

    def replay(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[Op, list[Any]]:
        given = self.by_role(inputs)
        given.pop("mask", None)
        if "mean" not in given:
            given.setdefault("stats", outputs[1])
        return self.variant(roles=tuple(given)), list(given.values())

    def describe(self, inputs: Sequence[Any], dtype: str, size: int) -> Sequence[Any]:
        given = self._arguments(inputs)
        mask = given.pop("mask", None)
        if "mean" in given:
            given["stats"] = Statistics(given.pop("mean"), given.pop("var"), constant(0, "float64"))
        elif "stats" not in given:
            given["stats"] = normalization.measure(given["x"], size, mask)
        return normalization.normalize(**given), given["stats"]

    def evaluate_all(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        self._store(outputs, reference.forward(self.settings, self.by_role(inputs)))


class BatchNormGradientOp(BatchNormPass):
    """Batch norm's backward pass. Outputs: dx, dscale, dbias, dy again, and the float64 sums.

    The fourth is never needed: it keeps the sums where other devices' rules expect them. With
    `inverted`, role x holds the forward output, which had `bias`. Given `sums`, dx uses those in
    place of the node's own.
    """

    output_roles = ("dx", "dscale", "dbias", "dy", "sums")
    decompose = decomposition.backward
    implies_training = True
    inverted: bool = False
    bias_dtype: DType

    def output_dtypes(self) -> tuple[DType, ...]:
        data = self.inputs[0].dtype
        return data, self._parameter_dtype("scale"), self.bias_dtype, data, FLOAT64

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        x, channels = self._checked(input_shapes)
        return x, (channels,), (channels,), x, (2, channels)

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        if not self.trains_in_runs(training):
            return super().resolve(input_shapes, shape, training)
        given = self.given
        forward = given["stats"].inputs[0]
        assert isinstance(forward, BatchNormOp)
        moments, eps = forward._ghost_moments, self.settings.eps
        grads = blocks.backward(moments, given["x"], given["dy"], given.get("scale"), eps)
        return BundleOp(*map(cast_op, grads, self.dtypes))

    def pullback(self, grads: Sequence[Op | None], wanted: Sequence[bool]) -> Sequence[Op | None]:
        if self._wants_running(wanted) or self.settings.virtual_batch_size:
            return self._decomposed_pullback(grads, wanted)
        incoming = present(ddx=grads[0], ddscale=grads[1], ddbias=grads[2])
        fused = BatchNormDoubleGradientOp({**self.given, **incoming}, settings=self.settings)
        found: dict[str, Op] = {"x": fused, "dy": ThirdOutputOp(fused)}
        if "scale" in self.roles:
            found["scale"] = ReshapeLikeOp(SecondOutputOp(fused), self.given["scale"])
        return [found.get(role) for role in self.roles]

    def describe(self, inputs: Sequence[Any], dtype: str, size: int) -> Sequence[Any]:
        given = self._arguments(inputs)
        if self.inverted:
            given["inverted_bias"] = given.pop("bias", 0.0)
        dx, sums = normalization.gradient(**given, training=bool(self.settings.training))
        return dx, sums[1], sums[0], given["dy"], sums

    def evaluate_all(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        self._store(outputs, reference.backward(self.settings, self.by_role(inputs), self.inverted))


class BatchNormDoubleGradientOp(BatchNormPass):
    """The gradient of batch norm's backward pass, as a gradient penalty needs it.

    From any of `ddx`, `ddscale` and `ddbias`, it gives the gradients of x, scale and dy, and sums.
    """

    output_roles = ("dx", "dscale", "dy", "sums")
    decompose = decomposition.double_backward
    implies_training = True

    def output_dtypes(self) -> tuple[DType, ...]:
        data = self.inputs[0].dtype
        return data, self._parameter_dtype("scale"), data, FLOAT64

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        x, channels = self._checked(input_shapes)
        return x, (channels,), x, (5, channels)

    def pullback(self, grads: Sequence[Op | None], wanted: Sequence[bool]) -> Sequence[Op | None]:
        return self._decomposed_pullback(grads, wanted)

    def describe(self, inputs: Sequence[Any], dtype: str, size: int) -> Sequence[Any]:
        training = bool(self.settings.training)
        return normalization.double_gradient(**self._arguments(inputs), training=training)

    def evaluate_all(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        self._store(outputs, reference.double_backward(self.settings, self.by_role(inputs)))


class _GradientSelector(SelectOp):
    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        own, asked = input_shapes
        if math.prod(own) != math.prod(asked) or (self.output_index == 0 and own != asked):
            raise ShapeError(f"the gradient has shape {own}, but its node has shape {asked}")
        return asked

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [array_reshape_op(output_grad, (-1,)) if self.output_index else output_grad, None]


class BatchNormGradientOfDataOp(_GradientSelector):
    """The input's gradient, from a `BatchNormGradientOp`."""

    output_index = 0


class BatchNormGradientOfScaleOp(_GradientSelector):
    """The scale's gradient, from a `BatchNormGradientOp`."""

    output_index, is_gradient = 1, True


class BatchNormGradientOfBiasOp(_GradientSelector):
    """The bias's gradient, from a `BatchNormGradientOp`."""

    output_index, is_gradient = 2, True


class BatchNormMaskOp(DescribedOp):
    """The user's mask as 0 and 1, in the shape and type of the second input."""

    shape_inputs = (1,)

    def output_dtypes(self) -> tuple[DType, ...]:
        return (self.inputs[1].dtype,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        require_broadcasts_to(input_shapes[0], input_shapes[1], "mask")
        return input_shapes[1]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [None, None]

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        return [inputs[0].astype("bool")]


def gradient_node(
    forward: BatchNormOp, dy: Op, x: Op, scale: Op | None, settings: Settings
) -> BatchNormGradientOp:
    """The backward pass of `forward`, with its mask and its statistics."""
    shared = {role: forward.given.get(role) for role in ("mask", "mean", "var")}
    given = present(x=x, dy=dy, scale=scale, stats=forward.stats, **shared)
    bias_dtype = forward._parameter_dtype("bias")
    return BatchNormGradientOp(given, settings=settings, bias_dtype=bias_dtype)
