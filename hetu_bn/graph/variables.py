"""The leaves of a graph: variables, feed slots, and values that an executor draws for each run."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hetu_bn.core.casting import cast_constant
from hetu_bn.core.dtypes import FLOAT64, Array, DType, as_dtype
from hetu_bn.core.errors import GraphError, GraphTypeError, ShapeError
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import FREE, Shape, is_known
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op

Sampler = Callable[[np.random.Generator, Shape], Any]


@dataclass(frozen=True)
class Initializer:
    """A shape, and how to draw first values of that shape."""

    shape: Shape
    sample: Sampler


@dataclass(frozen=True, eq=False)
class ConstantSampler:
    """A sampler that always gives `value`, a number or an array. Unlike a lambda, it pickles."""

    value: Any

    def __call__(self, rng: np.random.Generator, shape: Shape) -> Any:
        """Returns `value`, which broadcasts to the shape."""
        return self.value


def key_sampler(rng: np.random.Generator, shape: Shape) -> Array:
    """Draws integers that can seed a random generator."""
    return rng.integers(2**62, size=shape)


def as_shape(shape: Any, free_axes: bool = False) -> Shape:
    """One integer or several as a shape. With `free_axes`, None stands for any size."""
    try:
        sizes = shape if isinstance(shape, Iterable) else [shape]
        result = tuple(FREE if free_axes and s is None else operator.index(s) for s in sizes)
    except TypeError:
        raise ShapeError(f"shape must be a sequence of integers, got {shape!r}") from None
    if any(size < 0 for size in result):
        raise ShapeError(f"shape must have no negative size, got {shape!r}")
    return result


class Leaf(Builtin):
    """A node whose value is stored, fed or drawn, and not computed from other nodes."""

    element_type: DType
    declared_shape: Shape | None = None

    def static_input_shapes(self) -> list[Shape] | None:
        """None until a feed tells the shape, unless one was declared."""
        return None if self.declared_shape is None else []

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        """The declared shape."""
        assert self.declared_shape is not None
        return self.declared_shape


class PlaceholderOp(Leaf):
    """A slot that `feed_dict` fills."""

    trainable = False


class Draw(NamedTuple):
    """What a drawn value may depend on."""

    name: str  # the fetch group
    position: int  # how many batches that group has taken
    seed: int
    rank: int = 0
    ranks: int = 1
    shuffle: bool = False  # some loader of the group asks for it


class DrawnOp(Leaf):
    """A feed slot that fills itself."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """What the ranks of a data-parallel job must agree on."""
        return self.attributes

    def draw(self, run: Draw) -> Array:
        """The node's value for this run."""
        raise NotImplementedError


class VariableOp(Leaf):
    """State. The values live in an executor's store; the node says how they start."""

    sample: Sampler
    trainable: bool = False
    # "weight", "statistic", "slot" (an optimizer's), or "random", which state_dict leaves out.
    kind: str = "weight"
    # Whether stored state may lack it, since its first value is always a sound one.
    optional: bool = False
    # The variable whose name this one's is stored under, as in "w/velocity".
    owner: "VariableOp | None" = None
    # For a sum of gradients, which each rank keeps for itself: the variable that counts them.
    terms: "VariableOp | None" = None
    # Whether it is the factor by which a float16 loss is scaled.
    scales_loss: bool = False
    # For older stored state: the variable that stood for this one too, and whether this one has
    # since been split or frozen.
    split_from: "VariableOp | None" = None
    is_migrated: bool = False
    # What tells a slot from others of its name and owner, such as a moving average's decay.
    role: str = ""


class PerChannelVariableOp(VariableOp):
    """A vector as long as one axis of its input, which a feed may be the first to tell."""

    shape_inputs = (0,)
    axis: int

    def static_input_shapes(self) -> list[Shape] | None:
        """The input's shape is needed only if none was declared."""
        return Builtin.static_input_shapes(self) if self.declared_shape is None else []

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        """The declared shape, or else the length of the input's `axis`."""
        if self.declared_shape is not None:
            return self.declared_shape
        (shape,) = input_shapes
        # A wrong rank is left for the op that reads this variable to report.
        return (shape[self.axis] if len(shape) > 1 else 0,)


