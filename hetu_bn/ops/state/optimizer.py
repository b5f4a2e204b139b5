"""The nodes that an optimizer builds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOAT64, Array, DType
from hetu_bn.core.errors import ShapeError
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.names import name_of
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import Draw, DrawnOp, VariableOp
from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import Expr
from hetu_bn.kernels.optimizers import SETTINGS, UpdateRule, clip_factor
from hetu_bn.ops.base.described import DescribedOp
from hetu_bn.ops.base.foreach import ForEachOp, Job, Pass
from hetu_bn.ops.base.writes import EffectOp


class SettingsOp(DrawnOp):
    """The optimizer's learning rate and other `SETTINGS`, read anew for each run."""

    optimizer: Any

    @property
    def settings(self) -> Mapping[str, Any]:
        return {**self.attributes, "optimizer": self.optimizer._numbers()}

    def draw(self, run: Draw) -> Array:
        return np.array(self.optimizer._numbers(), FLOAT64)


def require_gradient_shape(variable: Op, shape: Shape) -> None:
    """Raises `ShapeError` unless a gradient of this shape suits the variable."""
    if shape != (expected := variable.static_shape):
        name = name_of(variable)
        raise ShapeError(f"the gradient of {name} must have shape {expected}, got {shape}")


class UpdateOp(ForEachOp):
    """Updates `count` parameters of one type and device.

    Inputs: each parameter followed by its slots, a step counter if the rule has one, the
    gradients, a `SettingsOp`. Outputs: new values for all that come before the gradients.
    """

    rule: UpdateRule
    count: int
    scale: VariableOp | None = None  # of the loss, by which the gradients are too large
    # The parameters that no gradient reaches in inference, and in training; then in the run's mode.
    unreached: tuple[tuple[Op, ...], tuple[Op, ...]] = (), ()
    idle: tuple[Op, ...] = ()
    implies_training = True

    @property
    def implementation(self) -> str:
        return self.rule.kind

    @property
    def gradient_inputs(self) -> range:
        """The positions of the gradients among the inputs."""
        return range(len(self.writes), len(self.writes) + self.count)

    def per_parameter(self, values: Sequence[Any]) -> list[Sequence[Any]]:
        """From the inputs or the outputs, each parameter with its slots."""
        width = (len(self.writes) - self.rule.counts_steps) // self.count
        return [values[i * width : (i + 1) * width] for i in range(self.count)]

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        for nodes, i in zip(self.per_parameter(self.inputs), self.gradient_inputs, strict=True):
            require_gradient_shape(nodes[0], input_shapes[i])
        return super().output_shapes(input_shapes)

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        settings = self.inputs[-1]
        assert isinstance(settings, SettingsOp)
        rule = settings.optimizer._rule  # which an assigned setting may have changed
        if rule == self.rule and not any(self.unreached):
            return self
        return self.variant(rule=rule, idle=self.unreached[training], unreached=((), ()))

    def passes(self) -> Sequence[Pass]:
        last, steps = len(self.inputs) - 1, len(self.writes) - 1
        scalars: dict[str, int | tuple[int, int]]
        scalars = {name: (last, SETTINGS.index(name)) for name in self.rule.settings}
        if self.rule.counts_steps:
            scalars["steps"] = steps
        factor = [self.gradient_inputs.stop] if isinstance(self, ClippedUpdateOp) else []
        scalars.update(zip(["factor"], factor, strict=False))

        def update(operands: Sequence[Expr]) -> list[Expr]:
            *state, grad = operands[: -len(scalars)]
            given = dict(zip(scalars, operands[-len(scalars) :], strict=True))
            return self.rule.update(state, grad, given)

        def count(operands: Sequence[Expr]) -> list[Expr]:
            return [operands[0] + (ir.is_finite(operands[1]).wide if factor else 1)]

        pairs = zip(self.per_parameter(self.writes), self.gradient_inputs, strict=True)
        moving, kept, idle = list[Job](), list[Job](), set(self.idle)
        for state, grad in pairs:
            if self.inputs[state[0]] in idle:
                kept += [Job([index], [], [index]) for index in state]
            else:
                moving.append(Job([*state, grad], [*scalars.values()], state))
        passes = [Pass(update, moving), Pass(list, kept)]
        if self.rule.counts_steps:  # afterwards, since it may write over the old count
            passes.append(Pass(count, [Job([steps], factor, [steps])]))
        return passes


class ClippedUpdateOp(UpdateOp):
    """An update with one more input before the settings: the value of a `ClipFactorOp`."""

    norms: Op  # the `SquaredNormsOp` of this update's gradients


class SquaredNormsOp(ForEachOp):
    """A float64 vector with each input's sum of squares."""

    def output_dtypes(self) -> tuple[DType, ...]:
        return (FLOAT64,)

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        return ((len(input_shapes),),)

    def passes(self) -> Sequence[Pass]:
        jobs = [Job([i], [], [0], element=i) for i in range(len(self.inputs))]
        return [Pass(lambda operands: [ir.sum_of_squares(operands[0])], jobs)]


class ClipFactorOp(DescribedOp):
    """From the gradients' sum of squares, what to multiply them by; NaN to skip the update.

    A second input is the loss's scale. The second output says whether to warn of a skipped update.
    """

    limit: float
    leads = True

    def output_dtypes(self) -> tuple[DType, ...]:
        return FLOAT64, np.dtype(np.uint8)

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        return input_shapes[0], input_shapes[0]

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        squares, *scale = inputs
        skipped = ~ir.is_finite(squares)
        # An overflow is how the right scale is found, for as long as there is a lower one to try.
        warns = skipped & (scale[0] <= 1) if scale else skipped
        return [clip_factor(squares, self.limit, *scale), warns]

    @property
    def reports(self) -> Sequence[int]:
        return [1]

    def warnings(self, skipped: Array) -> Iterator[tuple[Warning, bool]]:
        problem = "a gradient holds inf or NaN, so this update is skipped"
        yield self.error(RuntimeWarning, problem), False


class AccumulateOp(ForEachOp):
    """Inputs: sums of gradients, then a gradient to add to each. With none, the sums become 0."""

    implies_training = True

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        for total, shape in zip(self.inputs, input_shapes[len(self.writes) :], strict=False):
            assert isinstance(total, VariableOp) and total.owner is not None
            require_gradient_shape(total.owner, shape)
        return super().output_shapes(input_shapes)

    def passes(self) -> Sequence[Pass]:
        def formula(operands: Sequence[Expr]) -> list[Expr]:
            total, *grad = operands
            return [total + grad[0].astype(total.dtype) if grad else ir.constant(0, total.dtype)]

        positions, count = range(len(self.inputs)), len(self.writes)
        return [Pass(formula, [Job(positions[i::count], [], [i]) for i in self.writes])]


class OptimizerOp(EffectOp):
    """What `minimize` and `apply_gradients` return.

    With `accumulate`, a run makes either the writes in `accumulating` or all the others. The value
    of `counter`, the number of gradients in the sums, decides which.
    """

    accumulate: int = 1
    counter: VariableOp | None = None
    accumulating: tuple[Op, ...] = ()
    implies_training = True

    @property
    def optimizer(self) -> Any:
        """The optimizer, or that of the first group."""
        return self.optimizers[0]

    def accumulates(self, stored: Mapping[VariableOp, Any]) -> bool:
        return self.counter is not None and stored[self.counter][0] + 1 < self.accumulate

    def left_out(self, accumulates: bool) -> Sequence[Op]:
        adding = set(self.accumulating)
        return [node for node in self.writers if (node in adding) != accumulates]
