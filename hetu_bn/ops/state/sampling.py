"""Random values. The random state is a variable, so a checkpoint holds it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOAT32, INT64, DType, floating
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import Shape, broadcast
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp, key_sampler
from hetu_bn.kernels import sampling
from hetu_bn.kernels.ir import Expr, arithmetic_type, minimum
from hetu_bn.ops.base.arguments import bad_argument, integer, integers, number
from hetu_bn.ops.base.basic import ConstantOp
from hetu_bn.ops.base.described import DescribedOp
from hetu_bn.ops.base.structure import SameShapeOp
from hetu_bn.ops.base.views import ReshapeOp


def random_key(name: str, ctx: Ctx) -> VariableOp:
    """A variable that seeds one node's draws. Its first value follows from the executor's seed."""
    return VariableOp(
        ctx=ctx,
        name=name,
        kind="random",
        element_type=INT64,
        declared_shape=(1,),
        sample=key_sampler,
    )


class AdvanceKeyOp(SameShapeOp, DescribedOp):
    """Moves a key on for the next run."""

    writes = (0,)

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        return [inputs[0] + 1]


def drawn(kind: type["RandomValuesOp"], key: Op, shape: Shape, **settings: Any) -> Op:
    """A kernel does not know which element it is at, so two short tables add up to its number."""
    sizes = shape or (1,)
    cut = min(range(len(sizes)), key=lambda i: math.prod(sizes[:i]) + math.prod(sizes[i:]))
    within = np.arange(math.prod(sizes[cut:]), dtype=INT64).reshape(sizes[cut:])
    starts = np.arange(math.prod(sizes[:cut]), dtype=INT64) * within.size
    tables = starts.reshape(*sizes[:cut], *[1] * within.ndim), within
    values = kind(key, *(ConstantOp(value=table) for table in tables), **settings)
    return values if shape else ReshapeOp(values, to=())


class _Random(Builtin):
    distribution: str  # a function of `kernels.sampling`
    settings: tuple[float, float]
    element_type: DType

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [None] * len(self.inputs)


class SampleOp(_Random):
    """Random values of shape `size`, or of the second input's. The first input is the key."""

    shape_inputs = (1,)
    size: Shape

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return input_shapes[1] if len(input_shapes) > 1 else self.size

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        settings = {k: v for k, v in self.attributes.items() if k != "size"}
        return drawn(RandomValuesOp, self.inputs[0], shape, **settings)


class RandomValuesOp(_Random, DescribedOp):
    """A value for each element. Inputs: the key, and two terms of the element's number."""

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return broadcast(*input_shapes)

    def updates(self) -> Builtin:
        return AdvanceKeyOp(self.inputs[0])

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        key, start, offset = inputs
        bits, draw = sampling.random_bits(key, start + offset), getattr(sampling, self.distribution)
        values = draw(bits, *self.settings, arithmetic_type(dtype))
        if self.distribution == "uniform":  # rounding must not reach the upper end
            low, high = np.array(self.settings, self.element_type)
            values = minimum(values, values.number(float(np.nextafter(high, low))))
        return [values]


def _sample(distribution: str, shape: Any, settings: tuple[float, float], ctx: Ctx) -> Op:
    like = [shape] if isinstance(shape, Op) else []
    dtype = floating(shape.dtype) if like and shape.dtypes else FLOAT32
    return SampleOp(
        random_key("sample_key", ctx),
        *like,
        size=() if like else integers("shape", shape, 0),
        distribution=distribution,
        settings=settings,
        element_type=INT64 if distribution == "randint" else dtype,
        ctx=ctx,
    )


def _finite(name: str, value: float, low: float = -math.inf) -> float:
    if math.isinf(result := number(name, value, low)):
        raise bad_argument(name, "a finite number", value)
    return result


def normal_sample_op(shape: Sequence[int] | Op, mean: float, stddev: float, ctx: Ctx = None) -> Op:
    """Values from a normal distribution, drawn anew in each run, in training and in inference.

    They follow from the executor's seed, and a checkpoint resumes them. Every reader within a run
    sees the same values. Each rank of a data-parallel job draws its own.

    Args:
        shape: The sizes, for float32 values. Or a node, whose shape and float type are taken.

    >>> x = ht.placeholder_op("x", shape=(None, 3))
    >>> (x + ht.normal_sample_op(x, 0, 0.1)).shape
    (None, 3)
    """
    return _sample("normal", shape, (_finite("mean", mean), _finite("stddev", stddev, 0)), ctx)


def uniform_sample_op(shape: Sequence[int] | Op, low: float, high: float, ctx: Ctx = None) -> Op:
    """Values spread evenly from `low` to just below `high`. Otherwise like `normal_sample_op`."""
    return _sample("uniform", shape, (_finite("low", low), _finite("high", high, low)), ctx)


def randint_sample_op(shape: Sequence[int] | Op, low: int, high: int, ctx: Ctx = None) -> Op:
    """int64 values from `low` to `high - 1`, equally likely. Otherwise like `normal_sample_op`."""
    low = integer("low", low)
    high = integer("high", high, low + 1)
    if max(-low, high) > 2**53:  # a kernel's parameters are float64
        raise bad_argument("low and high", "from -2**53 to 2**53", (low, high))
    return _sample("randint", shape, (low, high), ctx)