def Variable(
    name: str,
    value: Any = None,
    initializer: Initializer | None = None,
    trainable: bool = True,
    dtype: Any = np.float32,
    ctx: Ctx = None,
    *,
    shape: Sequence[int | None] | None = None,
) -> Leaf:
    """A variable that starts at `value` or from `initializer`; with neither, a feed slot.

    `placeholder_op` is the same function. Optimizers update the variables that are `trainable`.
    Values and feeds are converted to `dtype`, and `ctx` is the device. A feed slot's `shape` is
    optional, and has None for each axis whose size may change from run to run.

    >>> import hetu_bn as ht
    >>> ht.Variable("w", [[1, 2, 3]]).shape
    (1, 3)
    >>> ht.placeholder_op("x", shape=(None, 3)).shape
    (None, 3)
    """
    dtype = as_dtype(dtype)
    declared = None if shape is None else as_shape(shape, free_axes=True)
    if value is None and initializer is None:
        return PlaceholderOp(ctx=ctx, name=name, element_type=dtype, declared_shape=declared)
    if initializer is None:
        initializer = _copy_of(name, value, dtype)
    elif value is not None:
        raise GraphError(f"Variable {name!r}: give value or initializer, not both")
    elif not isinstance(initializer, Initializer):
        found = type(initializer).__name__
        raise GraphTypeError(f"Variable {name!r}: initializer must come from ht.init, got {found}")
    node = VariableOp(
        ctx=ctx,
        name=name,
        element_type=dtype,
        declared_shape=initializer.shape,
        sample=initializer.sample,
        trainable=bool(trainable),
    )
    if declared is not None and declared != initializer.shape:
        raise node.error(ShapeError, f"expected shape {declared}, got {initializer.shape}")
    return node


placeholder_op = Variable


def _copy_of(name: str, value: Any, dtype: DType) -> Initializer:
    try:
        array = cast_constant(value, dtype)
    except ValueError as error:
        raise GraphTypeError(f"Variable {name!r}: value: {error}") from None
    return Initializer(array.shape, ConstantSampler(array))


def slot(
    owner: VariableOp,
    name: str,
    dtype: DType,
    start: float = 0,
    shape: Shape | None = None,
    **details: Any,
) -> VariableOp:
    """Training state that is stored as "<owner's name>/<name>", by default in the owner's shape."""
    details.update(name=name, owner=owner, kind="slot", element_type=dtype)
    details.update(sample=ConstantSampler(start))
    details.setdefault("optional", owner.optional)  # a checkpoint without the owner lacks it too
    if shape is None and isinstance(owner, PerChannelVariableOp) and known_shape(owner) is None:
        return PerChannelVariableOp(*owner.inputs, axis=owner.axis, **details)
    return VariableOp(declared_shape=known_shape(owner) if shape is None else shape, **details)


def training_number(name: str, start: float, **details: Any) -> VariableOp:
    """One float64 of training state that has no owner, and that a checkpoint may lack."""
    details.update(kind="slot", optional=True, declared_shape=(1,), element_type=FLOAT64)
    return VariableOp(name=name, sample=ConstantSampler(start), **details)


def known_shape(variable: VariableOp) -> Shape | None:
    """The variable's shape, or None if a feed has yet to decide it."""
    shapes = variable.static_shapes
    return shapes[0] if shapes and is_known(shapes[0]) else None


def parameters(order: Sequence[Op]) -> list[VariableOp]:
    """The trainable variables among these nodes, less any that serve as running statistics."""
    kept_by_ops = {node.inputs[i] for node in order for i in node.state_inputs}
    return [
        node
        for node in order
        if isinstance(node, VariableOp) and node.trainable and node not in kept_by_ops
    ]
